//! Brings all other threads to a boundary between instructions, and keeps them there.
//!
//! The *stopper* announces itself and then looks at each turn. A thread takes its turn and then looks for a
//! stopper. So one of the two sees the other.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicU64};

use super::domains;
use super::waiting::{sleep, spin_until, wake};

const FREE: u32 = 0;
const TAKEN: u32 = 1;
const HAS_SLEEPERS: u32 = 2;

/// After how many nanoseconds a thread that still runs is asked again.
const FIRST_REMINDER: u64 = 50_000;
const LONGEST_SLEEP: u64 = 100_000_000;

static STOPPER: AtomicU32 = AtomicU32::new(FREE);
static EPOCH: AtomicU64 = AtomicU64::new(0);

pub fn is_under_way() -> bool {
    STOPPER.load(SeqCst) != FREE
}

/// How many have ended. Rights change only within one.
pub fn epoch() -> u64 {
    EPOCH.load(SeqCst)
}

/// The caller must not be running on a turn.
pub fn wait_out() {
    if spin_until(|| !is_under_way()) {
        return;
    }
    while STOPPER.fetch_update(SeqCst, SeqCst, |it| (it != FREE).then_some(HAS_SLEEPERS)).is_ok() {
        sleep(&STOPPER, HAS_SLEEPERS, LONGEST_SLEEP);
    }
}

/// The same. Returns whether any other thread had to be stopped.
pub fn begin() -> bool {
    while STOPPER.compare_exchange(FREE, TAKEN, SeqCst, SeqCst).is_err() {
        wait_out();
    }
    let queues = || (0..domains::count()).filter_map(domains::queue);
    // A turn that has once been seen at rest may be taken, but only to be lent again.
    let mut running = [None; super::keys::MOST_DOMAINS];
    running.iter_mut().zip(queues()).for_each(|(slot, it)| *slot = it.is_running().then_some(it));
    running.iter().flatten().for_each(|queue| queue.ask());
    for queue in running.iter().flatten() {
        let (never_rung, mut pause) = (AtomicU32::new(0), FIRST_REMINDER);
        spin_until(|| !queue.is_running());
        while queue.is_running() {
            queue.ask();
            sleep(&never_rung, 0, pause);
            pause = (pause + pause / 4).min(LONGEST_SLEEP);
        }
    }
    running.iter().any(Option::is_some)
}

pub fn end() {
    EPOCH.fetch_add(1, SeqCst);
    if STOPPER.swap(FREE, SeqCst) == HAS_SLEEPERS {
        wake(&STOPPER);
    }
}
