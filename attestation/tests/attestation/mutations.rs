//! Damaged input never panics, and is never accepted.

use cfx_attestation::report::{REPORT_BYTES, Report, SIGNED_BYTES};
use cfx_attestation::verify::{Evidence, Policy, verify};
use cfx_attestation::x509::{Certificate, Crl, Signed};

use crate::encodings::forms;
use crate::fixtures::{TURIN, day, days, expect};
use crate::{hardware, real_evidence};

fn flipped(report: &Report, bit: usize) -> Report {
    let mut bytes = *report.bytes();
    bytes[bit / 8] ^= 1 << (bit % 8);
    Report::parse(&bytes).unwrap()
}

#[test]
fn every_flipped_bit_of_the_signed_part_breaks_the_signature() {
    let Evidence { report, key, .. } = TURIN.evidence();
    assert!(key.signed(&report));
    for bit in 0..8 * SIGNED_BYTES {
        assert!(!key.signed(&flipped(&report, bit)), "bit {bit}");
    }
}

#[test]
fn a_flip_in_any_byte_of_a_report_is_refused() {
    let real = real_evidence::folder().map(|it| hardware::load(&it, "turin", &["turin-vcek.pem"]));
    let (mut evidence, policy) = (real.unwrap_or_else(|| TURIN.evidence()), TURIN.policy());
    expect(&[], &evidence, &policy);
    let (original, mut random) = (evidence.report.clone(), fastrand::Rng::with_seed(1));
    for bit in (0..REPORT_BYTES).map(|byte| 8 * byte + random.usize(..8)) {
        evidence.report = flipped(&original, bit);
        assert!(verify(&evidence, &policy, day(0)).failures().contains(&"signature"), "bit {bit}");
    }
}

pub fn mutated(random: &mut fastrand::Rng, original: &[u8]) -> Vec<u8> {
    let (mut bytes, at) = (original.to_vec(), random.usize(..original.len()));
    match random.u8(..8) {
        0 => bytes.truncate(at),
        1 => bytes.insert(at, random.u8(..)),
        2 => drop(bytes.remove(at)),
        3 => bytes[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
        _ => bytes[at] ^= random.u8(1..),
    }
    bytes
}

/// The first member of a certificate or list. OpenSSL tolerates some changes to the rest, in the
/// parameters of the signature's algorithm, which claim nothing.
fn signed(der: &[u8]) -> Option<&[u8]> {
    match der {
        [0x30, 0x82, _, _, 0x30, 0x82, high, low, rest @ ..] => {
            rest.get(..u16::from_be_bytes([*high, *low]).into())
        }
        [0x30, 0x82, _, _, 0x30, 0x81, length, rest @ ..] => rest.get(..usize::from(*length)),
        _ => None,
    }
}

#[test]
fn a_damaged_certificate_or_list_is_refused() {
    let mut random = fastrand::Rng::with_seed(3);
    let policy = Policy { require_crl: true, ..TURIN.policy() };
    let crl = TURIN.root.crl(&[], days(-1, 1)).unwrap();
    let originals = [TURIN.chip.certificate().der(), TURIN.signer.certificate().der(), crl.der()];
    assert!(originals.map(signed).iter().all(Option::is_some));
    let (report, mut judged) = (TURIN.evidence().report, 0);
    for round in 0..900 {
        let mut parts = originals.map(<[u8]>::to_vec);
        parts[round % 3] = mutated(&mut random, originals[round % 3]);
        let (Ok(key), Ok(signer), Ok(crl)) =
            (Certificate::parse(&parts[0]), Certificate::parse(&parts[1]), Crl::parse(&parts[2]))
        else {
            continue;
        };
        let is_intact = [key.der(), signer.der(), crl.der()].map(signed) == originals.map(signed);
        let evidence =
            Evidence { report: report.clone(), key, chain: vec![signer], crl: Some(crl) };
        assert!(!verify(&evidence, &policy, day(0)).accepted || is_intact, "round {round}");
        judged += 1;
    }
    assert!(judged > 200, "only {judged} reached the verifier");
}

#[test]
fn damaged_text_is_unreadable_or_refused_unless_it_means_the_same() {
    let (mut random, mut evidence) = (fastrand::Rng::with_seed(4), TURIN.evidence());
    let original = evidence.report.clone();
    for form in forms("REPORT", original.bytes()) {
        for _ in 0..10 {
            let Ok(report) = Report::parse(&mutated(&mut random, &form)) else { continue };
            evidence.report = report;
            let verdict = verify(&evidence, &TURIN.policy(), day(0));
            assert_eq!(verdict.accepted, evidence.report == original);
        }
    }
}
