//! A production guest's lasting storage.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::document::Document;

/// AES-256-XTS takes 64 of them, and HMAC-SHA-256 the rest.
pub const KEY_BYTES: usize = 96;

/// dm-integrity's journal, which the guest also holds in memory.
pub const JOURNAL_MIB: u64 = 8;

/// The size of the host's disk for a volume. Each block of 4096 bytes has a tag of 48.
pub fn disk_mib(size_mib: u32) -> u64 {
    u64::from(size_mib) + u64::from(size_mib) / 64 + JOURNAL_MIB + 2
}

/// What the agent needs, besides the key, to find and open a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    /// The disk's serial number, of at most 20 letters and digits.
    pub serial: String,
    /// Where the container sees it.
    pub path: PathBuf,
    pub size_mib: u32,
}

/// What the commands of `cfxctl volume` print as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeList {
    pub volumes: Vec<ListedVolume>,
}

impl Document for VolumeList {
    const KIND: &'static str = "list of volumes";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedVolume {
    pub guest: String,
    pub path: PathBuf,
    pub size_mib: u32,
    /// The libvirt URI, or `kubernetes`, unless it is on this machine under plain QEMU.
    pub host: Option<String>,
    pub simulated: bool,
}
