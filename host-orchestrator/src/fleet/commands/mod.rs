//! The commands for production guests.

pub mod arguments;
pub mod drift;
mod enroll;
mod evidence;
mod logs;
mod metrics;
mod nightly;
mod release;
mod rollout;
mod status;
mod stop;

use self::arguments::{Enroll, Evidence, FleetCommand, Release};
use super::Error;
use crate::terminal::failure::Failure;

pub fn run(command: &FleetCommand) -> Result<(), Failure> {
    let outcome = match command {
        FleetCommand::Enroll(Enroll::Vm(options)) => enroll::enroll(options),
        FleetCommand::Status(options) => status::status(options),
        FleetCommand::Logs(options) => logs::logs(options),
        FleetCommand::Stop(options) => stop::stop(options),
        FleetCommand::Rollout(options) => rollout::rollout(options),
        FleetCommand::Rollback(options) => rollout::rollback(options),
        FleetCommand::Nightly(options) => nightly::nightly(options),
        FleetCommand::Release(Release::Push(options)) => release::push(options),
        FleetCommand::Release(Release::Pull(options)) => release::pull(options),
        FleetCommand::Release(Release::PushDrift { workload, json }) => {
            release::push_drift(workload, *json)
        }
        FleetCommand::Evidence(Evidence::Export(options)) => evidence::export(options),
        FleetCommand::Evidence(Evidence::Verify(options)) => evidence::verify(options),
    };
    outcome.map_err(Error::into_failure)
}
