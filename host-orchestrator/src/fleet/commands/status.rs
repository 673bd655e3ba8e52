//! `cfxctl status [NAME]`

use std::fmt::Write as _;
use std::{io, thread};

use cfx_channel::keys::PrivateKey;
use cfx_formats::drift::Drift;
use cfx_formats::enrollment::{FleetStatus, GuestStatus, Health};

use super::arguments::Status;
use super::metrics;
use crate::fleet::revision::short;
use crate::fleet::session::{GREETING_PATIENCE, Session};
use crate::fleet::state::{GuestRecord, Observation, State};
use crate::fleet::trust::Expectation;
use crate::fleet::{Error, Fleet};
use crate::hosts::Handle;
use crate::system::interrupt;
use crate::terminal;
use crate::terminal::progress;

const GUESTS_AT_ONCE: usize = 32;

pub fn status(options: &Status) -> Result<(), Error> {
    let mut state = State::of_user_or_empty()?;
    let mut guests = match &options.name {
        Some(name) => vec![state.guest(name)?],
        None => state.guests(None)?,
    };
    if !options.recorded && !guests.is_empty() {
        let fleet = Fleet::with(state)?;
        refresh(&fleet, &mut guests)?;
        state = fleet.state;
    }
    let status = describe(&state, guests)?;
    if options.prometheus {
        return Ok(terminal::print(&status, &metrics::text(&status), false)?);
    }
    print(&status, options.json)?;
    let failing =
        status.guests.iter().filter(|it| matches!(it.health, Health::Unhealthy | Health::Down));
    let Some(first) = failing.clone().next() else { return Ok(()) };
    let names = Vec::from_iter(failing.map(|guest| guest.name.as_str())).join(", ");
    let console = if first.health == Health::Down { "--console " } else { "" };
    Err(Error::Failed(format!("not healthy: {names}; see: cfxctl logs {console}{}", first.name)))
}

/// Asks the guests, and records their health and drift. One that another `cfxctl` is busy with keeps
/// its record.
pub fn refresh(fleet: &Fleet, guests: &mut [GuestRecord]) -> Result<(), Error> {
    let releases = fleet.state.release_ids()?;
    for batch in guests.chunks_mut(GUESTS_AT_ONCE) {
        let mut asked = Vec::new();
        for guest in batch {
            let Some(lock) = fleet.state.try_guest(&guest.name)? else { continue };
            let Some(current) = fleet.state.find_guest(&guest.name)? else { continue };
            *guest = current;
            asked.push((fleet.expectation(guest)?, guest, lock));
        }
        let (key, releases) = (&fleet.key, &releases);
        let answers = thread::scope(|scope| {
            let threads = Vec::from_iter(asked.iter().map(|(expected, guest, _)| {
                let release = guest.revision.and_then(|number| releases.get(&number));
                scope.spawn(move || ask(&guest.handle, key, expected, release))
            }));
            Vec::from_iter(
                threads.into_iter().map(|it| it.join().unwrap_or(Err(Error::Unexpected))),
            )
        });
        interrupt::check()?;
        for ((_, guest, _lock), answer) in asked.into_iter().zip(answers) {
            let unreached = |error: Error| Observation::of(Health::Unhealthy, &error.headline());
            let drift;
            (guest.observed, drift) = answer.unwrap_or_else(|it| (unreached(it), Drift::default()));
            let recorded = fleet.state.record_guest(guest);
            if let Err(error) =
                recorded.and_then(|()| fleet.state.add_drift(&guest.workload, &drift))
            {
                progress::line(format_args!("{}: its health is not recorded: {error}", guest.name));
            }
        }
    }
    Ok(())
}

fn ask(
    guest: &Handle,
    key: &PrivateKey,
    expected: &Expectation,
    release: Option<&String>,
) -> Result<(Observation, Drift), Error> {
    if !guest.is_up()? {
        return Ok((Observation::of(Health::Down, "QEMU has ended"), Drift::default()));
    }
    let mut session = Session::open(guest, key, expected, GREETING_PATIENCE)?;
    let running = session.attestation.quote.release.clone();
    if let Some(other) = running.filter(|running| Some(running) != release) {
        return Err(Error::Failed(format!(
            "it runs release {}, against the record",
            short(&other)
        )));
    }
    let condition = session.condition()?;
    let drift = match session.drift() {
        Err(Error::Refused(reason)) => {
            progress::line(format_args!("{}: its drift is unknown: {reason}", expected.name));
            Drift::default()
        }
        answer => answer?.unwrap_or_default(),
    };
    Ok((Observation::reported(&condition, drift.event_count()), drift))
}

pub fn describe(state: &State, guests: Vec<GuestRecord>) -> Result<FleetStatus, Error> {
    let releases = state.release_ids()?;
    let status = |GuestRecord { name, workload, revision, handle, observed, .. }| GuestStatus {
        name,
        workload: workload.display().to_string(),
        host: handle.uri().map(str::to_owned),
        health: observed.health,
        detail: observed.detail,
        simulated: handle.simulated,
        registers: observed.registers,
        release: revision.and_then(|number| releases.get(&number).cloned()),
        ports: handle.ports,
        restarts: observed.restarts,
        drift_events: observed.drift_events,
        checked_at: observed.at,
    };
    Ok(FleetStatus { guests: guests.into_iter().map(status).collect() })
}

pub fn print(status: &FleetStatus, json: bool) -> io::Result<()> {
    let lines: String = status.guests.iter().map(line).collect();
    terminal::print(status, if lines.is_empty() { "No guests.\n" } else { &lines }, json)
}

fn line(guest: &GuestStatus) -> String {
    let mut line = format!("{}: {}", guest.name, guest.health.name());
    line.extend(guest.detail.iter().map(|detail| format!(" ({detail})")));
    line.extend(guest.release.iter().map(|id| format!(", release {}", short(id))));
    line.extend(
        guest.ports.iter().map(|it| format!(", port {} at 127.0.0.1:{}", it.guest, it.host)),
    );
    line.extend(guest.host.iter().map(|uri| format!(", on {uri}")));
    for (count, what) in
        [(guest.restarts as usize, "restarts"), (guest.drift_events, "drift events")]
    {
        if count > 0 {
            let _ = write!(line, ", {what}: {count}");
        }
    }
    line.extend(guest.registers.map(|registers| format!(", {}", registers.describe())));
    line + terminal::simulation_label(guest.simulated) + "\n"
}
