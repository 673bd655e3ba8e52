//! Decides whether a store made a 16-byte block repeat.
//!
//! A store is announced just before it executes. It is judged at the thread's next call into the client,
//! which comes before any other store or system call, or else noted then in the thread's [`Queue`].

use alloc::vec::Vec;
use core::arch::x86_64::{_mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8, _mm_setzero_si128};

use cfx_abi::layout::SHADOW_BASE;
use cfx_journal::records::StoreClass;
use cfx_taint::{Store, ones};

use super::history::{self, BLOCK, Contents, Ticket};
use super::queue::{Queue, Writer};
use super::remasking::Remasking;
use super::shadow;
use super::split::Splits;
use crate::platform;
use crate::process::process;

/// A store that writes this many bytes of a block gets no allowance: 64 fresh bits do not repeat.
pub const WIDE_BYTES: u32 = 8;

#[derive(Default)]
pub struct Judge {
    announced: Option<Writer>,
    blocks: Vec<Written>,
    pub queue: Queue,
    pub remasking: Remasking,
}

struct Written {
    block: u64,
    bytes: u16,
    ticket: Ticket,
}

impl Judge {
    /// Announces a write of the next instruction, for the blocks in which it writes or splits a secret.
    /// `is_whole` says that the instruction writes nothing else.
    pub fn expect(&mut self, writer: Writer, store: &Store, splits: Splits, is_whole: bool) {
        let is_queued = is_whole && self.queue.is_open() && !is_shared(store);
        if !is_queued || self.queue.is_full() {
            self.queue.flush();
        }
        if !is_queued {
            self.announced = Some(writer);
        }
        let mut done = 0;
        while done < store.len {
            let address = store.address.wrapping_add(done.into());
            let offset = (address % BLOCK) as u32;
            let len = (BLOCK as u32 - offset).min(store.len - done);
            if store.taint >> done & ones(len) != 0
                || splits.at_start && done == 0
                || splits.at_end && done + len == store.len
            {
                let (block, bytes) = (address & !(BLOCK - 1), (ones(len) << offset) as u16);
                match is_queued {
                    true => self.queue.announce(writer, block, bytes),
                    false => self.expect_in(block, bytes),
                }
            }
            done += len;
        }
    }

    /// Before any store. Another process that sees it may end this one at once.
    #[inline]
    pub fn mind_onlookers(&mut self, store: &Store) {
        if !self.queue.is_empty() && is_shared(store) {
            self.queue.flush();
        }
    }

    fn expect_in(&mut self, block: u64, bytes: u16) {
        // An instruction that writes in pieces comes back only to the last block or two.
        if let Some(same) = self.blocks.iter_mut().rev().take(2).find(|it| it.block == block) {
            same.bytes |= bytes;
        } else if let Some(ticket) = history::before(block) {
            self.blocks.push(Written { block, bytes, ticket });
        }
    }

    /// The announced store faulted.
    pub fn cancel(&mut self) {
        self.announced = None;
        self.blocks.clear();
        self.queue.cancel();
    }

    /// Whether a store is announced that is not in the queue.
    pub fn is_waiting(&self) -> bool {
        self.announced.is_some()
    }

    /// Judges the announced store, if there is one.
    #[inline]
    pub fn conclude(&mut self) {
        self.queue.conclude();
        if let Some(writer) = self.announced.take() {
            self.conclude_store(writer);
        }
    }

    fn conclude_store(&mut self, Writer { site, class, context }: Writer) {
        let is_ordinary = class == StoreClass::Ordinary;
        let (mut repeated, mut chances) = (false, 0);
        for Written { block, bytes, ticket } in self.blocks.drain(..) {
            let may_repeat = may_repeat(block, bytes);
            if let Some(outcome) = history::after(ticket, is_ordinary, may_repeat) {
                repeated |= outcome.repeated;
                chances += outcome.chances;
            }
        }
        site.judged[class as usize].add(1);
        if repeated {
            site.repeating[class as usize].add(1);
            if is_ordinary {
                self.queue.tallies.repeats(site, context).add(1);
            }
        }
        if chances > 0 {
            site.chances.add(chances);
        }
    }
}

fn is_shared(store: &Store) -> bool {
    let ends = [store.address, store.address.wrapping_add(u64::from(store.len) - 1)];
    ends.into_iter().any(|end| shadow::shared_address(end).is_some())
}

/// Chance excuses only a narrow store that drew a mask. An original program may be masking by itself.
fn may_repeat(block: u64, bytes: u16) -> bool {
    bytes.count_ones() < WIDE_BYTES && (!process().is_hardened || is_masked(bytes, masks_of(block)))
}

/// Whether any of these bytes of a block has a mask.
#[inline]
pub fn is_masked(bytes: u16, masks: Contents) -> bool {
    // SAFETY: every x86-64 processor has SSE2, and a block is as long as a vector.
    let zeros = unsafe {
        let masks = _mm_loadu_si128(masks.as_ptr().cast());
        _mm_movemask_epi8(_mm_cmpeq_epi8(masks, _mm_setzero_si128()))
    };
    bytes & !(zeros as u16) != 0
}

/// Zeros if they cannot be read.
pub fn masks_of(block: u64) -> Contents {
    let mut masks = [0; _];
    let is_read = platform::read_bytes(block.wrapping_add(SHADOW_BASE), &mut masks);
    if is_read { masks } else { [0; _] }
}
