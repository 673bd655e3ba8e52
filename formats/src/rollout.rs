//! What `cfxctl rollout`, `rollback` and `nightly` print as JSON.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::document::Document;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub release: String,
    /// In the order that they are taken.
    pub steps: Vec<PlannedStep>,
    /// The guests that are healthy and run the release already.
    pub unchanged: Vec<String>,
    /// If an unfinished rollout of `release` is being undone: the guests that it had reached.
    pub going_back: Vec<String>,
}

impl Document for Plan {
    const KIND: &'static str = "rollout plan";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedStep {
    pub guest: String,
    /// The release that it runs now.
    pub from: Option<String>,
    pub action: Action,
    /// Whether it has to stay healthy for a while before the next guest is touched.
    pub canary: bool,
    pub simulated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// The guest keeps running, and gets a new container.
    Push,
    /// The guest is replaced by one with a new measurement, ports or size.
    Relaunch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nightly {
    pub workloads: Vec<NightlyWorkload>,
}

impl Document for Nightly {
    const KIND: &'static str = "nightly summary";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NightlyWorkload {
    pub workload: PathBuf,
    pub outcome: NightlyOutcome,
    /// Why it was analysed again.
    pub reasons: Vec<String>,
    /// How the new release differs from the last.
    pub differences: Vec<String>,
    pub failure: Option<String>,
    /// Whether the new release was verified in an emulated guest.
    pub simulated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NightlyOutcome {
    Unchanged,
    /// With `--dry-run`: it would have been analysed again.
    Due,
    /// A new release waits for the operator.
    Candidate,
    Promoted,
    Failed,
}
