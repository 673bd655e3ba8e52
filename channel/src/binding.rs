//! What cfx puts into the two free fields of an attestation report.

use sha2::{Digest, Sha256, Sha512};

use crate::keys::PublicKey;

/// Fixed at launch: whose orders the guest takes, and what they call it.
pub fn host_data(operator: PublicKey, name: &str) -> [u8; 32] {
    Sha256::digest([b"cfx host data 1\0", &operator.0[..], name.as_bytes()].concat()).into()
}

/// Chosen by the guest for each report: that it is fresh, holds this TLS key and runs this release.
pub fn report_data(nonce: &[u8; 32], guest: PublicKey, release: Option<&str>) -> [u8; 64] {
    let release = release.unwrap_or_default().as_bytes();
    Sha512::digest([b"cfx report data 1\0", &nonce[..], &guest.0, release].concat()).into()
}

/// For a report that the workload asks for. No data of its choice gives a value of [`report_data`].
pub fn workload_data(data: &[u8], release: &str) -> [u8; 64] {
    let parts = [b"cfx workload data 1\0", &Sha256::digest(data)[..], release.as_bytes()];
    Sha512::digest(parts.concat()).into()
}
