//! The histories of this process's own blocks, in tables that grow with them.

use cfx_journal::records::StoreClass;
use hashbrown::HashTable;

use super::states::{self, States};
use super::{Block, Outcome, SHARD_COUNT, Shard, Ticket, key_of, shard_of, state_of};
use crate::memory::judge::may_repeat;
use crate::memory::queue::Write;
use crate::platform::{Mutex, recover_after_fork};

const STATES_PER_SHARD: usize = 220_000;

/// How many writes ahead of their turn the states are fetched.
const LOOK_AHEAD: usize = 16;

pub(super) static SHARDS: [Mutex<Tables>; SHARD_COUNT] =
    [const { Mutex::new(Tables { blocks: HashTable::new(), states: States::EMPTY }) }; SHARD_COUNT];

#[derive(Default)]
pub(super) struct Tables {
    blocks: HashTable<Block>,
    states: States,
}

#[inline]
fn block(blocks: &mut HashTable<Block>, key: u64) -> &mut Block {
    let entry = blocks.entry(key, |block| block.key == key, |block| block.key);
    entry.or_insert_with(|| Block { key, ..Block::default() }).into_mut()
}

impl Shard for Tables {
    #[inline]
    fn clear_if_full(&mut self) {
        if self.states.len() >= STATES_PER_SHARD {
            self.blocks.clear();
            self.states.clear();
        }
    }

    fn block(&mut self, key: u64) -> &mut Block {
        block(&mut self.blocks, key)
    }

    fn add_state(&mut self, state: u64) -> bool {
        self.states.add(state)
    }
}

/// Does for each write what [`super::before`] and [`super::after`] do, for a thread that is alone.
pub fn replay(writes: &[Write], mut report: impl FnMut(&Write, Outcome)) {
    let mut guards = SHARDS.each_ref().map(Mutex::lock);
    let shards = guards.each_mut().map(|guard| &mut **guard);
    let mut hashes = [[0; 3]; LOOK_AHEAD];
    for turn in 0..writes.len() + LOOK_AHEAD {
        let slot = &mut hashes[turn % LOOK_AHEAD];
        let [key, before, after] = *slot;
        if let Some(coming) = writes.get(turn) {
            let key = key_of(coming.block);
            *slot = [key, state_of(coming.before, key), state_of(coming.after, key)];
            slot[1..].iter().for_each(|&state| shards[shard_of(key)].states.fetch(state));
        }
        let Some(write) = writes.get(turn.wrapping_sub(LOOK_AHEAD)) else { continue };
        let shard = &mut *shards[shard_of(key)];
        shard.clear_if_full();
        let block = block(&mut shard.blocks, key);
        if before != block.latest_state {
            block.enter(before, shard.states.add(before));
        }
        let is_ordinary = write.class == StoreClass::Ordinary;
        let has_chances = is_ordinary && may_repeat(write.bytes, || write.masks);
        let chances = if has_chances { block.state_count.into() } else { 0 };
        let repeated = shard.states.add(after);
        block.enter(after, repeated);
        if is_ordinary && (repeated || chances > 0) {
            let ticket = Ticket { address: write.block, shared_address: None, number: 0 };
            block.tally(ticket, repeated, chances);
        }
        report(write, Outcome { repeated, chances });
    }
}

/// The child's private pages are copies, with ciphertexts of their own.
pub fn after_fork() {
    for shard in &SHARDS {
        recover_after_fork(shard);
        *shard.lock() = Tables::default();
    }
    // SAFETY: every set has just been dropped or forgotten.
    unsafe { states::start_again() };
}
