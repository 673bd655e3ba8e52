//! Takes in what a command writes to a pipe.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use sha2::{Digest, Sha256};

use super::input::CHUNK;

const TAIL_BYTES: usize = 2000;
const TAIL_LINES: usize = 10;

/// Output may be large or secret, so only its hash is kept.
pub type Fingerprint = [u8; 32];

/// Whether one of `awaited` became ready within `patience`.
pub fn wait_for(awaited: &mut [PollFd], patience: Duration) -> io::Result<bool> {
    match poll(awaited, Some(&Timespec::try_from(patience).map_err(io::Error::other)?)) {
        Ok(ready) => Ok(ready > 0),
        Err(Errno::INTR) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

pub struct Capture {
    /// `None` after the end of the output.
    pipe: Option<File>,
    hash: Sha256,
    tail: Vec<u8>,
}

impl Capture {
    pub fn of(pipe: Option<OwnedFd>) -> Self {
        Self { pipe: pipe.map(File::from), hash: Sha256::new(), tail: Vec::new() }
    }

    pub fn awaited(&self) -> Option<PollFd<'_>> {
        Some(PollFd::new(self.pipe.as_ref()?, PollFlags::IN))
    }

    pub fn pump(&mut self) -> io::Result<()> {
        let is_ready = wait_for(&mut Vec::from_iter(self.awaited()), Duration::ZERO)?;
        let Some(pipe) = self.pipe.as_mut().filter(|_| is_ready) else { return Ok(()) };
        let mut chunk = [0; CHUNK];
        let length = pipe.read(&mut chunk)?;
        if length == 0 {
            self.pipe = None;
        }
        self.hash.update(&chunk[..length]);
        self.tail.extend_from_slice(&chunk[..length]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        Ok(())
    }

    pub fn is_drained(&self) -> bool {
        self.pipe.is_none()
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.hash.clone().finalize().into()
    }

    /// The last lines under `heading`, ready to append to a message.
    pub fn last_words(&self, heading: &str) -> String {
        let text = String::from_utf8_lossy(&self.tail);
        let text = text.replace(|it: char| it.is_control() && !matches!(it, '\n' | '\t'), "?");
        let lines: Vec<_> = text.trim_end().lines().collect();
        match &lines[lines.len().saturating_sub(TAIL_LINES)..] {
            [] => String::new(),
            last => format!("\n  {heading} ends:\n  | {}", last.join("\n  | ")),
        }
    }
}
