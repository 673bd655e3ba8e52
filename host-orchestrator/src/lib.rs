//! `cfxctl`: hardens programs on this machine and container images in guests.

pub mod attest;
mod carried;
pub mod cli;
pub mod doctor;
pub mod drift;
pub mod enroll;
pub mod failure;
pub mod guest;
pub mod hosts;
pub mod init;
pub mod interrupt;
pub mod janitor;
pub mod kernel;
pub mod local;
pub mod locate;
pub mod oci;
pub mod output_folder;
pub mod pipeline;
pub mod progress;
pub mod stop_signal;
pub mod tool;
pub mod workload;

use cli::{Cli, Command, Enroll};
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
        Command::Bench(arguments) => local::bench(&arguments),
        Command::Drift(arguments) => drift::show(&arguments),
        Command::Locate(arguments) => locate::locate(&arguments),
        Command::Kernel(kernel::Kernel::Build(arguments)) => kernel::build(&arguments),
        Command::Attest(command) => attest::run(&command),
        Command::Enroll(Enroll::Vm(arguments)) => enroll::enroll(&arguments),
        Command::Status(arguments) => enroll::status(&arguments),
        Command::Logs(arguments) => enroll::logs(&arguments),
        Command::Stop(arguments) => enroll::stop(&arguments),
        Command::Keep(arguments) => Ok(local::keeper::keep(&arguments)?),
    }
}
