//! Ways to wait, and clocks. Times are in nanoseconds.

use core::sync::atomic::AtomicU32;

use linux_raw_sys::errno::ETIMEDOUT;
use linux_raw_sys::general::{CLOCK_MONOTONIC, FUTEX_WAIT, FUTEX_WAKE};

use crate::linux::Errno;
use crate::process::settings;

/// Spins for about as long as it takes to wake a thread. Returns whether `is_done` by then.
pub fn spin_until(is_done: impl Fn() -> bool) -> bool {
    const ROUNDS: usize = 64;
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

pub fn clock() -> u64 {
    let [seconds, nanoseconds] = settings()
        .vdso
        .monotonic_time()
        .or_else(|| read(CLOCK_MONOTONIC.cast_signed()))
        .unwrap_or_default();
    seconds * 1_000_000_000 + nanoseconds
}

pub fn processor_time(process: u32) -> Option<[u64; 2]> {
    /// The kernel's `CPUCLOCK_SCHED`.
    const SCHEDULED: i32 = 2;
    read(!process.cast_signed() << 3 | SCHEDULED)
}
