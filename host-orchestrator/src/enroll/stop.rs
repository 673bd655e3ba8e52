//! `cfxctl stop NAME`

use std::time::{Duration, Instant};

use cfx_formats::agent::Request;
use cfx_formats::enrollment::Enrollment;
use rustix::process::{Pid, Signal, kill_process};

use super::Error;
use super::arguments::Stop;
use super::state::GuestFolder;
use super::status::reach;
use crate::failure::Failure;
use crate::interrupt::{self, Interrupted, POLL_INTERVAL};
use crate::progress::Step;

const EXIT_PATIENCE: Duration = Duration::from_secs(10);

pub fn stop(options: &Stop) -> Result<(), Failure> {
    let folder = GuestFolder::existing(&options.name)?;
    let step = Step::start(format_args!("Stopping the guest {} (simulated)", folder.name));
    if folder.is_up() {
        let record = folder.record()?.ok_or_else(|| Error::Starting(folder.name.clone()))?;
        let is_down = shut_down(&folder, &record, &step) && goes_down(&folder)?;
        interrupt::check()?;
        if !is_down && !is_killed(&folder, &record)? {
            return Err(Error::Unstoppable(folder.name).into());
        }
    }
    folder.remove()?;
    step.finish();
    Ok(())
}

/// Returns whether the agent was told to power off.
fn shut_down(folder: &GuestFolder, record: &Enrollment, step: &Step) -> bool {
    let asked = reach(folder).and_then(|mut agent| {
        for name in agent.stop_container(record.stop_signal, record.stop_seconds)? {
            step.update(format_args!("{name:?} did not stop in time and was killed"));
        }
        // No answer comes from a guest that obeys.
        let _ = agent.order(&Request::PowerOff, |_| Ok(()));
        Ok(())
    });
    asked.map_err(|error| step.update(error)).is_ok()
}

fn is_killed(folder: &GuestFolder, record: &Enrollment) -> Result<bool, Interrupted> {
    // While QEMU holds the lock, the number is still its own.
    let pid = i32::try_from(record.qemu_pid).ok().and_then(Pid::from_raw);
    if let Some(pid) = pid.filter(|_| folder.is_up()) {
        let _ = kill_process(pid, Signal::KILL);
    }
    goes_down(folder)
}

fn goes_down(folder: &GuestFolder) -> Result<bool, Interrupted> {
    let start = Instant::now();
    while folder.is_up() && start.elapsed() < EXIT_PATIENCE {
        interrupt::sleep(POLL_INTERVAL)?;
    }
    Ok(!folder.is_up())
}
