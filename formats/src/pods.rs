//! What a pod and `cfxctl serve` tell each other, as one line of JSON each. Neither is trusted.

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::enrollment::Health;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    /// The guest's name.
    pub name: String,
    /// The workload's id.
    pub workload: String,
    /// Where the pod relays its guest's agent, at the address that this comes from.
    pub port: u16,
    /// Tells this launch from an earlier one of the same pod.
    pub boot: u64,
}

impl Document for Announcement {
    const KIND: &'static str = "pod's announcement";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// Absent if the workload is not offered to pods.
    pub health: Option<Health>,
}

impl Document for Admission {
    const KIND: &'static str = "pod's admission";
    const VERSION: u32 = 1;
}
