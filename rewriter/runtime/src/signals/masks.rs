//! The set of blocked signals. SIGSEGV is never really in it.

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{__NR_rt_sigprocmask, SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SIGSEGV};

use super::interruptible_call;
use crate::linux::{Arguments, Errno, Result};
use crate::memory::access;
use crate::thread::Thread;

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct SignalSet(pub u64);

plain!(SignalSet);

impl SignalSet {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);

    fn bit(signal: u32) -> u64 {
        1_u64.wrapping_shl(signal.wrapping_sub(1))
    }

    pub fn contains(self, signal: u32) -> bool {
        self.0 & Self::bit(signal) != 0
    }

    pub fn with(self, signal: u32, is_member: bool) -> Self {
        Self(if is_member { self.0 | Self::bit(signal) } else { self.0 & !Self::bit(signal) })
    }

    /// What the kernel is told when the program asks for this set.
    pub fn for_kernel(self) -> Self {
        self.with(SIGSEGV, false)
    }
}

/// Returns the mask that was in force.
pub fn block_all() -> SignalSet {
    restore_mask(SignalSet::ALL)
}

pub fn restore_mask(mask: SignalSet) -> SignalSet {
    let (mask, mut earlier) = (mask.for_kernel(), SignalSet::NONE);
    // SAFETY: the kernel reads `mask` and writes `earlier`.
    let _ =
        unsafe { syscall!(__NR_rt_sigprocmask, SIG_SETMASK, &raw const mask, &raw mut earlier, 8) };
    earlier
}

/// `rt_sigprocmask`
pub fn change_mask(thread: &mut Thread, [how, new, old, size, ..]: Arguments) -> Result {
    let wanted = (new != 0).then(|| access::read::<SignalSet>(new)).transpose()?;
    if size != 8 {
        return Err(Errno(EINVAL));
    }
    let (given, mut earlier) = (wanted.map(SignalSet::for_kernel), SignalSet::NONE);
    let given = given.as_ref().map_or(0, |set| &raw const *set as u64);
    // SAFETY: the kernel reads `given` and writes `earlier`.
    unsafe {
        interruptible_call(__NR_rt_sigprocmask, &[how, given, &raw mut earlier as u64, 8, 0, 0])
    }?;

    let blocked = thread.signals.blocks_faults;
    thread.signals.blocks_faults = match (how as u32, wanted.map(|set| set.contains(SIGSEGV))) {
        (SIG_SETMASK, Some(named)) => named,
        (SIG_BLOCK, Some(true)) => true,
        (SIG_UNBLOCK, Some(true)) => false,
        _ => blocked,
    };
    if old != 0 {
        access::write(old, &earlier.with(SIGSEGV, blocked))?;
    }
    Ok(0)
}
