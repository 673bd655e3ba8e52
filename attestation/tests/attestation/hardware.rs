//! Reports that real processors signed.

use std::fs;
use std::path::Path;

use cfx_attestation::collateral::Supplied;
use cfx_attestation::report::Report;
use cfx_attestation::verify::{Evidence, Policy, verify};
use cfx_attestation::x509::{Certificate, Signed};

use crate::fixtures::{MILAN, assert_found, day, days, expect};
use crate::real_evidence;

pub fn load(folder: &Path, name: &str, certificates: &[&str]) -> Evidence {
    let read = |file: &str| fs::read(folder.join(file)).unwrap();
    let report = Report::parse(&read(&format!("{name}-report.bin"))).unwrap();
    let all = certificates.iter().flat_map(|file| Certificate::parse_all(&read(file)).unwrap());
    Supplied::new(report, all.collect()).complete(None, None).unwrap()
}

#[test]
fn each_product_is_accepted_with_its_own_vcek_only() {
    let Some(folder) = real_evidence::folder() else { return };
    let products = [
        ("milan", "bootloader=4,tee=0,snp=24,microcode=219"),
        ("genoa", "bootloader=10,tee=0,snp=23,microcode=84"),
        ("turin", "fmc=1,bootloader=1,tee=1,snp=4,microcode=81"),
    ];
    for (name, tcb) in products {
        let evidence = load(&folder, name, &[&format!("{name}-vcek.pem")]);
        for policy in [Policy::default(), MILAN.policy()] {
            let verdict = expect(&[], &evidence, &policy);
            assert!(!verdict.simulated);
            assert_eq!(verdict.product.as_ref().unwrap().to_lowercase(), name);
            assert_found(&verdict, "tcb", tcb);
        }
        for (other, _) in products.iter().filter(|(other, _)| *other != name) {
            let mixed = load(&folder, name, &[&format!("{other}-vcek.pem")]);
            expect(&["signature", "product", "tcb", "chip-id"], &mixed, &Policy::default());
        }
    }
}

#[test]
fn a_guest_that_can_be_debugged_is_refused() {
    let Some(folder) = real_evidence::folder() else { return };
    let evidence = load(&folder, "debug", &["debug-vcek.der"]);
    assert_found(&expect(&["debug"], &evidence, &Policy::default()), "version", "2");
}

#[test]
fn a_vlek_needs_the_asvk_its_dates_and_its_vmpl() {
    let Some(folder) = real_evidence::folder() else { return };
    for certificates in [&["vlek.der"][..], &["vlek.der", "genoa-ask-ark-asvk.pem"]] {
        let evidence = load(&folder, "vlek", certificates);
        expect(&["chain", "dates", "vmpl"], &evidence, &Policy::default());
    }
    let evidence = load(&folder, "vlek", &["milan-ask-ark-asvk.pem", "vlek.der"]);
    let verdict = expect(&["dates", "vmpl"], &evidence, &Policy::default());
    assert_found(&verdict, "dates", "expired 2025-12-10");
    assert!(verify(&evidence, &Policy { vmpl: 1, ..Policy::default() }, day(-365)).accepted);
}

#[test]
fn a_development_root_cannot_vouch_for_amds_signer() {
    let Some(folder) = real_evidence::folder() else { return };
    let crl = MILAN.root.crl(&[], days(-1, 1)).ok();
    let evidence = Evidence { crl, ..load(&folder, "milan", &["milan-vcek.pem"]) };
    expect(&["revocation"], &evidence, &MILAN.policy());
}

#[test]
fn real_platforms_show_their_alias_check_mitigations_and_committed_tcb() {
    let Some(folder) = real_evidence::folder() else { return };
    for (name, mitigations) in [("milan", "0x0"), ("genoa", "0x0"), ("turin", "0x3f")] {
        let evidence = load(&folder, name, &[&format!("{name}-vcek.pem")]);
        let minimum_tcb = Some(evidence.key.tcb(name.parse().unwrap()));
        let policy = Policy { minimum_tcb, require_alias_check: true, ..Policy::default() };
        assert_found(&expect(&[], &evidence, &policy), "mitigations", mitigations);
    }
    let policy = Policy { require_alias_check: true, allow_debug: true, ..Policy::default() };
    expect(&["alias-check"], &load(&folder, "debug", &["debug-vcek.der"]), &policy);
}

#[test]
fn each_real_processor_has_a_floor_that_its_published_report_is_too_old_for() {
    let Some(folder) = real_evidence::folder() else { return };
    for (name, floor) in [
        ("milan", "at least snp=31,microcode=222"),
        ("genoa", "at least snp=30,microcode=86"),
        ("turin", "at least snp=8,microcode=81"),
    ] {
        let evidence = load(&folder, name, &[&format!("{name}-vcek.pem")]);
        let policy = Policy { require_patched: true, ..Policy::default() };
        let verdict = expect(&["patched"], &evidence, &policy);
        assert_eq!(verdict.check("patched").unwrap().expected.as_deref(), Some(floor));
    }
}
