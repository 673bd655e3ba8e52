//! What `cfxctl` remembers of a production guest.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::agent::Process;
use crate::document::Document;
use crate::kernel::RegisterProtection;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrollment {
    pub workload: PathBuf,
    pub image_id: String,
    /// Whether the guest is emulated, and so has no memory encryption and no attestation.
    pub simulated: bool,
    pub ports: Vec<PublishedPort>,
    /// All hold while a server is healthy. A job has none.
    pub checks: Vec<Check>,
    pub stop_signal: i32,
    pub stop_seconds: u32,
}

impl Document for Enrollment {
    const KIND: &'static str = "guest record";
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedPort {
    pub guest: u16,
    /// On 127.0.0.1 of the guest's host.
    pub host: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    /// Something listens on this TCP port, where the host can reach it.
    Published(u16),
    Port(u16),
    Socket(PathBuf),
    Succeeds(Process),
}

/// What `cfxctl status --json` prints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FleetStatus {
    pub guests: Vec<GuestStatus>,
}

impl Document for FleetStatus {
    const KIND: &'static str = "status";
    const VERSION: u32 = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestStatus {
    pub name: String,
    pub health: Health,
    /// Why the guest is not healthy.
    pub detail: Option<String>,
    pub simulated: bool,
    /// What the agent reports, if it was reached.
    pub registers: Option<RegisterProtection>,
    pub image_id: Option<String>,
    pub ports: Vec<PublishedPort>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Starting,
    Healthy,
    /// A job that ended with status 0.
    Completed,
    Unhealthy,
    /// QEMU has ended.
    Down,
}
