//! `cfxctl stop NAME`

use std::time::Duration;

use super::arguments::Stop;
use crate::fleet::revision::Revision;
use crate::fleet::state::{GuestRecord, State};
use crate::fleet::{Error, Fleet};
use crate::interrupt;
use crate::progress::Step;

pub fn stop(options: &Stop) -> Result<(), Error> {
    let state = State::of_user_or_empty()?;
    let _shared = state.share_workload(&state.guest(&options.name)?.workload)?;
    let _lock = state.wait_for_guest(&options.name)?;
    let guest = state.guest(&options.name)?;
    if options.forget {
        return state.forget_guest(&guest.name);
    }
    let label = if guest.handle.simulated { " (simulated)" } else { "" };
    let step = Step::start(format_args!("Stopping the guest {}{label}", guest.name));
    // A guest that cannot be asked, even for want of the key, can still be ended.
    if guest.handle.is_up()?
        && let Err(error) = stop_workload(&guest, &step)
    {
        step.update(error);
    }
    interrupt::check()?;
    guest.handle.destroy()?;
    state.forget_guest(&guest.name)?;
    step.finish();
    Ok(())
}

fn stop_workload(guest: &GuestRecord, step: &Step) -> Result<(), Error> {
    let (fleet, Some(number)) = (Fleet::of_user()?, guest.revision) else { return Ok(()) };
    let grace = Duration::from_secs(Revision::load(&fleet, number)?.manifest.stop_seconds.into());
    let mut session = fleet.reach(guest)?;
    fleet.save_drift(guest, &mut session)?;
    session.allow_more_time(2 * grace);
    for name in session.stop()? {
        step.update(format_args!("{name:?} did not stop in time and was killed"));
    }
    Ok(())
}
