//! Turns what the runs showed into a verdict and a list of what is left open.

use std::time::SystemTime;

use cfx_analyzer::Observation;
use cfx_formats::finding::Finding;
use cfx_formats::leakage::Leakage;
use cfx_formats::report::{Comparison, OpenItem, OpenKind, Report, Verdict, Verification};
use cfx_formats::settings::{Level, Masking};

use super::fates;
use crate::leaks;
use crate::pipeline::rewrite::store::Store;
use crate::terminal::counted;

const SEVERAL_PROGRAMS: &str = "several programs ran: a secret that one passes to another through a \
    named file or a network socket is not followed, unless that is named as a secret too";

/// `after` is the hardened program's run, if it reached its end.
pub fn verification(
    before: &Observation,
    after: Option<&Observation>,
    output: Comparison,
) -> Verification {
    let stored_secrets = before.repeats.secret_stores > 0;
    // A program may branch on a secret, or look it up, without ever storing one.
    let has_closed_any = |after: &Observation| {
        !crate::pipeline::rounds::sparing::keys(&before.profile)
            .is_subset(&crate::pipeline::rounds::sparing::keys(&after.profile))
    };
    let verdict = match after {
        _ if !output.different.is_empty() => Verdict::Differs,
        None => Verdict::Unobserved,
        Some(after) if after.repeats.exceeds_chance() => Verdict::Leaks,
        Some(after) if stored_secrets && after.repeats.secret_stores == 0 => Verdict::NoSecret,
        Some(after) if !stored_secrets && !has_closed_any(after) => Verdict::NoSecret,
        Some(_) => Verdict::Protected,
    };
    let (warnings, reopened, still_open) = (warnings(before, after), Vec::new(), Vec::new());
    let (before, after) = (before.repeats.clone(), after.map(|after| after.repeats.clone()));
    Verification {
        verdict,
        output,
        before,
        after,
        warnings,
        cost: Vec::new(),
        reopened,
        still_open,
    }
}

pub fn warnings(before: &Observation, after: Option<&Observation>) -> Vec<String> {
    let mut warnings: Vec<_> =
        [before].into_iter().chain(after).flat_map(|run| run.warnings.clone()).collect();
    if before.profile.modules.iter().filter(|module| module.program).count() > 1 {
        warnings.push(SEVERAL_PROGRAMS.into());
    }
    warnings.sort();
    warnings.dedup();
    warnings
}

/// As for a program on this machine, with no earlier report.
pub fn report(
    subject: String,
    masking: Masking,
    store: Store,
    verification: Verification,
    leakage: Leakage,
) -> Report {
    let dependences = fates::open_items(&leakage, masking.channels);
    let mut open = [store.open, dependences, seen_open(&verification), limits(&masking)].concat();
    open.sort_by_key(|item| item.kind);
    let modules = store.modules;
    let secret_stores_protected = modules.iter().map(|module| module.secret_stores).sum();
    Report {
        subject,
        simulated: false,
        created_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        cfx_version: env!("CARGO_PKG_VERSION").into(),
        images: None,
        masking,
        verification,
        secret_stores_protected,
        open,
        modules,
        leakage,
        changes: None,
    }
}

/// What one verification showed to be open.
pub fn seen_open(verification: &Verification) -> Vec<OpenItem> {
    let mut open = Vec::new();
    if let Some(after) = &verification.after {
        open.extend(after.sites.iter().map(|site| {
            let remark = if site.exceeds_chance() { "" } else { " (within chance)" };
            let (module, address) = (site.module.display(), site.address);
            let times = counted(site.repeating_stores, "time");
            OpenKind::Repeat.item(format!("{module}+{address:#x} repeated a block {times}{remark}"))
        }));
        let boundaries = [
            ("the unmasked copies that the kernel reads or fills", after.runtime_copies),
            ("atomic words, which get no fresh mask", after.atomic_words),
        ];
        for (place, seen) in boundaries.iter().filter(|(_, seen)| seen.secret_stores > 0) {
            let (stores, repeating) = (counted(seen.secret_stores, "store"), seen.repeating_stores);
            let detail = format!("{stores} ({repeating} repeating) put secrets in {place}");
            open.push(OpenKind::Boundary.item(detail));
        }
    }
    for (findings, remark) in [
        (&verification.reopened, ", although the report calls that closed"),
        (&verification.still_open, ""),
    ] {
        open.extend(findings.iter().map(|Finding { kind, at, count, .. }| {
            let function = at.symbol.as_ref().map(|it| format!(" in {it}")).unwrap_or_default();
            let (module, address, noun) = (at.module.display(), at.address, leaks::noun(*kind));
            let times = counted(*count, "time");
            let detail = format!("{module}+{address:#x}{function}: a {noun}, {times}{remark}");
            OpenKind::Dependence.item(detail)
        }));
    }
    open.extend(verification.warnings.iter().map(|text| OpenKind::AnalyzerWarning.item(text)));
    open.extend(verification.output.not_comparable.iter().map(|output| {
        OpenKind::UncomparedOutput.item(format!("{output} differs between runs of the original"))
    }));
    open.sort_by_key(|item| item.kind);
    open
}

/// What these settings leave open in every program.
fn limits(masking: &Masking) -> Vec<OpenItem> {
    let mut open = vec![OpenKind::Boundary.item(
        "never masked: system-call buffers, signal frames, atomic words and shared file mappings",
    )];
    open.push(OpenKind::Boundary.item(
        "saved registers: only cfx's guest kernel protects them, and it leaves the flags, the stack \
         pointer and x87 and MMX registers open",
    ));
    open.push(OpenKind::UnprofiledPaths.item(if masking.mask_everything {
        "if the program starts a thread or shares writable memory, paths that the analysis did not \
         see may leak from then on"
    } else {
        "paths that the analysis did not see run correctly but may leak; `cfxctl drift` lists \
         those that have run; analyse them too, or use --mask-everything"
    }));
    let level = match masking.level {
        Level::Fast => "level fast: a 1- or 2-byte store gets a mask so narrow that blocks repeat",
        Level::Enhanced => {
            "level enhanced: 32-bit masks repeat by chance in busy blocks; \
             against a host that can move guest pages, use --level max"
        }
        Level::Max => return open,
    };
    open.push(OpenKind::Level.item(level));
    open
}
