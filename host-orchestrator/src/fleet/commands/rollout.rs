//! `cfxctl rollout` and `cfxctl rollback`

use std::path::Path;

use cfx_formats::rollout::Plan;

use super::arguments::{Rollback, Rollout};
use super::status;
use crate::fleet::deploy::Deployment;
use crate::fleet::revision::{Revision, short};
use crate::fleet::state::{self, Phase};
use crate::fleet::{Error, Fleet, plan, rollout};
use crate::terminal;
use crate::terminal::progress;
use crate::workload::file::WorkloadFile;

pub fn rollout(options: &Rollout) -> Result<(), Error> {
    with_lock(&options.workload, |fleet, path| {
        if options.resume {
            let unfinished = fleet.state.unfinished_rollout(path)?;
            return resume(
                fleet,
                &unfinished.ok_or_else(|| Error::NothingToResume(path.into()))?,
                options.json,
            );
        }
        let workload = WorkloadFile::load(path)?;
        let folder = options.release.clone().unwrap_or_else(|| workload.default_release());
        let target = Revision::publish(fleet, &workload, &folder)?;
        let is_interrupted =
            |it: &state::Rollout| it.target == target.number && it.failure.is_none();
        match fleet.state.unfinished_rollout(path)?.filter(|it| !options.plan && is_interrupted(it))
        {
            Some(interrupted) if options.force => rollout::finish(fleet, &interrupted)?,
            Some(interrupted) => return resume(fleet, &interrupted, options.json),
            None => {}
        }
        let target = Deployment::prepare(fleet, target)?;
        let plan = plan::make(fleet, &target, options.force)?;
        show(&plan, options.json)?;
        if options.plan {
            return Ok(());
        }
        rollout::carry_out(fleet, &target, &plan, false)?;
        show_outcome(fleet, &plan, options.json)
    })
}

/// Afterwards it prunes what `work` has stored and not used.
fn with_lock(
    workload: &Path,
    work: impl FnOnce(&Fleet, &Path) -> Result<(), Error>,
) -> Result<(), Error> {
    let path = WorkloadFile::identify(workload)?;
    let fleet = Fleet::of_workload(&path)?;
    let outcome = fleet.state.lock_workload(&path).and_then(|_lock| work(&fleet, &path));
    fleet.state.tidy(&path);
    outcome
}

/// The status line of each guest that was updated. As JSON, the plan stays the only document.
fn show_outcome(fleet: &Fleet, plan: &Plan, json: bool) -> Result<(), Error> {
    if json || plan.steps.is_empty() {
        return Ok(());
    }
    let guests = plan.steps.iter().map(|step| fleet.state.guest(&step.guest));
    Ok(status::print(&status::describe(&fleet.state, guests.collect::<Result<_, _>>()?)?, false)?)
}

fn resume(fleet: &Fleet, unfinished: &state::Rollout, json: bool) -> Result<(), Error> {
    let plan = if unfinished.failure.is_some() { plan::undoing } else { plan::remaining };
    let plan = plan(fleet, unfinished)?;
    show(&plan, json)?;
    rollout::finish(fleet, unfinished)?;
    show_outcome(fleet, &plan, json)
}

fn show(plan: &Plan, json: bool) -> Result<(), Error> {
    Ok(terminal::print(plan, &plan::describe(plan), json)?)
}

/// It reads neither the workload's file nor a release's folder, either of which may be what is broken.
pub fn rollback(options: &Rollback) -> Result<(), Error> {
    with_lock(&options.workload, |fleet, path| {
        match fleet.state.unfinished_rollout(path)?.filter(|_| options.to.is_none()) {
            Some(unfinished) if unfinished.is_rollback => resume(fleet, &unfinished, options.json),
            Some(unfinished) => {
                show(&plan::undoing(fleet, &unfinished)?, options.json)?;
                let reason = unfinished.failure.as_deref().unwrap_or("it was interrupted");
                rollout::revert(fleet, &unfinished, reason)?;
                progress::line("The unfinished rollout is undone");
                Ok(())
            }
            None => {
                let target = Revision::load(fleet, earlier(fleet, path, options.to.as_deref())?)?;
                let target = Deployment::prepare(fleet, target)?;
                let plan = plan::make(fleet, &target, false)?;
                progress::line(format_args!("Rolling back to release {}", short(&plan.release)));
                show(&plan, options.json)?;
                rollout::carry_out(fleet, &target, &plan, true)?;
                show_outcome(fleet, &plan, options.json)
            }
        }
    })
}

/// The revision that the last rollout replaced, or the latest to have run whose release starts with
/// `wanted`.
fn earlier(fleet: &Fleet, workload: &Path, wanted: Option<&str>) -> Result<i64, Error> {
    let (releases, mut known) = (fleet.state.release_ids()?, Vec::new());
    for rollout in fleet.state.rollouts(workload)? {
        let is_done = rollout.phase == Phase::Done;
        let target = Some(rollout.target).filter(|_| is_done && wanted.is_some());
        let replaced = rollout.replaced.filter(|_| is_done || wanted.is_some());
        for number in target.into_iter().chain(replaced) {
            let id = releases.get(&number).map_or("", String::as_str);
            if id.starts_with(wanted.unwrap_or_default()) {
                return Ok(number);
            }
            known.extend(Some(short(id)).filter(|id| !known.contains(id)));
        }
    }
    Err(match known.is_empty() {
        true => Error::NeverReplaced(workload.into()),
        false => Error::NoEarlierRelease(workload.into(), known.join(", ")),
    })
}
