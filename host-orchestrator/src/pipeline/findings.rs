//! Turns what the runs showed into a verdict and a list of what is left open.

use std::fs;
use std::path::Path;

use cfx_analyzer::Observation;
use cfx_formats::repeats::{RepeatSite, Repeats};
use cfx_formats::report::{
    Comparison, ModuleReport, OpenItem, OpenKind, Report, Verdict, Verification,
};
use cfx_formats::settings::{Level, Masking};

use super::store::Store;

const SEVERAL_PROGRAMS: &str = "several programs ran: a secret that one passes to another through a \
    named file or a network socket is not followed, unless that is named as a secret too";

/// Moves the sites of a hardened run to the original modules and offsets.
///
/// The hardened files are in `folder`, which the program saw as `seen_as`.
pub fn attribute(repeats: &mut Repeats, modules: &[ModuleReport], folder: &Path, seen_as: &Path) {
    for module in modules {
        let path = seen_as.join(&module.file);
        let mut sites = repeats.sites.iter_mut().filter(|site| site.module == path).peekable();
        let Some(Ok(elf)) = sites.peek().map(|_| fs::read(folder.join(&module.file))) else {
            continue;
        };
        for site in sites {
            if let Some(address) = cfx_rewriter::original_address(&elf, site.address) {
                (site.module, site.address) = (module.path.clone(), address);
            }
        }
    }
    // What is left in the folder is a launcher, and the folder may be a draft that is about to move.
    for site in &mut repeats.sites {
        if let Ok(launcher) = site.module.strip_prefix(seen_as) {
            site.module = launcher.into();
        }
    }
    // One original instruction becomes several stores.
    repeats.sites = RepeatSite::ranked(std::mem::take(&mut repeats.sites));
}

/// `after` is the hardened program's run, if it reached its end.
pub fn verification(
    before: &Observation,
    after: Option<&Observation>,
    output: Comparison,
) -> Verification {
    let stored_secrets = before.repeats.secret_stores > 0;
    let verdict = match after {
        _ if !output.different.is_empty() => Verdict::Differs,
        None => Verdict::Unobserved,
        Some(after) if after.repeats.exceeds_chance() => Verdict::Leaks,
        Some(after) if !stored_secrets || after.repeats.secret_stores == 0 => Verdict::NoSecret,
        Some(_) => Verdict::Protected,
    };
    let mut warnings: Vec<_> =
        [before].into_iter().chain(after).flat_map(|run| run.warnings.clone()).collect();
    if before.profile.modules.iter().filter(|module| module.program).count() > 1 {
        warnings.push(SEVERAL_PROGRAMS.into());
    }
    warnings.sort();
    warnings.dedup();
    let (before, after) = (before.repeats.clone(), after.map(|after| after.repeats.clone()));
    Verification { verdict, output, before, after, warnings }
}

pub fn report(
    subject: String,
    simulated: bool,
    masking: Masking,
    store: Store,
    verification: Verification,
) -> Report {
    let mut open = [store.open, seen_open(&verification), limits(&masking)].concat();
    open.sort_by_key(|item| item.kind);
    let modules = store.modules;
    let secret_stores_protected = modules.iter().map(|module| module.secret_stores).sum();
    Report { subject, simulated, masking, verification, secret_stores_protected, open, modules }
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

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
