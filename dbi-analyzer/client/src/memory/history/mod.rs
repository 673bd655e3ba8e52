//! The states that 16-byte blocks have had around judged stores, as 64-bit hashes.
//!
//! A block of shared memory has one ciphertext for all who map it, and so one history.

mod private;
mod samples;
mod shared;
mod states;

use cfx_journal::{Id, records};

pub use self::private::{after_fork, replay};
use self::samples::Sampler;
pub use self::shared::SharedShards;
use super::shadow;
use crate::commons::mix;
use crate::platform::{self, linux};
use crate::process::process;

pub const BLOCK: u64 = 16;

pub type Contents = [u8; BLOCK as usize];

/// The bytes whose blocks are kept together.
const GROUP: u64 = 16 * BLOCK;

const SHARD_COUNT: usize = 16;

/// Some of the blocks, with their states. A shard that fills up forgets them all, which bounds memory.
/// A leak returns to the same few states, so it shows again at once.
trait Shard {
    fn clear_if_full(&mut self);

    /// The block with this key, which is added if it is new.
    fn block(&mut self, key: u64) -> &mut Block;

    /// Returns whether the state was known.
    fn add_state(&mut self, state: u64) -> bool;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Block {
    /// The hash of its address.
    key: u64,
    latest_state: u64,
    state_count: u32,
    stores_announced: u32,
    /// The chances that the block has had to repeat, until it has a `record` to keep them.
    chances: u64,
    record: Id,
}

#[derive(Clone, Copy)]
pub struct Ticket {
    address: u64,
    shared_address: Option<u64>,
    number: u32,
}

pub struct Outcome {
    pub repeated: bool,
    /// The earlier states, each of which a fresh 32-bit mask could have reproduced.
    pub chances: u64,
}

/// Notes a block's state before a store. `None` if the block is not readable.
pub fn before(address: u64) -> Option<Ticket> {
    let ticket = Ticket { address, shared_address: shadow::shared_address(address), number: 0 };
    ticket.in_shard(|shard, key| {
        let state = state(address, key)?;
        shard.clear_if_full();
        let block = shard.block(key);
        block.stores_announced = block.stores_announced.wrapping_add(1);
        let number = block.stores_announced;
        if state != block.latest_state {
            enter(shard, key, state);
        }
        Some(Ticket { number, ..ticket })
    })
}

/// Notes its state after the store. `None` if another thread's store came between, so that the state
/// cannot be put down to this one.
pub fn after(ticket: Ticket, is_ordinary: bool, may_repeat: bool) -> Option<Outcome> {
    ticket.in_shard(|shard, key| {
        shard.clear_if_full();
        let block = shard.block(key);
        if block.stores_announced != ticket.number {
            return None;
        }
        let chances = if is_ordinary && may_repeat { block.state_count.into() } else { 0 };
        let repeated = enter(shard, key, state(ticket.address, key)?);
        if is_ordinary && (repeated || chances > 0) {
            shard.block(key).tally(ticket, repeated, chances);
        }
        Sampler::for_writes(1).offer(ticket, is_ordinary, repeated);
        Some(Outcome { repeated, chances })
    })
}

/// Returns whether the block has had this state before.
fn enter(shard: &mut dyn Shard, key: u64, state: u64) -> bool {
    let is_known = shard.add_state(state);
    shard.block(key).enter(state, is_known);
    is_known
}

impl Ticket {
    /// Runs `work` with the block's shard locked, and its key.
    #[inline]
    fn in_shard<T>(self, work: impl FnOnce(&mut dyn Shard, u64) -> T) -> T {
        let address = self.shared_address.unwrap_or(self.address);
        let (key, number) = (key_of(address), shard_of(key_of(address)));
        match self.shared_address {
            Some(_) => process().commons.history.with(number, |shard| work(shard, key)),
            None => work(&mut *private::SHARDS[number].lock(), key),
        }
    }
}

/// Neighbouring blocks get neighbouring slots, so a pass over much memory mostly hits the cache.
#[inline]
fn key_of(address: u64) -> u64 {
    mix(address | (GROUP - 1)) ^ (address % GROUP / BLOCK * (1 << 57 | 1))
}

/// The tables look at other bits of the key.
#[inline]
fn shard_of(key: u64) -> usize {
    (key >> 32) as usize % SHARD_COUNT
}

impl Block {
    #[inline]
    fn enter(&mut self, state: u64, is_known: bool) {
        self.latest_state = state;
        self.state_count = self.state_count.saturating_add((!is_known).into());
    }

    #[inline(always)]
    fn tally(&mut self, ticket: Ticket, repeated: bool, chances: u64) {
        self.chances = self.chances.saturating_add(chances);
        if self.record == 0 {
            if !repeated {
                return;
            }
            self.record = new_record(ticket.address, ticket.shared_address);
        }
        // Only the holder of the shard's lock changes the record.
        if let Some(record) = process().journal.get::<records::Block>(self.record) {
            record.chances.set(self.chances);
            record.repeating.set(record.repeating.get() + u64::from(repeated));
        }
    }
}

#[cold]
fn new_record(address: u64, shared_address: Option<u64>) -> Id {
    let record = process().append::<records::Block>(&[]);
    record.pid.set(if shared_address.is_some() { 0 } else { linux::pid() });
    record.address.set(shared_address.unwrap_or(address));
    record.id
}

fn state(address: u64, key: u64) -> Option<u64> {
    let mut bytes = [0; BLOCK as usize];
    platform::read_bytes(address, &mut bytes).then(|| state_of(bytes, key))
}

#[inline]
fn state_of(bytes: Contents, key: u64) -> u64 {
    let contents = u128::from_le_bytes(bytes);
    mix(mix(key ^ contents as u64) ^ (contents >> 64) as u64)
}
