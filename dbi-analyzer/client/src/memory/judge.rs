//! Decides whether a store made a 16-byte block repeat, and whether it had a fresh mask.
//!
//! A store is announced just before it executes. It is judged at the thread's next call into the client,
//! which comes before any other store or system call, or else noted then in the thread's [`Queue`].

use alloc::vec::Vec;

use cfx_taint::{Store, ones};

use super::freshness::{Attempt, Cover, whole_granules};
use super::history::{self, BLOCK, Outcome, Ticket};
use super::queue::{Queue, Writer};
use super::shadow;
use crate::process::process;

#[derive(Default)]
pub struct Judge {
    announced: Option<Writer>,
    blocks: Vec<Written>,
    pub queue: Queue,
    /// Where the kernel's latest signal frame starts. Below it, the signal stack is the runtime's own.
    pub signal_frame: u64,
}

struct Written {
    block: u64,
    attempt: Attempt,
    ticket: Ticket,
}

impl Judge {
    /// Announces a write of the next instruction, for the blocks in which it is to be judged. The taint of
    /// memory is still that from before. `is_whole` says that the instruction writes nothing else.
    /// A spill has been XORed with the bytes at `unused_mask`.
    pub fn expect(
        &mut self,
        writer: impl Fn() -> Writer,
        store: &Store,
        is_whole: bool,
        unused_mask: Option<u64>,
    ) {
        let is_queued = is_whole && self.queue.is_open() && !is_shared(store);
        if is_queued && self.queue.is_full() {
            self.queue.flush();
        }
        let mut done = 0;
        while done < store.len {
            let address = store.address.wrapping_add(done.into());
            let (block, offset) = (address & !(BLOCK - 1), (address % BLOCK) as u32);
            let len = (BLOCK as u32 - offset).min(store.len - done);
            let stored = (ones(len) << offset) as u16;
            let before = taint_before(block);
            let after = before & !stored | (store.taint >> done << offset) as u16 & stored;
            let mask = unused_mask.map(|start| start + u64::from(done));
            done += len;
            match to_judge(block, stored, [before, after], mask) {
                Some(attempt) if is_queued => self.queue.announce(writer(), block, attempt),
                Some(attempt) => {
                    self.queue.flush();
                    self.announced = Some(writer());
                    self.expect_in(block, attempt);
                }
                None => {}
            }
        }
    }

    /// Before any store. Another process that sees it may end this one at once.
    #[inline]
    pub fn mind_onlookers(&mut self, store: &Store) {
        if !self.queue.is_empty() && is_shared(store) {
            self.queue.flush();
        }
    }

    fn expect_in(&mut self, block: u64, attempt: Attempt) {
        // An instruction that writes in pieces comes back only to the last block or two. The first piece
        // has seen the marks of both granules.
        if let Some(same) = self.blocks.iter_mut().rev().take(2).find(|it| it.block == block) {
            same.attempt.touched |= attempt.touched;
            same.attempt.secret |= attempt.secret;
        } else if let Some(ticket) = history::before(block) {
            self.blocks.push(Written { block, attempt, ticket });
        }
    }

    /// The announced store faulted.
    pub fn cancel(&mut self) {
        self.announced = None;
        self.blocks.drain(..).for_each(|written| written.attempt.withdraw(written.block));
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

    fn conclude_store(&mut self, writer: Writer) {
        let mut outcome = Outcome::default();
        for Written { attempt, ticket, .. } in self.blocks.drain(..) {
            outcome.add(history::after(ticket, writer.class, &attempt).unwrap_or_default());
        }
        writer.count(outcome, &mut self.queue.tallies);
    }
}

fn taint_before(block: u64) -> u16 {
    let is_mask = process().is_hardened && super::freshness::is_bookkeeping(block);
    if is_mask { 0 } else { shadow::read(block, BLOCK as u32) as u16 }
}

/// An original program's store is judged if it leaves a secret in a granule that it touches.
fn to_judge(
    block: u64,
    stored: u16,
    taint @ [_, after]: [u16; 2],
    mask: Option<u64>,
) -> Option<Attempt> {
    if !process().is_hardened {
        return (whole_granules(stored) & after != 0).then(Attempt::default);
    }
    Some(Attempt::new(block, stored, taint, mask))
        .filter(|attempt| attempt.counts(Cover::of(block)))
}

fn is_shared(store: &Store) -> bool {
    let ends = [store.address, store.address.wrapping_add(u64::from(store.len) - 1)];
    ends.into_iter().any(|end| shadow::shared_address(end).is_some())
}
