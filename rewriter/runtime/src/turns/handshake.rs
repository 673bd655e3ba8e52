//! Brings all other threads to a boundary between instructions, and keeps them there.
//!
//! The *stopper* announces itself and then looks at each turn. A thread takes its turn and then looks for a
//! stopper. So one of the two sees the other.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicU64};

use super::keys::DOMAINS;
use super::queue::{Queue, Watch};
use super::waiting::{Identity, Stall, sleep, spin_until, wake};

const FREE: u32 = 0;
const HAS_SLEEPERS: u32 = 1;

/// After how many nanoseconds a thread that still runs is asked again.
const FIRST_REMINDER: u64 = 50_000;
const LONGEST_SLEEP: u64 = 100_000_000;

#[repr(C)]
pub struct Handshake {
    /// [`FREE`], or twice the stopper's process, and perhaps [`HAS_SLEEPERS`].
    stopper: AtomicU32,
    epoch: AtomicU64,
}

impl Handshake {
    pub fn is_under_way(&self) -> bool {
        self.stopper.load(SeqCst) != FREE
    }

    /// How many have ended. Rights change only within one.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// The caller must not be running on a turn. Another process that is dead or stopped is not waited for.
    pub fn wait_out(&self, caller: Identity) {
        if spin_until(|| !self.is_under_way()) {
            return;
        }
        let announce = |word| (word != FREE).then_some(word | HAS_SLEEPERS);
        let mut stall = Stall::default();
        while let Ok(word) = self.stopper.fetch_update(SeqCst, SeqCst, announce) {
            let (process, epoch) = (word >> 1, self.epoch());
            if sleep(&self.stopper, word | HAS_SLEEPERS, LONGEST_SLEEP)
                && process != caller.process()
                && stall.has_lasted(Some(process), LONGEST_SLEEP)
                && epoch == self.epoch()
            {
                self.end(process);
            }
        }
    }

    /// Nor here.
    pub fn begin(&self, caller: Identity, queues: &[Queue; DOMAINS]) {
        while self.stopper.compare_exchange(FREE, caller.process() << 1, SeqCst, SeqCst).is_err() {
            self.wait_out(caller);
        }
        // A turn that has once been seen at rest may be taken, but only to be lent again.
        let running = queues.each_ref().map(|queue| queue.is_running().then_some(queue));
        running.iter().flatten().for_each(|queue| queue.ask());
        for queue in running.iter().flatten() {
            let (mut watch, mut pause) = (Watch::default(), FIRST_REMINDER);
            spin_until(|| !queue.is_running());
            while queue.is_running() {
                queue.urge(caller, &mut watch, pause);
                sleep(&AtomicU32::new(0), 0, pause);
                pause = (pause + pause / 4).min(LONGEST_SLEEP);
            }
        }
    }

    /// Ends that of this process, if it is still under way.
    pub fn end(&self, process: u32) {
        self.epoch.fetch_add(1, SeqCst);
        let free = |word: u32| (word >> 1 == process).then_some(FREE);
        if self
            .stopper
            .fetch_update(SeqCst, SeqCst, free)
            .is_ok_and(|word| word & HAS_SLEEPERS != 0)
        {
            wake(&self.stopper);
        }
    }
}
