//! The command lines of the commands for production guests.

use std::path::PathBuf;
use std::str::FromStr;

use cfx_attestation::encoding::hex_array;
use clap::{Args, Subcommand};

use crate::hosts::HostOptions;

#[derive(Debug, Subcommand)]
pub enum FleetCommand {
    /// Start running a hardened workload
    #[command(subcommand)]
    Enroll(Enroll),
    /// Attest the production guests, and show their health
    Status(Status),
    /// Print what a production guest's workload has written
    Logs(Logs),
    /// Stop a production guest and forget it
    Stop(Stop),
    /// Bring a workload's guests to its newest release, a canary first
    Rollout(Rollout),
    /// Bring a workload's guests back to an earlier release, offline
    Rollback(Rollback),
    /// Harden again the workloads whose image, exercises, cfx or drift have changed
    Nightly(Nightly),
    /// Move releases and drift through the OCI registry that a workload names
    #[command(subcommand)]
    Release(Release),
    /// Trace a running guest back to its source image
    #[command(subcommand)]
    Evidence(Evidence),
}

#[derive(Debug, Subcommand)]
pub enum Enroll {
    /// Launch or adopt a production guest, attest it, and give it the release and then its secrets
    Vm(EnrollVm),
}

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
    /// Take over the running guest of this handle.json, which was launched with the same key and name
    #[arg(long, value_name = "FILE", conflicts_with = "connect")]
    pub adopt: Option<PathBuf>,
    /// Print the guest's status as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Status {
    /// The guest to show [default: all]
    pub name: Option<String>,
    /// Show what was last learnt, without asking the guests
    #[arg(long)]
    pub recorded: bool,
    /// Print JSON instead of a line for each guest
    #[arg(long)]
    pub json: bool,
    /// Print metrics in Prometheus's text format, and exit 0 whatever the guests' health
    #[arg(long, conflicts_with = "json")]
    pub prometheus: bool,
}

#[derive(Debug, Args)]
pub struct Logs {
    /// The guest's name
    pub name: String,
    /// Keep printing until a job has succeeded or the guest stops
    #[arg(long, short, conflicts_with = "console")]
    pub follow: bool,
    /// Print the guest's console instead of the workload's output
    #[arg(long)]
    pub console: bool,
    /// Print each piece of output as a line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Stop {
    /// The guest's name
    pub name: String,
    /// Only drop its record, for a host that is gone for good; the guest may go on running
    #[arg(long)]
    pub forget: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Rollout {
    /// The workload.toml whose guests to update
    #[arg(long, value_name = "FILE")]
    pub workload: PathBuf,
    /// The folder that `cfxctl harden` or `nightly` wrote [default: the workload's release]
    #[arg(long, value_name = "DIR")]
    pub release: Option<PathBuf>,
    /// Show what would be done, and touch no guest
    #[arg(long)]
    pub plan: bool,
    /// Also update guests that run the release already, so that they get their files' new values
    #[arg(long)]
    pub force: bool,
    /// Finish a rollout that was interrupted
    #[arg(long, conflicts_with_all = ["release", "plan", "force"])]
    pub resume: bool,
    /// Print the plan as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Rollback {
    /// The workload.toml whose guests to take back
    #[arg(long, value_name = "FILE")]
    pub workload: PathBuf,
    /// The start of a kept release's id [default: the one before the last rollout]
    #[arg(long, value_name = "RELEASE")]
    pub to: Option<String>,
    /// Print the plan as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Nightly {
    /// A workload.toml to look at (repeatable) [default: all that have guests]
    #[arg(long = "workload", value_name = "FILE")]
    pub workloads: Vec<PathBuf>,
    /// Take only the I-th of N shares of the workloads, counting from 0
    #[arg(long, value_name = "I/N", default_value = "0/1")]
    pub shard: Shard,
    #[command(flatten)]
    pub host: HostOptions,
    /// Say what has changed, and analyse nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Print the summary as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub index: u64,
    pub count: u64,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
        let shard = numbers.filter(|(index, count)| index < count);
        shard.map(|(index, count)| Self { index, count }).ok_or("write I/N, with I from 0 to N - 1")
    }
}

#[derive(Debug, Subcommand)]
pub enum Release {
    /// Sign a release, and make it the registry's newest
    Push(ReleaseFolder),
    /// Fetch the registry's newest release, and check its signature
    Pull(ReleaseFolder),
    /// Ask the workload's guests for their drift, and hand it to jobs that cannot reach them
    PushDrift {
        /// The workload.toml that names the registry
        #[arg(long, value_name = "FILE")]
        workload: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Debug, Args)]
pub struct ReleaseFolder {
    /// The workload.toml that names the registry
    #[arg(long, value_name = "FILE")]
    pub workload: PathBuf,
    /// The release's folder [default: the one that `cfxctl harden` writes]
    #[arg(long, value_name = "DIR")]
    pub release: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Evidence {
    /// Attest a guest, and write all that is needed to check the result
    Export(ExportEvidence),
    /// Check an exported folder, offline
    Verify(VerifyEvidence),
}

#[derive(Debug, Args)]
pub struct ExportEvidence {
    /// The guest's name
    pub name: String,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Print the trace as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct VerifyEvidence {
    /// A folder that `cfxctl evidence export` wrote
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// The operator's public key, as `evidence export` prints it
    #[arg(long, value_name = "HEX", value_parser = hex_array::<32>)]
    pub operator_key: [u8; 32],
    /// Also accept firmware with this hash, which you have checked yourself [default: cfx's own only]
    #[arg(long, value_name = "HEX", value_parser = hex_array::<32>)]
    pub firmware_sha256: Option<[u8; 32]>,
    /// Also accept a simulated guest, which proves nothing
    #[arg(long)]
    pub allow_simulated: bool,
    /// Print the trace as JSON
    #[arg(long)]
    pub json: bool,
}
