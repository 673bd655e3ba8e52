//! System V shared memory. Any process may attach a segment, so it is treated as a shared file, unless it is
//! an [object](super::shared_objects).

use cfx_abi::layout::PAGE;
use linux_raw_sys::errno::{EACCES, EINVAL, EMFILE};
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};

use super::mapping::{HUGE_PAGE, mirrored, pages};
use super::shadow;
use crate::linux::{Errno, Result};
use crate::process::Process;

const SHM_RDONLY: u32 = 0o10000;
const SHM_RND: u32 = 0o20000;
const SHM_EXEC: u32 = 0o100000;

/// The kernel's default limit on the segments of the whole system.
const MOST_ATTACHED: usize = 4096;

/// The start and length of each attached segment, which `shmdt` does not tell. Free slots are zero.
pub struct Segments([(u64, u64); MOST_ATTACHED]);

impl Segments {
    pub const NONE: Self = Self([(0, 0); MOST_ATTACHED]);

    fn slot_of(&self, address: u64) -> Option<usize> {
        self.0.iter().position(|(start, _)| *start == address)
    }
}

impl Process {
    pub fn attach_segment(
        &mut self,
        segment: u64,
        wanted: u64,
        length: u64,
        flags: u32,
        masks: Option<u64>,
    ) -> Result {
        if flags & SHM_EXEC != 0 {
            return Err(Errno(EACCES));
        }
        let address = match wanted {
            // The segment may be of huge pages.
            0 => self.memory.find_room(length.next_multiple_of(HUGE_PAGE), HUGE_PAGE)?,
            _ if flags & SHM_RND != 0 => wanted / PAGE * PAGE,
            _ => wanted,
        };
        let range = pages(address, length).ok().filter(|_| address != 0).ok_or(Errno(EINVAL))?;
        let segments = &self.memory.segments;
        let slot = segments.slot_of(address).or(segments.slot_of(0)).ok_or(Errno(EMFILE))?;
        // SAFETY: the segment lands in the arena, where the runtime keeps nothing.
        unsafe { syscall!(__NR_shmat, segment, address, flags) }?;
        self.memory.segments.0[slot] = (address, length);
        if let Some(masks) = masks {
            self.note_mapped(&range);
            let protection = if flags & SHM_RDONLY == 0 { PROT_WRITE } else { PROT_READ };
            mirrored(shadow::map_file(&range, protection, masks, 0));
        } else {
            self.note_shared_file(&range);
        }
        self.note_writable(&range, flags & SHM_RDONLY == 0);
        Ok(address)
    }

    pub fn detach_segment(&mut self, address: u64) -> Result {
        let slot = self.memory.segments.slot_of(address).ok_or(Errno(EINVAL))?;
        let (_, length) = core::mem::take(&mut self.memory.segments.0[slot]);
        let range = pages(address, length)?;
        // SAFETY: only a segment in the arena is removed.
        unsafe { syscall!(__NR_shmdt, address) }?;
        // Parts of it may have been replaced since.
        let first_part = |process: &Self| {
            process
                .memory
                .shared_files
                .within(&range)
                .next()
                .or_else(|| shadow::first_shared(&range))
        };
        while let Some(part) = first_part(self) {
            self.note_unmapped(&part);
        }
        Ok(0)
    }
}
