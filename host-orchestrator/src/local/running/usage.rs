//! The time and memory that processes have used, as the kernel tells their parent.

use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use cfx_formats::cost::{Reading, Unit};

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub wall: Duration,
    pub processor: Duration,
    /// Resident, in the largest process.
    pub peak_bytes: u64,
}

impl Usage {
    /// Of the three fields.
    pub fn labels(is_server: bool) -> [&'static str; 3] {
        match is_server {
            true => ["time of the exercises", "server's processor time", "server's peak memory"],
            false => ["wall-clock time", "processor time", "peak memory"],
        }
    }

    pub fn readings(original: Self, hardened: Self, is_server: bool) -> Vec<Reading> {
        let reading = |what: &str, unit, of: fn(Self) -> f64| Reading {
            what: what.into(),
            unit,
            original: of(original),
            hardened: of(hardened),
        };
        let [wall, processor, memory] = Self::labels(is_server);
        vec![
            reading(wall, Unit::Seconds, |it| it.wall.as_secs_f64()),
            reading(processor, Unit::Seconds, |it| it.processor.as_secs_f64()),
            reading(memory, Unit::Bytes, |it| it.peak_bytes as f64),
        ]
    }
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
