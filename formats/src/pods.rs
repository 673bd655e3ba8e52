//! What a pod and `cfxctl serve` tell each other, as one line of JSON each. Neither is trusted.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::enrollment::Health;
use crate::profile::sha256_hex;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    /// The guest's name.
    pub name: String,
    /// The workload's id.
    pub workload: String,
    /// Where the pod relays its guest's agent, at the address that this comes from.
    pub port: u16,
    /// Tells this launch from an earlier one of the same pod.
    pub boot: u64,
    pub disks: Vec<ClaimedDisk>,
    /// Whether the pod is about to end, and asks for its workload to be stopped.
    pub leaving: bool,
}

/// The disk of a volume, in the pod's persistent volume claim.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ClaimedDisk {
    /// From [`serial`].
    pub serial: String,
    pub size_mib: u32,
    /// Whether nothing has been written to it.
    pub blank: bool,
}

/// A pod attaches its disks before it has reached `serve`, so each is named after its volume's path.
pub fn serial(volume: &Path) -> String {
    sha256_hex(volume.as_os_str().as_encoded_bytes())[..20].into()
}

impl Document for Announcement {
    const KIND: &'static str = "pod's announcement";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// Absent if the workload is not offered to pods, or if the pod is leaving and may end now.
    pub health: Option<Health>,
}

impl Document for Admission {
    const KIND: &'static str = "pod's admission";
    const VERSION: u32 = 1;
}
