//! The commands for production guests.

pub mod arguments;
pub mod drift;
mod enroll;
mod evidence;
mod history;
mod kata;
mod key;
mod kubernetes;
mod logs;
pub(super) mod metrics;
mod nightly;
mod release;
mod rollout;
pub(super) mod status;
mod stop;
mod volume;

use self::arguments::{Enroll, Evidence, FleetCommand, Kata, Release};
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
        FleetCommand::Serve(options) => super::serve::serve(options),
        FleetCommand::Kubernetes(command) => kubernetes::run(command),
        FleetCommand::Kata(Kata::Export(options)) => kata::export(options),
        FleetCommand::Volume(command) => volume::run(command),
        FleetCommand::Key(command) => key::run(command),
        FleetCommand::History(options) => history::history(options),
    };
    outcome.map_err(Error::into_failure)
}
