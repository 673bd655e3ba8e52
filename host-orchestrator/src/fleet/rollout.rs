//! Carries a recorded rollout to its end: forward, or back once a guest has failed.
//!
//! Every change of state is recorded before it is acted on, so any `cfxctl` can take over.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use cfx_formats::rollout::Plan;

use super::deploy::Deployment;
use super::revision::{Revision, short};
use super::state::{Phase, Rollout, StepState};
use super::{Error, Fleet};
use crate::system::interrupt;
use crate::terminal::{progress, quoted};

/// The caller holds the workload's lock, here and below.
pub fn begin(target: &Deployment, plan: &Plan, is_rollback: bool) -> Result<(), Error> {
    let Deployment { fleet, revision, .. } = target;
    let (workload, number) = (&revision.workload.path, revision.number);
    conclude(target, &fleet.state.begin_rollout(workload, number, plan, is_rollback)?)
}

pub fn finish(fleet: &Fleet, rollout: &Rollout) -> Result<(), Error> {
    match &rollout.failure {
        Some(reason) => give_up(fleet, rollout, reason),
        None => {
            conclude(&Deployment::prepare(fleet, Revision::load(fleet, rollout.target)?)?, rollout)
        }
    }
}

fn conclude(target: &Deployment, rollout: &Rollout) -> Result<(), Error> {
    match advance(target, rollout)? {
        Some(reason) => give_up(target.fleet, rollout, &reason),
        None => target.fleet.state.end_rollout(rollout, Phase::Done),
    }
}

fn give_up(fleet: &Fleet, rollout: &Rollout, reason: &str) -> Result<(), Error> {
    revert(fleet, rollout, reason)?;
    Err(Error::Failed(format!("the rollout failed and was rolled back: {reason}")))
}

/// Returns why a guest failed, if one did.
fn advance(target: &Deployment, rollout: &Rollout) -> Result<Option<String>, Error> {
    let fleet = target.fleet;
    let canary_hold = Duration::from_secs(target.revision.workload.settings.rollout.hold.into());
    for step in fleet.state.steps(rollout)?.iter().filter(|step| step.state != StepState::Done) {
        let _lock = fleet.state.wait_for_guest(&step.guest)?;
        fleet.state.set_step(rollout, &step.guest, StepState::Started)?;
        let hold = if step.canary { canary_hold } else { Duration::ZERO };
        let mut guest = fleet.state.guest(&step.guest)?;
        // A host can make any rollout fail, so going back must never lower what its reports have to
        // show.
        if !rollout.is_rollback {
            guest.launch.demands = target.revision.workload.settings.attestation.clone();
        }
        if let Err(error) = target.update(&mut guest, hold) {
            // An interruption is no fault of the release's, and neither is trouble with the records.
            interrupt::check()?;
            match &error {
                Error::File { path, .. } if path.starts_with(fleet.state.folder()) => {
                    return Err(error);
                }
                Error::Database(_) => return Err(error),
                _ => {}
            }
            progress::line(format_args!("{}: {error}", step.guest));
            return Ok(Some(format!("{}: {}", step.guest, error.headline())));
        }
        fleet.state.set_step(rollout, &step.guest, StepState::Done)?;
    }
    Ok(None)
}

/// One guest that cannot go back does not keep the others from it.
pub fn revert(fleet: &Fleet, rollout: &Rollout, reason: &str) -> Result<(), Error> {
    fleet.state.fail_rollout(rollout, reason)?;
    let (mut deployments, mut stuck) = (BTreeMap::new(), Vec::new());
    for step in fleet.state.steps(rollout)?.iter().rev() {
        let (Some(earlier), StepState::Started | StepState::Done | StepState::Reverting) =
            (step.earlier, step.state)
        else {
            continue;
        };
        let _lock = fleet.state.wait_for_guest(&step.guest)?;
        let mut go_back = || {
            let mut guest = fleet.state.guest(&step.guest)?;
            let may_be_untouched = step.state == StepState::Started && earlier != rollout.target;
            if may_be_untouched
                && guest.revision == Some(earlier)
                && guest.handle.is_up().unwrap_or(true)
            {
                return Ok(());
            }
            if !rollout.is_rollback {
                guest.launch.demands =
                    Revision::load(fleet, rollout.target)?.workload.settings.attestation;
            }
            let deployment = match deployments.entry(earlier) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(Deployment::prepare(fleet, Revision::load(fleet, earlier)?)?)
                }
            };
            let id = deployment.revision.signed.id();
            progress::line(format_args!("{}: going back to release {}", step.guest, short(&id)));
            fleet.state.set_step(rollout, &step.guest, StepState::Reverting)?;
            deployment.update(&mut guest, Duration::ZERO)
        };
        match go_back() {
            Ok(()) => fleet.state.set_step(rollout, &step.guest, StepState::Pending)?,
            Err(error) => {
                interrupt::check()?;
                progress::line(format_args!("{}: {error}", step.guest));
                stuck.push(step.guest.clone());
            }
        }
    }
    if !stuck.is_empty() {
        return Err(Error::Failed(format!(
            "the rollout failed ({reason}), and these guests could not go back: {}\n  \
             Going back sends today's production files too. If one is at fault, mend it and run: \
             cfxctl rollout --force --workload {path}\n  \
             Otherwise roll out a release that works, or stop those guests and run: \
             cfxctl rollback --workload {path}",
            stuck.join(", "),
            path = quoted(&rollout.workload)
        )));
    }
    fleet.state.end_rollout(rollout, Phase::Reverted)
}
