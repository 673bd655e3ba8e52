//! A large value that takes no memory until it is used.

use core::ops::{Deref, DerefMut};
use core::ptr::{NonNull, null_mut};

use dynamorio_sys as dr;

use crate::process::give_up;

/// Compiled code reads it as a pointer.
#[repr(transparent)]
pub struct ZeroedPages<T>(NonNull<T>);

impl<T> ZeroedPages<T> {
    /// # Safety
    /// Zeros must be a valid `T`.
    pub unsafe fn new() -> Self {
        let access = dr::DR_MEMPROT_READ | dr::DR_MEMPROT_WRITE;
        // SAFETY: this makes a new mapping.
        let start = unsafe { dr::dr_raw_mem_alloc(size_of::<T>(), access, null_mut()) };
        Self(NonNull::new(start.cast()).unwrap_or_else(|| give_up("out of memory")))
    }
}

impl<T> Deref for ZeroedPages<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the mapping is aligned, valid and this value's own.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for ZeroedPages<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for ZeroedPages<T> {
    fn drop(&mut self) {
        // SAFETY: `new` made the mapping, and nothing refers to it any more.
        unsafe { dr::dr_raw_mem_free(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}
