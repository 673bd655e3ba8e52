//! Checks that the report and the certificate describe the same chip, and that it is patched.

use cfx_formats::attestation::Check;

use super::checks::{alternatives, among, compared, judged, not_checked};
use super::{Evidence, Policy};
use crate::bulletins;
use crate::product::{ChipId, KeyKind, Product};
use crate::report::{PLATFORM_SMT, Report};
use crate::tcb::{Part, Tcb};

pub const PATCHED_CHECK: &str = "patched";

const NAMES: [&str; 11] = [
    "product",
    "allowed-product",
    "tcb",
    "tcb-floor",
    "launch-tcb-floor",
    "committed-tcb-floor",
    PATCHED_CHECK,
    "chip-id",
    "alias-check",
    "mitigations",
    "smt",
];

pub fn checks(evidence: &Evidence, policy: &Policy) -> Vec<Check> {
    let Evidence { report, key, .. } = evidence;
    let Some(product) = key.product() else {
        let [first, rest @ ..] = NAMES;
        let reason = "the certificate names no known product";
        let failed = judged(first, false, "Milan, Genoa or Turin", reason);
        return [failed].into_iter().chain(rest.map(|name| not_checked(name, reason))).collect();
    };
    let floor = |name, bytes| tcb_floor(name, policy.minimum_tcb.as_ref(), bytes, product);
    let both_vectors = report.launch_mitigations() & report.current_mitigations();
    let has_smt = report.platform_info() & PLATFORM_SMT != 0;
    vec![
        same_product(evidence, product),
        among("allowed-product", &policy.products, product),
        compared("tcb", Some(key.tcb(product)), Tcb::decode(report.reported_tcb(), product)),
        floor("tcb-floor", report.reported_tcb()),
        // An update of the firmware does not undo what its predecessor allowed.
        floor("launch-tcb-floor", report.launch_tcb()),
        floor("committed-tcb-floor", report.committed_tcb()),
        patched(report, policy, product),
        chip_id(evidence, policy),
        alias_check("alias-check", policy.require_alias_check, report),
        mitigations("mitigations", policy.minimum_mitigations, both_vectors),
        not_checked("smt", if has_smt { "on" } else { "off" }),
    ]
}

pub fn tcb_floor(name: &str, floor: Option<&Tcb>, bytes: [u8; 8], product: Product) -> Check {
    let tcb = Tcb::decode(bytes, product);
    match floor {
        Some(floor) => judged(name, tcb.reaches(floor), format!("at least {floor}"), tcb),
        None => not_checked(name, tcb),
    }
}

/// The committed TCB is never below the reported one, so it needs no look.
fn patched(report: &Report, policy: &Policy, product: Product) -> Check {
    let named = policy.minimum_tcb.clone().unwrap_or_default();
    let floor = bulletins::fixed_levels(product, report.cpuid()).overridden_by(&named);
    let [reported, launched] =
        [report.reported_tcb(), report.launch_tcb()].map(|bytes| Tcb::decode(bytes, product));
    let found = reported.lowest(&launched);
    let (passed, expected) = match floor.has(Part::MICROCODE) {
        true => (found.reaches(&floor), format!("at least {floor}")),
        false => (
            false,
            format!("at least {floor}, and a floor of yours for this processor's microcode"),
        ),
    };
    match policy.require_patched {
        true => judged(PATCHED_CHECK, passed, expected, found),
        false if passed => not_checked(PATCHED_CHECK, "yes"),
        false => not_checked(PATCHED_CHECK, format!("no; that takes {expected}")),
    }
}

pub fn alias_check(name: &str, is_required: bool, report: &Report) -> Check {
    let found = if report.has_alias_check() { "complete" } else { "not complete" };
    compared(name, is_required.then_some("complete"), found)
}

pub fn mitigations(name: &str, least: u64, found: u64) -> Check {
    let shown = format!("{found:#x}");
    match least {
        0 => not_checked(name, shown),
        _ => judged(name, found & least == least, format!("every bit of {least:#x}"), shown),
    }
}

fn same_product(evidence: &Evidence, product: Product) -> Check {
    let Some(cpuid) = evidence.report.cpuid() else {
        let found = format!("{product} by the certificate; this version of report does not say");
        return not_checked("product", found);
    };
    let reported = Product::of_cpuid(cpuid);
    let name = reported.map_or("unknown".into(), |it| it.to_string());
    let found = format!("{name} ({cpuid})");
    judged("product", reported == Some(product), product, found)
}

/// The certificate, the report and the policy each may name a chip, and all that do must agree.
fn chip_id(evidence: &Evidence, policy: &Policy) -> Check {
    const NAME: &str = "chip-id";
    let (key, reported) = (&evidence.key, evidence.report.chip_id().map(ChipId));
    let certified = key.chip_id().map(ChipId);
    if key.key_kind() == Some(KeyKind::Vcek) && certified.is_none() {
        return judged(NAME, false, "a chip id in the VCEK", "a malformed one");
    }
    match (Some(&policy.chip_ids).filter(|ids| !ids.is_empty()), certified, reported) {
        (_, Some(certified), Some(reported)) if certified != reported => {
            compared(NAME, Some(certified), reported)
        }
        // A VCEK's signature proves its chip even where the report masks the id.
        (Some(wanted), Some(found), _) | (Some(wanted), None, Some(found)) => {
            among(NAME, wanted, found)
        }
        (Some(wanted), None, None) => {
            judged(NAME, false, alternatives(wanted), "masked by the host")
        }
        (None, Some(certified), Some(reported)) => compared(NAME, Some(certified), reported),
        (None, Some(certified), None) => {
            not_checked(NAME, format!("masked by the host; the VCEK is for {certified}"))
        }
        (None, None, reported) => {
            let reported = reported.map_or("masked by the host".into(), |id| id.to_string());
            let provider = key.provider().map(|it| format!(", only the provider {it}"));
            let provider = provider.unwrap_or_default();
            not_checked(NAME, format!("{reported}; the certificate names no chip{provider}"))
        }
    }
}
