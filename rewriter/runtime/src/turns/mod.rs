//! Which threads run, and which pages each may use.
//!
//! A value and its mask are two stores, and a store rewrites its whole granule. So no thread may look at a page
//! while another changes its masks. Each thread is in a *domain*, whose members take *turns*: one at a time runs
//! translated code or touches the program's memory, and it stops only between two instructions. Domains run in
//! parallel. The [masks of a page](crate::memory::owners) belong to one of them or are frozen, which protection
//! keys enforce, and that changes only in a [`handshake`].
//!
//! Processes that share masks take part as threads do. `rewriter/tests/protocol/` has a model of all this.

mod contention;
mod family;
mod handshake;
pub mod keys;
mod queue;
mod waiting;

use core::mem::{replace, take};
use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use cfx_abi::tick::{TICK, TICK_MARK};
use linux_raw_sys::general::{CLOCK_THREAD_CPUTIME_ID, SIGEV_THREAD_ID};

use crate::linux::Result;
use crate::memory::owners::{self, Claim, Need, Streams};
use crate::memory::shadow;
use crate::signals::{self};
use crate::syscalls::is_filtered;
use contention::Contention;
use family::{COMMON, Family};
use keys::Rights;
use queue::{Queue, Reason, Ticket};
use waiting::{Identity, clock};

/// In nanoseconds of the thread's processor time.
const TIMER_PERIOD: u64 = 2_000_000;

/// Whether a system call is likely to wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Quick,
    /// Unless its descriptor does not block, which only the time that it takes shows.
    Reads,
    Waits,
}

/// A thread's part. No lock of the runtime's may be held in a method that can wait.
#[derive(Default)]
pub struct Turn {
    domain: usize,
    /// That of the turn which it holds or has lent.
    ticket: Option<Ticket>,
    /// Whether it has lent the turn for something short, so that it would have gone on with it.
    has_had_share: bool,
    /// How many of its latest reads in a row have not waited.
    quick_reads: u8,
    /// Whether it has stopped all others. It needs no turn then.
    is_stopper: bool,
    /// Whether it is to go to the common domain when it next takes a turn.
    is_fighting: bool,
    /// `None` while the process has no keys.
    rights: Option<Rights>,
    contention: Contention,
    streams: Streams,
    identity: Option<Identity>,
    has_timer: bool,
    timer: Option<u32>,
}

/// Whether another thread of this process may be running.
pub fn has_parallel_threads() -> bool {
    owners::has_threads() && family::get().is_some_and(Family::is_open)
}

impl Turn {
    fn held(&self) -> Option<(&'static Queue, Ticket)> {
        family::get().map(|family| &family.queues[self.domain]).zip(self.ticket)
    }

    fn identity(&mut self) -> Identity {
        *self.identity.get_or_insert_with(Identity::own)
    }

    /// Must come before another thread or process shares the memory.
    pub fn expect_company(&mut self) -> Result<()> {
        if family::get().is_none() {
            family::found()?;
            self.take();
        }
        Ok(())
    }

    /// The same for memory that processes find by name. Returns what tells this family from all others.
    pub fn family_number(&mut self) -> Result<u64> {
        self.expect_company().map(|()| family::get().map_or(0, Family::number))
    }

    /// For a thread that the holder of this turn is about to start. One that takes its place gets its pages.
    pub fn of_child(&self, takes_place: bool) -> Self {
        let idle = family::get().filter(|_| !takes_place).and_then(Family::idle_domain);
        Self { domain: idle.unwrap_or(self.domain), ..Self::default() }
    }

    /// In a forked child, which waits for a turn if it shares memory and is alone otherwise.
    pub fn after_fork(&mut self, shares_memory: bool) {
        *self = self.of_child(false);
        owners::after_fork();
        let Some(family) = family::get().filter(|_| shares_memory) else {
            self.domain = COMMON;
            return family::leave();
        };
        // SAFETY: touches no memory.
        if unsafe { syscall!(__NR_getppid) } == Ok(0) {
            family.spans_namespaces.store(true, SeqCst);
            family.needs_timers.store(true, SeqCst);
        }
        self.take();
    }

    /// Must come before a change of user, after which another process may refuse signals.
    pub fn expect_other_user(&mut self) {
        if let Some(family) = family::get().filter(|_| shadow::is_any_shared()) {
            family.needs_timers.store(true, SeqCst);
            self.start_timer();
        }
    }

    /// Whether another thread has waited long enough.
    pub fn is_asked_for(&self) -> bool {
        self.held().is_some_and(|(queue, ticket)| queue.is_asked_for(ticket))
    }

    fn has_waiters(&self) -> bool {
        self.held().is_some_and(|(queue, ticket)| queue.has_waiters(ticket))
    }

    /// Lets others run during a system call. If it is `likely_to_wait`, those in line do at once.
    pub fn lend(&mut self, likely_to_wait: bool) {
        let was_stopper = self.end_handshake();
        self.has_had_share = !likely_to_wait;
        let Some((queue, ticket)) = self.held() else { return };
        if likely_to_wait && queue.has_waiters(ticket)
            || !was_stopper && !queue.lend(ticket, likely_to_wait)
        {
            self.give_up();
        }
    }

    /// Makes a system call with the turn lent.
    pub fn lending<T>(&mut self, pace: impl FnOnce() -> Pace, call: impl FnOnce(&Self) -> T) -> T {
        /// A read that takes longer has waited, in nanoseconds. After so many that have not, none is expected to.
        const QUICK: u64 = 50_000;
        const ENOUGH: u8 = 4;
        if family::get().is_none() {
            return call(self);
        }
        let pace = pace();
        self.lend(pace == Pace::Waits || pace == Pace::Reads && self.quick_reads < ENOUGH);
        let start = (pace == Pace::Reads).then(clock);
        let answer = call(self);
        if let Some(start) = start {
            let is_quick = clock().saturating_sub(start) < QUICK;
            self.quick_reads = if is_quick { self.quick_reads.saturating_add(1) } else { 0 };
        }
        self.take();
        answer
    }

    fn give_up(&mut self) {
        if let Some((queue, ticket)) = self.held() {
            self.ticket = None;
            queue.give_up(ticket);
        }
    }

    /// Returns when this thread holds the turn that it has lent or given up.
    pub fn take(&mut self) {
        let reason = if take(&mut self.has_had_share) { Reason::Share } else { Reason::Call };
        self.take_with(reason);
    }

    fn take_with(&mut self, mut reason: Reason) {
        let Some(family) = family::get() else { return };
        loop {
            if family.handshake.is_under_way() {
                family.handshake.wait_out(self.identity());
            }
            if take(&mut self.is_fighting) {
                self.move_to(COMMON);
            }
            let is_kept = self.held().is_some_and(|(queue, ticket)| queue.take_back(ticket));
            let waited = if is_kept { 0 } else { self.line_up(family, reason) };
            if family.handshake.is_under_way() {
                self.lend(false);
                continue;
            }
            let wants_room = self.contention.after_waiting(waited);
            if wants_room && self.domain == COMMON && !family.is_open() && family.may_open() {
                if owners::give_keys() { family.open() } else { family.close_for_good() }
            }
            let domain = match family.is_open() {
                true => wants_room.then(|| family.idle_domain()).flatten().unwrap_or(self.domain),
                false => COMMON,
            };
            if domain != self.domain {
                self.move_to(domain);
                reason = Reason::Call;
            } else if family.is_open() && !owners::give_keys() {
                // Another process has opened the domains, and this one can have no keys.
                self.begin_handshake(family);
                family.close_for_good();
                self.end_handshake();
            } else {
                return self.use_own_rights(family);
            }
        }
    }

    fn use_own_rights(&mut self, family: &Family) {
        self.set_rights(if family.is_open() { Rights::of(self.domain) } else { Rights::ALL });
    }

    fn set_rights(&mut self, rights: Rights) {
        // A signal handler that comes between the two puts the new rights in place itself.
        if keys::frozen() != 0 && self.rights.replace(rights) != Some(rights) {
            rights.install();
        }
    }

    /// What the processor must be given again in a signal handler, and after one.
    pub fn rights(&self) -> Option<Rights> {
        self.rights
    }

    fn move_to(&mut self, domain: usize) {
        if domain != self.domain {
            self.give_up();
            self.domain = domain;
        }
    }

    /// The program must be between two instructions.
    pub fn pass_if_asked(&mut self) {
        if !self.is_stopper && self.is_asked_for() {
            self.give_up();
            self.take_with(Reason::Share);
        }
    }

    /// The same, for a thread that has nothing to do until another has run.
    pub fn pause(&mut self) {
        core::hint::spin_loop();
        if self.has_waiters() {
            self.give_up();
            self.take_with(Reason::Pause);
        }
    }

    /// A process that was stopped for long has lost its turn, and learns so from a tick as it goes on.
    pub fn regain_if_lost(&mut self) {
        if !self.is_stopper && self.held().is_some_and(|(queue, ticket)| !queue.is_at(ticket)) {
            self.take();
        }
    }

    /// Stops all other threads and processes, and gives this thread the right to every page, until it lends its
    /// turn or leaves the runtime. Others may have run by the time that this returns, and the answer is whether
    /// any of them may have changed who owns a page.
    pub fn stop_others(&mut self) -> bool {
        let Some(family) = family::get().filter(|it| it.is_open() && !self.is_stopper) else {
            return false;
        };
        let epoch = family.handshake.epoch();
        self.begin_handshake(family);
        family.handshake.epoch() != epoch
    }

    /// The same for a change that no other process can see.
    pub fn stop_own_threads(&mut self) {
        if owners::has_threads() {
            self.stop_others();
        }
    }

    fn begin_handshake(&mut self, family: &Family) {
        self.lend(false);
        let start = clock();
        family.handshake.begin(self.identity(), &family.queues);
        self.is_stopper = true;
        self.set_rights(Rights::ALL);
        self.is_fighting = self.contention.after_handshake(start);
    }

    /// Must come before code runs that only turns make safe, and again whenever the process has got company.
    pub fn take_turns_for_good(&mut self) {
        self.stop_others();
        family::get().map(Family::close_for_good);
    }

    fn end_handshake(&mut self) -> bool {
        let family = family::get().filter(|_| take(&mut self.is_stopper));
        family.map(|family| family.handshake.end(self.identity().process())).is_some()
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
        let Some(family) = family::get().filter(|family| family.is_open()) else {
            self.set_rights(Rights::ALL);
            return !self.is_stopper;
        };
        match owners::claim(self.domain, pages, need, &mut self.streams) {
            Ok(Claim::Added) => return !was_overtaken,
            Ok(Claim::Shared) if self.is_fighting => family.close_for_a_while(),
            Ok(Claim::Shared | Claim::Replaced) => {}
            Err(_) => {
                family.close_for_good();
                owners::merge_mappings();
            }
        }
        false
    }

    /// After a single step of translated code.
    pub fn note_step(&mut self) {
        if self.is_stopper {
            self.contention.after_step();
        }
    }

    /// Lets the others go on, if this thread can then go on too with the rights of its domain as they are.
    pub fn try_resuming_others(&mut self) -> bool {
        let has_turn = (!self.is_fighting || self.domain == COMMON)
            && self.held().is_some_and(|(queue, ticket)| queue.take_back(ticket));
        if let Some(family) = family::get().filter(|_| has_turn) {
            // Another handshake may begin at once, but changes nothing until this thread has stopped.
            self.end_handshake();
            self.use_own_rights(family);
        }
        has_turn || !self.is_stopper
    }

    /// A tick that is blocked would outlive `execve`, and kill the new program.
    pub fn drop_ticks(&self) {
        if family::get().is_some() {
            signals::drop_pending_ticks();
        }
    }

    /// Returns for how long it waited.
    fn line_up(&mut self, family: &Family, reason: Reason) -> u64 {
        self.ticket = None;
        let (ticket, waited) = family.queues[self.domain].line_up(self.identity(), reason);
        self.ticket = Some(ticket);
        if family.needs_timers.load(Relaxed) {
            self.start_timer();
        }
        waited
    }

    fn start_timer(&mut self) {
        if replace(&mut self.has_timer, true) || is_filtered() {
            return;
        }
        let signal = u64::from(SIGEV_THREAD_ID) << 32 | u64::from(TICK);
        let event = [TICK_MARK, signal, self.identity().thread().into(), 0, 0, 0, 0, 0];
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
    }
}
