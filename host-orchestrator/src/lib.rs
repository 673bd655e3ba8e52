//! `cfxctl`: hardens programs on this machine and container images in guests.

pub mod attest;
pub mod audit;
mod carried;
pub mod cli;
pub mod disk;
pub mod doctor;
pub mod drift;
mod environment;
pub mod failure;
pub mod fleet;
pub mod guest;
pub mod hosts;
pub mod init;
pub mod interrupt;
pub mod janitor;
pub mod kernel;
pub mod leaks;
pub mod local;
pub mod locate;
pub mod oci;
pub mod output_folder;
pub mod pipeline;
pub mod progress;
pub mod schedule;
pub mod stop_signal;
pub mod symbols;
pub mod tool;
pub mod workload;

use cli::{Cli, Command};
use failure::Failure;

pub fn run(cli: Cli) -> Result<(), Failure> {
    interrupt::install()?;
    match cli.command {
        Command::Init(arguments) => Ok(init::init(&arguments)?),
        Command::Doctor(arguments) => doctor::doctor(&arguments),
        Command::Harden(arguments) => match &arguments.workload {
            Some(file) => workload::harden(file, &arguments),
            None => local::harden(&arguments),
        },
        Command::Verify(arguments) if workload::release::is_release(&arguments.folder) => {
            workload::verify(&arguments)
        }
        Command::Verify(arguments) => local::verify(&arguments),
        Command::Audit(arguments) => audit::audit(&arguments),
        Command::Bench(arguments) => local::bench(&arguments),
        Command::Drift(arguments) => drift::show(&arguments),
        Command::Locate(arguments) => locate::locate(&arguments),
        Command::Kernel(kernel::Kernel::Build(arguments)) => kernel::build(&arguments),
        Command::Attest(command) => attest::run(&command),
        Command::Fleet(command) => fleet::commands::run(&command),
        Command::Schedule(schedule) => schedule::run(&schedule),
        Command::Keep(arguments) => Ok(local::keeper::keep(&arguments)?),
    }
}
