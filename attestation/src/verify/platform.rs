//! Checks that the report and the certificate describe the same chip, and that it is patched.

use cfx_formats::attestation::Check;

use super::checks::{compared, judged, not_checked};
use super::{Evidence, Policy};
use crate::product::{KeyKind, Product};
use crate::tcb::Tcb;

pub fn checks(evidence: &Evidence, policy: &Policy) -> Vec<Check> {
    let Evidence { report, key, .. } = evidence;
    let Some(product) = key.product() else {
        let [first, rest @ ..] = ["product", "tcb", "tcb-floor", "launch-tcb-floor", "chip-id"];
        let reason = "the certificate names no known product";
        let failed = judged(first, false, "Milan, Genoa or Turin", reason);
        return [failed].into_iter().chain(rest.map(|name| not_checked(name, reason))).collect();
    };
    let floor = |name, bytes| {
        let tcb = Tcb::decode(bytes, product);
        match &policy.minimum_tcb {
            Some(floor) => judged(name, tcb.reaches(floor), format!("at least {floor}"), tcb),
            None => not_checked(name, tcb),
        }
    };
    vec![
        same_product(evidence, product),
        compared("tcb", Some(key.tcb(product)), Tcb::decode(report.reported_tcb(), product)),
        floor("tcb-floor", report.reported_tcb()),
        // An update of the firmware does not undo what its predecessor allowed.
        floor("launch-tcb-floor", report.launch_tcb()),
        chip_id(evidence, policy, product),
    ]
}

fn same_product(evidence: &Evidence, product: Product) -> Check {
    let Some(cpuid) = evidence.report.cpuid() else {
        let found = format!("{product} by the certificate; this version of report does not say");
        return not_checked("product", found);
    };
    let reported = Product::of_cpuid(cpuid);
    let name = reported.map_or("unknown".into(), |it| it.to_string());
    let found = format!("{name} (family {:#x}, model {:#x})", cpuid.family, cpuid.model);
    judged("product", reported == Some(product), product, found)
}

/// The certificate, the report and the policy each may name a chip, and all that do must agree.
fn chip_id(evidence: &Evidence, policy: &Policy, product: Product) -> Check {
    const NAME: &str = "chip-id";
    let show = |id: [u8; 64]| {
        let (used, padding) = id.split_at(product.chip_id_bytes());
        hex::encode(if padding.iter().all(|byte| *byte == 0) { used } else { &id })
    };
    let (key, reported) = (&evidence.key, evidence.report.chip_id().map(show));
    let certified = key.chip_id().map(show);
    if key.key_kind() == Some(KeyKind::Vcek) && certified.is_none() {
        return judged(NAME, false, "a chip id in the VCEK", "a malformed one");
    }
    match (policy.chip_id.map(show), certified, reported) {
        (_, Some(certified), Some(reported)) if certified != reported => {
            compared(NAME, Some(certified), reported)
        }
        // A VCEK's signature proves its chip even where the report masks the id.
        (Some(wanted), Some(found), _) | (Some(wanted), None, Some(found)) => {
            compared(NAME, Some(wanted), found)
        }
        (Some(wanted), None, None) => judged(NAME, false, wanted, "masked by the host"),
        (None, Some(certified), Some(reported)) => compared(NAME, Some(certified), reported),
        (None, Some(certified), None) => {
            not_checked(NAME, format!("masked by the host; the VCEK is for {certified}"))
        }
        (None, None, reported) => {
            let reported = reported.unwrap_or("masked by the host".into());
            let provider = key.provider().map(|it| format!(", only the provider {it}"));
            let provider = provider.unwrap_or_default();
            not_checked(NAME, format!("{reported}; the certificate names no chip{provider}"))
        }
    }
}
