//! The turn of one domain: a ticket lock, which processes may share.
//!
//! For a system call the holder *lends* it, which costs nothing if nobody waits. The next in line takes a turn
//! that is lent, and otherwise sends the holder a *tick* after a while. So there is no timer unless some thread
//! cannot be sent a signal.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use linux_raw_sys::errno::ESRCH;

use super::waiting::{clock, sleep, spin_until, wake};
use crate::linux::Errno;
use crate::signals;

// The low bits of `Queue::state`. The others are the holder's ticket.
/// Its owner, if it has one yet, has not noticed that its turn has come.
const OFFERED: u32 = 0;
const RUNNING: u32 = 1;
const LENT: u32 = 2;
/// A tick is being sent. The holder starts no call meanwhile, which the tick would interrupt.
const TICKING: u32 = 3;
const ASKED: u32 = 4;
const PHASE: u32 = 7;
const NEXT: u32 = PHASE + 1;

/// Why a thread lines up, which says how soon it asks for the turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    AfterCall,
    /// It has had its share.
    AfterTick,
    /// It waits for the holder to do something, and expects the turn back soon.
    AfterPause,
}

// In nanoseconds.
const SHORT_WAIT: u64 = 100_000;
const LONG_WAIT: u64 = 1_000_000;
/// The wait of all but the next in line, in case that was killed. It is also the longest.
const FAR_BACK: u64 = 100_000_000;
/// For how long another process may hold the turn without running at all: it is dead or stopped.
const LONGEST_STALL: u64 = 1_000_000_000;

/// More than can wait at once.
const PLACES: usize = 1 << 15;

/// All zeros at first.
#[repr(C)]
pub struct Queue {
    state: AtomicU32,
    next_ticket: AtomicU32,
    /// Some members may be unable to signal each other, so each has a timer.
    pub needs_timers: AtomicBool,
    /// Their IDs mean nothing to each other.
    pub spans_namespaces: AtomicBool,
    /// Tells the processes that share it from all others, once it is not zero.
    pub family: AtomicU64,
    places: [Place; PLACES],
}

#[repr(C)]
struct Place {
    /// The process and the thread that last had a ticket for this place.
    owner: AtomicU64,
    ticket: AtomicU32,
    /// Changes when the owner is to look at the state again. It is odd while the owner may be asleep.
    bell: AtomicU32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket(u32);

/// What a waiter has seen of one holder.
#[derive(Default)]
pub struct Watch {
    ticket: u32,
    waited: u64,
    /// The processor time of the holder's process, and for how long it has not changed.
    used: Option<[u64; 2]>,
    stalled: u64,
}

impl Queue {
    /// Whether its holder may be running translated code.
    pub fn is_running(&self) -> bool {
        !matches!(self.state.load(SeqCst) & PHASE, OFFERED | LENT)
    }

    /// Whether this ticket has the turn, lent or not.
    pub fn is_at(&self, ticket: Ticket) -> bool {
        self.state.load(SeqCst) & !PHASE == ticket.0
    }

    pub fn is_asked_for(&self, ticket: Ticket) -> bool {
        self.state.load(SeqCst) != ticket.0 | RUNNING
    }

    pub fn has_waiters(&self, ticket: Ticket) -> bool {
        self.next_ticket.load(SeqCst).wrapping_sub(NEXT) != ticket.0
    }

    /// Fails if the turn has been asked for.
    pub fn lend(&self, ticket: Ticket) -> bool {
        self.change(ticket.0 | RUNNING, ticket.0 | LENT)
    }

    /// Fails if another has taken it.
    pub fn take_back(&self, ticket: Ticket) -> bool {
        self.change(ticket.0 | LENT, ticket.0 | RUNNING)
    }

    pub fn give_up(&self, Ticket(ticket): Ticket) {
        let mut waited = 0;
        loop {
            let state = self.state.load(SeqCst);
            if state == ticket | TICKING && waited < LONGEST_STALL {
                if !spin_until(|| self.state.load(SeqCst) != state) {
                    sleep(&self.state, state, SHORT_WAIT);
                    waited += SHORT_WAIT;
                }
            } else if state & !PHASE != ticket || self.advance(state) {
                if state & PHASE != RUNNING {
                    // Entering the kernel lets a tick arrive that was on its way.
                    // SAFETY: touches no memory.
                    let _ = unsafe { syscall!(__NR_getppid) };
                }
                return;
            }
        }
    }

    /// Returns with the turn, and says for how many nanoseconds it waited. `identity` is the caller's process
    /// and thread.
    pub fn line_up(&self, identity: u64, patience: Patience) -> (Ticket, u64) {
        let mut waited = 0;
        loop {
            let ticket = self.next_ticket.fetch_add(NEXT, SeqCst);
            self.place(ticket).owner.store(identity, SeqCst);
            self.place(ticket).ticket.store(ticket, SeqCst);
            if self.wait(identity, ticket, patience, &mut waited) {
                return (Ticket(ticket), waited);
            }
        }
    }

    /// Returns false if the ticket was passed over, because this process was stopped.
    fn wait(&self, identity: u64, ticket: u32, patience: Patience, waited: &mut u64) -> bool {
        let bell = &self.place(ticket).bell;
        let (mut watch, mut may_spin) = (Watch::default(), patience == Patience::AfterPause);
        let first_wait = if patience == Patience::AfterCall { SHORT_WAIT } else { LONG_WAIT };
        loop {
            let (rung, state) = (bell.load(SeqCst), self.state.load(SeqCst));
            let ahead = ticket.wrapping_sub(state & !PHASE).cast_signed() / NEXT.cast_signed();
            match ahead {
                ..0 => return false,
                0 if self.change(ticket | OFFERED, ticket | RUNNING) => return true,
                0 => continue,
                // One that has had its share waits out the holder's short calls.
                1 if state & PHASE == LENT && patience != Patience::AfterTick => {
                    self.advance(state);
                    continue;
                }
                1 if may_spin => {
                    let start = clock();
                    may_spin = spin_until(|| self.state.load(SeqCst) & !PHASE != state & !PHASE);
                    *waited += clock().saturating_sub(start);
                    continue;
                }
                _ => {}
            }
            if watch.ticket != state & !PHASE {
                watch = Watch { ticket: state & !PHASE, ..Watch::default() };
            }
            if bell.compare_exchange(rung, rung | 1, SeqCst, SeqCst).is_err() {
                continue;
            }
            // A holder that does not answer is asked less and less often.
            let pause =
                if ahead == 1 { (first_wait + watch.waited / 8).min(FAR_BACK) } else { FAR_BACK };
            let start = clock();
            let has_run_out = sleep(bell, rung | 1, pause);
            *waited += clock().saturating_sub(start);
            if has_run_out {
                watch.waited += pause;
                // Those far back leave it to the next in line, unless that does nothing.
                if ahead == 1 || watch.waited > FAR_BACK {
                    self.urge(identity, &mut watch, pause);
                }
            }
        }
    }

    /// Sends the holder a tick, if it is running. One that has ended loses the turn.
    pub fn ask(&self) {
        let state = self.state.load(SeqCst);
        if self.tick(state) {
            self.advance(state & !PHASE | ASKED);
        }
    }

    fn owner(&self, ticket: u32) -> Option<u64> {
        let place = self.place(ticket);
        (place.ticket.load(SeqCst) == ticket).then(|| place.owner.load(SeqCst))
    }

    fn reachable_owner(&self, ticket: u32) -> Option<u64> {
        self.owner(ticket).filter(|_| !self.spans_namespaces.load(SeqCst))
    }

    /// Returns whether the holder turned out to be gone.
    fn tick(&self, state: u32) -> bool {
        let ticket = state & !PHASE;
        if !matches!(state & PHASE, RUNNING | ASKED) || !self.change(state, ticket | TICKING) {
            return false;
        }
        let answer = self.reachable_owner(ticket).map(signals::send_tick);
        self.change(ticket | TICKING, ticket | ASKED);
        answer == Some(Err(Errno(ESRCH)))
    }

    fn urge(&self, identity: u64, watch: &mut Watch, pause: u64) {
        let (state, ticket) = (self.state.load(SeqCst), watch.ticket);
        if state & !PHASE != ticket {
            return;
        }
        let is_gone = state & PHASE == LENT || self.tick(state);
        // Whoever was sending a tick has been killed or stopped.
        if state & PHASE == TICKING && watch.waited > LONGEST_STALL {
            self.change(state, ticket | ASKED);
        }
        // The threads of one process stop and die together.
        if self.owner(ticket).is_none_or(|owner| owner >> 32 != identity >> 32) {
            let process = self.reachable_owner(ticket).map(|owner| (owner >> 32) as u32);
            let used = process.and_then(super::waiting::processor_time);
            watch.stalled = if used == watch.used { watch.stalled + pause } else { 0 };
            watch.used = used;
        }
        let now = self.state.load(SeqCst);
        let is_same = now & !PHASE == ticket && (now & PHASE == LENT) == (state & PHASE == LENT);
        if is_same && (is_gone || watch.stalled > LONGEST_STALL) {
            self.advance(now);
        }
    }

    fn place(&self, ticket: u32) -> &Place {
        &self.places[(ticket / NEXT) as usize % PLACES]
    }

    fn change(&self, from: u32, to: u32) -> bool {
        self.state.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
    }

    /// Offers the turn to the next in line, and tells the one after that it is next.
    fn advance(&self, state: u32) -> bool {
        let next = (state & !PHASE).wrapping_add(NEXT);
        if !self.change(state, next | OFFERED) {
            return false;
        }
        let waiting = self.next_ticket.load(SeqCst).wrapping_sub(next) / NEXT;
        for position in 0..waiting.min(2) {
            let bell = &self.place(next.wrapping_add(position * NEXT)).bell;
            let rung = bell.fetch_update(SeqCst, SeqCst, |rung| Some((rung | 1).wrapping_add(1)));
            if rung.is_ok_and(|rung| rung & 1 != 0) {
                wake(bell);
            }
        }
        true
    }
}
