//! What `ps` shows. The kernel reads that from the launcher's stack, while the program changes its own
//! copy: to say what a process is doing, or to hide a password.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use linux_raw_sys::general as numbers;

use crate::memory::access;
use crate::process::settings;

/// A title may run on into the environment. Only this much beyond the arguments is watched for changes.
const OVERRUN: usize = 128;

/// Watching a long list of file names would slow down each `open` of one.
const MOST_WATCHED: usize = 2048;

/// Of the watched bytes, as they were last published.
static CHECKSUM: AtomicU64 = AtomicU64::new(0);

/// The strings of the arguments and the environment.
pub struct Title {
    /// Where the kernel put them, and where the program has them.
    pub shown: u64,
    pub own: u64,
    pub arguments_length: usize,
    pub length: usize,
}

impl Title {
    pub const NONE: Self = Self { shown: 0, own: 0, arguments_length: 0, length: 0 };

    /// Whether it has changed since this was last asked.
    pub fn has_changed(&self) -> bool {
        let watched = self.length.min(self.arguments_length + OVERRUN).min(MOST_WATCHED);
        let checksum = access::checksum(self.own, watched);
        CHECKSUM.swap(checksum, Relaxed) != checksum
    }
}

/// Brings the title up to date if this call waits, starts a process or could read the title back. Secret bytes
/// then become question marks.
pub fn publish_before(call: u32) {
    let is_due = matches!(
        call,
        numbers::__NR_epoll_wait
            | numbers::__NR_epoll_pwait
            | numbers::__NR_poll
            | numbers::__NR_ppoll
            | numbers::__NR_select
            | numbers::__NR_pselect6
            | numbers::__NR_accept
            | numbers::__NR_accept4
            | numbers::__NR_connect
            | numbers::__NR_pause
            | numbers::__NR_rt_sigsuspend
            | numbers::__NR_rt_sigtimedwait
            | numbers::__NR_nanosleep
            | numbers::__NR_clock_nanosleep
            | numbers::__NR_wait4
            | numbers::__NR_clone
            | numbers::__NR_fork
            | numbers::__NR_prctl
            | numbers::__NR_open
            | numbers::__NR_openat
    );
    let title = &settings().title;
    if is_due && title.has_changed() {
        for (offset, at) in (title.own..).take(title.length).enumerate() {
            let byte = if access::has_secret(at, 1) { b'?' } else { access::read(at).unwrap_or(0) };
            // SAFETY: the strings are the kernel's, and the runtime is done with them once the program runs.
            unsafe { (title.shown as *mut u8).add(offset).write(byte) };
        }
    }
}
