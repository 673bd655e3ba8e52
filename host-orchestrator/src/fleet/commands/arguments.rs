//! The command lines of the commands for production guests.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;

use cfx_attestation::encoding::hex_array;
use cfx_formats::network::{Interface, Subnet};
use clap::{Args, Subcommand};

use crate::fleet::Error;
use crate::hosts::{Device, HostOptions, Link};

#[derive(Debug, Subcommand)]
pub enum FleetCommand {
    /// Start running a hardened workload
    #[command(subcommand)]
    Enroll(Enroll),
    /// Attest the production guests, and show their health
    Status(Status),
    /// Print what a production guest's workload has written
    Logs(Logs),
    /// Stop a production guest and forget it; its volumes stay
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
    /// Attest guests as they come, give them their secrets, and keep them running
    Serve(Serve),
    /// Run guests as pods that get their secrets from `serve`
    #[command(subcommand)]
    Kubernetes(Kubernetes),
    /// Hand a release to Kata Containers and Confidential Containers
    #[command(subcommand)]
    Kata(Kata),
    /// List, back up, restore and delete the guests' volumes
    #[command(subcommand)]
    Volume(Volume),
    /// Show, rotate and encrypt the operator's key
    #[command(subcommand)]
    Key(Key),
    /// List who did what to the fleet
    History(History),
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
    #[command(flatten)]
    pub link: LinkOptions,
    /// Take over the running guest of this handle.json, which was launched with the same key and name
    #[arg(long, value_name = "FILE", conflicts_with = "connect")]
    pub adopt: Option<PathBuf>,
    /// Print the guest's status as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct LinkOptions {
    /// Join this bridge of the host's, instead of having ports forwarded
    #[arg(long, value_name = "NAME", group = "device", requires = "address")]
    bridge: Option<String>,
    /// Use this tap device of the host's, instead of having ports forwarded
    #[arg(long, value_name = "NAME", group = "device", requires = "address")]
    tap: Option<String>,
    /// The guest's own address on the bridge or the tap device
    #[arg(long, value_name = "ADDRESS/PREFIX", requires = "device")]
    address: Option<Subnet>,
    /// Its router there, which is also its name server unless guest.dns names one
    #[arg(long, value_name = "ADDRESS", requires = "address")]
    gateway: Option<Ipv4Addr>,
}

impl LinkOptions {
    pub fn link(&self) -> Result<Option<Link>, Error> {
        let device = self.bridge.clone().map(Device::Bridge).or(self.tap.clone().map(Device::Tap));
        let (Some(device), Some(subnet)) = (device, self.address) else { return Ok(None) };
        if let Some(gateway) = self.gateway.filter(|gateway| !subnet.contains(*gateway)) {
            return Err(Error::Unfit(format!(
                "the gateway {gateway} is not in the network of --address"
            )));
        }
        Ok(Some(Link { device, interface: Interface { subnet, gateway: self.gateway } }))
    }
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
    /// Also update guests that have the release and its files' values already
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
    /// The release's workload.toml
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
    /// Also check this report, which the guest's workload got from /.cfx/attest.sock
    #[arg(long, value_name = "FILE", requires = "data")]
    pub report: Option<PathBuf>,
    /// The data that the workload's report has to cover
    #[arg(long, value_name = "FILE", requires = "report")]
    pub data: Option<PathBuf>,
    /// Also accept a simulated guest, which proves nothing
    #[arg(long)]
    pub allow_simulated: bool,
    /// Print the trace as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Json {
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Volume {
    /// List the volumes, also those of guests that were stopped
    List(Json),
    /// Copy a guest's volumes, still encrypted; a running workload's writes wait meanwhile
    Backup {
        /// The guest's name
        name: String,
        /// The folder to write, which must not exist
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        output: Json,
    },
    /// Give a backup's volumes to a guest that is yet to be enrolled
    Restore {
        /// The guest's name, which need not be the one that it had
        name: String,
        /// A folder that `cfxctl volume backup` wrote
        #[arg(long, value_name = "DIR")]
        from: PathBuf,
        /// The host on which the guest will run [default: QEMU on this machine]
        #[arg(long, value_name = "LIBVIRT_URI")]
        connect: Option<String>,
        #[command(flatten)]
        output: Json,
    },
    /// Destroy a volume that no guest uses, with all its data
    Delete {
        /// The guest's name
        name: String,
        /// The volume's path in the container
        path: PathBuf,
        /// Only drop its record, for a host or a pod's claim that is gone for good
        #[arg(long)]
        forget: bool,
        #[command(flatten)]
        output: Json,
    },
}

#[derive(Debug, Subcommand)]
pub enum Key {
    /// Print the public key
    Show(Json),
    /// Make a new key, and relaunch the guests under it as a rollout does
    Rotate(Json),
    /// Encrypt the key's file with the passphrase that $CFX_PASSPHRASE_COMMAND prints
    Encrypt(Json),
    /// Store the key's file without a passphrase again
    Decrypt(Json),
    /// Write a key for nightly jobs, which signs releases in registries and commands no guest
    ForJob {
        /// The file to write, for $CFX_OPERATOR_KEY in the job
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        #[command(flatten)]
        output: Json,
    },
}

#[derive(Debug, Args)]
pub struct History {
    /// Show only this many of the latest events [default: all]
    #[arg(long, value_name = "N")]
    pub last: Option<u32>,
    #[command(flatten)]
    pub output: Json,
}

#[derive(Debug, Args)]
#[group(id = "ServeOptions")]
pub struct Serve {
    /// How often to attest each guest; the end of a QEMU on this machine is seen within a second
    #[arg(long, value_name = "SECONDS", default_value = "15")]
    pub interval: NonZeroU16,
    /// Serve Prometheus's /metrics here, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub metrics: Option<SocketAddr>,
    /// Hear the announcements of pods here, such as 0.0.0.0:7843
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub listen: Option<SocketAddr>,
    /// Print JSON: from `serve`, a line for each event
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Kubernetes {
    /// Offer a release to pods, and write their manifests and the recipe of their image
    Export(ExportPods),
    /// Admit no more pods of a workload
    Withdraw {
        /// The workload.toml that was exported
        #[arg(long, value_name = "FILE")]
        workload: PathBuf,
        #[command(flatten)]
        output: Json,
    },
    /// Be a pod: launch a guest, and announce it to `serve`
    Run(RunPod),
}

#[derive(Debug, Args)]
pub struct ExportPods {
    /// The name of the Deployment or StatefulSet, and of its Service
    pub name: String,
    #[command(flatten)]
    pub release: ReleaseFolder,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Where the cluster will find the image that you build from that folder
    #[arg(long, value_name = "REFERENCE")]
    pub image: String,
    /// Where pods reach `cfxctl serve --listen`
    #[arg(long, value_name = "HOST:PORT")]
    pub serve: String,
    /// How many pods to start with [default: 2, or 1 with volumes, of which each pod has its own]
    #[arg(long, value_name = "N")]
    pub replicas: Option<u16>,
    /// Emulate the guests, without SEV-SNP; also CFX_SIMULATE=1, or guest.simulate in the workload
    #[arg(long)]
    pub simulate: bool,
}

#[derive(Debug, Args)]
pub struct RunPod {
    /// The folder `guest` that `cfxctl kubernetes export` wrote
    #[arg(long, value_name = "DIR")]
    pub guest: PathBuf,
    /// The pod's name, which becomes the guest's
    #[arg(long)]
    pub name: String,
    /// The pod's address, at which it publishes the workload's ports and relays the agent's
    #[arg(long)]
    pub address: Ipv4Addr,
    /// A folder for the guest's disk. It holds the file `ready` while the workload is healthy.
    /// A file `leave` there has the workload stopped, and is then removed
    #[arg(long, value_name = "DIR")]
    pub scratch: PathBuf,
    /// A lasting folder for the disks of the workload's volumes
    #[arg(long, value_name = "DIR")]
    pub volumes: Option<PathBuf>,
    /// Where `cfxctl serve --listen` is
    #[arg(long, value_name = "HOST:PORT")]
    pub serve: String,
    /// Print each new answer of `serve` as a line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Kata {
    /// Write the hardened image, a kernel, and reference values for Trustee
    Export(ExportKata),
}

#[derive(Debug, Args)]
pub struct ExportKata {
    #[command(flatten)]
    pub release: ReleaseFolder,
    /// The folder to write
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    #[command(flatten)]
    pub guest: KataGuest,
}

#[derive(Debug, Args)]
pub struct KataGuest {
    /// A kernel of your own, built with the patches [default: cfx's, with what Kata needs]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// Kata's initrd; with it the reference values are written too
    #[arg(long, value_name = "FILE", requires = "append")]
    pub initrd: Option<PathBuf>,
    /// The exact kernel command line that Kata gives QEMU
    #[arg(long, value_name = "TEXT", requires = "initrd")]
    pub append: Option<String>,
}
