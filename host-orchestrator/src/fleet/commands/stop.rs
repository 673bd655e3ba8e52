//! `cfxctl stop NAME`

use std::time::Duration;

use cfx_formats::receipts::Stopped;

use super::arguments::Stop;
use crate::fleet::revision::Revision;
use crate::fleet::state::{GuestRecord, State};
use crate::fleet::{Error, Fleet};
use crate::system::interrupt;
use crate::terminal;
use crate::terminal::progress::{self, Step};

pub fn stop(options: &Stop) -> Result<(), Error> {
    let state = State::of_user_or_empty()?;
    let _shared = state.share_workload(&state.guest(&options.name)?.workload)?;
    let _lock = state.wait_for_guest(&options.name)?;
    let guest = state.guest(&options.name)?;
    let warnings = if options.forget { Vec::new() } else { end(&guest)? };
    state.forget_guest(&guest.name)?;
    let (simulated, ended) = (guest.handle.simulated, !options.forget);
    let done = if ended { "stopped" } else { "forgotten, and may still be running" };
    let text = format!("{}: {done}{}\n", guest.name, terminal::simulation_label(simulated));
    let stopped = Stopped { guest: guest.name, simulated, ended, warnings };
    Ok(terminal::print(&stopped, &text, options.json)?)
}

/// Returns what did not go in good order, here and below.
fn end(guest: &GuestRecord) -> Result<Vec<String>, Error> {
    let label = if guest.handle.simulated { " (simulated)" } else { "" };
    let step = Step::start(format_args!("Stopping the guest {}{label}", guest.name));
    // A guest that cannot be asked, even for want of the key, can still be ended.
    let warnings = match guest.handle.is_up()? {
        true => stop_workload(guest).unwrap_or_else(|error| vec![error.to_string()]),
        false => Vec::new(),
    };
    interrupt::check()?;
    guest.handle.destroy()?;
    step.finish();
    warnings.iter().for_each(progress::line);
    Ok(warnings)
}

fn stop_workload(guest: &GuestRecord) -> Result<Vec<String>, Error> {
    let (fleet, Some(number)) = (Fleet::of_user()?, guest.revision) else { return Ok(Vec::new()) };
    let grace = Duration::from_secs(Revision::load(&fleet, number)?.manifest.stop_seconds.into());
    let mut session = fleet.reach(guest)?;
    fleet.save_drift(guest, &mut session)?;
    session.allow_more_time(2 * grace);
    let killed = session.stop()?;
    Ok(killed.iter().map(|name| format!("{name:?} did not stop in time and was killed")).collect())
}
