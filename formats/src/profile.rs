//! What the taint analysis saw: addresses and counts, never data.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cfx_abi::cpuid::WORD_COUNT;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::document::Document;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// The `cfx_abi::cpuid::Features` that the program was shown.
    pub cpu_features: [u32; WORD_COUNT],
    /// Every ELF file that was mapped executable, sorted by path.
    pub modules: Vec<ModuleProfile>,
}

impl Document for Profile {
    const KIND: &'static str = "profile";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleProfile {
    /// Absolute and free of symbolic links, as the program sees it.
    pub path: PathBuf,
    /// The [`sha256_hex`] of the file that the sites describe.
    pub sha256: String,
    /// Whether a process was started from this file.
    pub program: bool,
    /// Whether such a process held a secret, in this module or another.
    pub program_held_secrets: bool,
    /// Every executed instruction that touches memory, by its virtual address in the ELF file.
    pub sites: BTreeMap<u64, Site>,
}

/// How often one instruction did each thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    #[serde(skip_serializing_if = "is_zero")]
    pub executions: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub secret_loads: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub secret_stores: u64,
    /// Stores that covered part of an aligned 32-bit granule whose other bytes held a secret.
    #[serde(skip_serializing_if = "is_zero")]
    pub splits32: u64,
    /// The same for 64-bit granules.
    #[serde(skip_serializing_if = "is_zero")]
    pub splits64: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}
