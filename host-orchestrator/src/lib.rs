//! `cfxctl`: hardens programs on this machine and container images in guests.
//!
//! The command line is the interface. This library is public only for its tests and the benchmark.
//!
//! ```text
//! cli ─▶ local: a command, run on this machine ──────────────┐
//!     ─▶ workload: an image (oci), run in staging guests ────┴▶ pipeline ─▶ report
//!     ─▶ fleet: a release, run in production guests
//! ```
//!
//! [`pipeline`] names and weighs what the analyzer found with [`symbols`] and [`leaks`]. Guests of both
//! kinds run on [`hosts`], and [`guest`] boots them and talks to their agent.

pub mod cli;
pub mod commands;
pub mod fleet;
pub mod guest;
pub mod hosts;
pub mod leaks;
pub mod local;
pub mod oci;
pub mod pipeline;
pub mod report;
pub mod symbols;
pub mod system;
pub mod terminal;
pub mod workload;

use cli::{Cli, Command};
use commands::{attest, audit, builds, doctor, drift, init, locate, manual, schedule, trust};
use terminal::failure::Failure;

pub fn run(cli: Cli) -> Result<(), Failure> {
    system::interrupt::install()?;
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
        Command::Report(arguments) => commands::report::show(&arguments),
        Command::Audit(arguments) => audit::audit(&arguments),
        Command::Bench(arguments) => local::bench(&arguments),
        Command::Drift(arguments) => drift::show(&arguments),
        Command::Locate(arguments) => locate::locate(&arguments),
        Command::Kernel(builds::Kernel::Build(arguments)) => builds::kernel(&arguments),
        Command::Firmware(builds::Firmware::Build(arguments)) => builds::firmware(&arguments),
        Command::Trust(command) => trust::run(&command),
        Command::Attest(command) => attest::run(&command),
        Command::Fleet(command) => fleet::commands::run(&command),
        Command::Schedule(schedule) => schedule::run(&schedule),
        Command::Completions(arguments) => manual::completions(&arguments),
        Command::Man(arguments) => manual::man(&arguments),
        Command::Licences => manual::licences(),
        Command::Keep(arguments) => Ok(local::running::keeper::keep(&arguments)?),
    }
}
