//! What `cfxctl doctor --json` prints.

use serde::{Deserialize, Serialize};

use crate::document::Document;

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
            NeededBy::Registries => false,
        };
        is_needed && self.remedy.is_some()
    }
}
