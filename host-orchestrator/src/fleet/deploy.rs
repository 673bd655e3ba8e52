//! Brings one guest to a revision, from whatever state it is in. So it may be repeated after a crash.
//!
//! The record is written before each step that changes the guest. If it still names the earlier
//! revision, the guest has not been touched.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::time::Duration;

use cfx_formats::agent::MountedFile;
use cfx_formats::delta;
use cfx_formats::deployment::{Disk, Manifest, Order, Signed};
use cfx_formats::enrollment::Health;
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::production::{Command, Condition, Held};
use cfx_formats::workload;

use super::launch::{Launch, Shape};
use super::revision::{DISK, Revision, short};
use super::session::Session;
use super::state::{GuestRecord, Observation};
use super::{Error, Fleet, gate, volumes};
use crate::hosts::{self, Handle, HostOptions};
use crate::system::interrupt;
use crate::terminal::progress::Step;
use crate::workload::file::{Mount, Stage};

/// A revision with the values of its files, which are read once for all guests.
pub struct Deployment {
    pub revision: Revision,
    mounts: Vec<Mount>,
    /// Tells these values from others, and nothing else to whoever lacks the operator's key.
    pub values: String,
}

impl Deployment {
    pub fn prepare(fleet: &Fleet, revision: Revision) -> Result<Self, Error> {
        Self::with(fleet, revision.mounts()?, revision)
    }

    fn with(fleet: &Fleet, mounts: Vec<Mount>, revision: Revision) -> Result<Self, Error> {
        let parts =
            mounts.iter().flat_map(|it| [it.path.as_os_str().as_encoded_bytes(), &it.contents]);
        // The first key, so that a rotation of the operator's does not look like one of the values.
        let hash = fleet.keys.find(None)?.derive("values", &Vec::from_iter(parts));
        Ok(Self { values: hex::encode(&hash[..16]), mounts, revision })
    }

    /// Whether the guest was last given this.
    pub fn is_on(&self, guest: &GuestRecord) -> bool {
        guest.revision == Some(self.revision.number) && !self.has_other_values(guest)
    }

    pub fn has_other_values(&self, guest: &GuestRecord) -> bool {
        guest.values.as_ref().is_some_and(|values| *values != self.values)
    }

    /// Relaunches the guest if it must, then pushes the revision and waits for it to prove healthy.
    /// Its reports are held to the demands in its record.
    pub fn update(
        &self,
        fleet: &Fleet,
        guest: &mut GuestRecord,
        hold: Duration,
    ) -> Result<(), Error> {
        let outcome = self
            .reach(fleet, guest, hold)
            .and_then(|mut session| self.install(fleet, guest, &mut session, hold));
        outcome.map_err(|error| with_console(&guest.handle, error))
    }

    fn reach(
        &self,
        fleet: &Fleet,
        guest: &mut GuestRecord,
        hold: Duration,
    ) -> Result<Session, Error> {
        self.check_origin(guest.handle.simulated)?;
        let mut outgoing = None;
        if guest.handle.is_up()? {
            let reached = fleet
                .reach(guest)
                .and_then(|mut session| fleet.save_drift(guest, &mut session).map(|()| session));
            // One that has failed to answer before may have lost its secure processor until it reboots.
            let is_silent = reached.as_ref().is_err_and(Error::is_silence);
            let is_lost = is_silent && guest.observed.health == Health::Unhealthy;
            // It may well be serving, and cannot try the new values.
            let is_at_risk = is_silent
                && guest.observed.health == Health::Healthy
                && self.has_other_values(guest);
            interrupt::check()?;
            // A wrong key in the operator's hands is no reason to end a guest.
            fleet.key_of(guest)?;
            if is_at_risk || guest.launch.suits(fleet, &Shape::of(&self.revision)) && !is_lost {
                return reached;
            }
            outgoing = reached.ok();
        }
        self.relaunch(fleet, guest, outgoing, hold)
    }

    fn relaunch(
        &self,
        fleet: &Fleet,
        guest: &mut GuestRecord,
        mut outgoing: Option<Session>,
        hold: Duration,
    ) -> Result<Session, Error> {
        if guest.handle.is_pod() {
            let remedy =
                "to replace it, run `cfxctl kubernetes export` again, and apply what that writes";
            return Err(hosts::Error::Pod(remedy).into());
        }
        let connect = guest.handle.uri().map(str::to_owned);
        let options = HostOptions { connect, simulate: guest.handle.simulated };
        let (host, mode) = options.choose(&self.revision.workload)?;
        if mode.is_simulated() != guest.handle.simulated {
            return Err(Error::WouldSimulate(guest.name.clone()));
        }
        let launch = Launch::expected(fleet, &self.revision, &mode, guest.launch.link.clone())?;
        let launch = launch.demanding(guest.launch.demands.clone());
        let (label, files) = (mode.label(), self.revision.boot_files()?);
        let mut site = launch.site(fleet, &guest.name, (host, mode))?;
        if !self.revision.has_firewall() {
            site.isolate();
        }
        if let Some(session) = &mut outgoing {
            self.try_values(fleet, guest, session, hold)?;
        }

        let step = Step::start(format_args!("{}: relaunching ({label})", guest.name));
        guest.revision.take_if(|number| *number != self.revision.number);
        guest.observed = Observation::of(Health::Down, "it is being relaunched");
        fleet.state.save_guest(guest)?;
        if let Some(mut session) = outgoing {
            session.allow_more_time(self.revision.time_to_stop());
            // The guest is about to end in any case.
            let _ = session.stop();
        }
        interrupt::check()?;
        guest.handle.destroy()?;
        let started = launch.start(fleet, &guest.name, site, files, &guest.handle.ports)?;
        guest.handle = started.handle().clone();
        guest.launch = launch;
        // Its report is judged as a new guest's.
        let session = self.greet(fleet, &GuestRecord { revision: None, ..guest.clone() });
        let session = session.map_err(|error| with_console(&guest.handle, error))?;
        fleet.state.save_guest(guest)?;
        started.keep();
        step.finish();
        Ok(session)
    }

    /// A guest's memory is the only place that has the old values of its secrets. Once it is replaced, its
    /// way back is the release that it runs now with today's values. So it tries those first, while it
    /// can still [`fall_back`].
    pub fn try_values(
        &self,
        fleet: &Fleet,
        guest: &mut GuestRecord,
        session: &mut Session,
        hold: Duration,
    ) -> Result<(), Error> {
        let Some(number) = guest.revision.filter(|_| self.has_other_values(guest)) else {
            return Ok(());
        };
        if session.condition()?.health != Health::Healthy {
            return Ok(());
        }
        let way_back = self.applied_to(fleet, Revision::load(fleet, number)?)?;
        if !way_back.has_other_values(guest) {
            return Ok(());
        }
        way_back.install(fleet, guest, session, hold).map_err(|error| match error {
            Error::Unhealthy(cause) => Error::Unhealthy(format!(
                "it is not replaced, since its present release fails with the new secrets (if only the \
                 new release can use them, give them a new source and keep the old one): {cause}"
            )),
            other => other,
        })
    }

    /// Another revision with today's values. A source that both have is not read again, and one that is
    /// gone gives way to its successor.
    fn applied_to(&self, fleet: &Fleet, other: Revision) -> Result<Self, Error> {
        let read = |file: &workload::File, is_secret| {
            let known = self.mounts.iter().find(|it| it.path == file.path.0).cloned();
            if let Some(known) = &known
                && self.revision.workload.mounted().any(|it| it == (file, is_secret))
            {
                return Ok(known.clone());
            }
            Ok(other
                .workload
                .mount(file, is_secret, Stage::Production)
                .or_else(|it| known.ok_or(it))?)
        };
        Self::with(fleet, other.mounts_with(read)?, other)
    }

    pub fn check_origin(&self, guest_is_simulated: bool) -> Result<(), Error> {
        let is_allowed = guest_is_simulated || !self.revision.manifest.simulated;
        if is_allowed { Ok(()) } else { Err(Error::SimulatedRelease) }
    }

    /// Attests a guest that may still be booting.
    pub fn greet(&self, fleet: &Fleet, guest: &GuestRecord) -> Result<Session, Error> {
        fleet.reach_within(guest, self.revision.workload.settings.timeouts.boot.duration())
    }

    pub fn install(
        &self,
        fleet: &Fleet,
        guest: &mut GuestRecord,
        session: &mut Session,
        hold: Duration,
    ) -> Result<(), Error> {
        let id = self.revision.signed.id();
        let step = Step::start(format_args!("{}: pushing release {}", guest.name, short(&id)));
        let mounting = self.push(fleet, guest, session)?;
        step.finish();
        guest.values = Some(self.values.clone());
        session.allow_more_time(self.revision.time_to_stop() + mounting);
        start(fleet, guest, &self.revision, (session, &Command::Activate), hold)
    }

    /// The secrets go last, to a guest that has accepted the release. Returns how long its volumes may
    /// take to open.
    fn push(
        &self,
        fleet: &Fleet,
        guest: &GuestRecord,
        session: &mut Session,
    ) -> Result<Duration, Error> {
        let condition = session.condition()?;
        if condition.registers != RegisterProtection::Active {
            return Err(Error::Unprotected(condition.registers));
        }
        match self.stage(fleet, guest, session, &condition) {
            // The host may have changed the blocks that were to be used again.
            Err(Error::Refused(_)) if condition.base.is_some() => {
                let condition = Condition { base: None, ..session.condition()? };
                self.stage(fleet, guest, session, &condition)?;
            }
            staged => staged?,
        }
        if let Some(link) = &guest.launch.link {
            session.order(&Command::SetInterface(link.interface), io::empty())?;
        }
        let Manifest { main, volumes, .. } = &self.revision.manifest;
        for Mount { path, mode, contents } in &self.mounts {
            let file = MountedFile { path: path.clone(), owner: main.user.clone(), mode: *mode };
            session.order(&Command::LoadFile(file), &contents[..])?;
        }
        volumes::unlock(fleet, (&guest.name, guest.handle.simulated), volumes, session)
    }

    /// Sends only the blocks that the guest lacks, if we still have the release that it has.
    fn stage(
        &self,
        fleet: &Fleet,
        guest: &GuestRecord,
        session: &mut Session,
        condition: &Condition,
    ) -> Result<(), Error> {
        let Revision { signed, folder, .. } = &self.revision;
        let path = folder.join(DISK);
        let mut disk = BufReader::new(File::open(&path).map_err(Error::at(&path))?);
        let known = condition.base.as_ref().map(|id| fleet.state.revision_of(id)).transpose()?;
        let open = |base: Revision| {
            // The guest can read the file system of its disk, and not the hashes after it.
            let bytes = base.manifest.disk.data_blocks * Disk::BLOCK as u64;
            Some((base.signed.id(), File::open(base.folder.join(DISK)).ok()?.take(bytes)))
        };
        let base = known.flatten().map(|number| Revision::load(fleet, number)).transpose()?;
        let (base, base_disk) = base.and_then(open).unzip();
        let command = Command::Stage {
            order: order(fleet, guest, session, condition, &self.revision)?,
            manifest: fleet.key_of(guest)?.sign_text::<Manifest>(signed.payload.clone()),
            base,
            values: self.values.clone(),
        };
        session.order_with(&command, |out| match base_disk {
            Some(base) => delta::encode(BufReader::new(base), disk, out),
            None => io::copy(&mut disk, out).map(drop),
        })
    }
}

/// Has the guest run `revision` with the very `values` that it had, which only it still knows. Returns
/// false, having changed nothing, if it has not kept them.
pub fn fall_back(
    fleet: &Fleet,
    guest: &mut GuestRecord,
    revision: &Revision,
    values: &str,
) -> Result<bool, Error> {
    if !guest.handle.is_up()? || guest.launch.shape != Shape::of(revision) {
        return Ok(false);
    }
    let Ok(mut session) = fleet.reach(guest) else { return Ok(false) };
    let condition = session.condition()?;
    let wanted = Some(Held { release: revision.signed.id(), values: values.into() });
    if condition.running == wanted && condition.health == Health::Healthy {
        (guest.revision, guest.values) = (Some(revision.number), Some(values.into()));
        guest.observed = Observation::reported(&condition, 0);
        return fleet.state.save_guest(guest).map(|()| true);
    }
    if condition.fallback != wanted {
        return Ok(false);
    }
    fleet.save_drift(guest, &mut session)?;
    let command = Command::Revert { order: order(fleet, guest, &session, &condition, revision)? };
    guest.values = Some(values.into());
    session.allow_more_time(revision.time_to_stop());
    start(fleet, guest, revision, (&mut session, &command), Duration::ZERO).map(|()| true)
}

fn order(
    fleet: &Fleet,
    guest: &GuestRecord,
    session: &Session,
    condition: &Condition,
    revision: &Revision,
) -> Result<Signed, Error> {
    let (guest_key, serial) = (session.attestation.guest_key, condition.serial.saturating_add(1));
    Ok(fleet.key_of(guest)?.sign(&Order { guest_key, serial, release: revision.signed.id() })?)
}

/// Gives the command that starts `revision`, and waits for that to prove healthy.
fn start(
    fleet: &Fleet,
    guest: &mut GuestRecord,
    revision: &Revision,
    (session, command): (&mut Session, &Command),
    hold: Duration,
) -> Result<(), Error> {
    let held = if hold.is_zero() { String::new() } else { format!(" for {} s", hold.as_secs()) };
    let step =
        Step::start(format_args!("{}: starting it and checking its health{held}", guest.name));
    (guest.revision, guest.observed) = (Some(revision.number), Observation::starting());
    fleet.state.save_guest(guest)?;
    let passed = (session.order(command, io::empty()))
        .and_then(|()| gate::pass(session, &revision.workload.settings, hold));
    guest.observed = match &passed {
        Ok(condition) => Observation::reported(condition, 0),
        Err(error) => Observation::of(Health::Unhealthy, &error.headline()),
    };
    fleet.state.record_guest(guest)?;
    passed.map(|_| step.finish())
}

/// Adds the end of the console to a failure of the link.
pub fn with_console(guest: &Handle, error: Error) -> Error {
    match error {
        Error::Link(_) | Error::Host(hosts::Error::Connect(_)) => {
            let cause = if guest.has_ended() { hosts::Error::Down.into() } else { error };
            Error::Lost { cause: Box::new(cause), console: guest.console_ending() }
        }
        other => other,
    }
}
