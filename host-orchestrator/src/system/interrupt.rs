//! Ctrl-C, SIGTERM and SIGHUP.
//!
//! A signal only sets a flag. Every loop that waits or works for long calls [`check`] or [`sleep`] and
//! passes the error up, so that `Drop` ends child processes and removes unfinished output.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// The longest that a wait loop should block between two calls of [`check`].
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

pub fn install() -> io::Result<()> {
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&REQUESTED))?;
    }
    Ok(())
}

pub fn check() -> Result<(), Interrupted> {
    if REQUESTED.load(Ordering::Relaxed) { Err(Interrupted) } else { Ok(()) }
}

pub fn sleep(duration: Duration) -> Result<(), Interrupted> {
    let start = Instant::now();
    while let Some(left) = duration.checked_sub(start.elapsed()) {
        check()?;
        thread::sleep(left.min(POLL_INTERVAL));
    }
    check()
}
