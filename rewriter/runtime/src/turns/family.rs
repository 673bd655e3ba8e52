//! What the threads and processes that share masks have in common. All of it is in shared memory.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_SHARED, PROT_READ, PROT_WRITE};

use super::contention::Stay;
use super::handshake::Handshake;
use super::keys::DOMAINS;
use super::queue::Queue;
use super::waiting::clock;
use crate::linux::{self, Result};

/// The domain where all threads start, and where those go that fight.
pub const COMMON: usize = 0;

/// Null while the process is alone.
static FAMILY: AtomicPtr<Family> = AtomicPtr::new(core::ptr::null_mut());

/// All zeros at first.
#[repr(C)]
pub struct Family {
    pub handshake: Handshake,
    /// Whether domains run in parallel. Otherwise all threads are in the common one, with every right. It changes
    /// only while no other thread runs.
    is_open: AtomicBool,
    stays_closed: AtomicBool,
    /// A [`Stay`] in the common domain for everyone.
    closure: [AtomicU64; 2],
    /// Domains are dealt out in turn.
    dealt: AtomicUsize,
    number: AtomicU64,
    /// Some members may be unable to signal each other, so each has a timer.
    pub needs_timers: AtomicBool,
    /// Their IDs mean nothing to each other.
    pub spans_namespaces: AtomicBool,
    pub queues: [Queue; DOMAINS],
}

pub fn get() -> Option<&'static Family> {
    // SAFETY: it is only used atomically, and is unmapped only by a process with one thread.
    unsafe { FAMILY.load(Relaxed).as_ref() }
}

/// For a process that is alone.
pub fn found() -> Result<()> {
    let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE);
    // SAFETY: the kernel picks a free address.
    let address = unsafe { syscall!(__NR_mmap, 0, size_of::<Family>(), protection, flags, -1, 0) }?;
    FAMILY.store(address as *mut Family, Relaxed);
    Ok(())
}

/// For a forked child that shares no masks.
pub fn leave() {
    let address = FAMILY.swap(core::ptr::null_mut(), Relaxed);
    if !address.is_null() {
        // SAFETY: this process has one thread, and forgets the family.
        let _ = unsafe { syscall!(__NR_munmap, address, size_of::<Family>()) };
    }
}

impl Family {
    pub fn is_open(&self) -> bool {
        self.is_open.load(SeqCst)
    }

    /// From 1 to 2⁶², and no other family's.
    pub fn number(&self) -> u64 {
        let mut random = [0; 8];
        linux::fill_random(&mut random);
        // It is no secret, whatever `verify` makes of randomness.
        crate::gate::declassify(&mut random);
        let drawn = (u64::from_le_bytes(random) >> 2).max(1);
        self.number.compare_exchange(0, drawn, SeqCst, SeqCst).err().unwrap_or(drawn)
    }

    fn closure(&self) -> Stay {
        let [length, end] = self.closure.each_ref().map(|it| it.load(Relaxed));
        Stay { length, end }
    }

    pub fn may_open(&self) -> bool {
        !self.stays_closed.load(Relaxed)
            && !self.spans_namespaces.load(SeqCst)
            && clock() >= self.closure().end
    }

    /// No other thread may be running, here and for the next two.
    pub fn open(&self) {
        self.is_open.store(true, SeqCst);
    }

    pub fn close_for_a_while(&self) {
        let Stay { length, end } = self.closure().next(clock());
        self.closure.iter().zip([length, end]).for_each(|(word, value)| word.store(value, Relaxed));
        self.is_open.store(false, SeqCst);
    }

    pub fn close_for_good(&self) {
        self.stays_closed.store(true, Relaxed);
        self.is_open.store(false, SeqCst);
    }

    /// One in which nobody runs or waits.
    pub fn idle_domain(&self) -> Option<usize> {
        let deal = |_| COMMON + 1 + self.dealt.fetch_add(1, Relaxed) % (DOMAINS - 1);
        let mut dealt = (1..DOMAINS).take_while(|_| self.is_open()).map(deal);
        dealt.find(|domain| self.queues[*domain].is_idle())
    }
}
