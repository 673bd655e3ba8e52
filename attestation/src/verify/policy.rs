//! What the operator demands of a report.

use crate::authority::Authority;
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
    /// Padded with zeros, as in a report.
    pub chip_id: Option<[u8; 64]>,
    pub vmpl: u32,
    pub allow_debug: bool,
    pub allow_migration_agent: bool,
    pub require_ciphertext_hiding: bool,
    pub require_no_page_moves: bool,
    pub measurement: Option<[u8; 48]>,
    pub host_data: Option<[u8; 32]>,
    pub report_data: Option<[u8; 64]>,
}
