//! Collects what a process writes, keeping the end of it and a hash of all of it.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionread;
use sha2::{Digest, Sha256};

const KEPT_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Capture(Arc<(PipeReader, Mutex<Collected>)>);

#[derive(Default)]
struct Collected {
    tail: VecDeque<u8>,
    length: u64,
    hash: Sha256,
}

impl Capture {
    pub fn start(pipe: PipeReader) -> io::Result<Self> {
        let capture = Self(Arc::new((pipe, Mutex::default())));
        let collector = capture.clone();
        thread::Builder::new().spawn(move || {
            loop {
                let mut waited = [PollFd::new(&collector.0.0, PollFlags::IN)];
                let closed =
                    poll(&mut waited, None).is_ok() && !waited[0].revents().contains(PollFlags::IN);
                if closed || collector.collected().is_err() {
                    break;
                }
            }
        })?;
        Ok(capture)
    }

    /// The kept bytes from offset `from` on, and the offset of their end.
    pub fn since(&self, from: u64) -> io::Result<(Vec<u8>, u64)> {
        let Collected { tail, length, .. } = &*self.collected()?;
        let wanted = usize::try_from(length.saturating_sub(from)).unwrap_or(usize::MAX);
        Ok((tail.range(tail.len().saturating_sub(wanted)..).copied().collect(), *length))
    }

    /// Puts what `earlier` has kept in front, and counts offsets from its start. The hash stays this one's.
    pub fn prepend(&self, earlier: &Self) -> io::Result<()> {
        let (kept, length) = earlier.since(0)?;
        let mut collected = self.collected()?;
        collected.tail = kept.into_iter().chain(collected.tail.drain(..)).collect();
        collected.length += length;
        Ok(())
    }

    pub fn sha256(&self) -> io::Result<String> {
        Ok(hex::encode(self.collected()?.hash.clone().finalize()))
    }

    /// Everything written so far. It does not wait for the pipe to close, which a background process
    /// may put off for ever.
    fn collected(&self) -> io::Result<MutexGuard<'_, Collected>> {
        let (pipe, collected) = &*self.0;
        let mut collected = collected.lock().unwrap_or_else(PoisonError::into_inner);
        let mut bytes = Vec::new();
        pipe.take(ioctl_fionread(pipe)?).read_to_end(&mut bytes)?;
        collected.hash.update(&bytes);
        collected.length += bytes.len() as u64;
        collected.tail.extend(bytes);
        let excess = collected.tail.len().saturating_sub(KEPT_BYTES);
        collected.tail.drain(..excess);
        Ok(collected)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_end_is_kept_and_everything_is_hashed_while_the_pipe_is_open() {
        let (reader, mut writer) = io::pipe().unwrap();
        let capture = Capture::start(reader).unwrap();
        let written: Vec<u8> = (0..KEPT_BYTES + 1000).map(|index| (index % 251) as u8).collect();
        writer.write_all(&written).unwrap();
        let length = written.len() as u64;
        assert_eq!(capture.sha256().unwrap(), cfx_formats::profile::sha256_hex(&written));
        assert_eq!(capture.since(0).unwrap(), (written[1000..].to_vec(), length));
        assert_eq!(capture.since(length - 3).unwrap().0, written[written.len() - 3..]);
        assert!(capture.since(length + 1).unwrap().0.is_empty());
    }
}
