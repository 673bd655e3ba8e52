//! The histories of blocks in shared memory, in tables of a fixed size among the commons.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Block, SHARD_COUNT, Shard};
use crate::platform::linux;

const BLOCK_SLOTS: usize = 1 << 15;
const STATE_SLOTS: usize = 1 << 17;

#[repr(C)]
pub struct SharedShards([Locked; SHARD_COUNT]);

#[repr(C)]
struct Locked {
    /// The thread that holds the lock, or 0.
    holder: AtomicU64,
    tables: UnsafeCell<Tables>,
}

// SAFETY: `tables` is reached only under the lock.
unsafe impl Sync for Locked {}

/// Open addressing, with zero for a free slot. Counts rise before a slot is taken and fall after it is
/// freed, so a search finds a free slot even after a holder was killed half-way.
#[repr(C)]
struct Tables {
    block_count: usize,
    state_count: usize,
    blocks: [Block; BLOCK_SLOTS],
    states: [u64; STATE_SLOTS],
}

impl SharedShards {
    pub(super) fn with<T>(&self, number: usize, work: impl FnOnce(&mut dyn Shard) -> T) -> T {
        let (Locked { holder, tables }, me) = (&self.0[number], linux::thread_id());
        let mut expected = 0;
        while let Err(other) = holder.compare_exchange(expected, me, Acquire, Relaxed) {
            linux::yield_processor();
            expected = if linux::is_running(other) { 0 } else { other };
        }
        // SAFETY: this thread holds the lock.
        let result = work(unsafe { &mut *tables.get() });
        holder.store(0, Release);
        result
    }
}

/// The slot that holds `key`, or else the free one where it belongs.
fn slot<T>(slots: &mut [T], key: u64, key_of: impl Fn(&T) -> u64) -> &mut T {
    let len = slots.len();
    let mut positions = (0..len).map(|step| (key as usize % len + step) % len);
    let found = positions.find(|&position| [0, key].contains(&key_of(&slots[position])));
    &mut slots[found.unwrap_or(0)]
}

impl Shard for Tables {
    fn clear_if_full(&mut self) {
        if self.block_count >= BLOCK_SLOTS / 4 * 3 || self.state_count >= STATE_SLOTS / 4 * 3 {
            self.states.fill(0);
            self.blocks.fill(Block::default());
            (self.block_count, self.state_count) = (0, 0);
        }
    }

    fn block(&mut self, key: u64) -> &mut Block {
        let block = slot(&mut self.blocks, key, |block| block.key);
        self.block_count += usize::from(block.key != key);
        block.key = key;
        block
    }

    fn add_state(&mut self, state: u64) -> bool {
        let slot = slot(&mut self.states, state, |&known| known);
        self.state_count += usize::from(*slot != state);
        core::mem::replace(slot, state) == state
    }
}
