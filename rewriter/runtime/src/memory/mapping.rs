//! `mmap` and its relatives. They keep the program inside the arena and mirror each change in the shadow.

use core::ops::Range;

use cfx_abi::layout::{ARENA, PAGE};
use cfx_abi::module::HIGH_CODE_START;
use linux_raw_sys::errno::{EACCES, EINVAL, ENOMEM};
use linux_raw_sys::general::{
    MADV_DOFORK, MADV_DONTFORK, MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_KEEPONFORK,
    MADV_REMOVE, MADV_WIPEONFORK, MAP_32BIT, MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE,
    MAP_HUGETLB, MAP_PRIVATE, MAP_SHARED, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE,
    PROT_EXEC, PROT_NONE, PROT_READ, PROT_WRITE,
};

use super::ranges::RangeSet;
use super::shadow;
use crate::linux::{Errno, Result};
use crate::manifest::ModuleIndex;
use crate::modules::{self, Loaded};
use crate::process::Process;

const HUGE_PAGE: u64 = 2 << 20;

pub struct AddressSpace {
    /// Where the runtime may place a mapping.
    free: RangeSet,
    placeable: Range<u64>,
    pub shared_files: RangeSet,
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
        }
    }
}

/// The whole pages of an address range that the program names.
fn pages(address: u64, length: u64) -> Result<Range<u64>> {
    if !address.is_multiple_of(PAGE) {
        return Err(Errno(EINVAL));
    }
    let end = address.checked_add(length).filter(|end| *end <= ARENA.end).ok_or(Errno(ENOMEM))?;
    Ok(address..end.next_multiple_of(PAGE))
}

fn mirrored(result: Result<()>) {
    if let Err(error) = result {
        stop!("cannot map masks for the program's memory: {error}");
    }
}

impl AddressSpace {
    pub const EMPTY: Self = Self {
        free: RangeSet::EMPTY,
        placeable: 0..0,
        shared_files: RangeSet::EMPTY,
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

impl Process {
    /// An executable mapping must be the translated code of `module`.
    pub fn map(&mut self, request: &Request, module: ModuleIndex) -> Result {
        let Request { mut address, length, protection, mut flags, descriptor, offset } = *request;
        let is_file = flags & MAP_ANONYMOUS == 0;
        let header = match protection & PROT_EXEC {
            0 => None,
            _ if !is_file || protection & PROT_WRITE != 0 => return Err(Errno(EACCES)),
            _ => Some(modules::header_at(descriptor, offset)?),
        };
        if flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) != 0 {
            pages(address, length)?;
        } else if flags & MAP_32BIT != 0 {
            address = 0;
        } else {
            address = self
                .memory
                .find_room(length, if flags & MAP_HUGETLB != 0 { HUGE_PAGE } else { PAGE })?;
            // The room is known to be free. DynamoRIO would take MAP_FIXED_NOREPLACE for a hint.
            flags |= MAP_FIXED;
        }
        // SAFETY: the mapping lands in the arena, where the runtime keeps nothing.
        let address =
            unsafe { syscall!(__NR_mmap, address, length, protection, flags, descriptor, offset) }?;
        let range = pages(address, length)?;
        self.note_mapped(&range);
        mirrored(match (flags & MAP_SHARED != 0, is_file) {
            (true, true) => {
                self.memory.shared_files.insert(&range);
                shadow::reset(&range, PROT_NONE, MAP_PRIVATE)
            }
            (true, false) => shadow::reset(&range, protection, MAP_SHARED),
            (false, _) => shadow::reset(&range, protection, MAP_PRIVATE),
        });
        if let Some(header) = header {
            let loaded = Loaded { bias: address.wrapping_sub(header.address), header, module };
            self.modules
                .add(loaded, descriptor)
                .inspect_err(|_| _ = self.unmap(address, length))?;
        }
        Ok(address)
    }

    fn note_mapped(&mut self, range: &Range<u64>) {
        self.modules.remove(range);
        self.memory.shared_files.remove(range);
        self.memory.free.remove(range);
    }

    fn note_unmapped(&mut self, range: &Range<u64>) {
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
        unsafe { syscall!(__NR_munmap, address, length) }?;
        self.note_unmapped(&range);
        Ok(0)
    }

    /// Nothing becomes executable this way, so that a JIT compiler falls back to interpreting.
    pub fn protect(&mut self, address: u64, length: u64, protection: u32) -> Result {
        let range = pages(address, length)?;
        if protection & PROT_EXEC != 0 {
            return Err(Errno(EACCES));
        }
        // SAFETY: the range is in the arena, and the runtime expects faults there.
        unsafe { syscall!(__NR_mprotect, address, length, protection) }?;
        let mut next = range.start;
        for shared in self.memory.shared_files.within(&range) {
            mirrored(shadow::protect(&(next..shared.start), protection));
            next = shared.end;
        }
        mirrored(shadow::protect(&(next..range.end), protection));
        Ok(0)
    }

    pub fn advise(&mut self, address: u64, length: u64, advice: u32) -> Result {
        let range = pages(address, length)?;
        // Freed lazily, a page and its masks could go at different times.
        let advice = if advice == MADV_FREE { MADV_DONTNEED } else { advice };
        // SAFETY: the range is in the arena, where the runtime keeps nothing.
        unsafe { syscall!(__NR_madvise, address, length, advice) }?;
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
        if changes_content && !self.memory.shared_files.contains(address) {
            // SAFETY: the masks follow their data.
            mirrored(
                unsafe { syscall!(__NR_madvise, shadow::of(&range).start, length, advice) }
                    .map(drop),
            );
        }
        Ok(0)
    }

    pub fn remap(
        &mut self,
        address: u64,
        old_length: u64,
        length: u64,
        flags: u32,
        wanted: u64,
    ) -> Result {
        let old = pages(address, old_length)?;
        let in_place = pages(address, length)?;
        let (to, flags) = if flags & MREMAP_FIXED != 0 {
            (wanted, flags)
        } else if flags & MREMAP_MAYMOVE != 0
            && (in_place.end > old.end || flags & MREMAP_DONTUNMAP != 0)
        {
            (self.memory.find_room(length, PAGE)?, flags | MREMAP_FIXED)
        } else {
            (address, flags)
        };
        let new = pages(to, length)?;
        // SAFETY: both ranges are in the arena, where the runtime keeps nothing.
        unsafe { syscall!(__NR_mremap, address, old_length, length, flags, to) }?;

        let is_shared_file = self.memory.shared_files.contains(address);
        self.note_mapped(&new);
        if is_shared_file {
            self.memory.shared_files.insert(&new);
            mirrored(shadow::reset(&new, PROT_NONE, MAP_PRIVATE));
        } else {
            mirrored(remap_masks(&old, &new, flags));
        }
        if to == address {
            self.note_unmapped(&(new.end..old.end));
        } else if flags & MREMAP_DONTUNMAP == 0 {
            self.note_unmapped(&old);
        }
        Ok(to)
    }

    /// The kernel's own break belongs to the launcher, outside the arena.
    pub fn set_break(&mut self, wanted: u64) -> u64 {
        let heap = self.memory.heap.clone();
        if !(heap.start..HIGH_CODE_START).contains(&wanted) {
            return heap.end;
        }
        let (old_end, new_end) = (heap.end.next_multiple_of(PAGE), wanted.next_multiple_of(PAGE));
        let changed = match new_end.cmp(&old_end) {
            core::cmp::Ordering::Greater => self.map(
                &Request::anonymous(old_end, new_end - old_end, PROT_READ | PROT_WRITE, MAP_FIXED),
                0,
            ),
            core::cmp::Ordering::Less => self.unmap(new_end, old_end - new_end),
            core::cmp::Ordering::Equal => Ok(0),
        };
        if changed.is_ok() {
            self.memory.heap.end = wanted;
        }
        self.memory.heap.end
    }
}

/// Does to the masks what `mremap` did to their data. One call keeps them one mapping, as the data is.
fn remap_masks(old: &Range<u64>, new: &Range<u64>, flags: u32) -> Result<()> {
    let (old, new) = (shadow::of(old), shadow::of(new));
    // SAFETY: only masks move, and the caller fills the gap that they leave.
    unsafe {
        if new.start == old.start && new.end > old.end {
            syscall!(__NR_munmap, old.end, new.end - old.end)?;
        }
        syscall!(__NR_mremap, old.start, old.end - old.start, new.end - new.start, flags, new.start)
            .map(drop)
    }
}
