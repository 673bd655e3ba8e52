//! A verdict for people.

use std::fmt::Write;

use cfx_formats::attestation::{Check, Outcome, Verdict};

/// The verdict on the first line, then each check.
pub fn describe(verdict: &Verdict) -> String {
    let mut text = match verdict.accepted {
        true => "Accepted".to_string(),
        false => format!("REFUSED: {}", verdict.failures().join(", ")),
    };
    if verdict.simulated {
        text += " [simulated: a development root, no SEV-SNP hardware]";
    }
    text += "\n";
    let width = verdict.checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    for Check { name, outcome, expected, found } in &verdict.checks {
        let mut row = |outcome: &str, name: &str, detail: &str| {
            let _ = writeln!(text, "  {outcome:11}  {name:width$}  {detail}");
        };
        match outcome {
            Outcome::Passed => row("ok", name, found),
            Outcome::NotChecked => row("not checked", name, found),
            Outcome::Failed => {
                row("FAILED", name, &format!("found:    {found}"));
                row("", "", &format!("expected: {}", expected.as_deref().unwrap_or_default()));
            }
        }
    }
    text
}
