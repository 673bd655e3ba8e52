//! Tells pointers to writable memory from other values.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_abi::layout::{ARENA, SHADOW_BASE};
use cfx_taint::ones;

use super::shadow::{self, ADDRESS_LIMIT};
use crate::platform::{Mutex, maps, read_u64, recover_after_fork};
use crate::process::process;

/// Linux maps nothing below this by default.
pub const LOWEST_ADDRESS: u64 = 1 << 16;

/// The kernel extends the first thread's stack without a call.
const STACK_GROWTH: u64 = 64 << 20;

/// Sorted.
static WRITABLE: Mutex<Vec<Range<u64>>> = Mutex::new(Vec::new());
static STALE: AtomicBool = AtomicBool::new(true);

pub const REGION_BITS: u32 = 32;

/// For each aligned region of the address space, whether [`WRITABLE`] has ever reached into it.
static REGIONS: [AtomicBool; (ADDRESS_LIMIT >> REGION_BITS) as usize] =
    [const { AtomicBool::new(false) }; _];

/// For compiled code to read.
pub fn stale_flag() -> *const bool {
    STALE.as_ptr()
}

/// For compiled code to read, unless [`stale_flag`] is set.
pub fn regions() -> *const AtomicBool {
    REGIONS.as_ptr()
}

/// Whether the last list that was read has anything near the address.
pub fn may_be_writable(address: u64) -> bool {
    REGIONS.get((address >> REGION_BITS) as usize).is_some_and(|region| region.load(Relaxed))
}

/// The program has changed its mappings.
pub fn invalidate() {
    STALE.store(true, Relaxed);
}

pub fn after_fork() {
    recover_after_fork(&WRITABLE);
    invalidate();
}

/// The end of a mapping counts as part of it.
#[inline]
pub fn is_writable(address: u64) -> bool {
    (LOWEST_ADDRESS..ADDRESS_LIMIT).contains(&address) && is_listed(address)
}

fn is_listed(address: u64) -> bool {
    let mut ranges = WRITABLE.lock();
    if STALE.swap(false, Relaxed) {
        ranges.clear();
        let listed =
            maps::for_each(|maps::Mapping { mut addresses, is_writable, path, .. }| {
                if path == b"[stack]" {
                    addresses.start = addresses.start.saturating_sub(STACK_GROWTH);
                }
                ranges.extend(is_writable.then_some(addresses));
            });
        for range in ranges.iter() {
            let [first, last] = [range.start, range.end].map(|it| (it >> REGION_BITS) as usize);
            REGIONS.iter().take(last + 1).skip(first).for_each(|it| it.store(true, Relaxed));
        }
        // Until the list can be read nothing is a pointer, which errs toward secrecy.
        if listed.is_none() {
            invalidate();
        }
    }
    let next = ranges.partition_point(|range| range.end < address);
    ranges.get(next).is_some_and(|range| range.start <= address)
}

/// The taint of a load through a secret address. All of it is secret, except that pointers to writable
/// memory keep their own taint: hash tables and free lists would otherwise make every object secret.
#[inline(never)]
pub fn look_up(address: u64, len: u32, is_writable: impl Fn(u64) -> bool) -> u64 {
    let is_hardened = process().is_hardened;
    let mut taint = shadow::read(address, len);
    let skipped = address as u32 % 8;
    for start in (0..skipped + len).step_by(8) {
        let word = (address & !7).wrapping_add(start.into());
        let has_mask = is_hardened && ARENA.contains(&word);
        let mask = has_mask.then(|| read_u64(word + SHADOW_BASE)).flatten().unwrap_or(0);
        let value = read_u64(word).map(|data| data ^ mask);
        if !value.is_some_and(&is_writable) {
            taint |= ones(start + 8 - skipped) & !ones(start.saturating_sub(skipped));
        }
    }
    taint & ones(len)
}
