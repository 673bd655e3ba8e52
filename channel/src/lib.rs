//! The attested, encrypted channel between `cfxctl` and a production guest. Both ends use this crate.
//!
//! ```text
//! serial port ──▶ tunnel: sessions ──▶ tls: a key at each end ──▶ binding: reports vouch for the keys
//! ```

pub mod binding;
pub mod keys;
pub mod tls;
pub mod tunnel;
