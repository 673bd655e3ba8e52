//! Looks at one guest, and mends it if that is for `serve` to do.

use std::time::Duration;

use cfx_formats::enrollment::Health;

use super::Server;
use super::agenda::Care;
use crate::fleet::health::{self, Finding};
use crate::fleet::revision::Revision;
use crate::fleet::{Error, Fleet};

/// An overloaded host may keep a sound guest from answering once or twice.
const MOST_SILENCES: u32 = 3;

pub fn tend(server: &Server, fleet: &Fleet, name: &str, care: &mut Care) -> Result<(), Error> {
    let Some(_lock) = fleet.state.try_guest(name)? else { return Ok(()) };
    let Some(mut guest) = fleet.state.find_guest(name)? else { return Ok(()) };
    let finding = health::check(fleet, &mut guest)?;
    care.strikes = if finding == Finding::Silent { care.strikes + 1 } else { 0 };
    let reason = match (finding, guest.observed.health) {
        // If it is only out of reach, it announces itself again.
        (Finding::Down, _) if guest.handle.is_pod() => {
            server.tell(fleet, format_args!("forgot the pod {name}, which is gone"));
            return fleet.state.forget_guest(name);
        }
        (Finding::Down, _) => "is down",
        (Finding::Silent, _) if care.strikes >= MOST_SILENCES && !guest.handle.is_pod() => {
            "does not answer"
        }
        (Finding::Idle, _) => "runs nothing",
        (Finding::Running, Health::Unhealthy) if care.attempts > 0 => {
            "has failed with other secrets"
        }
        (Finding::Running, Health::Healthy) => {
            care.attempts = 0;
            return Ok(());
        }
        _ => return Ok(()),
    };
    // Without a revision it is in the midst of a rollout, which knows where it is to go.
    let Some(number) = guest.revision else { return Ok(()) };
    // Nobody can know whether a job may run twice.
    if !Revision::load(fleet, number)?.workload.settings.is_server() || !care.attempt() {
        return Ok(());
    }
    let deployment = server.deployment(fleet, number)?;
    // The agent restarts a workload itself.
    if finding == Finding::Running && !deployment.has_other_values(&guest) {
        return Ok(());
    }
    server.tell(fleet, format_args!("began to mend {name}, which {reason}"));
    deployment.update(fleet, &mut guest, Duration::ZERO)?;
    server.tell(fleet, format_args!("mended {name}"));
    Ok(())
}
