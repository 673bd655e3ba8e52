//! Verifies SEV-SNP attestation reports, and computes the measurements to expect.
//!
//! ```text
//! key server ──▶ cache ──┐                 launch inputs ──▶ measure ──▶ policy
//! report, certificates ──┴──▶ evidence ──▶ verify ◀────────────────────────┘
//! ```
//!
//! [`verify::verify`] reads no file, socket or clock. Only [`collateral::Cache::fill`] and
//! [`collateral::Cache::gather`] use the network.

pub mod authority;
mod bulletins;
pub mod collateral;
pub mod encoding;
pub mod measure;
pub mod product;
pub mod report;
pub mod simulated;
pub mod tcb;
pub mod verify;
pub mod x509;
