//! Carries a recorded rollout to its end: forward, or back once a guest has failed.
//!
//! Every change of state is recorded before it is acted on, so any `cfxctl` can take over.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use cfx_formats::rollout::Plan;

use super::deploy::{self, Deployment};
use super::launch::Shape;
use super::revision::{Revision, short};
use super::state::{Phase, Rollout, Step, StepState};
use super::{Error, Fleet, plan};
use crate::system::interrupt;
use crate::terminal::{progress, quoted};

/// The caller holds the workload's lock, here and below. An interrupted rollout of the same revision is
/// resumed.
pub fn carry_out(
    fleet: &Fleet,
    target: &Deployment,
    plan: &Plan,
    is_rollback: bool,
) -> Result<(), Error> {
    let (path, number) = (&target.revision.workload.path, target.revision.number);
    match fleet.state.unfinished_rollout(path)? {
        Some(unfinished) if unfinished.target == number && unfinished.failure.is_none() => {
            conclude(fleet, target, &unfinished)
        }
        // One that has failed may be unable to go back, and must not stand in the way of a remedy.
        Some(unfinished) if unfinished.failure.is_none() && !is_rollback => {
            Err(Error::Unfinished(path.clone()))
        }
        None if plan.steps.is_empty() => Ok(()),
        _ => {
            // What can be refused now must not leave a rollout unfinished.
            plan.steps.iter().try_for_each(|step| target.check_origin(step.simulated))?;
            conclude(fleet, target, &fleet.state.begin_rollout(path, number, plan, is_rollback)?)
        }
    }
}

/// Gives `target`'s values, and the operator's current key, to the guests that run its revision.
pub fn renew(fleet: &Fleet, target: &Deployment) -> Result<(), Error> {
    let (path, number) = (&target.revision.workload.path, target.revision.number);
    if fleet.state.unfinished_rollout(path)?.is_some() {
        return Err(Error::Unfinished(path.clone()));
    }
    let mut guests = fleet.state.guests(Some(path))?;
    guests.retain(|guest| guest.revision == Some(number));
    let plan = plan::for_guests(fleet, &target.revision, guests, |guest| target.is_on(guest))?;
    progress::line(plan::describe(&plan).trim_end());
    carry_out(fleet, target, &plan, false)
}

pub fn finish(fleet: &Fleet, rollout: &Rollout) -> Result<(), Error> {
    match &rollout.failure {
        Some(reason) => give_up(fleet, rollout, reason),
        None => conclude(
            fleet,
            &Deployment::prepare(fleet, Revision::load(fleet, rollout.target)?)?,
            rollout,
        ),
    }
}

/// Why a rollout does not go on.
enum Halt {
    /// A guest has failed, for this reason.
    Failure(String),
    /// It stays unfinished.
    Trouble(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Trouble(error)
    }
}

fn conclude(fleet: &Fleet, target: &Deployment, rollout: &Rollout) -> Result<(), Error> {
    let left = fleet.state.steps(rollout)?.into_iter().filter(|step| step.state != StepState::Done);
    let (canaries, others) = left.partition(|step| step.canary);
    let at_once = target.revision.workload.settings.rollout.at_once.get().into();
    let take = |steps| {
        fleet.in_parallel(steps, at_once, |fleet, step| advance(fleet, target, rollout, &step))
    };
    match take(canaries).and_then(|()| take(others)) {
        Ok(()) => {
            offer_to_pods(fleet, target, rollout)?;
            fleet.state.end_rollout(rollout, Phase::Done)
        }
        Err(Halt::Failure(reason)) => give_up(fleet, rollout, &reason),
        Err(Halt::Trouble(error)) => Err(error),
    }
}

/// A pod that starts later gets what its fellows now run.
fn offer_to_pods(fleet: &Fleet, target: &Deployment, rollout: &Rollout) -> Result<(), Error> {
    let Some(mut offer) = fleet.state.offer(&fleet.state.workload_id(&rollout.workload)?)? else {
        return Ok(());
    };
    if offer.launch.shape != Shape::of(&target.revision)
        || target.check_origin(offer.simulated).is_err()
    {
        return Ok(());
    }
    offer.revision = rollout.target;
    if !rollout.is_rollback {
        offer.launch.demands = target.revision.workload.settings.attestation.clone();
    }
    fleet.state.save_offer(&offer)
}

fn give_up(fleet: &Fleet, rollout: &Rollout, reason: &str) -> Result<(), Error> {
    revert(fleet, rollout, reason)?;
    Err(Error::Failed(format!("the rollout failed and was rolled back: {reason}")))
}

fn advance(fleet: &Fleet, target: &Deployment, rollout: &Rollout, step: &Step) -> Result<(), Halt> {
    let settings = &target.revision.workload.settings;
    let _lock = fleet.state.wait_for_guest(&step.guest)?;
    fleet.state.set_step(rollout, &step.guest, StepState::Started)?;
    let hold = Duration::from_secs(if step.canary { settings.rollout.hold.into() } else { 0 });
    let mut guest = fleet.state.guest(&step.guest)?;
    // A host can make any rollout fail, so going back must never lower what its reports have to show.
    if !rollout.is_rollback {
        guest.launch.demands = settings.attestation.clone();
    }
    let Err(error) = target.update(fleet, &mut guest, hold) else {
        return Ok(fleet.state.set_step(rollout, &step.guest, StepState::Done)?);
    };
    // An interruption is no fault of the release's, and neither is trouble with the records.
    interrupt::check().map_err(Error::from)?;
    match &error {
        Error::File { path, .. } if path.starts_with(fleet.state.folder()) => Err(error.into()),
        Error::Database(_) => Err(error.into()),
        _ => {
            progress::line(format_args!("{}: {error}", step.guest));
            Err(Halt::Failure(format!("{}: {}", step.guest, error.headline())))
        }
    }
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
                && (guest.revision, &guest.values) == (Some(earlier), &step.earlier_values)
                && guest.handle.is_up().unwrap_or(true)
            {
                return Ok(());
            }
            if !rollout.is_rollback {
                guest.launch.demands =
                    Revision::load(fleet, rollout.target)?.workload.settings.attestation;
            }
            let revision = Revision::load(fleet, earlier)?;
            let id = revision.signed.id();
            progress::line(format_args!("{}: going back to release {}", step.guest, short(&id)));
            fleet.state.set_step(rollout, &step.guest, StepState::Reverting)?;
            let fall_back = |values| deploy::fall_back(fleet, &mut guest, &revision, values);
            if step.earlier_values.as_deref().map_or(Ok(false), fall_back)? {
                return Ok(());
            }
            let deployment = match deployments.entry(earlier) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Deployment::prepare(fleet, revision)?),
            };
            deployment.update(fleet, &mut guest, Duration::ZERO)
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
             A guest that was relaunched gets today's secrets. If one is at fault, mend it and run: \
             cfxctl rollout --workload {path}\n  \
             Otherwise roll out a release that works, or stop those guests and run: \
             cfxctl rollback --workload {path}",
            stuck.join(", "),
            path = quoted(&rollout.workload)
        )));
    }
    fleet.state.end_rollout(rollout, Phase::Reverted)
}
