//! The signal by which a thread is asked for its [turn](crate::turns).

use cfx_abi::tick::{INFO, MARK_WORD, TICK, TICK_MARK};
use linux_raw_sys::general::{SI_QUEUE, SI_TIMER, SIGSEGV};

use super::context::Info;
use super::masks::SignalSet;
use crate::linux::{Plain, Result};
use crate::process::settings;
use crate::syscalls::is_filtered;

impl Info {
    pub fn tick() -> Self {
        let mut info = Self::default();
        info.as_bytes_mut().copy_from_slice(INFO.as_bytes());
        info
    }

    pub fn is_tick(&self) -> bool {
        matches!(self.signal, TICK | SIGSEGV)
            && matches!(self.code, SI_QUEUE | SI_TIMER)
            && self.as_bytes()[8 * MARK_WORD..][..8] == TICK_MARK.to_le_bytes()
    }
}

/// A program can block [`TICK`] by a raw call, so one that `is_overdue` is sent as SIGSEGV, which is never blocked.
pub fn send_tick(process: u32, thread: u32, is_overdue: bool) -> Result {
    let mut info = Info::tick();
    if is_overdue && !is_filtered() && !settings().is_emulated {
        info.signal = SIGSEGV;
    }
    // SAFETY: the kernel only reads `info`.
    unsafe { syscall!(__NR_rt_tgsigqueueinfo, process, thread, info.signal, &raw const info) }
}

pub fn drop_pending_ticks() {
    let (set, at_once) = (SignalSet::NONE.with(TICK, true), [0_u64; 2]);
    // SAFETY: the kernel only reads the two.
    while unsafe { syscall!(__NR_rt_sigtimedwait, &raw const set, 0, &raw const at_once, 8) }
        .is_ok()
    {}
}
