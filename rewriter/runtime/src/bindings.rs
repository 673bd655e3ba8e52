//! Keeps the targets of a module's [`Binding`]s, so that a call through the PLT needs no look-up.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cfx_abi::layout::{ARENA, PAGE, SHADOW_BASE};
use cfx_abi::module::Binding;
use linux_raw_sys::errno::EACCES;
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};

use crate::linux::{Errno, Result};
use crate::memory::shadow;
use crate::modules::{Loaded, translation_of};

/// Follows a change to the program's memory. If `is_frozen`, that has been made readable and no more.
/// Anything else must be told before the program can write there.
pub fn update(module: &Loaded, changed: &Range<u64>, is_frozen: bool) -> Result<()> {
    let (list, size) = (list(module)?, size_of::<Binding>() as u64);
    // SAFETY: the list is aligned, and part of the module's translated code, which is mapped.
    let bindings = unsafe {
        core::slice::from_raw_parts(
            list.start as *const Binding,
            module.header.binding_count as usize,
        )
    };
    let slot = |binding: &Binding| module.bias.wrapping_add(binding.slot.into());
    let [first, end] =
        [changed.start, changed.end].map(|bound| bindings.partition_point(|it| slot(it) < bound));
    if first >= end {
        return Ok(());
    }
    let pages = list.start / PAGE * PAGE..list.end.next_multiple_of(PAGE);
    let masks = shadow::of(&pages);
    // SAFETY: only the runtime writes the masks of translated code.
    let protect = |protection: u32| unsafe {
        syscall!(__NR_mprotect, masks.start, masks.end - masks.start, protection).map(drop)
    };
    shadow::note_change(&pages);
    protect(PROT_READ | PROT_WRITE)?;
    for (binding, position) in bindings[first..end].iter().zip(first as u64..) {
        let word = |address: u64| {
            // SAFETY: frozen words can be read, and so can their masks.
            unsafe { (address as *const u64).read_unaligned() }
        };
        let is_known = is_frozen && word(slot(binding) + SHADOW_BASE) == 0;
        let stub = module.bias.wrapping_add(binding.stub.into());
        let target = translation_of(if is_known { word(slot(binding)) } else { stub });
        let place = list.start + position * size + SHADOW_BASE;
        // SAFETY: the word is aligned and writable. Other threads only load it.
        unsafe { AtomicU64::from_ptr(place as *mut u64) }.store(target, Relaxed);
    }
    protect(PROT_READ)
}

/// For a module that has just been mapped, or whose words may have changed unseen.
pub fn reset(module: &Loaded) -> Result<()> {
    update(module, &ARENA, false)
}

fn list(module: &Loaded) -> Result<Range<u64>> {
    let (code, size) = (module.translated(), size_of::<Binding>() as u64);
    let length = module.header.binding_count.saturating_mul(size);
    match code.end.checked_sub(length) {
        _ if length == 0 => Ok(size..size),
        Some(start) if start >= code.start && start.is_multiple_of(size) => Ok(start..code.end),
        _ => Err(Errno(EACCES)),
    }
}
