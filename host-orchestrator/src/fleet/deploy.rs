//! Brings one guest to a revision, from whatever state it is in. So it may be repeated after a crash.
//!
//! The record is written before each step that changes the guest. If it still names the earlier
//! revision, the guest has not been touched.

use std::fs::File;
use std::io;
use std::time::Duration;

use cfx_formats::agent::MountedFile;
use cfx_formats::deployment::Order;
use cfx_formats::enrollment::Health;
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::production::Command;

use super::launch::Launch;
use super::revision::{DISK, Revision, short};
use super::session::Session;
use super::state::{GuestRecord, Observation};
use super::{Error, Fleet, gate};
use crate::hosts::{self, Handle, HostOptions};
use crate::system::interrupt;
use crate::terminal::progress::Step;
use crate::workload::file::{Mount, Stage};

/// A revision with the values of its files, which are read once for all guests.
pub struct Deployment<'a> {
    pub fleet: &'a Fleet,
    pub revision: Revision,
    mounts: Vec<Mount>,
}

impl<'a> Deployment<'a> {
    pub fn prepare(fleet: &'a Fleet, revision: Revision) -> Result<Self, Error> {
        Ok(Self { fleet, mounts: revision.workload.mounts(Stage::Production)?, revision })
    }

    /// Relaunches the guest if it must, then pushes the revision and waits for it to prove healthy.
    /// Its reports are held to the demands in its record.
    pub fn update(&self, guest: &mut GuestRecord, hold: Duration) -> Result<(), Error> {
        let outcome = self.reach(guest).and_then(|session| self.install(guest, session, hold));
        outcome.map_err(|error| with_console(&guest.handle, error))
    }

    fn reach(&self, guest: &mut GuestRecord) -> Result<Session, Error> {
        self.check_origin(guest.handle.simulated)?;
        let mut outgoing = None;
        if guest.handle.is_up()? {
            let reached = self.fleet.reach(guest).and_then(|mut session| {
                self.fleet.save_drift(guest, &mut session).map(|()| session)
            });
            // One that has failed to answer before may have lost its secure processor until it reboots.
            let is_lost = matches!(reached, Err(Error::Link(_) | Error::Refused(_)))
                && guest.observed.health == Health::Unhealthy;
            interrupt::check()?;
            if guest.launch.fits(&self.revision) && !is_lost {
                return reached;
            }
            outgoing = reached.ok();
        }
        let connect = guest.handle.uri().map(str::to_owned);
        let options = HostOptions { connect, simulate: guest.handle.simulated };
        let (host, mode) = options.choose(&self.revision.workload)?;
        if mode.is_simulated() != guest.handle.simulated {
            return Err(Error::WouldSimulate(guest.name.clone()));
        }
        let (launch, files) =
            (Launch::expected(self.fleet, &self.revision, &mode)?, self.revision.boot_files()?);
        let launch = launch.demanding(guest.launch.demands.clone());

        let step = Step::start(format_args!("{}: relaunching ({})", guest.name, mode.label()));
        (guest.revision, guest.observed) =
            (None, Observation::of(Health::Down, "it is being relaunched"));
        self.fleet.state.save_guest(guest)?;
        // The guest is about to end in any case.
        let _ = outgoing.map(|mut session| session.stop());
        guest.handle.destroy()?;
        let started =
            launch.start(self.fleet, &guest.name, (&host, &mode), files, &guest.handle.ports)?;
        guest.handle = started.handle().clone();
        guest.launch = launch;
        let session = self.greet(guest).map_err(|error| with_console(&guest.handle, error))?;
        self.fleet.state.save_guest(guest)?;
        started.keep();
        step.finish();
        Ok(session)
    }

    pub fn check_origin(&self, guest_is_simulated: bool) -> Result<(), Error> {
        let is_allowed = guest_is_simulated || !self.revision.manifest.simulated;
        if is_allowed { Ok(()) } else { Err(Error::SimulatedRelease) }
    }

    /// Attests a guest that may still be booting.
    pub fn greet(&self, guest: &GuestRecord) -> Result<Session, Error> {
        let patience = self.revision.workload.settings.timeouts.boot.duration();
        Session::open(&guest.handle, &self.fleet.key, &self.fleet.expectation(guest)?, patience)
    }

    pub fn install(
        &self,
        guest: &mut GuestRecord,
        mut session: Session,
        hold: Duration,
    ) -> Result<(), Error> {
        let (state, id) = (&self.fleet.state, self.revision.signed.id());
        let step = Step::start(format_args!("{}: pushing release {}", guest.name, short(&id)));
        self.push(&mut session)?;
        step.finish();

        let held =
            if hold.is_zero() { String::new() } else { format!(" for {} s", hold.as_secs()) };
        let step =
            Step::start(format_args!("{}: starting it and checking its health{held}", guest.name));
        (guest.revision, guest.observed) = (Some(self.revision.number), Observation::starting());
        state.save_guest(guest)?;
        session
            .allow_more_time(2 * Duration::from_secs(self.revision.manifest.stop_seconds.into()));
        let passed = (session.order(&Command::Activate, io::empty()))
            .and_then(|()| gate::pass(&mut session, &self.revision.workload.settings, hold));
        guest.observed = match &passed {
            Ok(condition) => Observation::reported(condition, 0),
            Err(error) => Observation::of(Health::Unhealthy, &error.headline()),
        };
        state.save_guest(guest)?;
        passed.map(|_| step.finish())
    }

    /// The secrets go last, to a guest that has accepted the release.
    fn push(&self, session: &mut Session) -> Result<(), Error> {
        let condition = session.condition()?;
        if condition.registers != RegisterProtection::Active {
            return Err(Error::Unprotected(condition.registers));
        }
        let Revision { signed, manifest, folder, .. } = &self.revision;
        let (guest_key, serial) =
            (session.attestation.guest_key, condition.serial.saturating_add(1));
        let order = self.fleet.key.sign(&Order { guest_key, serial, release: signed.id() })?;
        let disk = folder.join(DISK);
        let disk = File::open(&disk).map_err(Error::at(&disk))?;
        session.order(&Command::Stage { order, manifest: signed.clone() }, disk)?;
        self.mounts.iter().try_for_each(|Mount { path, mode, contents }| {
            let file =
                MountedFile { path: path.clone(), owner: manifest.main.user.clone(), mode: *mode };
            session.order(&Command::LoadFile(file), &contents[..])
        })
    }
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
