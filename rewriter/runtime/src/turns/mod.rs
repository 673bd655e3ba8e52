//! Which threads run, and which pages each may use.
//!
//! A value and its mask are two stores, and a store rewrites its whole granule. So no thread may look at a page
//! while another changes its masks. Each thread is in a *domain*, whose members take *turns*: one at a time runs
//! translated code or touches the program's memory, and it stops only between two instructions. Domains run in
//! parallel. The [masks of a page](crate::memory::owners) belong to one of them or are frozen, which protection
//! keys enforce, and that changes only in a [`handshake`].
//!
//! `rewriter/tests/protocol/` has a model of all this.

mod contention;
pub mod domains;
mod handshake;
pub mod keys;
mod queue;
mod waiting;

use core::mem::{replace, take};
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use linux_raw_sys::general::{CLOCK_THREAD_CPUTIME_ID, SIGEV_THREAD_ID};

use crate::linux::Result;
use crate::memory::owners::{self, Need, Streams};
use crate::signals::{self, TICK, TICK_MARK};
use crate::syscalls::is_filtered;
use contention::Contention;
use domains::COMMON;
use keys::Rights;
use queue::{Patience, Queue, Ticket};

/// In nanoseconds of the thread's processor time.
const TIMER_PERIOD: u64 = 2_000_000;

/// A thread's part. No lock of the runtime's may be held in a method that can wait.
#[derive(Default)]
pub struct Turn {
    /// `None` until the thread has company.
    domain: Option<usize>,
    /// That of the turn which it holds or has lent.
    ticket: Option<Ticket>,
    /// Whether it has stopped all others. It needs no turn then.
    is_stopper: bool,
    /// Whether it is to go to the common domain when it next takes a turn.
    is_fighting: bool,
    /// `None` while no page has had a key.
    rights: Option<Rights>,
    contention: Contention,
    streams: Streams,
    /// Its process and its thread, or zero if they are not known yet.
    identity: u64,
    has_timer: bool,
    timer: Option<u32>,
}

impl Turn {
    fn held(&self) -> Option<(&'static Queue, Ticket)> {
        self.domain.and_then(domains::queue).zip(self.ticket)
    }

    /// Must come before another thread or process shares the memory.
    pub fn expect_company(&mut self) -> Result<()> {
        if self.domain.is_none() {
            domains::map_queue(COMMON)?;
            self.move_to(COMMON);
            self.take();
        }
        Ok(())
    }

    /// Must come before memory with masks is mapped that other processes may map too. Returns a number, from 1
    /// to 2⁶², that just those have which take turns with this one.
    pub fn found_family(&mut self) -> Result<u64> {
        self.expect_company()?;
        self.take_turns_for_good();
        let mut random = [0; 8];
        crate::linux::fill_random(&mut random);
        // It is no secret, whatever `verify` makes of randomness.
        crate::gate::declassify(&mut random);
        let drawn = (u64::from_le_bytes(random) >> 2).max(1);
        let kept = |queue: &Queue| queue.family.compare_exchange(0, drawn, SeqCst, SeqCst).err();
        Ok(domains::queue(COMMON).and_then(kept).unwrap_or(drawn))
    }

    /// For a thread that the holder of this turn is about to start. One that takes its place gets its pages.
    pub fn of_child(&self, takes_place: bool) -> Self {
        let mut child = Self::default();
        if let Some(domain) = self.domain {
            child.move_to(domain);
            let emptier = domains::emptier_than(domain).filter(|_| !takes_place);
            emptier.inspect(|domain| child.move_to(*domain));
        }
        child
    }

    /// In a forked child, which waits for a turn if it shares memory and is alone otherwise.
    pub fn after_fork(&mut self, shares_memory: bool) {
        if self.is_stopper {
            handshake::end();
        }
        *self = Self::default();
        domains::after_fork(shares_memory);
        let Some(queue) = domains::queue(COMMON) else { return };
        // SAFETY: touches no memory.
        if unsafe { syscall!(__NR_getppid) } == Ok(0) {
            queue.spans_namespaces.store(true, SeqCst);
            queue.needs_timers.store(true, SeqCst);
        }
        self.move_to(COMMON);
        self.take();
    }

    /// Must come before a change of user, after which another process may refuse signals.
    pub fn expect_other_user(&mut self, shares_memory: bool) {
        if let Some(queue) = domains::queue(COMMON).filter(|_| shares_memory) {
            queue.needs_timers.store(true, SeqCst);
            self.start_timer();
        }
    }

    /// Whether another thread has waited long enough.
    pub fn is_asked_for(&self) -> bool {
        self.held().is_some_and(|(queue, ticket)| queue.is_asked_for(ticket))
    }

    pub fn has_waiters(&self) -> bool {
        self.held().is_some_and(|(queue, ticket)| queue.has_waiters(ticket))
    }

    /// Lets others run during a system call. If it is `likely_to_wait`, those in line do at once.
    pub fn lend(&mut self, likely_to_wait: bool) {
        let was_stopper = self.end_handshake();
        let Some((queue, ticket)) = self.held() else { return };
        if likely_to_wait && queue.has_waiters(ticket) || !was_stopper && !queue.lend(ticket) {
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        if let Some((queue, ticket)) = self.held() {
            self.ticket = None;
            queue.give_up(ticket);
        }
    }

    /// Returns when this thread holds the turn that it has lent or given up.
    pub fn take(&mut self) {
        self.take_with(Patience::AfterCall);
    }

    fn take_with(&mut self, patience: Patience) {
        while let Some(domain) = self.domain {
            if handshake::is_under_way() {
                handshake::wait_out();
            }
            if take(&mut self.is_fighting) && domain != COMMON {
                self.move_to(COMMON);
                continue;
            }
            let is_kept = self.held().is_some_and(|(queue, ticket)| queue.take_back(ticket));
            let waited = if is_kept { 0 } else { self.line_up(domain, patience) };
            if handshake::is_under_way() {
                self.lend(false);
            } else if domain >= domains::count() {
                self.move_to(COMMON);
            } else if self.contention.after_waiting(waited)
                && let Some(emptier) = self.look_for_room(domain)
            {
                self.move_to(emptier);
            } else {
                return self.use_own_rights(domain);
            }
        }
    }

    fn look_for_room(&self, domain: usize) -> Option<usize> {
        domains::open();
        domains::emptier_than(domain)
    }

    fn use_own_rights(&mut self, domain: usize) {
        if domains::are_open() {
            self.set_rights(Rights::of(domain));
        }
    }

    fn set_rights(&mut self, rights: Rights) {
        // A signal handler that comes between the two puts the new rights in place itself.
        if self.rights.replace(rights) != Some(rights) {
            rights.install();
        }
    }

    /// What the processor must be given again in a signal handler, and after one.
    pub fn rights(&self) -> Option<Rights> {
        self.rights
    }

    fn move_to(&mut self, domain: usize) {
        self.give_up();
        domains::join(domain);
        self.domain.replace(domain).map(domains::leave);
    }

    /// The program must be between two instructions.
    pub fn pass_if_asked(&mut self) {
        if self.is_stopper {
            self.resume_others();
        } else if self.is_asked_for() {
            self.give_up();
            self.take_with(Patience::AfterTick);
        }
    }

    /// The same, for a thread that has nothing to do until another has run.
    pub fn pause(&mut self) {
        core::hint::spin_loop();
        if self.has_waiters() {
            self.give_up();
            self.take_with(Patience::AfterPause);
        }
    }

    /// A process that was stopped for long has lost its turn, and learns so from a tick as it goes on.
    pub fn regain_if_lost(&mut self) {
        if !self.is_stopper && self.held().is_some_and(|(queue, ticket)| !queue.is_at(ticket)) {
            self.take();
        }
    }

    /// Gives this thread the right to every page, until it lends its turn or leaves the runtime. Others may have
    /// run by the time that this returns, and the answer is whether any of them has changed who owns a page.
    pub fn stop_others(&mut self) -> bool {
        if self.is_stopper || !domains::are_open() {
            return false;
        }
        let epoch = handshake::epoch();
        self.lend(false);
        let has_stopped_any = handshake::begin();
        self.is_stopper = true;
        self.set_rights(Rights::ALL);
        self.is_fighting = self.contention.after_handshake(has_stopped_any);
        handshake::epoch() != epoch
    }

    /// Must come before the program can tell that the memory has had a change which only turns make safe.
    pub fn take_turns_for_good(&mut self) {
        self.stop_others();
        domains::close();
    }

    fn end_handshake(&mut self) -> bool {
        take(&mut self.is_stopper).then(handshake::end).is_some()
    }

    /// Ends what [`Self::stop_others`] began, if anything. The thread may lose any page in this.
    pub fn resume_others(&mut self) {
        if self.end_handshake() {
            self.take();
        }
    }

    /// Stops the others, and gets the domain these pages. Returns whether it is sure to have kept all that it had.
    pub fn claim(&mut self, pages: Range<u64>, need: Need) -> bool {
        let was_overtaken = self.stop_others();
        // With every page open, the domains have been closed meanwhile.
        let Some(domain) = self.domain.filter(|_| domains::are_open()) else { return false };
        match owners::claim(domain, pages, need, &mut self.streams) {
            Ok(has_kept_all) => has_kept_all && !was_overtaken,
            Err(_) => {
                domains::close();
                false
            }
        }
    }

    /// Lets the others go on, if this thread can then go on too with the rights of its domain as they are.
    pub fn try_resuming_others(&mut self) -> bool {
        let Some(domain) = self.domain.filter(|it| !self.is_fighting || *it == COMMON) else {
            return false;
        };
        let has_turn = self.held().is_some_and(|(queue, ticket)| queue.take_back(ticket));
        if has_turn {
            self.end_handshake();
            self.use_own_rights(domain);
        }
        has_turn
    }

    /// A tick that is blocked would outlive `execve`, and kill the new program.
    pub fn drop_ticks(&self) {
        if self.domain.is_some() {
            signals::drop_pending_ticks();
        }
    }

    /// Returns for how long it waited.
    fn line_up(&mut self, domain: usize, patience: Patience) -> u64 {
        if self.identity == 0 {
            // SAFETY: neither touches memory.
            let ids = unsafe { [syscall!(__NR_getpid), syscall!(__NR_gettid)] };
            self.identity = ids.into_iter().fold(0, |high, id| high << 32 | id.unwrap_or(0));
        }
        let Some(queue) = domains::queue(domain) else { return 0 };
        self.ticket = None;
        let (ticket, waited) = queue.line_up(self.identity, patience);
        self.ticket = Some(ticket);
        if queue.needs_timers.load(Relaxed) {
            self.start_timer();
        }
        waited
    }

    fn start_timer(&mut self) {
        if replace(&mut self.has_timer, true) || is_filtered() {
            return;
        }
        let signal = u64::from(SIGEV_THREAD_ID) << 32 | u64::from(TICK);
        let event = [TICK_MARK, signal, u64::from(self.identity as u32), 0, 0, 0, 0, 0];
        let (period, mut timer) = ([0, TIMER_PERIOD, 0, TIMER_PERIOD], 0_u32);
        // SAFETY: the kernel reads `event` and `period`, and writes `timer`.
        let _ = unsafe {
            syscall!(__NR_timer_create, CLOCK_THREAD_CPUTIME_ID, &raw const event, &raw mut timer)
                .and_then(|_| syscall!(__NR_timer_settime, timer, 0, &raw const period, 0))
                .inspect(|_| self.timer = Some(timer))
        };
    }

    /// As the thread ends.
    pub fn leave(&mut self) {
        if let Some(timer) = self.timer.take() {
            // SAFETY: touches no memory.
            let _ = unsafe { syscall!(__NR_timer_delete, timer) };
        }
        self.lend(true);
        self.forget();
    }

    /// For a thread that has ended without that, or never started.
    pub fn forget(&mut self) {
        self.domain.take().map(domains::leave);
    }
}
