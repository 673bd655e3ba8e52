//! The client's mutex. Unlike DynamoRIO's, it needs no creation and can be taken back after a fork.

use core::mem;

use spin::mutex::SpinMutex;
use spin::relax::RelaxStrategy;

pub type Mutex<T> = SpinMutex<T, Yield>;

/// A guest may have one processor, on which the holder cannot go on while another thread spins.
pub struct Yield;

impl RelaxStrategy for Yield {
    fn relax() {
        super::linux::yield_processor();
    }
}

/// In the child of a fork, empties a mutex that another thread of the parent held: that thread is gone
/// and may have left the contents half changed.
pub fn recover_after_fork<T: Default>(mutex: &Mutex<T>) {
    if mutex.is_locked() {
        // SAFETY: the child has one thread, which holds none of the client's locks during a fork.
        unsafe { mutex.force_unlock() };
        mem::forget(mem::take(&mut *mutex.lock()));
    }
}
