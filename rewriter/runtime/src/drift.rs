//! Records where unprofiled code met masked data.

use core::ffi::CStr;
use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering};

use cfx_abi::drift::{self, Event, Header, SLOTS_END, SLOTS_START};
use cfx_abi::layout::{PAGE, SHADOW_BASE};
use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    AT_FDCWD, MADV_POPULATE_WRITE, MAP_SHARED, O_CLOEXEC, O_NONBLOCK, O_RDWR, PROT_READ, PROT_WRITE,
};

use crate::linux::{self, Errno, File, Result};
use crate::memory::shadow;
use crate::message::stop_unless_explained;
use crate::process::PROCESS;
use crate::thread::Thread;

/// Where the log is mapped, or zero.
static LOG: AtomicU64 = AtomicU64::new(0);

/// A program that cannot write its log runs without one.
pub fn open_log(path: &CStr) {
    if let Ok(address) = map(path) {
        LOG.store(address, Ordering::Relaxed);
        count(offset_of!(Header, starts));
    }
}

fn map(path: &CStr) -> Result {
    let flags = O_RDWR | O_CLOEXEC | O_NONBLOCK;
    // SAFETY: the kernel only reads the path.
    let file = File(unsafe { syscall!(__NR_openat, AT_FDCWD, path.as_ptr(), flags) }?);
    let has_all_slots = linux::read_at::<u8>(file.0, SLOTS_END as u64 - 1).is_ok();
    if !has_all_slots || linux::read_at::<u64>(file.0, 0)? != drift::MAGIC {
        return Err(Errno(EINVAL));
    }
    // SAFETY: the kernel picks a free address.
    unsafe { syscall!(__NR_mmap, 0, SLOTS_END, PROT_READ | PROT_WRITE, MAP_SHARED, file.0, 0) }
}

/// `None` if touching these words would raise `SIGBUS`: the file was cut short, or the disk is full.
fn words(offset: usize, count: usize) -> Option<&'static [AtomicU64]> {
    let start = Some(LOG.load(Ordering::Relaxed)).filter(|log| *log != 0)? + offset as u64;
    let (page, length) = (start / PAGE * PAGE, start % PAGE + 8 * count as u64);
    // SAFETY: the advice changes no contents. Kernels before 5.14 do not know it.
    let is_backed = matches!(
        unsafe { syscall!(__NR_madvise, page, length, MADV_POPULATE_WRITE) },
        Ok(_) | Err(Errno(EINVAL))
    );
    // SAFETY: callers stay within the mapping, which is never removed and is only used atomically.
    is_backed.then(|| unsafe { core::slice::from_raw_parts(start as *const AtomicU64, count) })
}

fn count(offset: usize) {
    if let Some([counter]) = words(offset, 1) {
        counter.fetch_add(1, Ordering::Relaxed);
    }
}

fn record(event: Event) {
    let (word, slots) = (event.to_word(), event.slots());
    let takes_it = |slot: &AtomicU64| {
        let swapped = slot.compare_exchange(0, word, Ordering::Relaxed, Ordering::Relaxed);
        swapped.is_ok() || swapped == Err(word)
    };
    let slots = words(SLOTS_START + 8 * slots.start, slots.len());
    if !slots.is_some_and(|slots| slots.iter().any(takes_it)) {
        count(offset_of!(Header, lost));
    }
}

/// Records the instruction that the staging page names and sets its flag. Returns where it starts.
pub fn serve(thread: &Thread) -> u64 {
    let (number, process) = (thread.pages.staging.drift_site, PROCESS.lock());
    let site = process.modules.running_at(thread.pages.staging.resume).and_then(|module| {
        let flags = module.bias + u64::from(module.numbered_origin(0)?.translated);
        Some((module, module.numbered_origin(number)?, flags))
    });
    let Some((module, origin, flags)) = site else {
        stop!("internal error: drift at an unknown place");
    };
    // The program may have changed the protection of its code, and so of the flags, since the last time.
    let pages = flags / PAGE * PAGE..(flags + module.header.origin_count).next_multiple_of(PAGE);
    if let Err(error) = shadow::protect(&pages, PROT_WRITE) {
        stop_unless_explained(format_args!("cannot map the flags for drift: {error}"));
    }
    // SAFETY: the byte is a mask of translated code, and writable while the process is locked.
    unsafe { ((flags + u64::from(number) + SHADOW_BASE) as *mut u8).write_volatile(1) };
    let start = module.bias + u64::from(origin.translated);
    let event = Event { module: module.module as u32, address: origin.original };
    drop(process);
    record(event);
    start
}
