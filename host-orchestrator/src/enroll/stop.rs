//! `cfxctl stop NAME`

use std::time::{Duration, Instant};

use cfx_formats::agent::Request;
use cfx_formats::enrollment::Enrollment;

use super::Error;
use super::arguments::Stop;
use super::state::GuestFolder;
use super::status::reach;
use crate::failure::Failure;
use crate::hosts::Handle;
use crate::interrupt::{self, POLL_INTERVAL};
use crate::progress::Step;

const EXIT_PATIENCE: Duration = Duration::from_secs(10);

pub fn stop(options: &Stop) -> Result<(), Failure> {
    let folder = GuestFolder::existing(&options.name)?;
    let label = if folder.is_simulated() { " (simulated)" } else { "" };
    let step = Step::start(format_args!("Stopping the guest {}{label}", folder.name));
    if folder.is_up()? {
        let record = folder.record()?.ok_or_else(|| Error::Starting(folder.name.clone()))?;
        let guest = folder.booted()?;
        if shut_down(&guest, &record, &step) {
            await_exit(&guest)?;
        }
        interrupt::check()?;
    }
    folder.handle()?.map_or(Ok(()), |guest| guest.destroy())?;
    folder.remove()?;
    step.finish();
    Ok(())
}

/// Returns whether the agent was told to power off.
fn shut_down(guest: &Handle, record: &Enrollment, step: &Step) -> bool {
    let asked = reach(guest).and_then(|mut agent| {
        for name in agent.stop_container(record.stop_signal, record.stop_seconds)? {
            step.update(format_args!("{name:?} did not stop in time and was killed"));
        }
        // No answer comes from a guest that obeys.
        let _ = agent.order(&Request::PowerOff, |_| Ok(()));
        Ok(())
    });
    asked.map_err(|error| step.update(error)).is_ok()
}

fn await_exit(guest: &Handle) -> Result<(), Failure> {
    let start = Instant::now();
    while guest.is_up()? && start.elapsed() < EXIT_PATIENCE {
        interrupt::sleep(POLL_INTERVAL)?;
    }
    Ok(())
}
