//! `cfxctl status [NAME]`

use std::fmt::Write as _;
use std::io;

use cfx_formats::enrollment::{FleetStatus, GuestStatus, Health, PublishedPort};

use super::arguments::Status;
use super::metrics;
use crate::fleet::revision::short;
use crate::fleet::state::{GuestRecord, State};
use crate::fleet::{Error, Fleet, health};
use crate::terminal;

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
    let whole = if options.name.is_none() { state.check_whole() } else { Ok(()) };
    match whole {
        Err(lost) if status.guests.is_empty() => return Err(lost),
        _ if options.prometheus => {
            terminal::print(&status, &metrics::text(&status), false)?;
            return whole;
        }
        _ => print(&status, options.json)?,
    }
    whole?;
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
    fleet.in_parallel(guests.iter_mut().collect(), GUESTS_AT_ONCE, |fleet, guest| {
        let Some(_lock) = fleet.state.try_guest(&guest.name)? else { return Ok(()) };
        let Some(current) = fleet.state.find_guest(&guest.name)? else { return Ok(()) };
        *guest = current;
        health::check(fleet, guest).map(drop)
    })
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
    line.extend(guest.ports.iter().map(|PublishedPort { guest, host, address, protocol }| {
        format!(", port {guest}{} at {address}:{host}", protocol.suffix())
    }));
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
