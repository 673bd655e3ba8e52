//! The socket to a guest's agent.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::system::interrupt::{self, POLL_INTERVAL};

/// How long a working agent may stay silent on an overloaded machine.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// A socket whose reads and writes give up on Ctrl-C, and after a time without progress.
pub struct Link {
    socket: UnixStream,
    pub patience: Duration,
    /// Bounds a whole exchange, which a trickle of bytes would otherwise keep alive.
    pub deadline: Option<Instant>,
}

impl Link {
    pub fn over(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        socket.set_write_timeout(Some(POLL_INTERVAL))?;
        Ok(Self { socket, patience: PATIENCE, deadline: None })
    }

    fn time_left(&self) -> io::Result<Duration> {
        let Some(deadline) = self.deadline else { return Ok(self.patience) };
        let left =
            deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
        Ok(left.min(self.patience))
    }
}

impl Read for Link {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        persist(self.time_left()?, || self.socket.read(buffer))
    }
}

impl Write for Link {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        persist(self.time_left()?, || self.socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Repeats an operation on a socket with a short timeout, until it does something.
pub fn persist<T>(patience: Duration, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
    let start = Instant::now();
    loop {
        interrupt::check().map_err(io::Error::other)?;
        match attempt() {
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
            done => return done,
        }
        if start.elapsed() >= patience {
            return Err(TimedOut.into());
        }
    }
}
