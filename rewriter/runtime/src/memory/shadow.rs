//! The shadow plane's mappings.
//!
//! All of it is always readable. A part is writable just where the program's memory is, so that a store
//! to read-only memory faults before it changes a mask. Under a shared file it is never writable: the
//! file must get no mask.
//!
//! Most of a program's mappings are read-only, and for their masks the reservation does as it is.

use core::ops::Range;

use cfx_abi::layout::{ARENA, PAGE, SHADOW_BASE};
use cfx_abi::module::branch_table_entry;
use linux_raw_sys::general::{
    MADV_DONTDUMP, MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE,
    MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE, RLIMIT_DATA,
};

use super::mapping::HUGE_PAGE;
use super::owners;
use super::ranges::RangeSet;
use crate::limits;
use crate::linux::Result;
use crate::mutex::Mutex;
use crate::turns::keys;

/// The program's addresses whose masks may be anything but private, read-only zeros with the attributes of
/// the reservation. Locked only while the process is, so a forked child never finds it held.
static CHANGED: Mutex<RangeSet> = Mutex::new(RangeSet::EMPTY);

/// Those whose masks can be written. Only these have [keys](super::owners).
static WRITABLE: Mutex<RangeSet> = Mutex::new(RangeSet::EMPTY);

/// Those whose masks other processes may share, [objects](super::shared_objects) included.
static SHARED: Mutex<RangeSet> = Mutex::new(RangeSet::EMPTY);

pub(super) fn first_shared(range: &Range<u64>) -> Option<Range<u64>> {
    SHARED.lock().within(range).next()
}

/// Whether a forked child would share masks with this process.
pub fn is_any_shared() -> bool {
    first_shared(&ARENA).is_some()
}

/// Must come before any change to the mapping of these addresses' masks that is made outside this module.
pub fn note_change(range: &Range<u64>) {
    CHANGED.lock().insert(range);
}

pub(super) fn has_changed(range: &Range<u64>) -> bool {
    CHANGED.lock().within(range).next().is_some()
}

pub fn of(range: &Range<u64>) -> Range<u64> {
    range.start + SHADOW_BASE..range.end + SHADOW_BASE
}

/// The shadow and the branch tables on either side of it.
pub const RESERVED: Range<u64> = branch_table_entry(0)..branch_table_entry(ARENA.end);

pub fn reserve() -> Result<()> {
    map_zeros(&RESERVED, PROT_READ, MAP_PRIVATE | MAP_FIXED_NOREPLACE)
}

/// Whether a limit on data has room for `growth` more bytes and their masks.
pub fn try_growing(growth: u64) -> Result<()> {
    if growth == 0 || limits::in_force(RLIMIT_DATA).is_ok_and(|[soft, _]| soft == u64::MAX) {
        return Ok(());
    }
    let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
    // SAFETY: the kernel picks a free address, and nothing uses it.
    unsafe {
        let trial = syscall!(__NR_mmap, 0, 2 * growth, protection, flags, -1, 0)?;
        syscall!(__NR_munmap, trial, 2 * growth).map(drop)
    }
}

/// Maps memory of the runtime's own, which core dumps leave out. `range` must be in the shadow, the
/// branch tables or a thread's area.
pub fn map_zeros(range: &Range<u64>, protection: u32, flags: u32) -> Result<()> {
    let (length, flags) = (range.end - range.start, flags | MAP_ANONYMOUS | MAP_NORESERVE);
    // SAFETY: callers replace only masks and table entries, of which no reference is kept.
    unsafe {
        syscall!(__NR_mmap, range.start, length, protection, flags, -1, 0)?;
        syscall!(__NR_madvise, range.start, length, MADV_DONTDUMP).map(drop)
    }
}

/// Zeroes the masks of `range`, which the program has mapped with this protection and sharing.
pub fn reset(range: &Range<u64>, protection: u32, sharing: u32) -> Result<()> {
    let is_reserved = sharing == MAP_PRIVATE && !has_changed(range);
    if protection & PROT_WRITE == 0 && sharing == MAP_PRIVATE {
        // Reading a large range has filled page tables, which mapping it anew gives back.
        if !is_reserved || protection == PROT_NONE && range.end - range.start >= HUGE_PAGE {
            map_zeros(&of(range), PROT_READ, MAP_PRIVATE | MAP_FIXED)?;
            CHANGED.lock().remove(range);
            note_mapping(range, PROT_READ, sharing)?;
        }
        return Ok(());
    }
    if is_reserved {
        return protect(range, protection);
    }
    note_change(range);
    map_zeros(&of(range), PROT_READ | protection & PROT_WRITE, sharing | MAP_FIXED)?;
    note_mapping(range, protection, sharing)?;
    // The kernel lets a mapping that replaces another exceed the limit on data, and refuses the next.
    try_growing(if protection & PROT_WRITE == 0 { 0 } else { PAGE })
}

/// Gives `range` the masks at this offset of a file.
pub(super) fn map_file(range: &Range<u64>, protection: u32, file: u64, offset: u64) -> Result<()> {
    note_change(range);
    let (start, length) = (of(range).start, range.end - range.start);
    let (protection, flags) = (PROT_READ | protection & PROT_WRITE, MAP_SHARED | MAP_FIXED);
    // SAFETY: only masks are replaced.
    unsafe {
        syscall!(__NR_mmap, start, length, protection, flags, file, offset)?;
        syscall!(__NR_madvise, start, length, MADV_DONTDUMP)?;
    }
    note_mapping(range, protection, MAP_SHARED)
}

/// For masks that have just been mapped, which no other thread is using.
pub(super) fn note_mapping(range: &Range<u64>, protection: u32, sharing: u32) -> Result<()> {
    match sharing {
        MAP_SHARED => SHARED.lock().insert(range),
        _ => SHARED.lock().remove(range),
    }
    note_protection(range, protection);
    owners::freeze(range)
}

pub fn protect(range: &Range<u64>, protection: u32) -> Result<()> {
    let protection = PROT_READ | protection & PROT_WRITE;
    if protection != PROT_READ {
        note_change(range);
    } else if !has_changed(range) {
        return Ok(());
    }
    let (start, length) = (of(range).start, range.end - range.start);
    let key = if protection == PROT_READ { 0 } else { keys::frozen() };
    // SAFETY: the masks stay readable, and the runtime expects faults when it uses them.
    unsafe {
        match owners::keys_private_masks() {
            true => syscall!(__NR_pkey_mprotect, start, length, protection, key),
            false => syscall!(__NR_mprotect, start, length, protection),
        }
    }?;
    note_protection(range, protection);
    owners::freeze_shared(range)
}

/// For masks that have just been given this protection, and no owner.
fn note_protection(range: &Range<u64>, protection: u32) {
    match protection & PROT_WRITE {
        0 => WRITABLE.lock().remove(range),
        _ => WRITABLE.lock().insert(range),
    }
    if owners::keys_private_masks() {
        owners::forget(range);
    }
}

/// The protection and the sharing of a page's masks.
pub(super) fn mapping_at(address: u64) -> (u32, u32) {
    let writing = if WRITABLE.lock().contains(address) { PROT_WRITE } else { 0 };
    (PROT_READ | writing, if SHARED.lock().contains(address) { MAP_SHARED } else { MAP_PRIVATE })
}

/// Visits the parts of `range` whose masks can be written, and are shared or are not.
pub(super) fn for_each_writable(
    range: &Range<u64>,
    is_shared: bool,
    mut visit: impl FnMut(&Range<u64>) -> Result<()>,
) -> Result<()> {
    let (writable, shared) = (WRITABLE.lock(), SHARED.lock());
    writable.within(range).try_for_each(|part| match is_shared {
        true => shared.within(&part).try_for_each(|part| visit(&part)),
        false => shared.gaps(&part).try_for_each(|part| visit(&part)),
    })
}

/// For masks that can be written.
pub(super) fn set_key(range: &Range<u64>, key: u32) -> Result<()> {
    let (start, length) = (of(range).start, range.end - range.start);
    // SAFETY: the runtime expects faults when it uses masks.
    unsafe { syscall!(__NR_pkey_mprotect, start, length, PROT_READ | PROT_WRITE, key) }.map(drop)
}

/// Gives the masks advice that changes no contents, and that the kernel may not know.
pub fn hint(range: &Range<u64>, advice: u32) {
    note_change(range);
    // SAFETY: the masks keep their values.
    let _ = unsafe { syscall!(__NR_madvise, of(range).start, range.end - range.start, advice) };
}
