//! What `cfxctl audit` found in one run.

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::finding::{Bounds, Finding};
use crate::settings::Channel;
use crate::tolerance::Tolerance;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Audit {
    pub subject: String,
    /// Whether the program was a launcher. Its findings are at the original addresses all the same.
    pub is_hardened: bool,
    pub passed: bool,
    /// Those whose findings were looked for.
    pub channels: Vec<Channel>,
    pub tolerance: Tolerance,
    /// How many entered the run. No bound exceeds it.
    pub secret_bits: Option<u64>,
    pub bits: Bounds,
    /// [`Bounds::SCOPE`].
    pub scope: String,
    pub baseline: Option<BaselineComparison>,
    /// How many findings are marked public, and so not listed.
    pub public_findings: u64,
    pub warnings: Vec<String>,
    pub findings: Vec<Audited>,
}

impl Document for Audit {
    const KIND: &'static str = "report of an audit";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Audited {
    #[serde(flatten)]
    pub finding: Finding,
    pub in_baseline: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BaselineComparison {
    /// For the findings that the baseline lacks.
    pub new_bits: Bounds,
    /// The baseline's fingerprints that no finding has.
    pub absent: Vec<String>,
}
