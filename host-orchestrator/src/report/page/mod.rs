//! A report as one HTML page that loads nothing and runs no script.
//!
//! Names come from images and are not trusted. `maud` escapes all that is spliced in; only the style
//! sheet is exempt.

mod open;
mod stores;
mod timeline;

use std::time::{Duration, SystemTime};

use cfx_formats::cost::{Reading, Unit};
use cfx_formats::report::{Report, Verdict};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::summary;

const STYLE: &str = include_str!("style.css");

pub fn render(report: &Report) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (report.subject) ": " (summary::headline(report)) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                (verdict(report))
                main {
                    (section("Memory over time", timeline::before_and_after(&report.verification)))
                    (section("Protected stores", stores::by_module(&report.modules)))
                    (section("Left open", open::findings(report)))
                    (section("Cost", cost(report)))
                    (section("Since the last release", changes(report)))
                    (section("Evidence", evidence(report)))
                }
            }
        }
    };
    page.into_string()
}

fn section(title: &str, body: Markup) -> Markup {
    html! { section { h2 { (title) } (body) } }
}

fn verdict(report: &Report) -> Markup {
    let Report { verification, leakage, .. } = report;
    let headline = summary::headline(report);
    let tone = match verification.verdict {
        Verdict::Protected if summary::is_unreserved(report) => "good",
        Verdict::Protected | Verdict::NoSecret | Verdict::Unobserved => "partly",
        Verdict::Leaks | Verdict::Reopened | Verdict::Differs => "bad",
    };
    let change = |before: String, after: Option<String>| {
        format!("{before} → {}", after.as_deref().unwrap_or("not measured"))
    };
    let blocks = verification.after.as_ref().map(|after| grouped(after.repeating_blocks));
    let bits = leakage.bits_after.map(|bits| bits.all.to_string());
    let figures = [
        (
            change(grouped(verification.before.repeating_blocks), blocks),
            "secret blocks that repeat",
        ),
        (grouped(report.secret_stores_protected), "secret stores protected"),
        (
            change(leakage.bits_before.all.to_string(), bits),
            "bits leaked at most on observed paths, cache and timing included",
        ),
        (grouped(report.open.len() as u64), "items left open"),
    ];
    html! {
        header {
            div.verdict.(tone) {
                h1 { (headline) }
                p { "Channels asked for: " (summary::channels(&report.masking)) }
                p { code { (report.subject) } " · " (date(report.created_at)) }
            }
            @if report.simulated {
                p.notice { b { "Simulated. " } "This was verified in an emulated guest, without SEV-SNP hardware." }
            }
            @if let Some(open) = summary::kernel_copies(verification) {
                p.notice { b { "Open: " } (open) }
            }
            @if !verification.output.different.is_empty() {
                p.notice { b { "Differs from the original: " } (verification.output.different.join(", ")) }
            }
            dl.figures { @for (value, label) in figures { div { dt { (label) } dd { (value) } } } }
        }
    }
}

fn cost(report: &Report) -> Markup {
    let sizes =
        report.modules.iter().map(|it| (it.original_bytes as f64, it.hardened_bytes as f64));
    let (original, hardened) = sizes.fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    let size = Reading {
        what: "size of the hardened modules".into(),
        unit: Unit::Bytes,
        original,
        hardened,
    };
    html! {
        table {
            tr { th { "Measured" } th.number { "Original" } th.number { "Hardened" } th.number { "Ratio" } }
            @for Reading { what, unit, original, hardened } in report.verification.cost.iter().chain([&size]) {
                tr {
                    td { (what) }
                    td.number { (unit.show(*original)) }
                    td.number { (unit.show(*hardened)) }
                    td.number { @if *original > 0.0 { (format!("{:.2}×", hardened / original)) } }
                }
            }
        }
        p.note {
            "From one run of each, without the analyzer. "
            @if report.simulated {
                "Times under the emulator say little about hardware."
            } @else if report.images.is_none() {
                code { "cfxctl bench" } " repeats the runs and gives their spread."
            }
        }
    }
}

fn changes(report: &Report) -> Markup {
    let Some(changes) = &report.changes else {
        return html! { p { "There was no earlier one to compare with." } };
    };
    html! {
        @if changes.differences.is_empty() {
            p { "The verdict, modules, masked stores and open items are those of " (date(changes.since)) "." }
        } @else {
            p { "Compared with that of " (date(changes.since)) ":" }
            (list(Vec::from_iter(changes.differences.iter().map(String::as_str))))
        }
    }
}

fn evidence(report: &Report) -> Markup {
    let place = match (report.simulated, &report.images) {
        (true, _) => "simulated: an emulated guest, without SEV-SNP hardware",
        (false, Some(_)) => "an SEV-SNP guest",
        (false, None) => "a process on the machine that hardened it, in no guest",
    };
    let output = &report.verification.output;
    let mut rows = vec![
        ("Verified in", place.to_owned()),
        ("Masking", summary::masks(&report.masking)),
        ("Same as the original", output.same.join(", ")),
        ("Not comparable", output.not_comparable.join(", ")),
        ("Different", output.different.join(", ")),
    ];
    if let Some(images) = &report.images {
        rows.push(("Original image", format!("{} ({})", images.name, images.original_id)));
        rows.push(("Hardened image", images.hardened_id.clone()));
    }
    rows.push(("Made by", format!("cfx {}", report.cfx_version)));
    rows.retain(|(_, value)| !value.is_empty());
    html! {
        table { @for (label, value) in rows { tr { th scope="row" { (label) } td { (value) } } } }
        p.note { "Repeats are what the analyzer saw in plaintext memory: equal plaintext at one address is equal ciphertext." }
    }
}

/// Long lists fold, so that the next heading stays in reach.
fn list(lines: Vec<&str>) -> Markup {
    const UNFOLDED: usize = 8;
    let (first, rest) = lines.split_at(lines.len().min(UNFOLDED));
    html! {
        ul { @for line in first { li { (with_code(line)) } } }
        @if !rest.is_empty() {
            details { summary { (rest.len()) " more" } ul { @for line in rest { li { (with_code(line)) } } } }
        }
    }
}

/// Messages put commands between backticks.
fn with_code(line: &str) -> Markup {
    html! {
        @for (piece, is_code) in line.split('`').zip([false, true].into_iter().cycle()) {
            @if is_code { code { (piece) } } @else { (piece) }
        }
    }
}

fn date(seconds: u64) -> String {
    /// The end of the year 9999, past which `humantime` cannot write.
    const LATEST: u64 = 253_402_300_799;
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(LATEST));
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC")
}

fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}
