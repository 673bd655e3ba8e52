//! Turns what the runs showed into a verdict and a list of what is left open.

use std::time::SystemTime;

use cfx_analyzer::Observation;
use cfx_formats::finding::Finding;
use cfx_formats::leakage::Leakage;
use cfx_formats::report::{Comparison, OpenItem, OpenKind, Report, Verdict, Verification};
use cfx_formats::settings::Masking;

use super::fates;
use crate::leaks;
use crate::pipeline::rewrite::store::Store;
use crate::pipeline::stage::Baseline;
use crate::terminal::counted;

const SEVERAL_PROGRAMS: &str = "several programs ran: a secret that one passes to another through a \
    network socket is not followed, unless that is named as a secret too";

/// `after` is the hardened program's run, if it reached its end.
pub fn verification(
    baseline: &Baseline,
    after: Option<&Observation>,
    output: Comparison,
) -> Verification {
    let (before, unnamed_secrets) = (&baseline.observation, baseline.unnamed_secrets());
    let stored_secrets = before.repeats.secret_stores > 0;
    // A program may branch on a secret, or look it up, without ever storing one.
    let has_closed_any = |after: &Observation| {
        !crate::pipeline::rounds::sparing::keys(&before.profile)
            .is_subset(&crate::pipeline::rounds::sparing::keys(&after.profile))
    };
    let verdict = match after {
        _ if !output.different.is_empty() => Verdict::Differs,
        None => Verdict::Unobserved,
        Some(after) if after.repeats.leaks() => Verdict::Leaks,
        Some(after) if !after.unfollowed.is_empty() => Verdict::Unobserved,
        Some(_) if !unnamed_secrets.is_empty() => Verdict::NoSecret,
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
        unnamed_secrets,
        cost: Vec::new(),
        reopened,
        still_open,
    }
}

pub fn warnings(before: &Observation, after: Option<&Observation>) -> Vec<String> {
    let mut warnings: Vec<_> = [before]
        .into_iter()
        .chain(after)
        .flat_map(|run| [&run.warnings, &run.unfollowed])
        .flatten()
        .cloned()
        .collect();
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
    let mut open = [store.open, dependences, seen_open(&verification), limits()].concat();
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
        for site in &after.sites {
            let place = format!("{}+{:#x}", site.module.display(), site.address);
            for (kind, count, deed) in [
                (OpenKind::UnmaskedStore, site.unmasked_stores, "stored without a fresh mask"),
                (OpenKind::Repeat, site.repeating_stores, "repeated a block"),
            ] {
                let times = counted(count, "time");
                open.extend((count > 0).then(|| kind.item(format!("{place} {deed} {times}"))));
            }
        }
        let copies = after.runtime_copies;
        let stores = format!(
            "{} ({} repeating)",
            counted(copies.secret_stores, "store"),
            copies.repeating_stores
        );
        for (count, who, place) in [
            (copies.secret_stores, stores, "copies that the kernel reads"),
            (after.secret_buffers, counted(after.secret_buffers, "system call"), "buffers"),
            (after.secret_frames, counted(after.secret_frames, "signal"), "signal frames"),
        ] {
            let detail = format!("{who} put secrets in unmasked {place}");
            open.extend((count > 0).then(|| OpenKind::Boundary.item(detail)));
        }
    }
    open.extend(verification.unnamed_secrets.iter().map(|secret| {
        OpenKind::ExposedSecret.item(format!(
            "the {secret} looks like a secret; name it as one, or keep it from the command"
        ))
    }));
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

/// What is left open in every program.
fn limits() -> Vec<OpenItem> {
    let details = [
        "never masked: system-call buffers, signal frames and shared file mappings",
        "saved registers: only cfx's guest kernel protects them, and it leaves the flags, the stack \
         pointer and x87 and MMX registers open",
    ];
    details.map(|detail| OpenKind::Boundary.item(detail)).into()
}
