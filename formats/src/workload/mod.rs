//! `workload.toml`: an image, its secrets, and how to exercise it. `docs/workloads.md` is the reference.

mod exercise;
mod hints;
mod network;
mod parse;
mod policy;
mod values;
pub mod variables;

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::exercise::{Action, Exercise};
pub use self::network::{Egress, NameServer, Port};
pub use self::parse::WorkloadError;
pub use self::policy::{AttestationDemands, RolloutPolicy};
pub use self::values::{
    CommandLine, FileMode, GuestPath, Seconds, SecretSocket, Source, Stage, Variable, VolumeSize,
};
use crate::network::Firewall;
use crate::settings::{Channels, Level, MaskGenerator, Masking, Optimize, Secrets};
use crate::tolerance::{Pattern, Threshold, Tolerance};

/// Paths on this machine are as the file gives them, so relative ones start at the file's folder.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub version: u32,
    pub image: String,
    /// Replaces the image's entrypoint, and drops the image's arguments.
    pub command: Option<CommandLine>,
    pub args: Option<Vec<String>>,
    pub user: Option<String>,
    pub workdir: Option<GuestPath>,
    #[serde(default)]
    pub env: BTreeMap<Variable, String>,
    #[serde(default)]
    pub ports: Vec<Port>,
    /// All that the workload may connect to.
    #[serde(default)]
    pub egress: Vec<Egress>,
    pub ready: Option<Ready>,
    #[serde(default)]
    pub volumes: Vec<Volume>,
    /// Libraries, and folders of them, that the program may load although no exercise does.
    #[serde(default)]
    pub modules: Vec<GuestPath>,
    /// Files that are not secret.
    #[serde(default)]
    pub files: Vec<File>,
    #[serde(default)]
    pub secrets: SecretSources,
    #[serde(default)]
    pub masking: MaskingChoices,
    #[serde(default, rename = "exercise")]
    pub exercises: Vec<Exercise>,
    #[serde(default)]
    pub timeouts: Timeouts,
    #[serde(default)]
    pub guest: GuestSettings,
    #[serde(default)]
    pub rollout: RolloutPolicy,
    #[serde(default)]
    pub attestation: AttestationDemands,
}

impl Workload {
    /// A server keeps running while it is exercised. Any other workload runs to its end first.
    pub fn is_server(&self) -> bool {
        !self.ports.is_empty() || self.ready.is_some()
    }

    pub fn firewall(&self, stage: Stage) -> Firewall {
        Firewall {
            open: self.ports.iter().map(|port| (port.protocol, port.guest.get())).collect(),
            egress: self.egress.iter().filter_map(|entry| entry.route(stage)).collect(),
            dns: self.guest.dns.clone().map(|server| server.0),
        }
    }

    pub fn masking(&self) -> Masking {
        let MaskingChoices { level, masks, mask_everything, optimize, channels, .. } = self.masking;
        Masking { level, masks, mask_everything, optimize, channels }
    }

    pub fn tolerance(&self) -> Tolerance {
        Tolerance { threshold: self.masking.threshold, public: self.masking.public.clone() }
    }

    fn secret_variables(&self) -> impl Iterator<Item = &str> {
        self.secrets.env.iter().filter_map(|file| variables::name_at(&file.path.0))
    }

    pub fn secret_sources(&self) -> Secrets {
        Secrets {
            files: self.secrets.files.iter().map(|file| file.path.0.clone()).collect(),
            sockets: self.secrets.sockets.iter().map(|socket| socket.0.clone()).collect(),
            descriptors: Vec::new(),
            variables: self.secret_variables().map(String::from).collect(),
            randomness: self.secrets.randomness,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ready {
    /// Something listens on this TCP port.
    Port(NonZeroU16),
    /// Something listens on this Unix socket.
    Socket(GuestPath),
    /// This command succeeds in the container.
    Run(CommandLine),
}

/// A file that is mounted into the container at run time, and is in no image.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub path: GuestPath,
    pub staging: Option<Source>,
    pub production: Option<Source>,
    pub mode: Option<FileMode>,
    /// A public file that changes with a secret, as a certificate does. No release holds its value.
    #[serde(default)]
    pub rotates: bool,
}

/// A folder of the container's that outlasts its production guest.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    pub path: GuestPath,
    #[serde(default)]
    pub size_mib: VolumeSize,
    /// Whether it is kept at all. An image may declare a volume for what is only a cache.
    #[serde(default = "yes")]
    pub keep: bool,
}

fn yes() -> bool {
    true
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SecretSources {
    pub files: Vec<File>,
    #[serde(deserialize_with = "variables::as_files")]
    pub env: Vec<File>,
    pub sockets: Vec<SecretSocket>,
    pub randomness: bool,
    /// How often `serve` reads the production values again.
    pub refresh: Option<Seconds>,
}

impl Default for SecretSources {
    fn default() -> Self {
        Self {
            files: Vec::new(),
            env: Vec::new(),
            sockets: Vec::new(),
            randomness: Secrets::default().randomness,
            refresh: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MaskingChoices {
    level: Level,
    masks: MaskGenerator,
    mask_everything: bool,
    optimize: Optimize,
    channels: Channels,
    threshold: Threshold,
    public: Vec<Pattern>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    pub boot: Seconds,
    pub ready: Seconds,
    pub exercise: Seconds,
    pub stop: Seconds,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { boot: Seconds(120), ready: Seconds(600), exercise: Seconds(900), stop: Seconds(30) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GuestSettings {
    /// Beyond what holds the image.
    pub memory_mib: Option<NonZeroU32>,
    pub cpus: Option<NonZeroU16>,
    /// A bzImage to boot instead of cfx's own.
    pub kernel: Option<PathBuf>,
    /// Whether guests are emulated, without SEV-SNP.
    #[serde(default)]
    pub simulate: bool,
    /// OVMF's AmdSev build, for SEV-SNP guests.
    pub firmware: Option<PathBuf>,
    /// QEMU's name for the processor that SEV-SNP guests see.
    pub vcpu_type: Option<String>,
    pub dns: Option<NameServer>,
}
