//! Decides whether a store made a 16-byte block repeat.
//!
//! A store is announced just before it executes. It is judged at the thread's next call into the client,
//! which comes before any other store or system call.

use alloc::vec::Vec;

use cfx_abi::layout::SHADOW_BASE;
use cfx_journal::records::{Site, StoreClass};
use cfx_taint::{Store, ones};

use super::history::{self, BLOCK, Ticket};
use super::remasking::Remasking;
use super::split::Splits;
use crate::platform;
use crate::process::process;

/// A store that writes this many bytes of a block gets no allowance: 64 fresh bits do not repeat.
const WIDE_BYTES: u32 = 8;

#[derive(Default)]
pub struct Judge {
    announced: Option<(&'static Site, StoreClass)>,
    blocks: Vec<Written>,
    pub remasking: Remasking,
}

struct Written {
    block: u64,
    bytes: u16,
    ticket: Ticket,
}

impl Judge {
    /// Announces a write of the next instruction, for the blocks in which it writes or splits a secret.
    pub fn expect(
        &mut self,
        site: &'static Site,
        class: StoreClass,
        store: &Store,
        splits: Splits,
    ) {
        self.announced = Some((site, class));
        let mut done = 0;
        while done < store.len {
            let address = store.address.wrapping_add(done.into());
            let offset = (address % BLOCK) as u32;
            let len = (BLOCK as u32 - offset).min(store.len - done);
            if store.taint >> done & ones(len) != 0
                || splits.at_start && done == 0
                || splits.at_end && done + len == store.len
            {
                self.expect_in(address & !(BLOCK - 1), (ones(len) << offset) as u16);
            }
            done += len;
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
    }

    /// Judges the announced store, if there is one.
    #[inline]
    pub fn conclude(&mut self) {
        if let Some((site, class)) = self.announced.take() {
            self.conclude_store(site, class);
        }
    }

    fn conclude_store(&mut self, site: &Site, class: StoreClass) {
        let is_ordinary = class == StoreClass::Ordinary;
        let (mut repeated, mut chances) = (false, 0);
        for Written { block, bytes, ticket } in self.blocks.drain(..) {
            let may_repeat = bytes.count_ones() < WIDE_BYTES && may_be_masked(block, bytes);
            if let Some(outcome) = history::after(ticket, is_ordinary, may_repeat) {
                repeated |= outcome.repeated;
                chances += outcome.chances;
            }
        }
        site.judged[class as usize].add(1);
        if repeated {
            site.repeating[class as usize].add(1);
        }
        if chances > 0 {
            site.chances.add(chances);
        }
    }
}

/// Chance excuses only a store that drew a mask. An original program may be masking by itself.
fn may_be_masked(block: u64, bytes: u16) -> bool {
    let mut masks = [0; BLOCK as usize];
    !process().is_hardened
        || platform::read_bytes(block.wrapping_add(SHADOW_BASE), &mut masks)
            && masks.iter().enumerate().any(|(offset, mask)| bytes >> offset & 1 != 0 && *mask != 0)
}
