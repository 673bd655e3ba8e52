//! Counts events in the journal.
//!
//! A locked addition waits for every store and fetch that is under way, so it is paid for only where a count
//! could be lost.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_journal::Word;

static HAS_COMPANY: AtomicBool = AtomicBool::new(false);

/// Another process, or a thread that takes no turns, is about to count in the same entries.
pub fn expect_company() {
    HAS_COMPANY.store(true, Relaxed);
}

#[inline]
pub fn count(events: &Word) {
    if HAS_COMPANY.load(Relaxed) {
        events.add(1);
    } else {
        events.set(events.get() + 1);
    }
}
