//! Names findings so that a baseline knows them in another build.

use std::collections::BTreeMap;

use cfx_formats::finding::Finding;
use cfx_formats::profile::sha256_hex;

use super::public::source_name;

const DIGITS: usize = 24;

/// `findings` are in the order of their addresses.
///
/// Addresses and lines move with every edit. So a finding is the first, second or third of its kind in
/// its function, and one more there is new. Without a symbol only the address is left to go by.
pub fn assign(findings: &mut [Finding]) {
    let mut alike = BTreeMap::<String, u32>::new();
    for Finding { kind, at, fingerprint, .. } in findings {
        let file = at.module_name();
        let library = file.split_once(".so").map(|(name, _)| name);
        let identity = match &at.symbol {
            // A program may be built under any name.
            Some(symbol) => format!("{kind:?} {} {}", library.unwrap_or(""), source_name(symbol)),
            None => format!("{kind:?} {}+{:#x}", library.unwrap_or(&file), at.address),
        };
        let number = alike.entry(identity.clone()).or_default();
        *number += 1;
        *fingerprint = sha256_hex(format!("{identity} {number}").as_bytes())[..DIGITS].into();
    }
}
