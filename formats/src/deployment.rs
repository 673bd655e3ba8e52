//! What an operator signs, and a production guest's agent checks.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::agent::Process;
use crate::checks::Check;
use crate::document::Document;
use crate::network::Firewall;
use crate::profile::sha256_hex;

/// A document as the very text that was signed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed {
    pub payload: String,
    /// Ed25519, in hex.
    pub signature: String,
}

impl Document for Signed {
    const KIND: &'static str = "signed document";
    const VERSION: u32 = 1;
}

impl Signed {
    /// For a manifest, this is the release's id.
    pub fn id(&self) -> String {
        sha256_hex(self.payload.as_bytes())
    }
}

/// All that decides what a guest runs, and where it came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The original image as the workload names it, and the digest of its configuration.
    pub source: String,
    pub source_image_id: String,
    pub image_id: String,
    pub report_sha256: String,
    /// Whether it was verified in an emulated guest.
    pub simulated: bool,
    pub kernel_sha256: String,
    pub initramfs_sha256: String,
    pub disk: Disk,
    pub main: Process,
    /// All hold while a server is healthy. A job has none.
    pub checks: Vec<Check>,
    pub ready_seconds: u32,
    pub stop_signal: i32,
    pub stop_seconds: u32,
    #[serde(default)]
    pub firewall: Firewall,
    #[serde(default)]
    pub volumes: Vec<PathBuf>,
    /// All that is mounted into the container.
    #[serde(default)]
    pub files: Vec<BoundFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BoundFile {
    pub path: PathBuf,
    pub mode: u32,
    /// Absent for a secret, and for a file that rotates with one.
    pub sha256: Option<String>,
}

impl Document for Manifest {
    const KIND: &'static str = "release manifest";
    const VERSION: u32 = 1;
}

/// An EROFS file system, followed by its dm-verity tree: version 1, SHA-256 and no salt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    pub data_blocks: u64,
    #[serde(with = "hex")]
    pub root_hash: [u8; 32],
}

impl Disk {
    pub const BLOCK: usize = 4096;
}

/// Tells one boot of one guest to run a release next, so it is of no use a second time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Order {
    /// The TLS key that the guest made when it booted.
    #[serde(with = "hex")]
    pub guest_key: [u8; 32],
    /// Above that of every order that the guest has accepted.
    pub serial: u64,
    pub release: String,
}

impl Document for Order {
    const KIND: &'static str = "order";
    const VERSION: u32 = 1;
}

/// The records of a release's folder as a registry holds them, each as the text of its file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    pub release: String,
    pub report: String,
    pub profile: String,
}

impl Document for Publication {
    const KIND: &'static str = "published release";
    const VERSION: u32 = 1;
}
