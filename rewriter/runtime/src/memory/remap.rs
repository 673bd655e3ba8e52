//! `mremap`

use core::ops::Range;

use cfx_abi::layout::PAGE;
use linux_raw_sys::errno::EFAULT;
use linux_raw_sys::general::{MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};

use super::mapping::{mirrored, pages};
use super::{owners, shadow, writable};
use crate::limits::Shortage;
use crate::linux::{Errno, Result};
use crate::process::Process;

pub fn is_mapped(address: u64) -> bool {
    // SAFETY: a page that keeps its size and place is left as it is.
    unsafe { syscall!(__NR_mremap, address / PAGE * PAGE, PAGE, PAGE, 0) != Err(Errno(EFAULT)) }
}

impl Process {
    pub fn remap(
        &mut self,
        address: u64,
        old_length: u64,
        length: u64,
        flags: u32,
        wanted: u64,
    ) -> Result {
        let old = pages(address, old_length)?;
        // A mapping that moves may grow by more than the arena has above it.
        let grows = pages(0, length)?.end > old.end - old.start;
        let (to, flags) = if flags & MREMAP_FIXED != 0 {
            (wanted, flags)
        } else if flags & MREMAP_MAYMOVE != 0 && (grows || flags & MREMAP_DONTUNMAP != 0) {
            (self.memory.find_room(length, PAGE)?, flags | MREMAP_FIXED)
        } else {
            (address, flags)
        };
        let new = pages(to, length)?;
        let is_shared_file = self.memory.shared_files.contains(address);
        if !is_shared_file {
            if new != old && self.modules.constants_within(&new).next().is_some() {
                stop!("stopped: the program moves memory over a module's constants");
            }
            let growth = (new.end - new.start).saturating_sub(old.end - old.start);
            shadow::try_growing(growth).inspect_err(|_| Shortage::explain_once())?;
        }
        // SAFETY: both ranges are in the arena, where the runtime keeps nothing.
        unsafe { program_call!(__NR_mremap, address, old_length, length, flags, to) }?;

        let (memory, is_writable) = (&self.memory, writable::contains(address));
        let is_secret = memory.secret_files.contains(address);
        if is_shared_file {
            self.note_shared_file(&new);
        } else {
            self.note_mapped(&new);
            let (protection, sharing) = shadow::mapping_at(address);
            mirrored(owners::freeze(&old));
            mirrored(remap_masks(&old, &new, flags));
            mirrored(shadow::note_mapping(&new, protection, sharing));
        }
        writable::set(&new, is_writable);
        if is_secret {
            self.memory.secret_files.insert(&new);
            self.mask_again(&((to + old.end - old.start).min(new.end)..new.end));
        }
        if to == address {
            self.note_unmapped(&(new.end..old.end));
        } else if flags & MREMAP_DONTUNMAP == 0 {
            self.note_unmapped(&old);
        }
        Ok(to)
    }
}

/// Does to the masks what `mremap` did to their data. One call keeps them one mapping, as the data is.
fn remap_masks(old: &Range<u64>, new: &Range<u64>, flags: u32) -> Result<()> {
    shadow::note_change(old);
    shadow::note_change(new);
    let (from, to) = (shadow::of(old), shadow::of(new));
    let (old_length, length) = (from.end - from.start, to.end - to.start);
    // SAFETY: only masks move, and the caller fills the gap that they leave.
    let moved = unsafe {
        if to.start == from.start && to.end > from.end {
            syscall!(__NR_munmap, from.end, to.end - from.end)?;
        }
        syscall!(__NR_mremap, from.start, old_length, length, flags, to.start)
    };
    // The kernel may have merged the data's mappings and not those of the masks, and moves only one.
    let half = old_length.min(length) / 2 / PAGE * PAGE;
    if moved == Err(Errno(EFAULT)) && half > 0 {
        let [old_middle, new_middle] = [old.start + half, new.start + half];
        remap_masks(&(old.start..old_middle), &(new.start..new_middle), flags)?;
        return remap_masks(&(old_middle..old.end), &(new_middle..new.end), flags);
    }
    moved.map(drop)
}
