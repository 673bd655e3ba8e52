//! What `cfxctl doctor` finds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::attestation::Verdict;
use crate::document::Document;
use crate::evidence::Attestation;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The libvirt URI. Without one, the host is this machine under plain QEMU.
    pub uri: Option<String>,
    pub can_launch_snp: bool,
    pub can_launch_simulated: bool,
    pub findings: Vec<Finding>,
}

impl Document for Diagnosis {
    const KIND: &'static str = "diagnosis";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub subject: String,
    pub needed_by: NeededBy,
    pub found: String,
    /// How to get what is lacking. Absent if nothing is.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NeededBy {
    EveryGuest,
    SnpGuests,
    /// Images and releases in a registry. Guests launch without it.
    Registries,
    /// Production guests that have no bridge or tap device.
    PrivateNetworks,
}

impl NeededBy {
    /// A finding with nothing lacking.
    pub fn finding(self, subject: &str, found: impl ToString) -> Finding {
        Finding { subject: subject.into(), needed_by: self, found: found.to_string(), remedy: None }
    }
}

impl Finding {
    pub fn lacking(self, remedy: &str) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub fn lacking_unless(self, suffices: bool, remedy: &str) -> Self {
        if suffices { self } else { self.lacking(remedy) }
    }

    /// Whether it keeps a guest of that kind from launching.
    pub fn prevents(&self, simulated: bool) -> bool {
        let is_needed = match self.needed_by {
            NeededBy::EveryGuest => true,
            NeededBy::SnpGuests => !simulated,
            NeededBy::Registries | NeededBy::PrivateNetworks => false,
        };
        is_needed && self.remedy.is_some()
    }
}

/// What `cfxctl doctor --launch` writes: all that a bug report needs, and no secret. What the launch did
/// not get to is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchReport {
    pub passed: bool,
    pub simulated: bool,
    pub cfx_version: String,
    pub uri: Option<String>,
    pub findings: Vec<Finding>,
    /// All that the measurement and the launch depend on, by name.
    pub inputs: BTreeMap<String, String>,
    pub attestation: Option<Attestation>,
    pub verdict: Option<Verdict>,
    /// As `cfxctl trust add` takes it.
    pub chip: Option<String>,
    /// If the measurement is wrong, the inputs that would give it.
    pub measured_instead: Option<String>,
    pub self_checks: Vec<SelfCheck>,
    pub console: Option<String>,
    /// What ended the launch early.
    pub error: Option<String>,
}

impl Document for LaunchReport {
    const KIND: &'static str = "launch report";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SelfCheck {
    pub name: String,
    pub passed: bool,
    pub found: String,
}

impl SelfCheck {
    /// On the kernel's command line, it makes the agent run the checks before it serves.
    pub const BOOT_OPTION: &str = "cfx.self-check";
    pub const NAMES: [&str; 3] = ["saved-registers", "aes", "registers"];
    const LABEL: &str = "cfx-self-check: ";

    /// For the console, which shows it even if the guest never answers.
    pub fn line(&self) -> String {
        let outcome = if self.passed { "ok" } else { "FAILED" };
        format!("{}{}: {outcome}: {}", Self::LABEL, self.name, self.found)
    }

    /// One for each name. A check that the console does not show has failed.
    pub fn all_in(console: &str) -> Vec<Self> {
        let find = |name: &str| {
            let start = format!("{}{name}: ", Self::LABEL);
            let line = console.lines().find_map(|line| line.split_once(&start)?.1.split_once(": "));
            let (outcome, found) = line.unwrap_or(("", "it did not finish"));
            let found = found.replace(char::is_control, "");
            Self { name: name.into(), passed: outcome == "ok", found }
        };
        Self::NAMES.map(find).into()
    }
}
