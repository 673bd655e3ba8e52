//! Roots, signers, dates and revocation.

use std::time::Duration;

use cfx_attestation::authority::Authority;
use cfx_attestation::product::{KeyKind, Product};
use cfx_attestation::simulated::{Chip, DevelopmentRoot, Guest};
use cfx_attestation::verify::{Evidence, Policy, verify};
use cfx_attestation::x509::{Certificate, Crl, Signed};
use cfx_formats::attestation::Outcome;

use crate::fixtures::{CLOUD, IDENTITY, MILAN, TURIN, assert_found, day, days, expect};

#[test]
fn simulated_evidence_is_labelled_and_needs_its_own_root() {
    for world in [&*MILAN, &TURIN, &CLOUD] {
        let mut evidence = world.evidence();
        evidence.chain.push(world.root.authority().root().clone());
        assert!(expect(&[], &evidence, &world.policy()).simulated);
        assert!(expect(&["origin", "chain"], &evidence, &Policy::default()).simulated);
    }
    expect(&["chain"], &MILAN.evidence(), &CLOUD.policy());
    expect(&["chain"], &MILAN.evidence(), &TURIN.policy());
}

#[test]
fn a_key_that_sheds_its_label_is_held_to_amds_root() {
    let mut der = MILAN.chip.certificate().der().to_vec();
    let subject = der.windows(9).rposition(|bytes| bytes == b"simulated").unwrap();
    der[subject] = b'S';
    let evidence = Evidence { key: Certificate::parse(&der).unwrap(), ..MILAN.evidence() };
    let verdict = expect(&["chain"], &evidence, &MILAN.policy());
    assert!(!verdict.simulated);
    assert_found(&verdict, "origin", "unknown");
    assert_eq!(verdict.checks[4].expected.as_deref(), Some("a chain to AMD's ARK-Milan"));
}

#[test]
fn each_link_has_to_be_there_and_be_signed() {
    let policy = MILAN.policy();
    let verdict = expect(&["chain"], &Evidence { chain: vec![], ..MILAN.evidence() }, &policy);
    assert_found(&verdict, "chain", "no ASK at hand");

    // These have the right names and the wrong keys.
    let sibling = MILAN.root.appoint(KeyKind::Vcek, days(-9, 9)).unwrap();
    let chain = vec![sibling.certificate().clone()];
    expect(&["chain"], &Evidence { chain, ..MILAN.evidence() }, &policy);
    let twin = Chip::new(&MILAN.signer, IDENTITY, days(-9, 9)).unwrap();
    let key = twin.certificate().clone();
    expect(&["signature"], &Evidence { key, ..MILAN.evidence() }, &policy);
}

#[test]
fn a_certificate_of_another_sort_gets_the_same_list_of_checks() {
    let key = Authority::amd(Product::Milan).unwrap().root().clone();
    let failures = ["signing-key", "signature", "chain", "product"];
    let refused = expect(&failures, &Evidence { key, ..MILAN.evidence() }, &Policy::default());
    let accepted = expect(&[], &MILAN.evidence(), &MILAN.policy());
    assert!(refused.checks.iter().map(|it| &it.name).eq(accepted.checks.iter().map(|it| &it.name)));
}

#[test]
fn dates_hold_to_the_second_for_every_certificate() {
    let (evidence, policy, second) = (MILAN.evidence(), MILAN.policy(), Duration::from_secs(1));
    let at = |now| verify(&evidence, &policy, now);
    assert!(at(day(-100)).accepted && at(day(100)).accepted);
    assert_eq!(at(day(-100) - second).failures(), ["dates"]);
    assert_eq!(at(day(100) + second).failures(), ["dates"]);
    assert_found(&at(day(-101)), "dates", "SEV-VCEK is not valid before 2026-02-21");
    assert_found(&at(day(301)), "dates", "ARK-Milan expired");
    assert!(!at(day(-30_000)).accepted && !at(day(4_000_000)).accepted);

    let lasting = Chip::new(&MILAN.signer, IDENTITY, days(0, 1000)).unwrap();
    let verdict = verify(&MILAN.evidence_of(&lasting, &Guest::default()), &policy, day(201));
    assert_eq!(verdict.failures(), ["dates"]);
    assert_found(&verdict, "dates", "SEV-Milan expired");
}

#[test]
fn revocation_needs_a_genuine_and_current_list() {
    use Outcome::{Failed, NotChecked, Passed};
    let other = MILAN.root.appoint(KeyKind::Vlek, days(-9, 9)).unwrap();
    let list = |revoked: &[_], from, until| MILAN.root.crl(revoked, days(from, until)).ok();
    let cases: [(Option<Crl>, [Outcome; 2], &str); 8] = [
        (None, [NotChecked, Failed], "no revocation list was available"),
        (list(&[], -1, 1), [Passed, Passed], "not on the list"),
        (list(&[&other], -1, 1), [Passed, Passed], "not on the list"),
        (list(&[&other, &MILAN.signer], -1, 1), [Failed, Failed], "SEV-Milan is revoked"),
        (list(&[&MILAN.signer], -9, -1), [Failed, Failed], "SEV-Milan is revoked"),
        (list(&[], -9, -1), [NotChecked, Failed], "list expired 2026-05-31"),
        (list(&[], 1, 9), [NotChecked, Failed], "list is not valid before"),
        (CLOUD.root.crl(&[], days(-1, 1)).ok(), [Failed, Failed], "did not sign"),
    ];
    for (crl, outcomes, found) in cases {
        let evidence = Evidence { crl, ..MILAN.evidence() };
        for (require_crl, outcome) in [false, true].into_iter().zip(outcomes) {
            let failures: &[_] = if outcome == Failed { &["revocation"] } else { &[] };
            let verdict = expect(failures, &evidence, &Policy { require_crl, ..MILAN.policy() });
            assert_eq!(verdict.check("revocation").unwrap().outcome, outcome, "{found}");
            assert_found(&verdict, "revocation", found);
        }
    }
    let crl = CLOUD.root.crl(&[&CLOUD.signer], days(-1, 1)).ok();
    expect(&["revocation"], &Evidence { crl, ..CLOUD.evidence() }, &CLOUD.policy());
}

#[test]
fn a_development_root_can_be_stored_and_used_again() {
    let certificate =
        Certificate::parse(MILAN.root.authority().root().to_pem().as_bytes()).unwrap();
    assert!(DevelopmentRoot::restore(certificate.clone(), &CLOUD.root.key_pem().unwrap()).is_err());
    let root = DevelopmentRoot::restore(certificate, &MILAN.root.key_pem().unwrap()).unwrap();
    let crl = root.crl(&[], days(-1, 1)).ok();
    let policy = Policy { require_crl: true, ..MILAN.policy() };
    expect(&[], &Evidence { crl, ..MILAN.evidence() }, &policy);
    assert!(Authority::development(MILAN.signer.certificate().clone()).is_err());
}
