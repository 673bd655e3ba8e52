//! Threads take turns, and so do processes that share anonymous memory.
//!
//! A value and its mask are two stores, and a store rewrites its whole granule. So only the holder of the
//! turn runs translated code or touches the program's memory, and it gives the turn up only between two
//! instructions.
//!
//! The turn is a ticket lock. For a system call the holder *lends* it, which costs nothing if nobody waits.
//! The next in line takes a turn that is lent, and otherwise sends the holder a *tick* after a while. So
//! there is no timer unless some thread cannot be sent a signal.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use linux_raw_sys::errno::{ESRCH, ETIMEDOUT};
use linux_raw_sys::general::{
    CLOCK_THREAD_CPUTIME_ID, FUTEX_WAIT, FUTEX_WAKE, MAP_ANONYMOUS, MAP_SHARED, PROT_READ,
    PROT_WRITE, SIGEV_THREAD_ID,
};

use crate::linux::{Errno, Result};
use crate::signals::{self, TICK, TICK_MARK};
use crate::syscalls::is_filtered;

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

// How long the next in line waits before it acts, in nanoseconds.
const AFTER_A_CALL: u64 = 100_000;
const AFTER_A_TICK: u64 = 2_000_000;
/// The same for all others, in case the next in line was killed. It is also the longest wait.
const FAR_BACK: u64 = 100_000_000;

/// For how long another process may hold the turn without running at all: it is dead or stopped.
const LONGEST_STALL: u64 = 1_000_000_000;

/// More than can wait at once.
const PLACES: usize = 1 << 15;

#[repr(C)]
struct Queue {
    state: AtomicU32,
    next_ticket: AtomicU32,
    /// Some members may be unable to signal each other, so each has a timer.
    needs_timers: AtomicBool,
    /// Their IDs mean nothing to each other.
    spans_namespaces: AtomicBool,
    places: [Place; PLACES],
}

#[repr(C)]
struct Place {
    /// The process and the thread that last had a ticket for this place.
    owner: AtomicU64,
    ticket: AtomicU32,
    /// Changes when the owner is to look at the state again.
    bell: AtomicU32,
}

/// Null while the process is alone.
static QUEUE: AtomicPtr<Queue> = AtomicPtr::new(core::ptr::null_mut());

fn queue() -> Option<&'static Queue> {
    // SAFETY: the queue is only used atomically, and is unmapped only by a process with one thread.
    unsafe { QUEUE.load(Relaxed).as_ref() }
}

/// A thread's part.
#[derive(Default)]
pub struct Turn {
    /// That of the turn which it holds or has lent.
    ticket: Option<u32>,
    /// Its process and its thread, or zero if they are not known yet.
    identity: u64,
    has_timer: bool,
    timer: Option<u32>,
}

impl Turn {
    /// Must come before another thread or process shares the memory.
    pub fn expect_company(&mut self) -> Result<()> {
        if queue().is_none() {
            let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS);
            // SAFETY: the kernel picks a free address.
            let address =
                unsafe { syscall!(__NR_mmap, 0, size_of::<Queue>(), protection, flags, -1, 0) }?;
            QUEUE.store(address as *mut Queue, Relaxed);
            self.take();
        }
        Ok(())
    }

    /// In a forked child, which waits for a turn if it shares memory and is alone otherwise.
    pub fn after_fork(&mut self, shares_memory: bool) {
        *self = Self::default();
        let Some(queue) = queue() else { return };
        if !shares_memory {
            // SAFETY: this process has one thread, and forgets the queue.
            let _ = unsafe {
                syscall!(
                    __NR_munmap,
                    QUEUE.swap(core::ptr::null_mut(), Relaxed),
                    size_of::<Queue>()
                )
            };
            return;
        }
        // SAFETY: touches no memory.
        if unsafe { syscall!(__NR_getppid) } == Ok(0) {
            queue.spans_namespaces.store(true, SeqCst);
            queue.needs_timers.store(true, SeqCst);
        }
        self.take();
    }

    /// Must come before a change of user, after which signals may be refused.
    pub fn expect_other_user(&mut self, shares_memory: bool) {
        if let Some(queue) = queue().filter(|_| shares_memory) {
            queue.needs_timers.store(true, SeqCst);
            self.start_timer();
        }
    }

    /// Whether another thread has waited long enough.
    pub fn is_asked_for(&self) -> bool {
        queue().is_some_and(|queue| Some(queue.state.load(SeqCst) ^ RUNNING) != self.ticket)
    }

    pub fn has_waiters(&self) -> bool {
        let is_last =
            |queue: &Queue| Some(queue.next_ticket.load(SeqCst).wrapping_sub(NEXT)) == self.ticket;
        !queue().is_none_or(is_last)
    }

    /// Lets others run during a system call. If it is `likely_to_wait`, they do at once.
    pub fn lend(&mut self, likely_to_wait: bool) {
        let Some((queue, ticket)) = queue().zip(self.ticket) else { return };
        if likely_to_wait && self.has_waiters() || !queue.change(ticket | RUNNING, ticket | LENT) {
            self.give_up(queue, ticket);
        }
    }

    /// Returns when this thread holds the turn.
    pub fn take(&mut self) {
        if let Some(queue) = queue()
            && !self.ticket.is_some_and(|ticket| queue.change(ticket | LENT, ticket | RUNNING))
        {
            self.line_up(queue, AFTER_A_CALL);
        }
    }

    /// The program must be between two instructions.
    pub fn pass_if_asked(&mut self) {
        if let Some((queue, ticket)) = queue().zip(self.ticket)
            && self.is_asked_for()
        {
            self.give_up(queue, ticket);
            self.line_up(queue, AFTER_A_TICK);
        }
    }

    /// A process that was stopped for long has lost its turn, and learns so from a tick as it goes on.
    pub fn regain_if_lost(&mut self) {
        if let Some(queue) = queue()
            && Some(queue.state.load(SeqCst) & !PHASE) != self.ticket
        {
            self.line_up(queue, AFTER_A_CALL);
        }
    }

    /// A tick that is blocked would outlive `execve`, and kill the new program.
    pub fn drop_ticks(&self) {
        if queue().is_some() {
            signals::drop_pending_ticks();
        }
    }

    fn give_up(&mut self, queue: &Queue, ticket: u32) {
        self.ticket = None;
        let mut waited = 0;
        loop {
            let state = queue.state.load(SeqCst);
            if state == ticket | TICKING && waited < LONGEST_STALL {
                sleep(&queue.state, state, AFTER_A_CALL);
                waited += AFTER_A_CALL;
            } else if state & !PHASE != ticket || queue.advance(state) {
                // Ringing has entered the kernel, so a tick that was on its way has arrived.
                return;
            }
        }
    }

    fn line_up(&mut self, queue: &Queue, patience: u64) {
        if self.identity == 0 {
            // SAFETY: neither touches memory.
            let ids = unsafe { [syscall!(__NR_getpid), syscall!(__NR_gettid)] };
            self.identity = ids.into_iter().fold(0, |high, id| high << 32 | id.unwrap_or(0));
        }
        self.ticket = None;
        while self.ticket.is_none() {
            let ticket = queue.next_ticket.fetch_add(NEXT, SeqCst);
            queue.place(ticket).owner.store(self.identity, SeqCst);
            queue.place(ticket).ticket.store(ticket, SeqCst);
            self.ticket = self.wait(queue, ticket, patience).then_some(ticket);
        }
        if queue.needs_timers.load(Relaxed) {
            self.start_timer();
        }
    }

    /// Returns false if the ticket was passed over, because this process was stopped.
    fn wait(&self, queue: &Queue, ticket: u32, patience: u64) -> bool {
        let bell = &queue.place(ticket).bell;
        let mut watch = Watch::default();
        loop {
            let (rung, state) = (bell.load(SeqCst), queue.state.load(SeqCst));
            let ahead = ticket.wrapping_sub(state & !PHASE).cast_signed() / NEXT.cast_signed();
            match ahead {
                ..0 => return false,
                0 if queue.change(ticket | OFFERED, ticket | RUNNING) => return true,
                0 => continue,
                // One that has had its share waits out the holder's short calls.
                1 if state & PHASE == LENT && patience == AFTER_A_CALL => {
                    queue.advance(state);
                    continue;
                }
                _ => {}
            }
            if watch.ticket != state & !PHASE {
                watch = Watch { ticket: state & !PHASE, ..Watch::default() };
            }
            // A holder that does not answer is asked less and less often.
            let pause =
                if ahead == 1 { (patience + watch.waited / 8).min(FAR_BACK) } else { FAR_BACK };
            if sleep(bell, rung, pause) {
                watch.waited += pause;
                // Those far back leave it to the next in line, unless that does nothing.
                if ahead == 1 || watch.waited > FAR_BACK {
                    self.urge(queue, &mut watch, pause);
                }
            }
        }
    }

    fn urge(&self, queue: &Queue, watch: &mut Watch, pause: u64) {
        let (state, ticket) = (queue.state.load(SeqCst), watch.ticket);
        if state & !PHASE != ticket {
            return;
        }
        let place = queue.place(ticket);
        let owner = (place.ticket.load(SeqCst) == ticket).then(|| place.owner.load(SeqCst));
        let known = owner.filter(|_| !queue.spans_namespaces.load(SeqCst));
        let mut is_gone = false;
        match state & PHASE {
            LENT => is_gone = true,
            RUNNING | ASKED if queue.change(state, ticket | TICKING) => {
                is_gone = known.is_some_and(|owner| signals::send_tick(owner) == Err(Errno(ESRCH)));
                queue.change(ticket | TICKING, ticket | ASKED);
            }
            // Whoever was sending a tick has been killed or stopped.
            TICKING if watch.waited > LONGEST_STALL => _ = queue.change(state, ticket | ASKED),
            _ => {}
        }
        // The threads of one process stop and die together.
        if owner.is_none_or(|owner| owner >> 32 != self.identity >> 32) {
            let used = known.and_then(|owner| processor_time((owner >> 32) as u32));
            watch.stalled = if used == watch.used { watch.stalled + pause } else { 0 };
            watch.used = used;
        }
        let now = queue.state.load(SeqCst);
        let is_same = now & !PHASE == ticket && (now & PHASE == LENT) == (state & PHASE == LENT);
        if is_same && (is_gone || watch.stalled > LONGEST_STALL) {
            queue.advance(now);
        }
    }

    fn start_timer(&mut self) {
        if core::mem::replace(&mut self.has_timer, true) || is_filtered() {
            return;
        }
        let signal = u64::from(SIGEV_THREAD_ID) << 32 | u64::from(TICK);
        let event = [TICK_MARK, signal, u64::from(self.identity as u32), 0, 0, 0, 0, 0];
        let (period, mut timer) = ([0, AFTER_A_TICK, 0, AFTER_A_TICK], 0_u32);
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

/// What a waiter has seen of one holder.
#[derive(Default)]
struct Watch {
    ticket: u32,
    waited: u64,
    /// The processor time of the holder's process, and for how long it has not changed.
    used: Option<[u64; 2]>,
    stalled: u64,
}

impl Queue {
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
            bell.fetch_add(1, SeqCst);
            // SAFETY: touches no memory.
            let _ = unsafe { syscall!(__NR_futex, bell.as_ptr(), FUTEX_WAKE, 1) };
        }
        true
    }
}

/// Returns whether the time ran out.
fn sleep(word: &AtomicU32, expected: u32, nanoseconds: u64) -> bool {
    let time = [0, nanoseconds];
    // SAFETY: the kernel only reads the two.
    unsafe {
        syscall!(__NR_futex, word.as_ptr(), FUTEX_WAIT, expected, &raw const time)
            == Err(Errno(ETIMEDOUT))
    }
}

fn processor_time(process: u32) -> Option<[u64; 2]> {
    /// The kernel's `CPUCLOCK_SCHED`.
    const SCHEDULED: i32 = 2;
    let mut time = [0_u64; 2];
    // SAFETY: the kernel writes only `time`.
    unsafe { syscall!(__NR_clock_gettime, !process.cast_signed() << 3 | SCHEDULED, &raw mut time) }
        .ok()?;
    Some(time)
}
