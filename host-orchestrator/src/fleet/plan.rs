//! What a rollout will do to each guest. It is made from the records alone.

use std::fmt::Write;

use cfx_formats::enrollment::Health;
use cfx_formats::rollout::{Action, Plan, PlannedStep};

use super::launch::Shape;
use super::revision::{Revision, short};
use super::{Error, Fleet};

/// With `everyone`, healthy guests that run the revision already get it again.
pub fn make(fleet: &Fleet, target: &Revision, everyone: bool) -> Result<Plan, Error> {
    let guests = fleet.state.guests(Some(&target.workload.path))?;
    if guests.is_empty() {
        return Err(Error::NoGuests(target.workload.path.clone()));
    }
    let (shape, releases) = (Shape::of(target), fleet.state.release_ids()?);
    let canaries = target.workload.settings.rollout.canaries.get().into();
    let mut plan = Plan { release: target.signed.id(), steps: Vec::new(), unchanged: Vec::new() };
    for guest in guests {
        let is_current = guest.revision == Some(target.number) && !everyone;
        let action = match guest.observed.health {
            Health::Healthy | Health::Completed if is_current => {
                plan.unchanged.push(guest.name);
                continue;
            }
            Health::Down => Action::Relaunch,
            _ if guest.launch.shape != shape => Action::Relaunch,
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

pub fn describe(plan: &Plan) -> String {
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
