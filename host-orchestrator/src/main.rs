//! The `cfxctl` program.

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match cfxctl::run(cfxctl::cli::Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}
