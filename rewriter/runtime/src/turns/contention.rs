//! Decides when a thread gets a domain of its own, and when it goes back to the common one. Only speed depends
//! on this. Times are in nanoseconds.

use super::waiting::{clock, own_processor_time};

/// What a fault and a change of keys cost, and a single step. In a virtual machine that leaves the guest.
const FAULT: u64 = 10_000;
const STEP: u64 = 15_000;

/// A handshake that takes longer has waited for the scheduler, and would have without it.
const LONGEST_HANDSHAKE: u64 = 400_000;

/// A thread may lose this part of its processor time to handshakes, and beyond that [`ALLOWANCE`] in a burst.
const TOLERATED_PART: u64 = 16;
const ALLOWANCE: u64 = 5_000_000;

/// The same for waiting in line, as a part of all time.
const WAITING_PART: u64 = 5;
const WAITING_ALLOWANCE: u64 = 500_000;

/// For how long a thread that fights stays in the common domain. That grows if it fights again soon after.
const SHORTEST_STAY: u64 = 10_000_000;
const LONGEST_STAY: u64 = 2_560_000_000;
const STAY_GROWTH: u64 = 4;
const SOON: u64 = 500_000_000;

#[derive(Default)]
pub struct Contention {
    handshakes: Losses,
    waits: Losses,
    stay: Stay,
}

/// A time in the common domain.
#[derive(Clone, Copy, Default)]
pub struct Stay {
    pub length: u64,
    pub end: u64,
}

impl Stay {
    pub fn next(self, now: u64) -> Self {
        let goes_on = now < self.end + SOON + self.length;
        let length = if goes_on {
            (STAY_GROWTH * self.length).clamp(SHORTEST_STAY, LONGEST_STAY)
        } else {
            SHORTEST_STAY
        };
        Self { length, end: now + length }
    }
}

/// Time that was lost beyond the tolerated part.
#[derive(Default)]
struct Losses {
    excess: u64,
    tolerated: u64,
}

impl Losses {
    /// `tolerated` is all that could have been lost so far without any excess.
    fn add(&mut self, loss: u64, tolerated: u64) -> u64 {
        let forgiven = tolerated.saturating_sub(core::mem::replace(&mut self.tolerated, tolerated));
        self.excess = self.excess.saturating_sub(forgiven) + loss;
        self.excess
    }
}

impl Contention {
    /// After a step that the others have waited for.
    pub fn after_step(&mut self) {
        self.handshakes.excess += STEP;
    }

    /// For one that began at `start`. Returns whether the thread is fighting over pages, and had better take turns.
    pub fn after_handshake(&mut self, start: u64) -> bool {
        let now = clock();
        let loss = FAULT + now.saturating_sub(start).min(LONGEST_HANDSHAKE);
        let excess = self.handshakes.add(loss, own_processor_time() / TOLERATED_PART);
        if excess > ALLOWANCE && now >= self.stay.end {
            self.stay = self.stay.next(now);
        }
        now < self.stay.end
    }

    /// Returns whether the thread had better look for another domain.
    pub fn after_waiting(&mut self, waited: u64) -> bool {
        if waited == 0 {
            return false;
        }
        let now = clock();
        let is_due =
            self.waits.add(waited, now / WAITING_PART) > WAITING_ALLOWANCE && now >= self.stay.end;
        if is_due {
            (self.waits.excess, self.handshakes.excess) = (0, 0);
        }
        is_due
    }
}
