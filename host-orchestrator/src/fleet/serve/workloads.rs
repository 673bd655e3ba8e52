//! Finishes a workload's abandoned rollout, and rolls out new values of its secrets.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use super::Server;
use super::agenda::Care;
use crate::fleet::revision::Revision;
use crate::fleet::{Error, Fleet, rollout};

/// An operator who has interrupted a rollout gets this many intervals to undo it.
const MOST_LOOKS: u32 = 4;

pub fn tend(server: &Server, fleet: &Fleet, path: &Path, care: &mut Care) -> Result<(), Error> {
    if fleet.state.unfinished_rollout(path)?.is_none() {
        (care.strikes, care.attempts) = (0, 0);
        return refresh(server, fleet, path, care);
    }
    let lock = fleet.state.lock_workload(path).ok();
    care.strikes = if lock.is_some() { care.strikes.saturating_add(1) } else { 0 };
    match fleet.state.unfinished_rollout(path)? {
        Some(unfinished) if care.strikes > MOST_LOOKS && care.attempt() => {
            server
                .tell(fleet, format_args!("took over the abandoned rollout of {}", path.display()));
            rollout::finish(fleet, &unfinished)
        }
        _ => Ok(()),
    }
}

fn refresh(server: &Server, fleet: &Fleet, path: &Path, care: &mut Care) -> Result<(), Error> {
    let (guests, since) = (fleet.state.guests(Some(path))?, care.refreshed.elapsed());
    for number in BTreeSet::from_iter(guests.iter().filter_map(|guest| guest.revision)) {
        let settings = Revision::load(fleet, number)?.workload.settings;
        if !settings.is_server()
            || since < settings.secrets.refresh.map_or(Duration::MAX, |it| it.duration())
        {
            continue;
        }
        care.refreshed = Instant::now();
        let target = server.deployment(fleet, number)?;
        let mut its_guests = guests.iter().filter(|guest| guest.revision == Some(number));
        if care.rejected.as_ref() == Some(&target.values)
            || !its_guests.any(|it| target.has_other_values(it))
        {
            continue;
        }
        let Ok(_lock) = fleet.state.lock_workload(path) else { continue };
        server.tell(fleet, format_args!("found new secrets for {}", path.display()));
        let outcome = rollout::renew(fleet, &target);
        care.rejected = matches!(outcome, Err(Error::Failed(_))).then(|| target.values.clone());
        outcome?;
    }
    Ok(())
}
