//! `cfxctl`: hardens programs on this machine and container images in guests.

pub mod cli;
pub mod failure;
pub mod interrupt;
pub mod local;
pub mod output_folder;
pub mod pipeline;
pub mod progress;

use cli::{Cli, Command, Enroll};
use failure::Failure;

pub fn run(cli: Cli) -> Result<(), Failure> {
    interrupt::install()?;
    match cli.command {
        Command::Harden(arguments) => match &arguments.workload {
            Some(_) => Err(Failure::refused("this build cannot harden a workload")),
            None => local::harden(&arguments),
        },
        Command::Verify(arguments) => local::verify(&arguments),
        Command::Enroll(Enroll::Vm(_)) => Err(Failure::refused("this build cannot enroll a guest")),
    }
}
