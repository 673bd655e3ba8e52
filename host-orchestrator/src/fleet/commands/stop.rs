//! `cfxctl stop NAME`

use cfx_formats::receipts::Stopped;

use super::arguments::Stop;
use crate::fleet::state::files::read_document;
use crate::fleet::state::{GuestRecord, State};
use crate::fleet::{Error, Fleet};
use crate::hosts::Handle;
use crate::system::interrupt;
use crate::terminal;
use crate::terminal::progress::{self, Step};

pub fn stop(options: &Stop) -> Result<(), Error> {
    let (state, name) = (State::of_user_or_empty()?, &options.name);
    let workload = match state.guest(name) {
        Err(Error::Strays(_)) => None,
        found => Some(found?.workload),
    };
    let shared = workload.as_ref().map(|path| state.share_workload(path)).transpose()?;
    let _lock = state.wait_for_guest(name)?;
    let guest = workload.as_ref().map(|_| state.guest(name)).transpose()?;
    let handle = match &guest {
        Some(guest) => guest.handle.clone(),
        None => read_document(&state.handle_file(name))?,
    };
    let warnings = if options.forget { Vec::new() } else { end(name, &handle, guest.as_ref())? };
    state.forget_guest(name)?;
    let (simulated, ended) = (handle.simulated, !options.forget);
    state.note(format_args!("{} {name}", if ended { "stopped" } else { "forgot" }))?;
    drop(shared);
    workload.iter().for_each(|path| state.tidy(path));
    let done = if ended { "stopped" } else { "forgotten, and may still be running" };
    let mut text = format!("{name}: {done}{}\n", terminal::simulation_label(simulated));
    for volume in state.volumes(Some(name))? {
        text += &format!(
            "Its volume {} is kept for the next guest of that name\n",
            volume.path.display()
        );
    }
    let stopped = Stopped { guest: name.clone(), simulated, ended, warnings };
    Ok(terminal::print(&stopped, &text, options.json)?)
}

/// Returns what did not go in good order, here and below.
fn end(name: &str, handle: &Handle, guest: Option<&GuestRecord>) -> Result<Vec<String>, Error> {
    if handle.is_pod() {
        return Ok(handle.destroy().map(|()| Vec::new())?);
    }
    let label = if handle.simulated { " (simulated)" } else { "" };
    let step = Step::start(format_args!("Stopping the guest {name}{label}"));
    // A guest that cannot be asked, even for want of the key, can still be ended.
    let warnings = match (handle.is_up()?, guest) {
        (true, Some(guest)) => stop_workload(guest).unwrap_or_else(|error| vec![error.to_string()]),
        _ => Vec::new(),
    };
    interrupt::check()?;
    handle.destroy()?;
    step.finish();
    warnings.iter().for_each(progress::line);
    Ok(warnings)
}

fn stop_workload(guest: &GuestRecord) -> Result<Vec<String>, Error> {
    let killed = Fleet::of_user()?.stop_workload(guest)?;
    Ok(killed.iter().map(|name| format!("{name:?} did not stop in time and was killed")).collect())
}
