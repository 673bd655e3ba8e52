//! Records samples of slow code, and places where a channel was not closed.

use core::ffi::CStr;
use core::hint::select_unpredictable;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cfx_abi::drift::{self, COUNTS_END, Event, Header, SLOTS_END, SLOTS_START};
use cfx_abi::layout::{PAGE, SHADOW_BASE};
use cfx_abi::thread::SLOW_BUDGETS;
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    AT_FDCWD, MADV_POPULATE_WRITE, MAP_SHARED, O_CLOEXEC, O_NONBLOCK, O_RDWR, PROT_READ, PROT_WRITE,
};

use crate::linux::{self, Errno, File, Result};
use crate::memory::shadow;
use crate::message::stop_unless_explained;
use crate::process::PROCESS;
use crate::thread::Thread;

/// How many slow instructions lie between samples. The distance starts short, so that a short run
/// registers, and grows to where a sample's few microseconds do not matter.
pub const FIRST_BUDGET: i32 = 1 << 10;
const LARGEST_BUDGET: i32 = 1 << 20;

/// Where the log is mapped, or zero.
static LOG: AtomicU64 = AtomicU64::new(0);

/// A program that cannot write its log runs without one.
pub fn open_log(path: &CStr) {
    if let Ok(address) = map(path) {
        LOG.store(address, Relaxed);
        if let Some([starts]) = words(offset_of!(Header, starts), 1) {
            starts.fetch_add(1, Relaxed);
        }
    }
}

fn map(path: &CStr) -> Result {
    let flags = O_RDWR | O_CLOEXEC | O_NONBLOCK;
    // SAFETY: the kernel only reads the path.
    let file = File(unsafe { syscall!(__NR_openat, AT_FDCWD, path.as_ptr(), flags) }?);
    let has_all_slots = linux::read_at::<u8>(file.0, COUNTS_END as u64 - 1).is_ok();
    if !has_all_slots || linux::read_at::<u64>(file.0, 0)? != drift::MAGIC {
        return Err(Errno(EINVAL));
    }
    // SAFETY: the kernel picks a free address.
    unsafe { syscall!(__NR_mmap, 0, COUNTS_END, PROT_READ | PROT_WRITE, MAP_SHARED, file.0, 0) }
}

/// `None` if touching these words would raise `SIGBUS`: the file was cut short, or the disk is full.
fn words(offset: usize, count: usize) -> Option<&'static [AtomicU64]> {
    let start = Some(LOG.load(Relaxed)).filter(|log| *log != 0)? + offset as u64;
    let (page, length) = (start / PAGE * PAGE, start % PAGE + 8 * count as u64);
    // SAFETY: the advice changes no contents. Kernels before 5.14 do not know it.
    let is_backed = matches!(
        unsafe { syscall!(__NR_madvise, page, length, MADV_POPULATE_WRITE) },
        Ok(_) | Err(Errno(EINVAL))
    );
    // SAFETY: callers stay within the mapping, which is never removed and is only used atomically.
    is_backed.then(|| unsafe { core::slice::from_raw_parts(start as *const AtomicU64, count) })
}

/// Runs the same instructions whatever the log holds, so that two runs of a program can be compared.
fn record(event: Event, count: u64) {
    let (word, places) = (event.to_word(), event.slots());
    let part = |start: usize| words(start + 8 * places.start, places.len());
    let Some([lost]) = words(offset_of!(Header, lost), 1) else { return };
    let Some((slots, counts)) = part(SLOTS_START).zip(part(SLOTS_END)) else {
        lost.fetch_add(1, Relaxed);
        return;
    };
    let (mut chosen, mut has_slot) = (0, false);
    // Another process may take the free slot first.
    for _ in 0..2 {
        for (index, slot) in slots.iter().enumerate().rev() {
            let held = slot.load(Relaxed);
            let will_do = core::hint::black_box(held.min(held ^ word)) == 0;
            chosen = select_unpredictable(will_do, index, chosen);
        }
        let _ = slots[chosen].compare_exchange(0, word, Relaxed, Relaxed);
        has_slot = slots[chosen].load(Relaxed) == word;
    }
    let counter = select_unpredictable(has_slot, &counts[chosen], lost);
    counter.fetch_add(select_unpredictable(has_slot, count, 1), Relaxed);
}

/// The instruction that the staging page names.
struct Site {
    event: Event,
    start: u64,
    /// The flag of the module's first site, and how many sites there are.
    flags: u64,
    count: u64,
}

fn site(thread: &Thread, is_deviation: bool) -> Site {
    let (staging, process) = (&thread.pages.staging, PROCESS.lock());
    let found = process.modules.running_at(staging.resume).and_then(|module| {
        let origin = module.numbered_origin(staging.drift_site)?;
        Some(Site {
            event: Event { module: module.module as u32, address: origin.original, is_deviation },
            start: module.bias + u64::from(origin.translated),
            flags: module.bias + u64::from(module.numbered_origin(0)?.translated),
            count: module.header.origin_count,
        })
    });
    found.unwrap_or_else(|| stop!("internal error: drift at an unknown place"))
}

/// Counts the budget that was used up, and gives a new one. Returns where the site starts.
pub fn sample(thread: &mut Thread) -> u64 {
    let Site { event, start, .. } = site(thread, false);
    let budget = thread.pages.staging.drift_site as usize % SLOW_BUDGETS;
    let (given, left) =
        (thread.budgets_given[budget], &mut thread.pages.block.slow_budgets[budget]);
    record(event, given.abs_diff(*left).into());
    // Uneven steps, so that samples do not keep to one place in a loop.
    *left = if given < LARGEST_BUDGET { given + given / 4 + 1 } else { given / 2 + given % 8191 };
    thread.budgets_given[budget] = *left;
    start
}

/// Records the deviation and sets its flag.
pub fn note_deviation(thread: &Thread) {
    let Site { event, flags, count, .. } = site(thread, true);
    let unchanging = PROCESS.lock();
    // The program may have changed the protection of its code, and so of the flags, since the last time.
    let pages = flags / PAGE * PAGE..(flags + count).next_multiple_of(PAGE);
    if let Err(error) = shadow::protect(&pages, PROT_WRITE) {
        stop_unless_explained(format_args!("cannot map the flags for drift: {error}"));
    }
    let flag = flags + u64::from(thread.pages.staging.drift_site) + SHADOW_BASE;
    // SAFETY: the byte is a mask of translated code, and writable while the process is locked.
    unsafe { (flag as *mut u8).write_volatile(1) };
    drop(unchanging);
    record(event, 1);
}
