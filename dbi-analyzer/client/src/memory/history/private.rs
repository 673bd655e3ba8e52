//! The histories of this process's own blocks, in tables that grow with them.

use cfx_journal::records::StoreClass;
use hashbrown::HashTable;

use super::samples::Sampler;
use super::states::{self, States};
use super::{
    Block, Contents, Outcome, SHARD_COUNT, Shard, Ticket, key_of, shard_of, state_of, state_of_mask,
};
use crate::memory::freshness::Cover;
use crate::memory::queue::Write;
use crate::platform::{Mutex, recover_after_fork};
use crate::process::process;

const STATES_PER_SHARD: usize = 220_000;

/// How many writes ahead of their turn the states are fetched. Fetching them all at once is slower.
const LOOK_AHEAD: usize = 16;

/// Only a block that is not among the last few is likely to be found in a new state.
const RECENT_BLOCKS: usize = 128;

pub(super) static SHARDS: [Mutex<Tables>; SHARD_COUNT] =
    [const { Mutex::new(Tables { blocks: HashTable::new(), states: States::EMPTY }) }; SHARD_COUNT];

#[derive(Default)]
pub(super) struct Tables {
    blocks: HashTable<Entry>,
    states: States,
}

struct Entry {
    block: Block,
    /// What the block's latest state is the hash of. Most stores find it there, and spare a hash.
    latest: Option<Contents>,
}

#[inline(always)]
fn entry(blocks: &mut HashTable<Entry>, key: u64) -> &mut Entry {
    match blocks.find_entry(key, |entry| entry.block.key == key) {
        Ok(found) => found.into_mut(),
        Err(absent) => add_entry(absent.into_table(), key),
    }
}

#[cold]
fn add_entry(blocks: &mut HashTable<Entry>, key: u64) -> &mut Entry {
    let entry = Entry { block: Block { key, ..Block::default() }, latest: None };
    blocks.insert_unique(key, entry, |entry| entry.block.key).into_mut()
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
        let entry = entry(&mut self.blocks, key);
        entry.latest = None;
        &mut entry.block
    }

    fn add_state(&mut self, state: u64) -> bool {
        self.states.add(state)
    }
}

/// Does for each write what [`super::before`] and [`super::after`] do, for the thread whose turn it is. Compiled
/// code also queues writes that turn out not to be judged, and those have no outcome.
#[inline(always)]
pub fn replay(writes: &[Write], mut report: impl FnMut(&Write, Option<Outcome>)) {
    let mut guards = SHARDS.each_ref().map(Mutex::lock);
    let shards = guards.each_mut().map(|guard| &mut **guard);
    let is_hardened = process().is_hardened;
    let mut recent = [0; RECENT_BLOCKS];
    let mut prepare = |write: &Write, shards: &[&mut Tables; SHARD_COUNT]| {
        let key = key_of(write.block);
        let (states, after) = (&shards[shard_of(key)].states, state_of(write.after, key));
        states.fetch(after);
        if is_hardened {
            write
                .attempt
                .for_each_mask(|granule, it| states.fetch(state_of_mask(key, granule, it)));
        }
        if core::mem::replace(&mut recent[key as usize % RECENT_BLOCKS], key) != key {
            states.fetch(state_of(write.before, key));
        }
        [key, after]
    };
    let mut hashes = [[0; 2]; LOOK_AHEAD];
    hashes.iter_mut().zip(writes).for_each(|(slot, write)| *slot = prepare(write, &shards));
    let counts = |write: &Write| !is_hardened || write.attempt.counts(Cover::of(write.block));
    let mut sampler = Sampler::for_writes(writes.iter().filter(|write| counts(write)).count());
    for (turn, write) in writes.iter().enumerate() {
        let [key, after] = hashes[turn % LOOK_AHEAD];
        if let Some(coming) = writes.get(turn + LOOK_AHEAD) {
            hashes[turn % LOOK_AHEAD] = prepare(coming, &shards);
        }
        if !counts(write) {
            report(write, None);
            continue;
        }
        let shard = &mut *shards[shard_of(key)];
        shard.clear_if_full();
        let Entry { block, latest } = entry(&mut shard.blocks, key);
        if *latest != Some(write.before) {
            catch_up(block, write.before, &mut shard.states);
        }
        *latest = Some(write.after);
        block.latest_state = after;
        let repeated = shard.states.add(after);
        let is_own = write.class != StoreClass::KernelCopy;
        let is_new = |granule, mask| !shard.states.add(state_of_mask(key, granule, mask));
        let is_unmasked = is_own
            && is_hardened
            && !write.attempt.is_fresh(Cover::of(write.block), write.after, is_new);
        let ticket = Ticket { address: write.block, shared_address: None, number: 0 };
        if is_own && repeated {
            block.count_repeat(ticket);
        }
        sampler.offer(ticket, is_own, repeated);
        report(write, Some(Outcome { repeated, is_unmasked }));
    }
}

/// Stores that are not judged may have changed the block.
#[inline(never)]
fn catch_up(block: &mut Block, contents: Contents, states: &mut States) {
    let state = state_of(contents, block.key);
    if core::mem::replace(&mut block.latest_state, state) != state {
        states.add(state);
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
