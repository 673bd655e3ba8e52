//! What a rollout will do to each guest. It is made from the records alone.

use std::collections::BTreeMap;
use std::fmt::Write;

use cfx_formats::enrollment::Health;
use cfx_formats::rollout::{Action, Plan, PlannedStep};

use super::deploy::Deployment;
use super::launch::Shape;
use super::revision::{Revision, short};
use super::state::{GuestRecord, Rollout, StepState};
use super::{Error, Fleet};

/// With `everyone`, healthy guests that run the revision with these values get it again.
pub fn make(fleet: &Fleet, target: &Deployment, everyone: bool) -> Result<Plan, Error> {
    let path = &target.revision.workload.path;
    let guests = fleet.state.guests(Some(path))?;
    if guests.is_empty() {
        fleet.state.check_whole()?;
        return Err(Error::NoGuests(path.clone()));
    }
    for_guests(fleet, &target.revision, guests, |guest| target.is_on(guest) && !everyone)
}

pub fn for_guests(
    fleet: &Fleet,
    target: &Revision,
    guests: Vec<GuestRecord>,
    is_current: impl Fn(&GuestRecord) -> bool,
) -> Result<Plan, Error> {
    let (shape, releases) = (Shape::of(target), fleet.state.release_ids()?);
    let canaries = target.workload.settings.rollout.canaries.get().into();
    let mut plan = empty(target.signed.id());
    for guest in guests {
        let suits = guest.launch.suits(fleet, &shape);
        let action = match guest.observed.health {
            Health::Healthy | Health::Completed if suits && is_current(&guest) => {
                plan.unchanged.push(guest.name);
                continue;
            }
            Health::Down => Action::Relaunch,
            _ if !suits => Action::Relaunch,
            _ => Action::Push,
        };
        plan.steps.push(PlannedStep {
            guest: guest.name,
            from: guest.revision.and_then(|number| releases.get(&number).cloned()),
            action,
            canary: plan.steps.len() < canaries,
            simulated: guest.handle.simulated,
        });
    }
    Ok(plan)
}

/// What is left of an unfinished rollout that goes on.
pub fn remaining(fleet: &Fleet, rollout: &Rollout) -> Result<Plan, Error> {
    let target = Revision::load(fleet, rollout.target)?;
    let recorded = fleet.state.steps(rollout)?.into_iter().filter(|it| it.state != StepState::Done);
    let canaries = BTreeMap::from_iter(recorded.map(|step| (step.guest, step.canary)));
    let mut plan = empty(target.signed.id());
    if !canaries.is_empty() {
        let guests = fleet.state.guests(Some(&rollout.workload))?;
        for step in for_guests(fleet, &target, guests, |_| false)?.steps {
            match canaries.get(&step.guest) {
                Some(&canary) => plan.steps.push(PlannedStep { canary, ..step }),
                None => plan.unchanged.push(step.guest),
            }
        }
    }
    Ok(plan)
}

/// For one that is undone. Its revision is not loaded, since that may be what is broken.
pub fn undoing(fleet: &Fleet, rollout: &Rollout) -> Result<Plan, Error> {
    let release = fleet.state.release_ids()?.remove(&rollout.target).unwrap_or_default();
    let reached =
        fleet.state.steps(rollout)?.into_iter().filter(|it| it.state != StepState::Pending);
    Ok(Plan { going_back: reached.rev().map(|step| step.guest).collect(), ..empty(release) })
}

fn empty(release: String) -> Plan {
    Plan { release, steps: Vec::new(), unchanged: Vec::new(), going_back: Vec::new() }
}

pub fn describe(plan: &Plan) -> String {
    if !plan.going_back.is_empty() {
        return format!(
            "Release {}: undoing it on {}\n",
            short(&plan.release),
            plan.going_back.join(", ")
        );
    }
    let (changing, unchanged) = (plan.steps.len(), plan.unchanged.len());
    let mut text =
        format!("Release {}: {changing} to update, {unchanged} up to date\n", short(&plan.release));
    for PlannedStep { guest, from, action, canary, simulated } in &plan.steps {
        let from = from.as_deref().map_or("nothing", short);
        let canary = if *canary { ", as a canary" } else { "" };
        let simulated = if *simulated { " [simulated]" } else { "" };
        let action = if *action == Action::Push { "push" } else { "relaunch" };
        let _ = writeln!(text, "  {guest}: {action} over {from}{canary}{simulated}");
    }
    text
}
