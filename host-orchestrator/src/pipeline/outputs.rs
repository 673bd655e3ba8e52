//! Whether a hardened program gave what the original gave.

use cfx_formats::report::Comparison;

/// Enters one output, as each run gave it or failed to. What varies between the original's runs, such as a
/// randomized signature, proves nothing either way unless it is missing.
pub fn judge<T: PartialEq>(
    comparison: &mut Comparison,
    name: String,
    original: &[Option<T>],
    hardened: &[Option<T>],
) {
    let steady = original.first().filter(|first| original.iter().all(|it| it == *first));
    let is_missing = hardened.contains(&None) && !original.contains(&None);
    let list = match steady {
        Some(expected) if hardened.iter().all(|it| it == expected) => &mut comparison.same,
        None if original.is_empty() || !is_missing => &mut comparison.not_comparable,
        _ => &mut comparison.different,
    };
    list.push(name);
}
