//! Keeps the targets of a module's [`Binding`]s, so that a call through the PLT needs no look-up.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cfx_abi::layout::{ARENA, SHADOW_BASE};
use cfx_abi::module::{Binding, Bound, Links, Shortcut};
use linux_raw_sys::errno::EACCES;
use linux_raw_sys::general::{PROT_READ, PROT_WRITE};

use crate::linux::{Errno, Result};
use crate::modules::{Loaded, Modules, translation_of};

/// Follows a change to the program's memory. If `is_frozen`, that has been made readable and no more.
/// Anything else must be told before the program can write there.
pub fn update(
    modules: &Modules,
    module: &Loaded,
    changed: &Range<u64>,
    is_frozen: bool,
) -> Result<()> {
    let Links { bindings, bound, .. } = module.header.links().ok_or(Errno(EACCES))?;
    // SAFETY: any bytes make a binding.
    let bindings: &[Binding] = unsafe { table(module, bindings) };
    let slot = |binding: &Binding| module.bias.wrapping_add(binding.slot.into());
    let [first, end] =
        [changed.start, changed.end].map(|bound| bindings.partition_point(|it| slot(it) < bound));
    if first >= end {
        return Ok(());
    }
    // SAFETY: these pages hold no code, and only the runtime writes them.
    let protect = |protection: u32| unsafe {
        syscall!(__NR_mprotect, module.bias + bound.start, bound.end - bound.start, protection)
            .map(drop)
    };
    protect(PROT_READ | PROT_WRITE)?;
    for (binding, position) in bindings[first..end].iter().zip(first..) {
        let word = |address: u64| {
            // SAFETY: frozen words can be read, and so can their masks.
            unsafe { (address as *const u64).read_unaligned() }
        };
        let is_known = is_frozen && word(slot(binding) + SHADOW_BASE) == 0;
        let target = if is_known {
            word(slot(binding))
        } else {
            module.bias.wrapping_add(binding.stub.into())
        };
        let entry = translation_of(target);
        let clean_entry =
            modules.translating(target).and_then(|it| shortcut(it, target)).unwrap_or(entry);
        let place =
            ((module.bias + bound.end) as *mut Bound).wrapping_sub(bindings.len() - position);
        // SAFETY: the words are aligned and writable. Other threads only load them, and either may be the older.
        unsafe {
            AtomicU64::from_ptr(&raw mut (*place).entry).store(entry, Relaxed);
            AtomicU64::from_ptr(&raw mut (*place).clean_entry).store(clean_entry, Relaxed);
        }
    }
    protect(PROT_READ)
}

/// For a module that has just been mapped, or whose words may have changed unseen.
pub fn reset(modules: &Modules, module: &Loaded) -> Result<()> {
    update(modules, module, &ARENA, false)
}

fn shortcut(module: &Loaded, function: u64) -> Option<u64> {
    // SAFETY: any bytes make a shortcut.
    let all: &[Shortcut] = unsafe { table(module, module.header.links()?.shortcuts) };
    let found =
        &all[all.binary_search_by_key(&(function - module.bias), |it| it.function.into()).ok()?];
    Some(
        (core::ptr::from_ref(found).wrapping_add(1) as u64)
            .wrapping_add_signed(found.distance.into()),
    )
}

/// # Safety
/// `addresses` must be those of one of the module's [`Links`], which any bytes make valid.
unsafe fn table<T>(module: &Loaded, addresses: Range<u64>) -> &[T] {
    let count = (addresses.end - addresses.start) as usize / size_of::<T>();
    // SAFETY: the table is aligned, and part of the module's translated code, which is mapped.
    unsafe { core::slice::from_raw_parts((module.bias + addresses.start) as *const T, count) }
}
