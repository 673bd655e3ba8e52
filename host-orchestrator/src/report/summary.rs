//! A report in a few lines, for a person.

use cfx_formats::finding::FindingKind;
use cfx_formats::leakage::Leakage;
use cfx_formats::repeats::Repeats;
use cfx_formats::report::{Comparison, OpenItem, Report, Verdict, Verification};
use cfx_formats::settings::{Channel, Masking, Optimize};

use crate::leaks;
use crate::pipeline::verdict::findings::seen_open;
use crate::terminal::{counted, simulation_label};

/// The summary shows this many open items of one kind. The JSON has them all.
const MOST_OF_A_KIND: usize = 5;

/// The verdict without any reservation.
const PROTECTED: &str = "protected";

pub fn of_report(report: &Report) -> String {
    let Report { subject, modules, verification, .. } = report;
    let simulated = simulation_label(report.simulated);
    let profiled = modules.iter().filter(|module| module.profiled).count();
    let protected = report.secret_stores_protected;
    [
        format!("{subject}: {}{simulated}\n", headline(report)),
        beyond_verdict(verification),
        masking(&report.masking),
        row("modules", &format!("{} hardened, {profiled} of them seen to run", modules.len())),
        row("secret stores protected", &protected.to_string()),
        measurements(verification),
        dependences(&report.leakage),
        left_open(&report.open),
        report.changes.as_ref().map_or(String::new(), |it| changed(&it.differences)),
    ]
    .concat()
}

pub fn headline(report: &Report) -> String {
    verdict(&report.verification).to_owned() + &reservation(report)
}

pub fn is_unreserved(report: &Report) -> bool {
    headline(report) == PROTECTED
}

/// The verdict covers the program's own stores, and must not be taken for the kernel's.
pub fn kernel_copies(verification: &Verification) -> Option<String> {
    let after = verification.after.as_ref()?;
    let has_buffers = after.secret_buffers > 0 || after.runtime_copies.secret_stores > 0;
    let places = [(has_buffers, "system-call buffers"), (after.secret_frames > 0, "signal frames")];
    let places = Vec::from_iter(places.iter().filter(|it| it.0).map(|it| it.1)).join(" and ");
    (!places.is_empty()).then(|| format!("secrets passed unmasked through {places}"))
}

/// The verdict is that of the ciphertext channel, and must not be taken for the others'.
fn reservation(Report { masking, leakage, verification, .. }: &Report) -> String {
    let is_open =
        |it: &Channel| masking.channels.contains(*it) && !leakage.closed_channels.contains(it);
    let open = Vec::from_iter([Channel::Cache, Channel::Timing].into_iter().filter(is_open));
    match (verification.verdict, &open[..]) {
        (Verdict::Protected, [only]) => format!("; the {only} channel is NOT CLOSED"),
        (Verdict::Protected, [_, _]) => "; the cache and timing channels are NOT CLOSED".into(),
        _ => String::new(),
    }
}

fn dependences(leakage: &Leakage) -> String {
    let mut text = String::new();
    for kind in [FindingKind::Branch, FindingKind::Address, FindingKind::Latency] {
        let fates = || leakage.findings.iter().filter(|fate| fate.finding.kind == kind);
        let before = fates().filter(|fate| fate.count_before > 0).count();
        let closed = fates().filter(|fate| fate.is_closed).count();
        let (later, open) = (fates().count() - before, fates().count() - closed);
        let later = if later > 0 { format!(" and {later} found later") } else { String::new() };
        if closed + open > 0 {
            let value = format!("{before} before{later}; {closed} closed, {open} open");
            text += &row(leaks::plural(kind), &value);
        }
    }
    if text.is_empty() {
        text += &row("secret dependences", "no branch, address or latency");
    }
    if leakage.public_findings > 0 {
        text += &row("marked public", &counted(leakage.public_findings, "finding"));
    }
    let after = leakage.bits_after.map_or("not measured".into(), |bits| bits.all.to_string());
    let bits = format!(
        "{} before, {after} after, cache and timing included, on the observed paths only",
        leakage.bits_before.all
    );
    text + &row("bits leaked, at most", &bits)
}

pub fn masking(masking: &Masking) -> String {
    row("masking", &masks(masking)) + &row("channels asked for", &channels(masking))
}

pub fn channels(masking: &Masking) -> String {
    Vec::from_iter(Vec::<Channel>::from(masking.channels).iter().map(Channel::to_string)).join(", ")
}

pub fn masks(masking: &Masking) -> String {
    let everything = if masking.mask_everything { ", every store masked" } else { "" };
    let optimized = match masking.optimize {
        Optimize::None => ", not optimized",
        Optimize::Profiled => "",
        Optimize::All => ", all code optimized",
    };
    format!("level {}, {} masks{everything}{optimized}", masking.level, masking.masks)
}

pub fn of_verification(subject: &str, verification: &Verification) -> String {
    let open = match verification.still_open.len() {
        0 => String::new(),
        count => format!("; {} of other channels NOT CLOSED", counted(count as u64, "finding")),
    };
    let heading = format!("{subject}: {}{open}\n", verdict(verification));
    [
        heading,
        beyond_verdict(verification),
        measurements(verification),
        left_open(&seen_open(verification)),
    ]
    .concat()
}

fn beyond_verdict(verification: &Verification) -> String {
    kernel_copies(verification).map_or(String::new(), |open| row("STILL OPEN", &open))
}

pub fn verdict(verification: &Verification) -> &'static str {
    match verification.verdict {
        Verdict::Protected if verification.output.not_comparable.is_empty() => PROTECTED,
        Verdict::Protected => "protected, but its output is not comparable",
        Verdict::Leaks if verification.after.as_ref().is_some_and(|it| it.unmasked_stores > 0) => {
            "NOT PROTECTED: secrets were stored without a fresh mask"
        }
        Verdict::Leaks => "NOT PROTECTED: secret blocks still repeat",
        Verdict::Reopened => {
            "NOT PROTECTED: what the report calls closed depends on a secret again"
        }
        Verdict::Differs => "FAILED: the hardened program does not behave like the original",
        Verdict::Unobserved if verification.after.is_some() => {
            "NOT VERIFIED: the analyzer could not follow every process"
        }
        Verdict::Unobserved => "NOT VERIFIED: the hardened program fails under the analyzer",
        Verdict::NoSecret if !verification.unnamed_secrets.is_empty() => {
            "NOT VERIFIED: the run read what looks like a secret, and none was named"
        }
        Verdict::NoSecret => "NOT VERIFIED: the run stored no secret, so it proves nothing",
    }
}

fn measurements(verification: &Verification) -> String {
    let Verification { before, after, output, .. } = verification;
    let stores = |repeats: &Repeats| {
        format!(
            "{} of {}",
            repeats.repeating_stores,
            counted(repeats.secret_stores, "secret store")
        )
    };
    let text = match after {
        Some(after) => {
            let blocks = (before.repeating_blocks, after.repeating_blocks);
            row("repeating secret blocks", &format!("{} before, {} after", blocks.0, blocks.1))
                + &row("repeating stores before", &stores(before))
                + &row("repeating stores after", &stores(after))
                + &row("without a fresh mask", &counted(after.unmasked_stores, "store"))
        }
        None => {
            let blocks = before.repeating_blocks;
            row("repeating secret blocks", &format!("{blocks} before, not measured after"))
        }
    };
    text + &outputs(output)
}

pub fn outputs(Comparison { same, different, not_comparable }: &Comparison) -> String {
    let lists = [("same", same), ("not comparable", not_comparable), ("DIFFERENT", different)];
    let filled = lists.iter().filter(|(_, outputs)| !outputs.is_empty());
    filled.map(|(label, outputs)| row(label, &outputs.join(", "))).collect()
}

fn left_open(items: &[OpenItem]) -> String {
    let mut text = String::from(if items.is_empty() { "" } else { "Left open:\n" });
    for kind in items.chunk_by(|one, next| one.kind == next.kind) {
        text += &bullets(kind.iter().map(|item| &item.detail));
    }
    text
}

fn changed(differences: &[String]) -> String {
    let heading = if differences.is_empty() { "" } else { "Changed since the last time:\n" };
    heading.to_owned() + &bullets(differences.iter())
}

fn bullets<'a>(mut lines: impl Iterator<Item = &'a String>) -> String {
    let shown: String =
        lines.by_ref().take(MOST_OF_A_KIND).map(|line| format!("  - {line}\n")).collect();
    match lines.count() {
        0 => shown,
        more => format!("{shown}    and {more} more like these\n"),
    }
}

pub fn row(label: &str, value: &str) -> String {
    format!("  {label:<25}{value}\n")
}
