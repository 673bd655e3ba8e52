//! Ways to wait for a thread, and clocks. Times are in nanoseconds.

use core::sync::atomic::AtomicU32;

use linux_raw_sys::errno::ETIMEDOUT;
use linux_raw_sys::general::{CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, FUTEX_WAIT, FUTEX_WAKE};

use crate::linux::Errno;
use crate::process::settings;

/// Spins for about as long as it takes to wake a thread. Returns whether `is_done` by then.
pub fn spin_until(is_done: impl Fn() -> bool) -> bool {
    const ROUNDS: usize = 32;
    const PAUSES: usize = 32;
    for _ in 0..ROUNDS {
        for _ in 0..PAUSES {
            if is_done() {
                return true;
            }
            core::hint::spin_loop();
        }
        // The awaited thread may need this very processor.
        // SAFETY: touches no memory.
        let _ = unsafe { syscall!(__NR_sched_yield) };
    }
    false
}

/// For less than a second. Returns whether the time ran out.
pub fn sleep(word: &AtomicU32, expected: u32, nanoseconds: u64) -> bool {
    let time = [0, nanoseconds];
    // SAFETY: the kernel only reads the two.
    unsafe {
        syscall!(__NR_futex, word.as_ptr(), FUTEX_WAIT, expected, &raw const time)
            == Err(Errno(ETIMEDOUT))
    }
}

pub fn wake(word: &AtomicU32) {
    // SAFETY: touches no memory.
    let _ = unsafe { syscall!(__NR_futex, word.as_ptr(), FUTEX_WAKE, i32::MAX) };
}

fn read(clock: i32) -> Option<[u64; 2]> {
    let mut time = [0_u64; 2];
    // SAFETY: the kernel writes only `time`.
    unsafe { syscall!(__NR_clock_gettime, clock, &raw mut time) }.ok()?;
    Some(time)
}

fn nanoseconds(time: Option<[u64; 2]>) -> u64 {
    time.map_or(0, |[seconds, rest]| seconds * 1_000_000_000 + rest)
}

pub fn clock() -> u64 {
    nanoseconds(settings().vdso.monotonic_time().or_else(|| read(CLOCK_MONOTONIC.cast_signed())))
}

pub fn own_processor_time() -> u64 {
    nanoseconds(read(CLOCK_THREAD_CPUTIME_ID.cast_signed()))
}

fn processor_time(process: u32) -> Option<[u64; 2]> {
    /// The kernel's `CPUCLOCK_SCHED`.
    const SCHEDULED: i32 = 2;
    read(!process.cast_signed() << 3 | SCHEDULED)
}

/// For how long another process may keep the others waiting without running at all: it is dead or stopped.
pub const LONGEST_STALL: u64 = 1_000_000_000;

/// A process in the high half, and a thread in the low one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity(pub u64);

impl Identity {
    pub fn own() -> Self {
        // SAFETY: neither touches memory.
        let ids = unsafe { [syscall!(__NR_getpid), syscall!(__NR_gettid)] };
        Self(ids.into_iter().fold(0, |high, id| high << 32 | id.unwrap_or(0)))
    }

    pub fn process(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn thread(self) -> u32 {
        self.0 as u32
    }
}

/// The processor time of a process, and for how long it has not changed.
#[derive(Default)]
pub struct Stall {
    used: Option<[u64; 2]>,
    length: u64,
}

impl Stall {
    /// After a further `pause`.
    pub fn has_lasted(&mut self, process: Option<u32>, pause: u64) -> bool {
        let used = process.and_then(processor_time);
        self.length =
            if core::mem::replace(&mut self.used, used) == used { self.length + pause } else { 0 };
        self.length > LONGEST_STALL
    }
}
