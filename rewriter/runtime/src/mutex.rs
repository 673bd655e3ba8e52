//! A lock for the runtime's short critical sections.
//!
//! Signals that arrive in the runtime are deferred, so no thread waits for a lock that it holds.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::{AtomicU32, Ordering};

pub struct Mutex<T> {
    word: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of the lock reaches the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub struct Guard<'a, T>(&'a Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { word: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    pub fn lock(&self) -> Guard<'_, T> {
        acquire(&self.word);
        Guard(self)
    }
}

pub fn acquire(word: &AtomicU32) {
    while word.swap(1, Ordering::Acquire) != 0 {
        // SAFETY: touches no memory.
        let _ = unsafe { syscall!(__NR_sched_yield) };
    }
}

pub fn release(word: &AtomicU32) {
    word.store(0, Ordering::Release);
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        release(&self.0.word);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}
