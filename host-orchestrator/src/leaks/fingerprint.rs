//! Names findings so that a baseline knows them in another build.

use std::collections::BTreeMap;

use cfx_formats::finding::{Finding, Frame};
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
        let place = function(at).filter(|_| at.symbol.is_some());
        let identity = format!("{kind:?} {}", place.unwrap_or_else(|| at.to_string()));
        let number = alike.entry(identity.clone()).or_default();
        *number += 1;
        *fingerprint = sha256_hex(format!("{identity} {number}").as_bytes())[..DIGITS].into();
    }
}

/// A library goes by its name without the version. A program with symbols may be built under any name.
pub fn function(at: &Frame) -> Option<String> {
    let file = at.module_name();
    let module = match file.split_once(".so") {
        Some((library, _)) => library,
        None if at.symbol.is_some() => "",
        None => &file,
    };
    Some(format!("{module} {}", source_name(&at.function_name()?)))
}
