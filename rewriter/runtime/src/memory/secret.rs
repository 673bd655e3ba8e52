//! Masks memory where it is: what `cfx_classify` names, and private mappings of secret files.

use core::ops::Range;

use cfx_abi::layout::{ARENA, PAGE};
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};

use super::mapping::mirrored;
use super::{access, shadow};
use crate::linux::Result;
use crate::process::Process;

impl Process {
    /// Shared files and the constants that optimized code reads can have no masks, and are passed over.
    pub fn classify(&self, address: u64, length: u64) {
        let (mut at, end) = (address, address.saturating_add(length).min(ARENA.end));
        while at < end && access::readable_length(at, 1) != 0 {
            let page = at / PAGE * PAGE..at / PAGE * PAGE + PAGE;
            let part = at..end.min(page.end);
            if access::make_secret(&part).is_err()
                && self.memory.shared_files.within(&page).next().is_none()
                && self.modules.constants_within(&page).next().is_none()
                && self.modules.running_at(at).is_none()
            {
                // The kernel refuses only shared memory that the program cannot write.
                let _ = mask_unwritable(&page, &part, PROT_READ);
            }
            at = page.end;
        }
    }

    /// `range` was just mapped privately, with this protection, and has the file's contents.
    pub fn mask_mapped_file(&mut self, range: &Range<u64>, protection: u32) -> Result<()> {
        self.memory.secret_files.insert(range);
        mask_unwritable(range, range, protection)
    }

    /// Pages that were dropped have gone back to the file's contents, and to no masks.
    pub(super) fn mask_again(&self, range: &Range<u64>) {
        for part in self.memory.secret_files.within(range) {
            self.classify(part.start, part.end - part.start);
        }
    }
}

/// Masks `part` of these `pages`, and leaves them with this protection.
fn mask_unwritable(pages: &Range<u64>, part: &Range<u64>, protection: u32) -> Result<()> {
    let protect = |protection: u32| {
        // SAFETY: the pages are in the arena, and the runtime expects faults there.
        unsafe { syscall!(__NR_mprotect, pages.start, pages.end - pages.start, protection) }?;
        shadow::protect(pages, protection)
    };
    let opened = protect(PROT_READ | PROT_WRITE);
    if opened.is_ok() {
        // A mapping may reach beyond the end of its file, where there is nothing to mask.
        let _ = access::make_secret(part);
    }
    mirrored(protect(protection));
    opened
}
