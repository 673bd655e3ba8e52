//! Which domains there are, and who is in them. Their number changes only while no other thread runs.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};

use linux_raw_sys::general::{
    MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE,
};

use super::keys::{self, MOST_DOMAINS};
use super::queue::Queue;
use crate::linux::Result;
use crate::memory::owners;
use crate::process::settings;

/// Where all threads start, and where those go that fight. It is the only one that processes share.
pub const COMMON: usize = 0;

/// Null until a domain is first needed, and so all while the process is alone.
static QUEUES: [AtomicPtr<Queue>; MOST_DOMAINS] =
    [const { AtomicPtr::new(core::ptr::null_mut()) }; _];
static MEMBERS: [AtomicU32; MOST_DOMAINS] = [const { AtomicU32::new(0) }; _];

/// How many there are beside the common one.
static OTHERS: AtomicUsize = AtomicUsize::new(0);
static IS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

pub fn queue(domain: usize) -> Option<&'static Queue> {
    // SAFETY: a queue is only used atomically, and is unmapped only by a process with one thread.
    unsafe { QUEUES[domain].load(Relaxed).as_ref() }
}

pub fn count() -> usize {
    1 + OTHERS.load(SeqCst)
}

/// Whether threads may be running in parallel.
pub fn are_open() -> bool {
    count() > 1
}

pub fn map_queue(domain: usize) -> Result<()> {
    let sharing = if domain == COMMON { MAP_SHARED } else { MAP_PRIVATE };
    let (protection, flags) = (PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE);
    if queue(domain).is_none() {
        // SAFETY: the kernel picks a free address.
        let address =
            unsafe { syscall!(__NR_mmap, 0, size_of::<Queue>(), protection, flags, -1, 0) }?;
        QUEUES[domain].store(address as *mut Queue, SeqCst);
    }
    Ok(())
}

/// Tries to let threads run in parallel. The caller has the common turn, and the next to get it sees the result.
pub fn open() {
    if are_open() || IS_FORBIDDEN.load(Relaxed) {
        return;
    }
    // The verifier judges one store at a time.
    let count = if settings().is_emulated || processors() < 2 { 0 } else { keys::allocate() };
    OTHERS.store(count.saturating_sub(1), SeqCst);
    if count < 2 || owners::freeze_all().is_err() {
        close();
    }
}

/// Has all threads take the common turn for good. No other may be running.
pub fn close() {
    IS_FORBIDDEN.store(true, Relaxed);
    if OTHERS.swap(0, SeqCst) != 0 {
        owners::release_all();
    }
}

fn processors() -> u32 {
    let mut set = [0_u64; 64];
    // SAFETY: the kernel writes only `set`.
    let _ = unsafe { syscall!(__NR_sched_getaffinity, 0, size_of_val(&set), &raw mut set) };
    set.iter().map(|word| word.count_ones()).sum()
}

/// In a forked child, which has one thread.
pub fn after_fork(keeps_common: bool) {
    let was_forbidden = IS_FORBIDDEN.load(Relaxed);
    close();
    IS_FORBIDDEN.store(was_forbidden, Relaxed);
    MEMBERS.iter().for_each(|members| members.store(0, Relaxed));
    for queue in QUEUES.iter().skip(keeps_common.into()) {
        let address = queue.swap(core::ptr::null_mut(), Relaxed);
        if !address.is_null() {
            // SAFETY: this process has one thread, and forgets the queue.
            let _ = unsafe { syscall!(__NR_munmap, address, size_of::<Queue>()) };
        }
    }
}

pub fn join(domain: usize) {
    MEMBERS[domain].fetch_add(1, Relaxed);
}

pub fn leave(domain: usize) {
    MEMBERS[domain].fetch_sub(1, Relaxed);
}

/// One with fewer members than a thread that leaves `domain` would leave behind. The caller has a turn.
pub fn emptier_than(domain: usize) -> Option<usize> {
    /// Two threads that move at once must not both map a queue.
    static MAPPING: crate::mutex::Mutex<()> = crate::mutex::Mutex::new(());
    let members = |domain: &usize| MEMBERS[*domain].load(Relaxed);
    let emptiest = (COMMON + 1..count()).min_by_key(members)?;
    let _mapping = MAPPING.lock();
    (members(&emptiest) + 1 < members(&domain) && map_queue(emptiest).is_ok()).then_some(emptiest)
}
