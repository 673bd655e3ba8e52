//! What the rewriter did about an instruction that a secret steers.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closing {
    /// In the original file.
    pub address: u64,
    pub kind: DependenceKind,
    pub is_closed: bool,
    /// For a reader: how it was closed, or why it was not.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DependenceKind {
    Branch,
    Address,
    Latency,
}
