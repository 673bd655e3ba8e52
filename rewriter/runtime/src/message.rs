//! One line on standard error, for when the program cannot go on.

use core::ffi::CStr;
use core::fmt::{self, Display, Write};
use core::sync::atomic::{AtomicBool, Ordering};

use linux_raw_sys::errno;

use crate::linux::Errno;

/// What shells report for a command that cannot be run.
const EXIT_STATUS: u32 = 126;

static HAS_SPOKEN: AtomicBool = AtomicBool::new(false);

macro_rules! stop {
    ($($format:tt)*) => {
        $crate::message::stop(format_args!($($format)*))
    };
}

pub fn stop(message: fmt::Arguments<'_>) -> ! {
    say(message);
    exit()
}

/// For a failure that an earlier line may have explained already.
pub fn stop_unless_explained(message: fmt::Arguments<'_>) -> ! {
    if HAS_SPOKEN.load(Ordering::Relaxed) { exit() } else { stop(message) }
}

fn exit() -> ! {
    loop {
        // SAFETY: touches no memory.
        let _ = unsafe { syscall!(__NR_exit_group, EXIT_STATUS) };
    }
}

pub fn say(message: fmt::Arguments<'_>) {
    HAS_SPOKEN.store(true, Ordering::Relaxed);
    let mut line = Line::default();
    let _ = writeln!(line, "cfx: {message}");
    // SAFETY: the kernel only reads the line.
    let _ = unsafe { syscall!(__NR_write, 2, line.as_ptr(), line.length) };
}

/// Room to format text in.
pub struct Line {
    bytes: [u8; 1024],
    length: usize,
}

impl Default for Line {
    fn default() -> Self {
        Self { bytes: [0; 1024], length: 0 }
    }
}

impl Line {
    pub fn as_ptr(&self) -> *const u8 {
        self.bytes.as_ptr()
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.bytes.get_mut(self.length..self.length + text.len()).ok_or(fmt::Error)?;
        room.copy_from_slice(text.as_bytes());
        self.length += text.len();
        Ok(())
    }
}

pub struct Shown<'a>(pub &'a CStr);

impl Display for Shown<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_bytes().utf8_chunks().try_for_each(|chunk| formatter.write_str(chunk.valid()))
    }
}

impl Display for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            errno::ENOENT => formatter.write_str("no such file"),
            errno::EACCES | errno::EPERM => formatter.write_str("permission denied"),
            errno::ENOMEM => formatter.write_str("out of memory or address space"),
            errno::ENOEXEC => formatter.write_str("not a file that this cfx wrote"),
            errno::EEXIST => formatter.write_str("the address is in use"),
            other => write!(formatter, "error {other}"),
        }
    }
}
