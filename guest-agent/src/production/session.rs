//! One client's commands. What it staged and did not activate ends with it.

use std::convert::Infallible;
use std::io::{self, Read, Write};

use cfx_channel::keys::PublicKey;
use cfx_channel::{binding, tls};
use cfx_formats::deployment::{Manifest, Order, Signed};
use cfx_formats::enrollment::Health;
use cfx_formats::frames::{self, FrameError};
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::production::{Answer, Command, Condition, Quote, report_layout};

use super::Guest;
use super::disk::{MountedDisk, Slot};
use super::running::{Running, Staged};

struct Session<'a> {
    guest: &'a mut Guest,
    client: PublicKey,
    /// Whether the guest's own report has shown `client` to be its operator.
    is_operator: bool,
    staged: Option<Staged>,
}

pub fn serve(guest: &mut Guest, link: impl Read + Write) -> Result<Infallible, FrameError> {
    let (mut stream, client) = tls::accept(&guest.key, link)?;
    let mut session = Session { guest, client, is_operator: false, staged: None };
    loop {
        let mut received = frames::receive(&mut stream)?;
        let (exchange, mut output) = (received.exchange, Vec::new());
        let answer = (received.message().map_err(io::Error::other))
            .and_then(|command| session.answer(command, &mut received.attachment, &mut output))
            .unwrap_or_else(|error| Answer::Failed(error.to_string()));
        io::copy(&mut received.attachment, &mut io::sink())?;
        frames::send(&mut stream, exchange, &answer, |out| out.write_all(&output))?;
        stream.flush()?;
    }
}

impl Session<'_> {
    fn answer(
        &mut self,
        command: Command,
        attachment: &mut impl Read,
        output: &mut Vec<u8>,
    ) -> io::Result<Answer> {
        let nothing_staged = || io::Error::other("no release has been staged");
        match command {
            Command::Attest { name, nonce } => {
                return self.attest(&name, &nonce).map(Answer::Quote);
            }
            _ if !self.is_operator => return Err(io::Error::other("attestation comes first")),
            Command::Describe => return self.condition().map(Answer::Condition),
            Command::Stage { order, manifest } => self.stage(&order, &manifest, attachment)?,
            Command::LoadFile(file) => {
                self.staged.as_mut().ok_or_else(nothing_staged)?.load_file(&file, attachment)?;
            }
            Command::Activate => {
                let staged = self.staged.take().ok_or_else(nothing_staged)?;
                let mut running = self.guest.running.lock();
                running.take().map(|mut earlier| earlier.stop()).transpose()?;
                *running = Some(Running::start(staged)?);
            }
            Command::ReadOutput { stream, from } => {
                let kept = self.guest.running.lock().as_mut().map(|it| it.output(stream, from));
                let end;
                (*output, end) = kept.transpose()?.unwrap_or_default();
                return Ok(Answer::Output { end });
            }
            Command::FetchDrift => {
                return self
                    .guest
                    .running
                    .lock()
                    .as_ref()
                    .map(Running::drift)
                    .transpose()
                    .map(Answer::Drift);
            }
            Command::Stop => {
                let killed = self.guest.running.lock().take().map(|mut running| running.stop());
                return Ok(Answer::Stopped { killed: killed.transpose()?.unwrap_or_default() });
            }
        }
        Ok(Answer::Done)
    }

    fn attest(&mut self, name: &str, nonce: &[u8; 32]) -> io::Result<Quote> {
        let release = self.guest.running.lock().as_ref().map(|it| it.staged.id.clone());
        let data = binding::report_data(nonce, self.guest.key.public(), release.as_deref());
        let expected = binding::host_data(self.client, name);
        let stranger = || Err(io::Error::other("it was launched for another operator key or name"));
        if self.guest.host_data.as_ref().is_some_and(|known| *known != expected) {
            return stranger();
        }
        let (report, certificate_table) = self.guest.processor.report(&data)?;
        self.guest.host_data = report.get(report_layout::HOST_DATA).map(Vec::from);
        self.is_operator = self.guest.host_data.as_deref() == Some(&expected);
        if !self.is_operator {
            return stranger();
        }
        Ok(Quote { report, certificate_table, release })
    }

    fn stage(&mut self, order: &Signed, signed: &Signed, disk: impl Read) -> io::Result<()> {
        self.staged = None;
        let order: Order = self.client.open(order).map_err(io::Error::other)?;
        let manifest: Manifest = self.client.open(signed).map_err(io::Error::other)?;
        if order.release != signed.id() || order.guest_key != self.guest.key.public().0 {
            return Err(io::Error::other("the order is for another release, guest or boot"));
        }
        if order.serial <= self.guest.serial {
            return Err(io::Error::other(
                "the order is not newer than the last, so it is a replay",
            ));
        }
        self.guest.serial = order.serial;
        let in_use = self.guest.running.lock().as_ref().map(|it| it.staged.disk.slot);
        let slot = in_use.map_or(Slot::First, Slot::other);
        let disk = MountedDisk::install(slot, order.serial, &manifest.disk, disk)?;
        self.staged = Some(Staged::new(order.release, manifest, disk));
        Ok(())
    }

    fn condition(&self) -> io::Result<Condition> {
        let mut condition = Condition {
            serial: self.guest.serial,
            health: Health::Unhealthy,
            detail: Some("it has no release".into()),
            restarts: 0,
            last_failure: None,
            registers: RegisterProtection::of_this_kernel()?,
        };
        self.guest.running.lock().iter_mut().for_each(|running| running.describe(&mut condition));
        Ok(condition)
    }
}
