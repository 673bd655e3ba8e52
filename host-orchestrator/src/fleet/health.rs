//! Attests one guest, and asks how it is.

use cfx_formats::drift::Drift;
use cfx_formats::enrollment::Health;

use super::revision::short;
use super::state::{GuestRecord, Observation};
use super::{Error, Fleet};
use crate::system::interrupt;
use crate::terminal::progress;

/// What a check has found, as far as it decides what can be done about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Down,
    /// It is up, and its agent does not answer.
    Silent,
    /// It is attested, and runs nothing.
    Idle,
    /// It runs the release that its record names, well or not.
    Running,
    /// Its host cannot be asked, its report is refused, or it runs something else.
    Doubtful,
}

/// Records the guest's health and drift. The caller holds its lock.
pub fn check(fleet: &Fleet, guest: &mut GuestRecord) -> Result<Finding, Error> {
    let answer = ask(fleet, guest);
    interrupt::check()?;
    let (finding, drift);
    (finding, guest.observed, drift) = answer.unwrap_or_else(|error| {
        let finding = if error.is_silence() { Finding::Silent } else { Finding::Doubtful };
        (finding, Observation::of(Health::Unhealthy, &error.headline()), Drift::default())
    });
    let recorded = fleet.state.record_guest(guest);
    if let Err(error) = recorded.and_then(|()| fleet.state.add_drift(&guest.workload, &drift)) {
        progress::line(format_args!("{}: its health is not recorded: {error}", guest.name));
    }
    Ok(finding)
}

fn ask(fleet: &Fleet, guest: &GuestRecord) -> Result<(Finding, Observation, Drift), Error> {
    if !guest.handle.is_up()? {
        return Ok((
            Finding::Down,
            Observation::of(Health::Down, "QEMU has ended"),
            Drift::default(),
        ));
    }
    let mut session = fleet.reach(guest)?;
    let recorded = guest.revision.map(|number| fleet.state.release_id(number)).transpose()?;
    let finding = match &session.attestation.quote.release {
        None => Finding::Idle,
        running if *running == recorded => Finding::Running,
        Some(other) => {
            return Err(Error::Failed(format!(
                "it runs release {}, against the record",
                short(other)
            )));
        }
    };
    let condition = session.condition()?;
    let drift = match session.drift() {
        Err(Error::Refused(reason)) => {
            progress::line(format_args!("{}: its drift is unknown: {reason}", guest.name));
            Drift::default()
        }
        answer => answer?.unwrap_or_default(),
    };
    Ok((finding, Observation::reported(&condition, drift.event_count()), drift))
}
