//! A session with a production guest's agent. There is none without an accepted report.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use cfx_attestation::verify::Evidence;
use cfx_channel::keys::{self, PrivateKey};
use cfx_channel::tls;
use cfx_channel::tunnel::Tunnel;
use cfx_formats::agent::Stream;
use cfx_formats::drift::Drift;
use cfx_formats::evidence::Attestation;
use cfx_formats::frames::{self, FrameError};
use cfx_formats::production::{Answer, Command, Condition};

use super::Error;
use super::trust::Expectation;
use crate::guest::{self, Link};
use crate::hosts::Handle;
use crate::system::tool::last_lines;

/// How long a guest that has booted gets to answer at first.
pub const GREETING_PATIENCE: Duration = Duration::from_secs(30);

/// For a disk of 32 GiB at under 2 MiB each second.
const LONGEST_TRANSFER: Duration = Duration::from_secs(6 * 3600);

/// The agent keeps 4 MiB of each stream.
const LARGEST_ATTACHMENT: u64 = 8 << 20;

pub struct Session {
    channel: Channel,
    pub attestation: Attestation,
    pub evidence: Evidence,
}

struct Channel(tls::Client<Tunnel<Link>>);

impl Session {
    pub fn open(
        guest: &Handle,
        key: &PrivateKey,
        expected: &Expectation,
        patience: Duration,
    ) -> Result<Self, Error> {
        let (channel, attestation) = Channel::open(guest, key, &expected.name, patience)?;
        let evidence = expected.judge(&attestation)?;
        let mut session = Self { channel, attestation, evidence };
        session.allow_more_time(Duration::ZERO);
        Ok(session)
    }

    /// Returns a fresh report, unjudged, and keeps no way to send the guest anything.
    pub fn challenge(
        guest: &Handle,
        key: &PrivateKey,
        name: &str,
        patience: Duration,
    ) -> Result<Attestation, Error> {
        Ok(Channel::open(guest, key, name, patience)?.1)
    }

    /// Lets each answer take this much longer than usual.
    pub fn allow_more_time(&mut self, extra: Duration) {
        self.channel.0.sock.port().patience = guest::PATIENCE + extra;
    }

    /// Gives a command whose answer says only that it is done.
    pub fn order(&mut self, command: &Command, mut attachment: impl Read) -> Result<(), Error> {
        self.order_with(command, |out| io::copy(&mut attachment, out).map(drop))
    }

    /// The same, with whatever `attach` writes as the attachment.
    pub fn order_with(
        &mut self,
        command: &Command,
        attach: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Error> {
        self.channel.exchange(command, attach).map(drop)
    }

    pub fn condition(&mut self) -> Result<Condition, Error> {
        match self.ask(&Command::Describe)? {
            (Answer::Condition(condition), _) => Ok(condition),
            _ => Err(Error::Unexpected),
        }
    }

    /// What the workload wrote from offset `from` on, and the offset of the end.
    pub fn output(&mut self, stream: Stream, from: u64) -> Result<(Vec<u8>, u64), Error> {
        match self.ask(&Command::ReadOutput { stream, from })? {
            (Answer::Output { end }, bytes) => Ok((bytes, end)),
            _ => Err(Error::Unexpected),
        }
    }

    /// Nothing if no release runs.
    pub fn drift(&mut self) -> Result<Option<Drift>, Error> {
        match self.ask(&Command::FetchDrift)? {
            (Answer::Drift(drift), _) => Ok(drift),
            _ => Err(Error::Unexpected),
        }
    }

    /// Returns the names of the processes that had to be killed.
    pub fn stop(&mut self) -> Result<Vec<String>, Error> {
        match self.ask(&Command::Stop)? {
            (Answer::Stopped { killed }, _) => Ok(killed),
            _ => Err(Error::Unexpected),
        }
    }

    fn ask(&mut self, command: &Command) -> Result<(Answer, Vec<u8>), Error> {
        self.channel.exchange(command, |_| Ok(()))
    }
}

impl Channel {
    fn open(
        guest: &Handle,
        key: &PrivateKey,
        name: &str,
        patience: Duration,
    ) -> Result<(Self, Attestation), Error> {
        let mut tunnel = Tunnel::over(Link::over(guest.connect()?)?);
        (tunnel.port().patience, tunnel.port().deadline) =
            (patience, Instant::now().checked_add(patience));
        let handshake = tunnel.open().and_then(|()| tls::connect(key, tunnel));
        let (stream, guest_key) = handshake.map_err(FrameError::Io)?;
        let (mut channel, nonce) = (Self(stream), keys::random()?);
        let attest = Command::Attest { name: name.into(), nonce };
        let Answer::Quote(quote) = channel.exchange(&attest, |_| Ok(()))?.0 else {
            return Err(Error::Unexpected);
        };
        Ok((channel, Attestation { nonce, guest_key: guest_key.0, quote }))
    }

    fn exchange(
        &mut self,
        command: &Command,
        attach: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(Answer, Vec<u8>), Error> {
        // A disk may take long, as long as it keeps moving.
        let link = self.0.sock.port();
        let is_transfer = matches!(command, Command::Stage { .. } | Command::LoadFile(_));
        link.deadline =
            Instant::now().checked_add(if is_transfer { LONGEST_TRANSFER } else { link.patience });
        // Within a session every answer is to the last command, so exchanges need no numbers.
        frames::send(&mut self.0, 0, command, attach)?;
        self.0.flush().map_err(FrameError::Io)?;
        let (mut received, mut bytes) = (frames::receive(&mut self.0)?, Vec::new());
        let mut limited = received.attachment.by_ref().take(LARGEST_ATTACHMENT);
        if limited.read_to_end(&mut bytes).map_err(FrameError::Io)? as u64 == LARGEST_ATTACHMENT {
            return Err(Error::Unexpected);
        }
        match received.message()? {
            // Before attestation these words may be anyone's.
            Answer::Failed(reason) => Err(Error::Refused(last_lines(reason.as_bytes()))),
            answer => Ok((answer, bytes)),
        }
    }
}
