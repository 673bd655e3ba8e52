//! How figures are written.

use cfx_formats::cost::{Paired, Spread, Unit};

pub const FAILED: &str = "**failed**";
pub const NOT_RUN: &str = "–";
pub const LEAK_MARK: &str = " †";

pub fn table(headings: &[impl AsRef<str>], rows: &[Vec<String>]) -> String {
    let headings = Vec::from_iter(headings.iter().map(|heading| heading.as_ref().to_owned()));
    let line = |cells: &Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rule = format!("|{}\n", "---|".repeat(headings.len()));
    [line(&headings), rule].into_iter().chain(rows.iter().map(line)).collect()
}

pub fn ratio(Spread { median, least, most }: &Spread) -> String {
    let decimals = if *median < 10.0 { 2 } else { 0 };
    format!("{median:.decimals$} ({least:.decimals$}–{most:.decimals$})")
}

pub fn time(seconds: f64) -> String {
    match seconds {
        ..1e-6 => format!("{:.0} ns", seconds * 1e9),
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

pub fn bytes(count: f64) -> String {
    Unit::Bytes.show(count)
}

/// The label, the original's figure, the other's, and their ratio.
pub fn paired(label: &str, figures: Option<&Paired>, show: fn(f64) -> String) -> Vec<String> {
    let cells = match figures {
        Some(Paired { original, hardened, ratio: Some(spread) }) => {
            [show(original.median), show(hardened.median), ratio(spread)]
        }
        _ => [NOT_RUN, NOT_RUN, FAILED].map(String::from),
    };
    [label.into()].into_iter().chain(cells).collect()
}
