//! What `cfxctl` asks of a production guest's agent. [`crate::frames`] carries it, inside TLS.

use serde::{Deserialize, Serialize};

use crate::agent::{MountedFile, Stream};
use crate::deployment::Signed;
use crate::document::Document;
use crate::drift::Drift;
use crate::enrollment::Health;
use crate::kernel::RegisterProtection;
use crate::network::Interface;
use crate::volume::Volume;

/// On the kernel's command line, and so in the measurement: the agent speaks only this protocol.
pub const BOOT_OPTION: &str = "cfx.production";

/// A file of the initramfs of an emulated guest, with a [`SimulatedChip`].
pub const SIMULATED_CHIP: &str = "simulated-chip.json";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Comes first in every session. Answered by [`Answer::Quote`] if the client's key and `name` are
    /// those that the guest was launched for.
    Attest {
        name: String,
        #[serde(with = "hex")]
        nonce: [u8; 32],
    },
    /// Answered by [`Answer::Condition`].
    Describe,
    /// The attachment is the release's disk or, if there is a `base`, its [`crate::delta`] from the
    /// disk of that release. What is in service is not disturbed. `values` is for [`Held`].
    Stage { order: Signed, manifest: Signed, base: Option<String>, values: String },
    /// Destroys what the disk holds. The attachment is the volume's key.
    FormatVolume(Volume),
    /// For the release that this session has staged. The attachment is the volume's key.
    AddVolume(Volume),
    /// For a guest that is not on a private network. It comes before the first release starts.
    SetInterface(Interface),
    /// The attachment is a file for the release that this session has staged.
    LoadFile(MountedFile),
    /// Stops what runs, and starts the staged release.
    Activate,
    /// Stops what runs, and starts [`Condition::fallback`] with the files that it had.
    Revert { order: Signed },
    /// Until the session ends, the volumes' disks are consistent and do not change.
    Freeze,
    /// Answered by [`Answer::Output`]. `from` counts the bytes that the caller already has.
    ReadOutput { stream: Stream, from: u64 },
    /// Answered by [`Answer::Drift`].
    FetchDrift,
    /// Answered by [`Answer::Stopped`]. The workload is not restarted.
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    Failed(String),
    Quote(Quote),
    Condition(Condition),
    /// The attachment holds the stream's bytes up to offset `end`, as far as the agent still has them.
    Output {
        end: u64,
    },
    /// Nothing if no release runs.
    Drift(Option<Drift>),
    /// `killed` names the processes that outlasted the grace period.
    Stopped {
        killed: Vec<String>,
    },
}

/// A report, and what is needed to check it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    #[serde(with = "hex")]
    pub report: Vec<u8>,
    /// In the layout of the GHCB specification. Empty if the host supplies none.
    #[serde(with = "hex")]
    pub certificate_table: Vec<u8>,
    /// The id of the release that runs, which the report covers.
    pub release: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// That of the last order that was accepted.
    pub serial: u64,
    pub health: Health,
    /// Why the workload is not healthy.
    pub detail: Option<String>,
    /// How often this release has failed and been started again, and why it last was.
    pub restarts: u32,
    pub last_failure: Option<String>,
    pub registers: RegisterProtection,
    pub running: Option<Held>,
    /// The last server that was in service before the one that runs.
    pub fallback: Option<Held>,
    /// The release from whose disk the next can take blocks.
    pub base: Option<String>,
}

/// A release in a guest, with its files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub release: String,
    /// The operator's keyed hash of the files' values.
    pub values: String,
}

/// What a workload reads from the agent's socket: a report over its data and its release.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkloadReport {
    /// Absent in staging, where no guest is attested.
    pub quote: Option<Quote>,
    pub error: Option<String>,
}

impl Document for WorkloadReport {
    const KIND: &'static str = "workload's report";
    const VERSION: u32 = 1;
}

/// Stands in for the secure processor. Its key is under a development root, and is no secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SimulatedChip {
    /// P-384, in PKCS#8 form.
    #[serde(with = "hex")]
    pub key: Vec<u8>,
    /// The guest's report, except for its data and its signature.
    #[serde(with = "hex")]
    pub report: Vec<u8>,
    #[serde(with = "hex")]
    pub certificate_table: Vec<u8>,
}

/// Where a report has the fields that the agent and the simulation touch.
pub mod report_layout {
    use std::ops::Range;

    pub const REPORT_DATA: Range<usize> = 0x50..0x90;
    pub const MEASUREMENT: Range<usize> = 0x90..0xc0;
    pub const HOST_DATA: Range<usize> = 0xc0..0xe0;
    /// The signature covers everything before itself.
    pub const SIGNED_BYTES: usize = 0x2a0;
    /// Each of r and s is little-endian, and padded to this size.
    pub const SCALAR_BYTES: usize = 72;
    pub const REPORT_BYTES: usize = 0x4a0;
}
