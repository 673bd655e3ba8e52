//! The taint of a page, and the pool that private ones come from.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::platform::{self, Mutex, recover_after_fork};

/// One bit for each byte of 4 KiB.
#[repr(C)]
pub struct Page(pub [AtomicU64; 64]);

/// DynamoRIO's own heap is too small for the taint of several GiB, so pages are mapped this many at a time.
const BATCH: usize = 2048;

static POOL: Mutex<Pool> = Mutex::new(Pool { unused: &[], released: Vec::new() });

#[derive(Default)]
struct Pool {
    unused: &'static [Page],
    released: Vec<&'static Page>,
}

/// A page with no secret.
pub fn take() -> &'static Page {
    let mut pool = POOL.lock();
    if let Some(page) = pool.released.pop() {
        page.0.iter().for_each(|word| word.store(0, Relaxed));
        return page;
    }
    if pool.unused.is_empty() {
        // Compiled code reaches a few bytes beyond a page, and leaves them as they are.
        // SAFETY: a page of zeros is valid.
        pool.unused = &unsafe { platform::map_zeros(BATCH + 1) }[..BATCH];
    }
    let (page, rest) = pool.unused.split_at(1);
    pool.unused = rest;
    &page[0]
}

pub fn release(page: &'static Page) {
    POOL.lock().released.push(page);
}

pub fn after_fork() {
    recover_after_fork(&POOL);
}
