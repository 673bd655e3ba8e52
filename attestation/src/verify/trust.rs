//! Checks that the report's bytes come from a key which the root vouches for today.

use std::time::SystemTime;

use cfx_formats::attestation::Check;

use super::checks::{concluded, judged, not_checked};
use super::{Evidence, Policy};
use crate::authority::Authority;
use crate::product::KeyKind;
use crate::report::{ECDSA_P384_SHA384, VERSIONS};
use crate::x509::{Certificate, Signed, timestamp};

pub fn checks(evidence: &Evidence, policy: &Policy, now: SystemTime) -> [Check; 7] {
    let Evidence { report, key, chain, .. } = evidence;
    let authority = Authority::of(key, policy.development_root.as_ref());
    let authority = authority.as_ref();
    let signer = authority.and_then(|authority| authority.signer_of(key, chain));
    let version = report.version();
    let versions = format!("{} to {}", VERSIONS.start(), VERSIONS.end());
    [
        judged("version", VERSIONS.contains(&version), versions, version),
        origin(key, signer.is_some(), policy),
        key_kind(evidence),
        signature(evidence),
        linked(key, signer, authority),
        dates(&[Some(key), signer, authority.map(Authority::root)], now),
        revocation(evidence, authority.zip(signer), policy.require_crl, now),
    ]
}

/// The label alone proves nothing. The chain does, to the root that the label selects.
fn origin(key: &Certificate, is_linked: bool, policy: &Policy) -> Check {
    if !key.is_simulated() && !is_linked {
        return not_checked("origin", "unknown without a chain");
    }
    let is_allowed = policy.development_root.is_some();
    let expected = if is_allowed { "hardware or simulated" } else { "hardware" };
    let found = if key.is_simulated() { "simulated" } else { "hardware" };
    judged("origin", is_allowed || !key.is_simulated(), expected, found)
}

fn key_kind(evidence: &Evidence) -> Check {
    let (used, given) = (evidence.report.key_kind(), evidence.key.key_kind());
    let expected = used.map_or("a report signed with a VCEK or VLEK".into(), |it| it.to_string());
    let found = match (used, given) {
        (None, _) => "an unsigned report, or an unknown kind of key".into(),
        (_, None) => format!("{}, which is no VCEK or VLEK", evidence.key.name()),
        (_, Some(given)) => given.to_string(),
    };
    judged("signing-key", used.is_some() && used == given, expected, found)
}

fn signature(evidence: &Evidence) -> Check {
    let found = match evidence.report.signature_algorithm() {
        ECDSA_P384_SHA384 if evidence.key.signed(&evidence.report) => Ok("valid".into()),
        ECDSA_P384_SHA384 => {
            Err("invalid: the report was changed, or another key signed it".into())
        }
        other => Err(format!("unknown algorithm {other}")),
    };
    concluded("signature", "ECDSA P-384 with SHA-384, by the certificate's key", found)
}

fn linked(key: &Certificate, signer: Option<&Certificate>, authority: Option<&Authority>) -> Check {
    let root = authority.map_or("one of AMD's roots".into(), Authority::describe);
    let (name, issuer) = (key.name(), key.issuer_name());
    let found = match (signer, key.key_kind()) {
        (Some(signer), _) => Ok(format!("{name}, signed by {}, signed by {root}", signer.name())),
        (None, None) => Err(format!("{name} is no VCEK or VLEK")),
        (None, Some(kind)) => {
            let is_built_in = kind == KeyKind::Vcek && !key.is_simulated();
            let hint = if is_built_in { "" } else { "; that signer is not built in" };
            let signer = kind.signer();
            Err(format!("no {signer} at hand links {name} to it (its issuer is {issuer}{hint})"))
        }
    };
    concluded("chain", format!("a chain to {root}"), found)
}

/// `chain` starts with the VCEK or VLEK, and has gaps where it is broken.
fn dates(chain: &[Option<&Certificate>], now: SystemTime) -> Check {
    let chain = || chain.iter().flatten();
    let lapse = |it: &&Certificate| Some(format!("{} {}", it.name(), it.validity().lapse(now)?));
    let lapses: Vec<_> = chain().filter_map(lapse).collect();
    let found = match chain().map(|it| it.validity().until).min() {
        Some(until) if lapses.is_empty() => Ok(format!("valid until {}", timestamp(until))),
        _ => Err(lapses.join("; ")),
    };
    concluded("dates", format!("certificates valid at {}", timestamp(now)), found)
}

/// The root's list covers its signers. Every VCEK has serial number 0: AMD retires those by raising
/// the TCB, which is what a floor is for.
fn revocation(
    evidence: &Evidence,
    chain: Option<(&Authority, &Certificate)>,
    is_required: bool,
    now: SystemTime,
) -> Check {
    const NAME: &str = "revocation";
    const EXPECTED: &str = "a current list from the root that does not name the signer";
    let unknown = |why: String| match is_required {
        true => judged(NAME, false, EXPECTED, why),
        false => not_checked(NAME, why),
    };
    let Some(crl) = &evidence.crl else {
        return unknown("no revocation list was available".into());
    };
    let Some((authority, signer)) = chain else {
        return unknown("without a chain there is no signer to look up".into());
    };
    let found = if !crl.is_signed_by(authority.root()) {
        let (issuer, root) = (crl.issuer_name(), authority.describe());
        Err(format!("a list in the name of {issuer} that {root} did not sign"))
    } else if crl.revokes(signer) {
        // Revocation is final, so even an old list proves it.
        Err(format!("{} is revoked", signer.name()))
    } else if let Some(lapse) = crl.validity().lapse(now) {
        return unknown(format!("the revocation list {lapse}"));
    } else {
        Ok(format!("{} is not on the list valid {}", signer.name(), crl.validity()))
    };
    concluded(NAME, EXPECTED, found)
}
