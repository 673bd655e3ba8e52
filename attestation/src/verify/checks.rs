//! The ways in which a check can end.

use std::fmt::Display;

use cfx_formats::attestation::{Check, Outcome};

pub fn judged(name: &str, passed: bool, expected: impl Display, found: impl Display) -> Check {
    let outcome = if passed { Outcome::Passed } else { Outcome::Failed };
    Check { outcome, expected: Some(expected.to_string()), ..not_checked(name, found) }
}

pub fn not_checked(name: &str, found: impl Display) -> Check {
    let outcome = Outcome::NotChecked;
    Check { name: name.into(), outcome, expected: None, found: found.to_string() }
}

/// `found` describes the evidence either way: as `Ok` if it passes.
pub fn concluded(name: &str, expected: impl Display, found: Result<String, String>) -> Check {
    judged(name, found.is_ok(), expected, found.unwrap_or_else(|reason| reason))
}

/// Compares if the policy expects anything, and else shows what was found.
pub fn compared<T: PartialEq + Display>(name: &str, expected: Option<T>, found: T) -> Check {
    match expected {
        Some(expected) => judged(name, expected == found, expected, found),
        None => not_checked(name, found),
    }
}

/// As [`compared`], where any of `allowed` will do. None means no demand.
pub fn among<T: PartialEq + Display>(name: &str, allowed: &[T], found: T) -> Check {
    if allowed.is_empty() {
        return not_checked(name, found);
    }
    judged(name, allowed.contains(&found), alternatives(allowed), found)
}

pub fn alternatives<T: Display>(values: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(values.into_iter().map(|it| it.to_string())).join(" or ")
}
