//! `mmap` and its relatives. They keep the program inside the arena and mirror each change in the shadow.

use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_abi::layout::{ARENA, PAGE};
use cfx_abi::module::HIGH_CODE_START;
use linux_raw_sys::errno::{EACCES, EINVAL, ENOMEM};
use linux_raw_sys::general::{
    MADV_COLLAPSE, MADV_DOFORK, MADV_DONTFORK, MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE,
    MADV_HUGEPAGE, MADV_KEEPONFORK, MADV_NOHUGEPAGE, MADV_REMOVE, MADV_WIPEONFORK, MAP_32BIT,
    MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_HUGETLB, MAP_PRIVATE, MAP_SHARED,
    MAP_SHARED_VALIDATE, MAP_STACK, PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE,
};

use super::ranges::RangeSet;
use super::segments::Segments;
use super::{shadow, writable};
use crate::limits::Shortage;
use crate::linux::{Errno, Result};
use crate::manifest::ModuleIndex;
use crate::modules::{self, Loaded};
use crate::mutex::Guard;
use crate::process::{PROCESS, Process};
use crate::syscalls::is_filtered;
use crate::turns::{Turn, has_parallel_threads};

pub(super) const HUGE_PAGE: u64 = 2 << 20;

/// The bits that say how a mapping is shared.
const MAP_TYPE: u32 = 0xf;

static HAS_WRITTEN_FILES: AtomicBool = AtomicBool::new(false);
static HAS_SHARED_MASKS: AtomicBool = AtomicBool::new(false);

/// Whether the program has ever mapped shared anonymous memory.
pub fn has_shared_masks() -> bool {
    HAS_SHARED_MASKS.load(Relaxed)
}

/// Whether the program could ever store to memory that can have no masks.
pub fn has_shared_files() -> bool {
    HAS_WRITTEN_FILES.load(Relaxed)
}

pub struct AddressSpace {
    /// Where the runtime may place a mapping.
    pub(super) free: RangeSet,
    placeable: Range<u64>,
    /// What must hold no masks: shared files, and constants that the program has made writable.
    pub shared_files: RangeSet,
    /// Private mappings of secret files.
    pub(super) secret_files: RangeSet,
    pub(super) segments: Segments,
    /// From the heap's start to the program break.
    heap: Range<u64>,
    /// The part of the first thread's stack that can be used.
    pub(super) stack: Range<u64>,
}

pub struct Request {
    pub address: u64,
    pub length: u64,
    pub protection: u32,
    pub flags: u32,
    pub descriptor: u64,
    pub offset: u64,
    /// For a shared file: the descriptor of its masks, if it has any.
    pub masks: Option<u64>,
}

impl Request {
    pub fn anonymous(address: u64, length: u64, protection: u32, flags: u32) -> Self {
        Self {
            address,
            length,
            protection,
            flags: flags | MAP_PRIVATE | MAP_ANONYMOUS,
            descriptor: u64::MAX,
            offset: 0,
            masks: None,
        }
    }
}

/// The whole pages of an address range that the program names.
pub(super) fn pages(address: u64, length: u64) -> Result<Range<u64>> {
    if !address.is_multiple_of(PAGE) {
        return Err(Errno(EINVAL));
    }
    let end = address.checked_add(length).filter(|end| *end <= ARENA.end).ok_or(Errno(ENOMEM))?;
    Ok(address..end.next_multiple_of(PAGE))
}

/// For a change that the program's memory has been through for good.
pub(super) fn mirrored(result: Result<()>) {
    if let Err(error) = result {
        Shortage::stop_if_any();
        stop!(
            "no room for the masks ({error}): they double a program's mappings, so raise vm.max_map_count"
        );
    }
}

fn explain_shortage(error: &Errno) {
    if *error == Errno(ENOMEM) {
        Shortage::explain_once();
    }
}

/// Maps at `address`, which is free. A seccomp filter may test the flags, so it sees the program's own.
///
/// # Safety
/// The range must be free, and in the arena.
unsafe fn map_in_room(address: u64, request: &Request) -> Result {
    let Request { length, protection, flags, descriptor, offset, .. } = *request;
    // DynamoRIO would take MAP_FIXED_NOREPLACE for a hint.
    let fixed = flags | MAP_FIXED;
    // SAFETY: the caller vouches for the range; a mapping that lands elsewhere is removed unused.
    unsafe {
        if !is_filtered() {
            return program_call!(
                __NR_mmap, address, length, protection, fixed, descriptor, offset
            );
        }
        let placed =
            program_call!(__NR_mmap, address, length, protection, flags, descriptor, offset)?;
        if placed == address {
            return Ok(address);
        }
        syscall!(__NR_munmap, placed, length)?;
        syscall!(__NR_mmap, address, length, protection, fixed, descriptor, offset)
    }
}

impl AddressSpace {
    pub const EMPTY: Self = Self {
        free: RangeSet::EMPTY,
        placeable: 0..0,
        shared_files: RangeSet::EMPTY,
        secret_files: RangeSet::EMPTY,
        segments: Segments::NONE,
        heap: 0..0,
        stack: 0..0,
    };

    /// Mappings go down from a random top, and the heap goes up from a random start below them all.
    pub fn randomize(&mut self, [top, heap]: [u64; 2]) {
        let spread = |random: u64| random % (ARENA.end / 8) / PAGE * PAGE;
        self.placeable = HIGH_CODE_START..ARENA.end - PAGE - spread(top);
        self.free.insert(&self.placeable);
        let heap = ARENA.end / 4 + spread(heap);
        self.heap = heap..heap;
    }

    pub fn find_room(&self, length: u64, alignment: u64) -> Result {
        let padded = pages(0, length)?.end.saturating_add(alignment - PAGE);
        self.free
            .highest_fit(padded)
            .map(|start| start.next_multiple_of(alignment))
            .ok_or(Errno(ENOMEM))
    }
}

/// For a change to the mappings at these addresses. Data and masks change one after the other, so if there may
/// be any masks, no other thread runs meanwhile.
pub fn lock_for_change(turn: &mut Turn, address: u64, length: u64) -> Guard<'static, Process> {
    let process = PROCESS.lock();
    if !has_parallel_threads() || !shadow::has_changed(&(address..address.saturating_add(length))) {
        return process;
    }
    drop(process);
    lock_alone(turn)
}

/// For work that touches the program's memory, which could otherwise wait for a page with the lock held.
pub fn lock_alone(turn: &mut Turn) -> Guard<'static, Process> {
    turn.stop_own_threads();
    PROCESS.lock()
}

impl Process {
    /// An executable mapping must be the translated code of `module`.
    pub fn map(&mut self, request: &Request, module: ModuleIndex) -> Result {
        let Request { address, length, protection, flags, descriptor, offset, masks } = *request;
        // A droppable page could go without its masks.
        if flags & MAP_TYPE > MAP_SHARED_VALIDATE {
            return Err(Errno(EINVAL));
        }
        let is_file = flags & MAP_ANONYMOUS == 0;
        let header = match protection & PROT_EXEC {
            0 => None,
            _ if !is_file || protection & PROT_WRITE != 0 => return Err(Errno(EACCES)),
            _ => Some(modules::header_at(descriptor, offset)?),
        };
        // SAFETY: the mapping lands in the arena, where the runtime keeps nothing.
        let mapped = unsafe {
            if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0 {
                pages(address, length)?;
                program_call!(__NR_mmap, address, length, protection, flags, descriptor, offset)
            } else if flags & MAP_32BIT != 0 {
                program_call!(__NR_mmap, 0, length, protection, flags, descriptor, offset)
            } else {
                let alignment = if flags & MAP_HUGETLB != 0 { HUGE_PAGE } else { PAGE };
                map_in_room(self.memory.find_room(length, alignment)?, request)
            }
        };
        let address = mapped.inspect_err(explain_shortage)?;
        let range = pages(address, length)?;
        if is_file && flags & MAP_SHARED != 0 && masks.is_none() {
            self.note_shared_file(&range);
        } else {
            self.note_mapped(&range);
            let sharing = if flags & MAP_SHARED != 0 { MAP_SHARED } else { MAP_PRIVATE };
            let from_file = |file| shadow::map_file(&range, protection, file, offset);
            masks
                .map_or_else(|| shadow::reset(&range, protection, sharing), from_file)
                .inspect_err(explain_shortage)
                .inspect_err(|_| _ = self.unmap(address, length))?;
            if flags & MAP_STACK != 0 {
                shadow::hint(&range, MADV_NOHUGEPAGE);
            }
            if sharing == MAP_SHARED {
                HAS_SHARED_MASKS.store(true, Relaxed);
            }
            self.keep_masks_off_constants(&range);
        }
        if protection & PROT_WRITE != 0 {
            self.note_writable(&range, true);
        }
        if let Some(header) = header {
            let loaded = Loaded { bias: address.wrapping_sub(header.address), header, module };
            self.modules
                .add(loaded, descriptor)
                .inspect_err(|_| _ = self.unmap(address, length))?;
        }
        Ok(address)
    }

    pub(super) fn note_writable(&self, range: &Range<u64>, is_writable: bool) {
        writable::set(range, is_writable);
        if is_writable && self.memory.shared_files.within(range).next().is_some() {
            HAS_WRITTEN_FILES.store(true, Relaxed);
        }
    }

    pub(super) fn note_shared_file(&mut self, range: &Range<u64>) {
        self.note_mapped(range);
        self.memory.shared_files.insert(range);
        mirrored(shadow::reset(range, PROT_NONE, MAP_PRIVATE));
    }

    /// A module's constants must have no masks even if the program writes them, just as a shared file.
    /// They have none yet.
    fn keep_masks_off_constants(&mut self, range: &Range<u64>) {
        for part in self.modules.constants_within(range) {
            self.memory.shared_files.insert(&part);
            mirrored(shadow::reset(&part, PROT_READ, MAP_PRIVATE));
        }
    }

    pub(super) fn note_mapped(&mut self, range: &Range<u64>) {
        self.modules.remove(range);
        self.modules.update_bindings(range, false);
        self.memory.shared_files.remove(range);
        self.memory.secret_files.remove(range);
        self.memory.free.remove(range);
        writable::set(range, false);
    }

    pub(super) fn note_unmapped(&mut self, range: &Range<u64>) {
        if !range.is_empty() {
            self.note_mapped(range);
            let placeable = &self.memory.placeable;
            self.memory
                .free
                .insert(&(range.start.max(placeable.start)..range.end.min(placeable.end)));
            mirrored(shadow::reset(range, PROT_NONE, MAP_PRIVATE));
        }
    }

    pub fn unmap(&mut self, address: u64, length: u64) -> Result {
        let range = pages(address, length).map_err(|_| Errno(EINVAL))?;
        // SAFETY: the range is in the arena, where the runtime keeps nothing.
        unsafe { program_call!(__NR_munmap, address, length) }?;
        self.note_unmapped(&range);
        Ok(0)
    }

    /// Nothing becomes executable this way, so that a JIT compiler falls back to interpreting.
    pub fn protect(&mut self, address: u64, length: u64, protection: u32) -> Result {
        let range = pages(address, length)?;
        if protection & PROT_EXEC != 0 {
            return Err(Errno(EACCES));
        }
        if protection != PROT_READ {
            self.modules.update_bindings(&range, false);
        }
        // SAFETY: the range is in the arena, and the runtime expects faults there.
        unsafe { program_call!(__NR_mprotect, address, length, protection) }
            .inspect_err(explain_shortage)?;
        if protection & PROT_WRITE != 0 {
            self.keep_masks_off_constants(&range);
        }
        self.protect_masks(&range, protection).inspect_err(|error| {
            // What cannot take masks must not take stores.
            explain_shortage(error);
            // SAFETY: as above.
            let _ = unsafe { syscall!(__NR_mprotect, address, length, protection & !PROT_WRITE) };
            mirrored(self.protect_masks(&range, PROT_READ));
        })?;
        // Another process could write what is shared.
        if protection == PROT_READ
            && self.memory.shared_files.within(&range).next().is_none()
            && shadow::first_shared(&range).is_none()
        {
            self.modules.update_bindings(&range, true);
        }
        Ok(0)
    }

    fn protect_masks(&self, range: &Range<u64>, protection: u32) -> Result<()> {
        self.note_writable(range, protection & PROT_WRITE != 0);
        self.memory.shared_files.gaps(range).try_for_each(|part| shadow::protect(&part, protection))
    }

    pub fn advise(&mut self, address: u64, length: u64, advice: u32) -> Result {
        let range = pages(address, length)?;
        let advice = match advice {
            // Freed lazily, a page and its masks could go at different times.
            MADV_FREE => MADV_DONTNEED,
            ..=MADV_COLLAPSE => advice,
            // Later advice may change what a page holds.
            _ => return Err(Errno(EINVAL)),
        };
        // SAFETY: the range is in the arena, where the runtime keeps nothing.
        let result = unsafe { program_call!(__NR_madvise, address, length, advice) };
        let changes_content = matches!(
            advice,
            MADV_DONTNEED
                | MADV_DONTNEED_LOCKED
                | MADV_REMOVE
                | MADV_WIPEONFORK
                | MADV_KEEPONFORK
                | MADV_DONTFORK
                | MADV_DOFORK
        );
        if matches!(advice, MADV_HUGEPAGE | MADV_NOHUGEPAGE) && result.is_ok() {
            shadow::hint(&range, advice);
        }
        // The kernel reports a gap in the range after it has done the rest.
        if changes_content && matches!(result, Ok(_) | Err(Errno(ENOMEM))) {
            self.modules.update_bindings(&range, false);
            for part in self.memory.shared_files.gaps(&range) {
                shadow::note_change(&part);
                let masks = shadow::of(&part);
                // SAFETY: the masks follow their data.
                let advise = |advice: u32| unsafe {
                    syscall!(__NR_madvise, masks.start, masks.end - masks.start, advice)
                };
                // `mlockall` locks masks too, and `munlock` does not unlock them.
                let advised = advise(advice).or_else(|error| match advice {
                    MADV_DONTNEED => advise(MADV_DONTNEED_LOCKED),
                    _ => Err(error),
                });
                if result.is_ok() {
                    mirrored(advised.map(drop));
                }
            }
            if matches!(advice, MADV_DONTNEED | MADV_DONTNEED_LOCKED) {
                self.mask_again(&range);
            }
        }
        result
    }

    /// Maps a part of the heap or the stack. For the original that takes no `mmap`, so it is not put to
    /// the program's seccomp filters.
    pub(super) fn map_own(&mut self, range: &Range<u64>, extra_flags: u32) -> Result<()> {
        let (length, protection) = (range.end - range.start, PROT_READ | PROT_WRITE);
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | extra_flags;
        // SAFETY: the range is in the arena, where the runtime keeps nothing.
        unsafe { syscall!(__NR_mmap, range.start, length, protection, flags, -1, 0) }
            .inspect_err(explain_shortage)?;
        shadow::reset(range, protection, MAP_PRIVATE)
            .inspect_err(explain_shortage)
            .inspect(|()| writable::set(range, true))
            .inspect_err(|_| _ = self.unmap_own(range))
    }

    fn unmap_own(&mut self, range: &Range<u64>) -> Result<()> {
        // SAFETY: the range is in the arena, where the runtime keeps nothing.
        unsafe { syscall!(__NR_munmap, range.start, range.end - range.start) }?;
        writable::set(range, false);
        mirrored(shadow::reset(range, PROT_NONE, MAP_PRIVATE));
        Ok(())
    }

    /// The kernel's own break belongs to the launcher, outside the arena.
    pub fn set_break(&mut self, wanted: u64) -> u64 {
        let heap = self.memory.heap.clone();
        if !(heap.start..HIGH_CODE_START).contains(&wanted) {
            return heap.end;
        }
        let (old_end, new_end) = (heap.end.next_multiple_of(PAGE), wanted.next_multiple_of(PAGE));
        let changed = match new_end.cmp(&old_end) {
            core::cmp::Ordering::Greater => self.map_own(&(old_end..new_end), 0),
            core::cmp::Ordering::Less => self.unmap_own(&(new_end..old_end)),
            core::cmp::Ordering::Equal => Ok(()),
        };
        if changed.is_ok() {
            self.memory.heap.end = wanted;
        }
        self.memory.heap.end
    }
}
