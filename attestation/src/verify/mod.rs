//! Evidence and policy in, verdict out.
//!
//! Every check runs whatever the others found, so that one refusal names all its reasons. A check
//! that depends on another may be left out only when that other one has failed.

mod checks;
mod guest;
pub mod pins;
mod platform;
mod policy;
mod text;
mod trust;

use std::time::SystemTime;

use cfx_formats::attestation::{Outcome, Verdict};
pub use platform::PATCHED_CHECK;
pub use policy::{BadDemand, Policy, launch_policy};
pub use text::describe;

use crate::report::Report;
use crate::x509::{Certificate, Crl};

/// All of it may come from the host.
pub struct Evidence {
    pub report: Report,
    /// The VCEK or VLEK.
    pub key: Certificate,
    /// Where to look for an ASK or ASVK that is not built in.
    pub chain: Vec<Certificate>,
    pub crl: Option<Crl>,
}

pub fn verify(evidence: &Evidence, policy: &Policy, now: SystemTime) -> Verdict {
    let mut checks = Vec::new();
    checks.extend(trust::checks(evidence, policy, now));
    checks.extend(platform::checks(evidence, policy));
    checks.extend(guest::checks(&evidence.report, policy));
    Verdict {
        accepted: checks.iter().all(|check| check.outcome != Outcome::Failed),
        simulated: evidence.key.is_simulated(),
        product: evidence.key.product().map(|product| product.to_string()),
        checks,
    }
}
