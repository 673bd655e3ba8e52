//! The guest kernel and firmware: what was built, and what a running kernel protects.

use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use crate::document::Document;

/// What `cfxctl kernel build --json` prints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuiltKernel {
    pub image: PathBuf,
    pub sha256: String,
    pub patched: bool,
}

impl Document for BuiltKernel {
    const KIND: &'static str = "kernel description";
    const VERSION: u32 = 1;
}

/// What `cfxctl firmware build --json` prints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuiltFirmware {
    pub image: PathBuf,
    pub sha256: String,
}

impl Document for BuiltFirmware {
    const KIND: &'static str = "firmware description";
    const VERSION: u32 = 1;
}

/// Whether a kernel keeps the registers that it saves from repeating in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RegisterProtection {
    Active,
    /// The kernel is patched, but the processor has registers that the patch does not mask.
    Partial,
    Absent,
}

impl RegisterProtection {
    pub fn of_this_kernel() -> io::Result<Self> {
        match fs::read_to_string("/sys/kernel/regsave") {
            Ok(status) if status.trim_end() == "active" => Ok(Self::Active),
            Ok(_) => Ok(Self::Partial),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Self::Absent),
            Err(cause) => Err(cause),
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Active => "saved registers protected",
            Self::Partial => "saved registers only partly protected",
            Self::Absent => "saved registers not protected",
        }
    }
}
