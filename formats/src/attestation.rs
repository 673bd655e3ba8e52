//! What verifying an attestation report found.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::document::Document;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// Whether no check failed.
    pub accepted: bool,
    /// Whether the key comes from a development root, so that the report proves nothing.
    pub simulated: bool,
    /// Milan, Genoa or Turin, if the evidence names one of them.
    pub product: Option<String>,
    /// Every check, in a fixed order, whatever the others found.
    pub checks: Vec<Check>,
}

impl Document for Verdict {
    const KIND: &'static str = "attestation verdict";
    const VERSION: u32 = 1;
}

impl Verdict {
    pub fn check(&self, name: &str) -> Option<&Check> {
        self.checks.iter().find(|check| check.name == name)
    }

    /// The names of the checks that failed.
    pub fn failures(&self) -> Vec<&str> {
        let failed = self.checks.iter().filter(|check| check.outcome == Outcome::Failed);
        failed.map(|check| check.name.as_str()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub outcome: Outcome,
    /// Nothing if the check was not made.
    pub expected: Option<String>,
    pub found: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Passed,
    Failed,
    /// The policy asks for nothing here, or there was nothing to check against.
    NotChecked,
}

/// The hardware that a workload trusts. `cfxctl trust show --json` prints it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pins {
    pub products: BTreeSet<String>,
    /// By chip id in hex, or `provider:NAME` for a VLEK. One that has not reported yet has no floor.
    pub hosts: BTreeMap<String, Option<Floor>>,
}

impl Document for Pins {
    const KIND: &'static str = "list of trusted hosts";
    const VERSION: u32 = 1;
}

/// The most that a host has shown, and so the least that it must show again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Floor {
    pub product: String,
    pub tcb: String,
    pub alias_check: bool,
    pub mitigations: u64,
}
