//! What `cfxctl` says of a production guest.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::kernel::RegisterProtection;
use crate::network::Protocol;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedPort {
    pub guest: u16,
    pub host: u16,
    /// One of the guest's host, or the guest's own on a bridge or a tap device.
    #[serde(default = "loopback")]
    pub address: Ipv4Addr,
    #[serde(default)]
    pub protocol: Protocol,
}

impl PublishedPort {
    /// Asks for any free TCP port on the host's loopback.
    pub const fn any(guest: u16) -> Self {
        Self { guest, host: 0, address: loopback(), protocol: Protocol::Tcp }
    }
}

const fn loopback() -> Ipv4Addr {
    Ipv4Addr::LOCALHOST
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
    pub workload: String,
    /// The libvirt URI, unless it runs under plain QEMU on this machine.
    pub host: Option<String>,
    pub health: Health,
    /// Why the guest is not healthy.
    pub detail: Option<String>,
    pub simulated: bool,
    /// What the agent reports, if it was reached.
    pub registers: Option<RegisterProtection>,
    pub release: Option<String>,
    pub ports: Vec<PublishedPort>,
    pub restarts: u32,
    pub drift_events: usize,
    /// When this was learnt, in seconds since 1970.
    pub checked_at: u64,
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

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Healthy => "healthy",
            Self::Completed => "completed",
            Self::Unhealthy => "unhealthy",
            Self::Down => "down",
        }
    }
}
