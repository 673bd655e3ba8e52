//! One client's commands. What it staged and did not activate ends with it.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::sync::Arc;

use cfx_channel::keys::PublicKey;
use cfx_channel::{binding, tls};
use cfx_formats::deployment::{Manifest, Order, Signed};
use cfx_formats::enrollment::Health;
use cfx_formats::frames::{self, FrameError};
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::production::{Answer, Command, Condition, Held, Quote, report_layout};

use super::Guest;
use super::disk::{MountedDisk, Slot};
use super::running::{Running, Staged};
use super::volume::Locked;

const MISDIRECTED: &str = "the order is for another release, guest or boot";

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
            Command::Stage { order, manifest, base, values } => {
                self.stage(&order, &manifest, (base, values), attachment)?;
            }
            Command::LoadFile(file) => {
                self.staged.as_mut().ok_or_else(nothing_staged)?.load_file(&file, attachment)?;
            }
            Command::FormatVolume(volume) => Locked::new(volume, attachment)?.format()?,
            Command::AddVolume(volume) => {
                let staged = self.staged.as_mut().ok_or_else(nothing_staged)?;
                staged.volumes.push(Locked::new(volume, attachment)?);
            }
            Command::SetInterface(interface) => self.guest.network.interface = interface,
            Command::Activate => {
                let staged = self.staged.take().ok_or_else(nothing_staged)?;
                staged.check_whole()?;
                self.guest.fallback = self.kept().filter(|it| !it.manifest.checks.is_empty());
                self.start(staged.into())?;
            }
            Command::Revert { order } => {
                let release = self.accept(&order)?.release;
                let fallback = self.guest.fallback.clone().filter(|it| it.held.release == release);
                self.start(fallback.ok_or_else(|| io::Error::other("that release is not kept"))?)?;
                // What runs is the way back now, however it fares.
                self.guest.fallback = None;
            }
            Command::Freeze => {
                self.guest.running.lock().iter_mut().try_for_each(Running::freeze)?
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
                self.guest.fallback = None;
                return Ok(Answer::Stopped { killed: self.stop()? });
            }
        }
        Ok(Answer::Done)
    }

    fn attest(&mut self, name: &str, nonce: &[u8; 32]) -> io::Result<Quote> {
        let expected = binding::host_data(self.client, name);
        let stranger = || Err(io::Error::other("it was launched for another operator key or name"));
        if self.guest.host_data.as_ref().is_some_and(|known| *known != expected) {
            return stranger();
        }
        let (witness, key) = (self.guest.witness.lock(), self.guest.key.public());
        let quote = witness.quote(&binding::report_data(nonce, key, witness.release.as_deref()))?;
        self.guest.host_data = quote.report.get(report_layout::HOST_DATA).map(Vec::from);
        self.is_operator = self.guest.host_data.as_deref() == Some(&expected);
        if self.is_operator { Ok(quote) } else { stranger() }
    }

    fn accept(&mut self, order: &Signed) -> io::Result<Order> {
        let order: Order = self.client.open(order).map_err(io::Error::other)?;
        if order.guest_key != self.guest.key.public().0 {
            return Err(io::Error::other(MISDIRECTED));
        }
        if order.serial <= self.guest.serial {
            return Err(io::Error::other(
                "the order is not newer than the last, so it is a replay",
            ));
        }
        self.guest.serial = order.serial;
        Ok(order)
    }

    /// The release whose half of the disk the next one leaves alone: what runs, unless that has never
    /// been in service and an earlier one has.
    fn kept(&self) -> Option<Arc<Staged>> {
        match (&*self.guest.running.lock(), &self.guest.fallback) {
            (Some(running), fallback) if running.has_served || fallback.is_none() => {
                Some(Arc::clone(&running.staged))
            }
            (_, fallback) => fallback.clone(),
        }
    }

    fn stage(
        &mut self,
        order: &Signed,
        signed: &Signed,
        (base, values): (Option<String>, String),
        contents: impl Read,
    ) -> io::Result<()> {
        self.staged = None;
        let manifest: Manifest = self.client.open(signed).map_err(io::Error::other)?;
        let Order { release, serial, .. } = self.accept(order)?;
        if release != signed.id() {
            return Err(io::Error::other(MISDIRECTED));
        }
        let kept = self.kept();
        if base.is_some() && base.as_ref() != kept.as_ref().map(|it| &it.held.release) {
            return Err(io::Error::other("the base of the delta is not kept"));
        }
        let is_kept = |it: &Arc<Staged>| kept.as_ref().is_some_and(|kept| Arc::ptr_eq(kept, it));
        self.guest.fallback.take_if(|it| !is_kept(it));
        let is_in_the_way =
            self.guest.running.lock().as_ref().is_some_and(|it| !is_kept(&it.staged));
        if is_in_the_way {
            self.stop()?;
        }
        let slot = kept.as_ref().map_or(Slot::First, |it| it.disk.slot.other());
        let base = base.and(kept.as_ref()).map(|it| &it.disk);
        let disk = MountedDisk::install(slot, serial, &manifest.disk, base, contents)?;
        self.staged = Some(Staged::new(Held { release, values }, manifest, disk));
        Ok(())
    }

    fn start(&mut self, staged: Arc<Staged>) -> io::Result<()> {
        self.stop()?;
        self.guest.network.open(&staged.manifest.firewall)?;
        self.guest.witness.lock().release = Some(staged.held.release.clone());
        let started =
            Running::start(staged).inspect_err(|_| self.guest.witness.lock().release = None);
        *self.guest.running.lock() = Some(started?);
        Ok(())
    }

    /// Returns the names of the processes that had to be killed.
    fn stop(&self) -> io::Result<Vec<String>> {
        let running = self.guest.running.lock().take();
        let killed = running.map_or(Ok(Vec::new()), |mut running| {
            running.thaw();
            running.stop()
        });
        self.guest.witness.lock().release = None;
        killed
    }

    fn condition(&self) -> io::Result<Condition> {
        let sound = |it: &Arc<Staged>| it.disk.is_corrupt().is_ok_and(|is_corrupt| !is_corrupt);
        let mut condition = Condition {
            serial: self.guest.serial,
            health: Health::Unhealthy,
            detail: Some("it has no release".into()),
            restarts: 0,
            last_failure: None,
            registers: RegisterProtection::of_this_kernel()?,
            running: None,
            fallback: self.guest.fallback.clone().filter(sound).map(|it| it.held.clone()),
            base: None,
        };
        self.guest.running.lock().iter_mut().for_each(|running| running.describe(&mut condition));
        condition.base = self.kept().filter(sound).map(|it| it.held.release.clone());
        Ok(condition)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.guest.running.lock().iter_mut().for_each(Running::thaw);
    }
}
