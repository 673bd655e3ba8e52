//! The states that 16-byte blocks have had around judged stores, as 64-bit hashes.

use cfx_journal::records;
use cfx_taint::ones;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use spin::mutex::SpinMutexGuard;

use crate::platform::{self, Mutex, linux, recover_after_fork};
use crate::process::process;

pub const BLOCK: u64 = 16;

const SHARD_COUNT: usize = 16;

/// A shard that reaches this many states forgets them all, which bounds memory. A leak returns to the
/// same few states, so it shows again at once.
const STATES_PER_SHARD: usize = 220_000;

static SHARDS: [Mutex<Shard>; SHARD_COUNT] =
    [const { Mutex::new(Shard { blocks: HashTable::new(), states: HashTable::new() }) };
        SHARD_COUNT];

#[derive(Default)]
struct Shard {
    blocks: HashTable<Block>,
    /// Hashes of a block's address and contents.
    states: HashTable<u64>,
}

#[derive(Default)]
struct Block {
    address: u64,
    latest_state: u64,
    state_count: u32,
    stores_announced: u32,
    /// The chances that the block has had to repeat, until it has a `record` to keep them.
    chances: u64,
    record: Option<&'static records::Block>,
    writer: Writer,
    /// The thread that wrote before `writer`'s did.
    other_thread: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Writer {
    pub thread: u32,
    pub bytes: u16,
}

pub struct Ticket {
    number: u32,
    /// Whether two threads are taking turns at different bytes of one granule.
    pub shares_granule: bool,
}

pub struct Outcome {
    pub repeated: bool,
    /// The earlier states, each of which a fresh 32-bit mask could have reproduced.
    pub chances: u64,
}

/// Notes a block's state before a store. `None` if the block is not readable.
pub fn before(address: u64, writer: Writer) -> Option<Ticket> {
    let (mut shard, key) = shard_of(address);
    let state = state(address, key)?;
    let Shard { blocks, states } = &mut *shard;
    if states.len() >= STATES_PER_SHARD {
        blocks.clear();
        states.clear();
    }
    let entry = blocks.entry(key, |block| block.address == address, |block| mix(block.address));
    let block = entry.or_insert_with(|| Block { address, ..Block::default() }).into_mut();
    if state != block.latest_state {
        block.enter(state, states);
    }
    block.stores_announced = block.stores_announced.wrapping_add(1);
    Some(Ticket { number: block.stores_announced, shares_granule: block.hand_to(writer) })
}

/// Notes its state after the store. `None` if another thread's store came between, so that the state
/// cannot be put down to this one.
pub fn after(address: u64, ticket: Ticket, is_ordinary: bool, may_repeat: bool) -> Option<Outcome> {
    let (mut shard, key) = shard_of(address);
    let Shard { blocks, states } = &mut *shard;
    let block = blocks.find_mut(key, |block| block.address == address)?;
    if block.stores_announced != ticket.number {
        return None;
    }
    let chances = if is_ordinary && may_repeat { block.state_count.into() } else { 0 };
    let repeated = block.enter(state(address, key)?, states);
    if is_ordinary {
        block.tally(repeated, chances);
    }
    Some(Outcome { repeated, chances })
}

/// The child's pages are copies, with ciphertexts of their own.
pub fn after_fork() {
    for shard in &SHARDS {
        recover_after_fork(shard);
        *shard.lock() = Shard::default();
    }
}

impl Block {
    /// Returns whether the block has had this state before.
    fn enter(&mut self, state: u64, states: &mut HashTable<u64>) -> bool {
        self.latest_state = state;
        let Entry::Vacant(entry) = states.entry(state, |&known| known == state, |&known| known)
        else {
            return true;
        };
        entry.insert(state);
        self.state_count += 1;
        false
    }

    fn tally(&mut self, repeated: bool, chances: u64) {
        self.chances += chances;
        if repeated && self.record.is_none() {
            let record = process().append::<records::Block>(&[]).fields;
            record.pid.set(linux::pid());
            record.address.set(self.address);
            self.record = Some(record);
        }
        if let Some(record) = self.record {
            record.chances.set(self.chances);
            record.repeating.set(record.repeating.get() + u64::from(repeated));
        }
    }

    /// Returns whether the block goes back to a thread that writes beside the last one's bytes.
    fn hand_to(&mut self, writer: Writer) -> bool {
        let last = core::mem::replace(&mut self.writer, writer);
        if writer.thread == last.thread {
            return false;
        }
        let granule = process().granule as u32;
        let holds_both = |start: u32| {
            let bytes = (ones(granule) << start) as u16;
            bytes & writer.bytes != 0 && bytes & last.bytes != 0
        };
        core::mem::replace(&mut self.other_thread, last.thread) == writer.thread
            && writer.bytes & last.bytes == 0
            && (0..BLOCK as u32).step_by(granule as usize).any(holds_both)
    }
}

/// The shard, and the block's hash. The tables look at other bits of it than the choice of shard does.
fn shard_of(address: u64) -> (SpinMutexGuard<'static, Shard>, u64) {
    let key = mix(address);
    (SHARDS[(key >> 32) as usize % SHARD_COUNT].lock(), key)
}

fn state(address: u64, key: u64) -> Option<u64> {
    let mut bytes = [0; BLOCK as usize];
    platform::read_bytes(address, &mut bytes).then(|| {
        let contents = u128::from_le_bytes(bytes);
        mix(mix(key ^ contents as u64) ^ (contents >> 64) as u64)
    })
}

/// SplitMix64's finalizer: a bijection in which every bit depends on every bit.
fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
