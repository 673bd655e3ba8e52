//! What the operator demands of a report.

use std::fmt::Display;
use std::str::FromStr;

use cfx_formats::workload::AttestationDemands;

use crate::authority::Authority;
use crate::product::{ChipId, Product};
use crate::report::{POLICY_NO_PAGE_MOVES, POLICY_USUAL};
use crate::tcb::Tcb;

/// The default is production policy: AMD's roots, VMPL 0, no debugging and no migration agent.
///
/// It accepts any guest on genuine hardware. Only `measurement` says which software runs, and only a
/// nonce in `report_data` says that the report is fresh.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Also accept simulated evidence from this root.
    pub development_root: Option<Authority>,
    /// Refuse unless a current revocation list is at hand.
    pub require_crl: bool,
    pub minimum_tcb: Option<Tcb>,
    /// Demand the levels of AMD's bulletins, for each part that `minimum_tcb` does not name.
    pub require_patched: bool,
    /// Empty for any.
    pub products: Vec<Product>,
    /// Empty for any.
    pub chip_ids: Vec<ChipId>,
    pub require_alias_check: bool,
    /// The bits that both mitigation vectors must have.
    pub minimum_mitigations: u64,
    pub vmpl: u32,
    pub allow_debug: bool,
    pub allow_migration_agent: bool,
    pub require_ciphertext_hiding: bool,
    pub require_no_page_moves: bool,
    pub measurement: Option<[u8; 48]>,
    pub host_data: Option<[u8; 32]>,
    pub report_data: Option<[u8; 64]>,
}

#[derive(Debug, thiserror::Error)]
#[error("attestation.{key}: {cause}")]
pub struct BadDemand {
    pub key: &'static str,
    pub cause: String,
}

impl Policy {
    /// What a workload demands of real hardware.
    pub fn demanding(demands: &AttestationDemands) -> Result<Self, BadDemand> {
        Ok(Self {
            require_crl: demands.require_crl,
            minimum_tcb: parse_all("min_tcb", &demands.min_tcb)?.pop(),
            products: parse_all("products", &demands.products)?,
            chip_ids: parse_all("chip_ids", &demands.chip_ids)?,
            require_alias_check: demands.require_alias_check,
            minimum_mitigations: demands.min_mitigations,
            require_ciphertext_hiding: demands.require_ciphertext_hiding,
            require_no_page_moves: demands.require_no_page_moves,
            ..Self::default()
        })
    }
}

/// The guest policy with which a launch can meet `demands`.
///
/// Hiding has a bit too, which stays clear: the report says whether the platform hides, and KVM
/// could hide before it took that bit.
pub fn launch_policy(demands: &AttestationDemands) -> u64 {
    POLICY_USUAL | if demands.require_no_page_moves { POLICY_NO_PAGE_MOVES } else { 0 }
}

fn parse_all<'a, T: FromStr<Err: Display>>(
    key: &'static str,
    texts: impl IntoIterator<Item = &'a String>,
) -> Result<Vec<T>, BadDemand> {
    let values = texts.into_iter().map(|text| text.trim().parse());
    values.collect::<Result<_, T::Err>>().map_err(|it| BadDemand { key, cause: it.to_string() })
}
