//! The states that 16-byte blocks have had around judged stores, and the masks of those stores, as 64-bit hashes.
//!
//! A block of shared memory has one ciphertext for all who map it, and so one history.

mod private;
mod samples;
mod shared;
mod states;

use cfx_journal::Id;
use cfx_journal::records::{self, StoreClass};

pub use self::private::{after_fork, replay};
use self::samples::Sampler;
pub use self::shared::SharedShards;
use super::freshness::{Attempt, Cover};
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
    stores_announced: u32,
    record: Id,
}

#[derive(Clone, Copy)]
pub struct Ticket {
    address: u64,
    shared_address: Option<u64>,
    number: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Outcome {
    pub repeated: bool,
    pub is_unmasked: bool,
}

impl Outcome {
    /// Joins the outcomes of one store in two blocks.
    #[inline]
    pub fn add(&mut self, other: Self) {
        self.repeated |= other.repeated;
        self.is_unmasked |= other.is_unmasked;
    }
}

/// Notes a block's state before a store. `None` if the block is not readable.
pub fn before(address: u64) -> Option<Ticket> {
    let ticket = Ticket { address, shared_address: shadow::shared_address(address), number: 0 };
    ticket.in_shard(|shard, key| {
        let state = state_of(contents(address)?, key);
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

/// Notes its state after the store. `None` if the block is gone.
pub fn after(ticket: Ticket, class: StoreClass, attempt: &Attempt) -> Option<Outcome> {
    let counts = class != StoreClass::KernelCopy;
    ticket.in_shard(|shard, key| {
        shard.clear_if_full();
        let contents = contents(ticket.address)?;
        let is_new = |granule, mask| !shard.add_state(state_of_mask(key, granule, mask));
        let is_unmasked = counts
            && process().is_hardened
            && !attempt.is_fresh(Cover::of(ticket.address), contents, is_new);
        // After another thread's store, the state cannot be put down to this one.
        if shard.block(key).stores_announced != ticket.number {
            return Some(Outcome { repeated: false, is_unmasked });
        }
        let repeated = enter(shard, key, state_of(contents, key));
        if counts && repeated {
            shard.block(key).count_repeat(ticket);
        }
        Sampler::for_writes(1).offer(ticket, counts, repeated);
        Some(Outcome { repeated, is_unmasked })
    })
}

/// Returns whether the block has had this state before.
fn enter(shard: &mut dyn Shard, key: u64, state: u64) -> bool {
    shard.block(key).latest_state = state;
    shard.add_state(state)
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
    #[inline(always)]
    fn count_repeat(&mut self, ticket: Ticket) {
        if self.record == 0 {
            self.record = new_record(ticket.address, ticket.shared_address);
        }
        // Only the holder of the shard's lock changes the record.
        if let Some(record) = process().journal.get::<records::Block>(self.record) {
            record.repeating.set(record.repeating.get() + 1);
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

fn contents(address: u64) -> Option<Contents> {
    let mut bytes = [0; _];
    platform::read_bytes(address, &mut bytes).then_some(bytes)
}

/// A mask is kept among the states, where its hash meets theirs only by chance.
#[inline]
fn state_of_mask(key: u64, granule: usize, mask: u64) -> u64 {
    mix(mix(!key ^ mask) ^ granule as u64)
}

#[inline]
fn state_of(bytes: Contents, key: u64) -> u64 {
    let contents = u128::from_le_bytes(bytes);
    mix(mix(key ^ contents as u64) ^ (contents >> 64) as u64)
}
