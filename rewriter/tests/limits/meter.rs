//! Measures the memory and processor time that one thread's work takes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use cfx_formats::settings::Masking;
use cfx_rewriter::{Error, Hardened, rewrite};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    static HELD: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

fn count(change: isize) {
    HELD.set(HELD.get() + change);
    PEAK.set(PEAK.get().max(HELD.get()));
}

// SAFETY: every request goes unchanged to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are those that this call needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, size) }
    }
}

pub struct Measured {
    pub outcome: Result<Hardened, Error>,
    /// The most bytes that were allocated at once.
    pub memory: usize,
    pub time: Duration,
}

pub fn rewritten(file: &[u8]) -> Measured {
    HELD.set(0);
    PEAK.set(0);
    let start = processor_time();
    let outcome = rewrite(file, None, &Masking::default());
    Measured { outcome, memory: PEAK.get() as usize, time: processor_time() - start }
}

fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Turns a hang into a failure: the kernel kills the process after an hour of processor time.
pub fn stop_a_hang() {
    let hour = libc::rlimit { rlim_cur: 3600, rlim_max: 3600 };
    // SAFETY: the call only reads `hour`.
    unsafe { libc::setrlimit(libc::RLIMIT_CPU, &hour) };
}
