//! The time and memory that processes have used, as the kernel tells their parent.

use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub wall: Duration,
    pub processor: Duration,
    /// Resident, in the largest process.
    pub peak_bytes: u64,
}

/// Waits for any child. Returns its ID, its wait status, and what it and its own children used, but
/// for wall-clock time.
pub fn reap() -> io::Result<(i32, i32, Usage)> {
    let (mut status, mut used) = (0, MaybeUninit::<libc::rusage>::zeroed());
    // SAFETY: the call writes only to the two variables, and any bytes are a valid `rusage`.
    let (pid, used) =
        unsafe { (libc::wait4(-1, &mut status, 0, used.as_mut_ptr()), used.assume_init()) };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    let time = |it: libc::timeval| {
        Duration::from_secs(it.tv_sec.unsigned_abs())
            + Duration::from_micros(it.tv_usec.unsigned_abs())
    };
    let processor = time(used.ru_utime) + time(used.ru_stime);
    let peak_bytes = used.ru_maxrss.unsigned_abs() << 10;
    Ok((pid, status, Usage { wall: Duration::ZERO, processor, peak_bytes }))
}
