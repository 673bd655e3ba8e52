//! Keeps [`WRITABLE_PAGES`], by which translated code tells a pointer from other values.

use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_abi::layout::{PAGE, WRITABLE_PAGES};
use linux_raw_sys::general::{MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_READ, PROT_WRITE};

use super::shadow;
use crate::linux::Result;

pub const SIZE: u64 = WRITABLE_PAGES.end - WRITABLE_PAGES.start;

/// The table is made writable a chunk at a time, so that limits on data count little of it.
const CHUNK: u64 = 64 << 10;

/// Of a larger mapping, only this much at each end is marked. A missing mark costs only speed.
const MOST_MARKED: u64 = 4 << 30;

/// Changed only while the process is locked.
static IS_IN_USE: [AtomicBool; (SIZE / CHUNK) as usize] = [const { AtomicBool::new(false) }; _];

pub fn reserve() -> Result<()> {
    shadow::map_zeros(&WRITABLE_PAGES, PROT_READ, MAP_PRIVATE | MAP_FIXED_NOREPLACE)
}

/// `address` must be in the arena.
pub fn contains(address: u64) -> bool {
    // SAFETY: all of the table can be read.
    unsafe { ((WRITABLE_PAGES.start + address / PAGE) as *const u8).read() != 0 }
}

/// `range` must be whole pages of the arena.
pub fn set(range: &Range<u64>, is_writable: bool) {
    if is_writable && range.end - range.start > 2 * MOST_MARKED {
        set(&(range.start..range.start + MOST_MARKED), true);
        return set(&(range.end - MOST_MARKED..range.end), true);
    }
    let entries = range.start / PAGE..range.end / PAGE;
    for chunk in entries.start / CHUNK..entries.end.div_ceil(CHUNK) {
        let (is_in_use, start) = (&IS_IN_USE[chunk as usize], chunk * CHUNK);
        if is_writable && !is_in_use.load(Relaxed) {
            let address = WRITABLE_PAGES.start + start;
            // SAFETY: the chunk is part of the table, and keeps its contents.
            let made = unsafe { syscall!(__NR_mprotect, address, CHUNK, PROT_READ | PROT_WRITE) };
            is_in_use.store(made.is_ok(), Relaxed);
        }
        if is_in_use.load(Relaxed) {
            let (first, end) = (entries.start.max(start), entries.end.min(start + CHUNK));
            let address = (WRITABLE_PAGES.start + first) as *mut u8;
            // SAFETY: the entries are writable, and no reference to them is kept.
            let part = unsafe {
                core::slice::from_raw_parts_mut(address, end.saturating_sub(first) as usize)
            };
            // Pages of the table that hold no mark stay untouched.
            if is_writable || part.iter().fold(0, |any, entry| any | entry) != 0 {
                part.fill(is_writable.into());
            }
        }
    }
}
