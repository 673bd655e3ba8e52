//! The command lines of the commands for production guests.

use std::path::PathBuf;

use clap::Args;

use crate::hosts::HostOptions;

#[derive(Debug, Args)]
pub struct EnrollVm {
    /// The guest's name
    pub name: String,
    /// The workload.toml that `cfxctl harden --workload` has hardened
    #[arg(long, value_name = "FILE")]
    pub workload: PathBuf,
    /// The folder that `cfxctl harden` wrote, if it was given --out
    #[arg(long, value_name = "DIR")]
    pub release: Option<PathBuf>,
    #[command(flatten)]
    pub host: HostOptions,
    /// Print the guest's status as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Status {
    /// The guest to show [default: all]
    pub name: Option<String>,
    /// Print JSON instead of a line for each guest
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Logs {
    /// The guest's name
    pub name: String,
    /// Keep printing until the workload ends
    #[arg(long, short, conflicts_with = "console")]
    pub follow: bool,
    /// Print the guest's console instead of the workload's output
    #[arg(long)]
    pub console: bool,
}

#[derive(Debug, Args)]
pub struct Stop {
    /// The guest's name
    pub name: String,
}
