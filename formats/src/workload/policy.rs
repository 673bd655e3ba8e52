//! The `[rollout]` and `[attestation]` tables: how production takes a release, and whom it trusts.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RolloutPolicy {
    pub canaries: NonZeroU16,
    /// How many guests may be out of service at a time.
    pub at_once: NonZeroU16,
    /// The seconds that each canary has to stay healthy.
    pub hold: u32,
    /// Whether `nightly` rolls out what it has verified.
    pub promote: bool,
    /// An OCI repository for this workload alone, without a tag.
    pub registry: Option<String>,
}

impl Default for RolloutPolicy {
    fn default() -> Self {
        Self {
            canaries: NonZeroU16::MIN,
            at_once: NonZeroU16::MIN,
            hold: 30,
            promote: false,
            registry: None,
        }
    }
}

/// Beyond what every report has to show.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AttestationDemands {
    pub min_tcb: Option<String>,
    /// Each list replaces what the first enrolment pinned.
    pub products: Vec<String>,
    pub chip_ids: Vec<String>,
    pub require_alias_check: bool,
    pub min_mitigations: u64,
    pub require_crl: bool,
    pub require_ciphertext_hiding: bool,
    pub require_no_page_moves: bool,
    /// A mirror of AMD's.
    pub key_server: Option<String>,
    /// Firmware to accept beside cfx's own.
    pub firmware_sha256: Option<String>,
    /// Whether real guests may run on the machine that holds the operator's key.
    pub trust_local_host: bool,
}
