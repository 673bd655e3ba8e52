//! The turn of one domain: a ticket lock, which processes may share.
//!
//! For a system call the holder *lends* it, which costs nothing if nobody waits. The next in line takes it at once
//! if that call is likely to wait. Otherwise it asks for it after a while, since handing it over at every call would
//! cost more than the calls, and then sends the holder a *tick*. So there is no timer unless some thread cannot be
//! sent a signal.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicU64};

use linux_raw_sys::errno::ESRCH;

use super::family;
use super::waiting::{Identity, LONGEST_STALL, Stall, clock, sleep, spin_until, wake};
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
/// Lent for a call that is likely to wait.
const AWAY: u32 = 5;
const PHASE: u32 = 7;
const NEXT: u32 = PHASE + 1;

/// Why a thread lines up, which says how soon it asks for the turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// It comes from a call that has waited, or is new to the domain.
    Call,
    /// It has had its share.
    Share,
    /// It waits for the holder to do something, and expects the turn back soon.
    Pause,
}

// In nanoseconds.
const SHORT_WAIT: u64 = 100_000;
const LONG_WAIT: u64 = 1_000_000;
/// The wait of all but the next in line, in case that was killed. It is also the longest.
const FAR_BACK: u64 = 100_000_000;

/// More than can wait at once.
const PLACES: usize = 1 << 15;

/// All zeros at first.
#[repr(C)]
pub struct Queue {
    state: AtomicU32,
    next_ticket: AtomicU32,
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
    stall: Stall,
}

fn is_lent(state: u32) -> bool {
    matches!(state & PHASE, LENT | AWAY)
}

impl Queue {
    /// Whether its holder may be running translated code.
    pub fn is_running(&self) -> bool {
        !matches!(self.state.load(SeqCst) & PHASE, OFFERED | LENT | AWAY)
    }

    pub fn is_idle(&self) -> bool {
        let state = self.state.load(SeqCst);
        let queued = self.next_ticket.load(SeqCst).wrapping_sub(state & !PHASE);
        queued == 0 || queued == NEXT && is_lent(state)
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
    pub fn lend(&self, ticket: Ticket, likely_to_wait: bool) -> bool {
        self.change(ticket.0 | RUNNING, ticket.0 | if likely_to_wait { AWAY } else { LENT })
    }

    /// Fails if another has taken it.
    pub fn take_back(&self, ticket: Ticket) -> bool {
        let state = self.state.load(SeqCst);
        state & !PHASE == ticket.0 && is_lent(state) && self.change(state, ticket.0 | RUNNING)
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

    /// Returns with the turn, and says for how many nanoseconds it waited.
    pub fn line_up(&self, caller: Identity, reason: Reason) -> (Ticket, u64) {
        let mut waited = 0;
        loop {
            let ticket = self.next_ticket.fetch_add(NEXT, SeqCst);
            self.place(ticket).owner.store(caller.0, SeqCst);
            self.place(ticket).ticket.store(ticket, SeqCst);
            if self.wait(caller, ticket, reason, &mut waited) {
                return (Ticket(ticket), waited);
            }
        }
    }

    /// Returns false if the ticket was passed over, because this process was stopped.
    fn wait(&self, caller: Identity, ticket: u32, reason: Reason, waited: &mut u64) -> bool {
        let bell = &self.place(ticket).bell;
        let (mut watch, mut may_spin) = (Watch::default(), reason == Reason::Pause);
        let first_wait = if reason == Reason::Call { SHORT_WAIT } else { LONG_WAIT };
        loop {
            let (rung, state) = (bell.load(SeqCst), self.state.load(SeqCst));
            let ahead = ticket.wrapping_sub(state & !PHASE).cast_signed() / NEXT.cast_signed();
            match ahead {
                ..0 => return false,
                0 if self.change(ticket | OFFERED, ticket | RUNNING) => return true,
                0 => continue,
                1 if state & PHASE == AWAY => {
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
            let pause = match (ahead, watch.waited) {
                (1, 0) => first_wait,
                (1, waited) => (SHORT_WAIT + waited / 8).min(FAR_BACK),
                _ => FAR_BACK,
            };
            let start = clock();
            let has_run_out = sleep(bell, rung | 1, pause);
            *waited += clock().saturating_sub(start);
            // The holder's next call is a cheaper time to stop than a tick. Those far back leave it to the next
            // in line, unless that does nothing.
            let asks = || ahead == 1 && self.change(watch.ticket | RUNNING, watch.ticket | ASKED);
            if has_run_out && (ahead == 1 || watch.waited >= FAR_BACK) && !asks() {
                self.urge(caller, &mut watch, pause);
            } else if has_run_out {
                watch.waited += pause;
            }
        }
    }

    /// Sends the holder a tick, if it is running.
    pub fn ask(&self) {
        self.tick(self.state.load(SeqCst), false);
    }

    fn owner(&self, ticket: u32) -> Option<Identity> {
        let place = self.place(ticket);
        (place.ticket.load(SeqCst) == ticket).then(|| Identity(place.owner.load(SeqCst)))
    }

    fn reachable_owner(&self, ticket: u32) -> Option<Identity> {
        self.owner(ticket)
            .filter(|_| family::get().is_some_and(|it| !it.spans_namespaces.load(SeqCst)))
    }

    /// Returns whether the holder turned out to be gone.
    fn tick(&self, state: u32, is_overdue: bool) -> bool {
        let ticket = state & !PHASE;
        if !matches!(state & PHASE, RUNNING | ASKED) || !self.change(state, ticket | TICKING) {
            return false;
        }
        let send =
            |owner: Identity| signals::send_tick(owner.process(), owner.thread(), is_overdue);
        let answer = self.reachable_owner(ticket).map(send);
        self.change(ticket | TICKING, ticket | ASKED);
        answer == Some(Err(Errno(ESRCH)))
    }

    /// After a further `pause`, asks the holder again. One that has lent the turn, has ended or does not run loses it.
    pub fn urge(&self, caller: Identity, watch: &mut Watch, pause: u64) {
        let state = self.state.load(SeqCst);
        let ticket = state & !PHASE;
        if ticket != watch.ticket {
            *watch = Watch { ticket, ..Watch::default() };
            return;
        }
        watch.waited += pause;
        let is_gone = is_lent(state) || self.tick(state, watch.waited > FAR_BACK);
        // Whoever was sending a tick has been killed or stopped.
        if state & PHASE == TICKING && watch.waited > LONGEST_STALL {
            self.change(state, ticket | ASKED);
        }
        // The threads of one process stop and die together.
        let has_stalled = self
            .owner(ticket)
            .is_none_or(|owner| owner.process() != caller.process())
            && watch.stall.has_lasted(self.reachable_owner(ticket).map(Identity::process), pause);
        let now = self.state.load(SeqCst);
        let is_same = now & !PHASE == ticket && is_lent(now) == is_lent(state);
        if is_same && (is_gone || has_stalled) {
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
