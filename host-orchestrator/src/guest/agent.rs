//! The host's end of a staging guest's protocol.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cfx_formats::agent::{Outcome, Process, Reply, Request, Slot, Stream};
use cfx_formats::frames::{self, FrameError};
use cfx_formats::listeners::Listeners;

use super::{Error, Link, PATIENCE};

/// The agent answers nobody else while it waits, so it never waits long.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

const LARGEST_ATTACHMENT: u64 = 4 << 30;

pub struct Agent {
    link: BufReader<Link>,
    exchange: u32,
}

impl Agent {
    /// `socket` leads to a guest's port, which serves one client at a time.
    pub fn over(socket: UnixStream) -> Result<Self, Error> {
        let link = BufReader::new(Link::over(socket).map_err(FrameError::Io)?);
        // A random start keeps an earlier client's replies from passing for ours.
        Ok(Self { link, exchange: RandomState::new().hash_one(()) as u32 })
    }

    pub fn hello(&mut self, patience: Duration) -> Result<(), Error> {
        self.exchange(&Request::Hello, patience, |_| Ok(()), &mut io::sink()).map(drop)
    }

    /// Makes a request whose reply says only that it is done.
    pub fn order(
        &mut self,
        request: &Request,
        attach: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Error> {
        self.exchange(request, PATIENCE, attach, &mut io::sink()).map(drop)
    }

    pub fn ask(&mut self, request: &Request, attachment: &mut dyn Write) -> Result<Reply, Error> {
        self.exchange(request, PATIENCE, |_| Ok(()), attachment)
    }

    pub fn spawn(&mut self, slot: Slot, process: Process, input: &[u8]) -> Result<(), Error> {
        self.order(&Request::Spawn { slot, process }, |out| out.write_all(input))
    }

    /// Returns nothing if the process still runs when the time has passed.
    pub fn wait(&mut self, slot: Slot, patience: Duration) -> Result<Option<Outcome>, Error> {
        let start = Instant::now();
        loop {
            let left = patience.saturating_sub(start.elapsed());
            let milliseconds = left.min(LONGEST_WAIT).as_millis() as u32;
            match self.ask(&Request::Wait { slot, milliseconds }, &mut io::sink())? {
                Reply::Ended(outcome) => return Ok(Some(outcome)),
                Reply::Running if left <= LONGEST_WAIT => return Ok(None),
                Reply::Running => {}
                _ => return Err(Error::Unexpected),
            }
        }
    }

    /// What the process wrote from offset `from` on, and the offset of the end.
    pub fn output(
        &mut self,
        slot: Slot,
        stream: Stream,
        from: u64,
    ) -> Result<(Vec<u8>, u64), Error> {
        let mut bytes = Vec::new();
        match self.ask(&Request::ReadOutput { slot, stream, from }, &mut bytes)? {
            Reply::Output { end } => Ok((bytes, end)),
            _ => Err(Error::Unexpected),
        }
    }

    pub fn listeners(&mut self) -> Result<Listeners, Error> {
        match self.ask(&Request::ListListeners, &mut io::sink())? {
            Reply::Listeners(listeners) => Ok(listeners),
            _ => Err(Error::Unexpected),
        }
    }

    /// Returns the names of the processes that had to be killed.
    pub fn stop_container(
        &mut self,
        signal: i32,
        grace_seconds: u32,
    ) -> Result<Vec<String>, Error> {
        let patience = PATIENCE + 2 * Duration::from_secs(grace_seconds.into());
        let request = Request::StopContainer { signal, grace_seconds };
        match self.exchange(&request, patience, |_| Ok(()), &mut io::sink())? {
            Reply::Stopped { killed } => Ok(killed),
            _ => Err(Error::Unexpected),
        }
    }

    fn exchange(
        &mut self,
        request: &Request,
        patience: Duration,
        attach: impl FnOnce(&mut dyn Write) -> io::Result<()>,
        attachment: &mut dyn Write,
    ) -> Result<Reply, Error> {
        self.exchange = self.exchange.wrapping_add(1);
        self.link.get_mut().patience = patience;
        frames::send(self.link.get_mut(), self.exchange, request, attach)?;
        loop {
            let mut received = frames::receive(&mut self.link)?;
            if received.exchange != self.exchange {
                continue;
            }
            let mut limited = received.attachment.by_ref().take(LARGEST_ATTACHMENT);
            io::copy(&mut limited, attachment).map_err(FrameError::Io)?;
            return match received.message()? {
                _ if received.attachment.read(&mut [0]).is_ok_and(|count| count > 0) => {
                    Err(Error::Unexpected)
                }
                Reply::Failed(reason) => Err(Error::Refused(reason)),
                reply => Ok(reply),
            };
        }
    }
}
