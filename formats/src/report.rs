//! What hardening did, what verification saw, and what is left open.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::closing::Closing;
use crate::cost::Reading;
use crate::document::Document;
use crate::finding::Finding;
use crate::leakage::Leakage;
use crate::repeats::Repeats;
use crate::settings::Masking;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The program or workload that was hardened.
    pub subject: String,
    /// Whether the runs took place in an emulated guest.
    pub simulated: bool,
    /// In seconds since 1970.
    pub created_at: u64,
    pub cfx_version: String,
    /// For a workload.
    pub images: Option<Images>,
    pub masking: Masking,
    pub verification: Verification,
    /// The sum over `modules`.
    pub secret_stores_protected: u64,
    pub open: Vec<OpenItem>,
    pub modules: Vec<ModuleReport>,
    pub leakage: Leakage,
    /// Absent if it replaced no other.
    pub changes: Option<Changes>,
}

impl Report {
    pub const FILE_NAME: &str = "report.json";
    /// The same, for a browser.
    pub const PAGE_NAME: &str = "report.html";
}

impl Document for Report {
    const KIND: &'static str = "report";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Images {
    /// As the workload names the original.
    pub name: String,
    pub original_id: String,
    pub hardened_id: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// The `created_at` of the report that this one is compared with.
    pub since: u64,
    pub differences: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleReport {
    /// The original, as the program sees it.
    pub path: PathBuf,
    pub sha256: String,
    /// The hardened copy, relative to the folder of hardened files.
    pub file: PathBuf,
    /// Whether the analysis saw the module loaded.
    pub profiled: bool,
    pub original_bytes: u64,
    pub hardened_bytes: u64,
    pub instructions: u64,
    /// Instructions that the analysis saw store or split a secret.
    pub secret_stores: u64,
    /// Where those are, the function with the most first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub functions: Vec<FunctionReport>,
    /// Zero, except in the reports of builds whose profile decided what was masked.
    pub precautionary_stores: u64,
    /// What the rewriter did about each secret branch, address and latency that it was to close.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub closings: Vec<Closing>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionReport {
    /// Absent for the code that neither a symbol nor an unwind entry covers.
    pub name: Option<String>,
    pub secret_stores: u64,
    /// How often they ran in the analysis.
    pub executions: u64,
}

/// The original and the hardened program, watched doing the same job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub verdict: Verdict,
    pub output: Comparison,
    pub before: Repeats,
    /// Absent if the hardened program did not run to its end. Sites are in the original modules.
    pub after: Option<Repeats>,
    pub warnings: Vec<String>,
    /// What looks like a secret and was read, although no source but randomness was named.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unnamed_secrets: Vec<String>,
    /// From the runs without the analyzer.
    pub cost: Vec<Reading>,
    /// From `verify`: the findings of the hardened run that the report calls closed, singly or by their
    /// channel.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reopened: Vec<Finding>,
    /// From `verify`: the other findings of the cache and timing channels, if those were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub still_open: Vec<Finding>,
}

impl Document for Verification {
    const KIND: &'static str = "verification";
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Secrets were used, each store of one had a fresh mask, and no difference was found.
    Protected,
    Leaks,
    /// `verify` saw a secret branch, address or latency that the report calls closed.
    Reopened,
    Differs,
    /// The run handled no secret, or missed one that was not named, so it proves nothing.
    NoSecret,
    /// The hardened program worked, but the analyzer could not follow all of it.
    Unobserved,
}

/// Exit status and outputs against the original's. Each string names one output and says how.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comparison {
    pub same: Vec<String>,
    pub different: Vec<String>,
    /// Outputs that differ between two runs of the original.
    pub not_comparable: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenItem {
    pub kind: OpenKind,
    pub detail: String,
    /// Where the item stands for several instructions of one module, all of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<u64>,
}

/// In the order that a reader should see them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OpenKind {
    Repeat,
    ExposedSecret,
    UnmaskedStore,
    Dependence,
    UnhardenedProgram,
    UnhardenedModule,
    AnalyzerWarning,
    UncomparedOutput,
    Boundary,
    /// This and the next are found only in the reports of builds whose profile decided what was masked.
    UnprofiledPaths,
    Level,
}

impl OpenKind {
    pub fn item(self, detail: impl Into<String>) -> OpenItem {
        OpenItem { kind: self, detail: detail.into(), addresses: Vec::new() }
    }
}
