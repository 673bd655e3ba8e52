//! The findings of a program before and after it was hardened.

use serde::{Deserialize, Serialize};

use crate::finding::{Bounds, Finding};
use crate::settings::Channel;
use crate::tolerance::Tolerance;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Leakage {
    pub tolerance: Tolerance,
    /// How often the program was rewritten and analysed again.
    pub rounds: u32,
    /// Those that were asked for, were watched, and have no open finding.
    pub closed_channels: Vec<Channel>,
    pub bits_before: Bounds,
    /// Absent if the hardened program was not observed.
    pub bits_after: Option<Bounds>,
    /// [`Bounds::SCOPE`].
    pub scope: String,
    /// How many findings of the original are marked public, and so not listed.
    pub public_findings: u64,
    pub findings: Vec<Fate>,
}

impl Leakage {
    pub fn of_channel(&self, channel: Channel) -> impl Iterator<Item = &Fate> {
        self.findings.iter().filter(move |fate| fate.finding.kind.channel() == channel)
    }
}

/// What became of one finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fate {
    /// As the original's run showed it, else as the hardened run did, else as the profile has it.
    #[serde(flatten)]
    pub finding: Finding,
    pub count_before: u64,
    pub count_after: Option<u64>,
    pub is_closed: bool,
    /// How it was closed, or why it is open.
    pub detail: String,
}
