//! What an enrolment asks of the key server.

use std::fs;

use cfx_attestation::collateral::{Error, Supplied};
use cfx_attestation::product::Product;
use cfx_attestation::verify::Policy;

use crate::fixtures::{CLOUD, TURIN, day, expect};
use crate::site::{Site, TURIN_TARGETS};
use crate::{hardware, real_evidence};

#[test]
fn the_list_is_fetched_only_if_it_is_required() {
    let site = Site::turin();
    let gather = |policy| site.cache().gather(&site.supplied, policy, &site.server, day(0));
    let (usual, strict) = (TURIN.policy(), Policy { require_crl: true, ..TURIN.policy() });
    site.stand_in.serve(TURIN_TARGETS[2], "out of order");
    for requests in [&TURIN_TARGETS[..2], &[]] {
        expect(&[], &gather(&usual).unwrap(), &usual);
        assert_eq!(site.stand_in.take_requests(), requests);
    }
    assert!(matches!(gather(&strict), Err(Error::BadAnswer { .. })));
    assert_eq!(site.stand_in.take_requests(), TURIN_TARGETS[2..]);
}

#[test]
fn a_vleks_signer_is_fetched_and_a_damaged_entry_replaced() {
    let targets = ["/vlek/v1/Milan/cert_chain", "", "/vlek/v1/Milan/crl"];
    let mut site = Site::new(&CLOUD, targets);
    site.supplied.certificates.push(CLOUD.chip.certificate().clone());
    let gather = || site.cache().gather(&site.supplied, &CLOUD.policy(), &site.server, day(0));
    expect(&[], &gather().unwrap(), &CLOUD.policy());
    assert_eq!(site.stand_in.take_requests(), targets[..1]);
    for entry in site.fill(0, false).unwrap() {
        fs::write(entry.path, "damaged").unwrap();
        expect(&[], &gather().unwrap(), &CLOUD.policy());
    }
}

#[test]
fn a_real_report_of_version_2_finds_its_product() {
    let Some(folder) = real_evidence::folder() else { return };
    let report = hardware::load(&folder, "debug", &["debug-vcek.der"]).report;
    let chip = hex::encode(report.chip_id().unwrap());
    let [bootloader, tee, _, _, _, _, snp, microcode] = report.reported_tcb();
    let [milan, genoa] = ["Milan", "Genoa"].map(|product| {
        format!(
            "/vcek/v1/{product}/{chip}?blSPL={bootloader}&teeSPL={tee}&snpSPL={snp}&ucodeSPL={microcode}"
        )
    });
    let supplied = Supplied::new(report, vec![]);
    for (products, requests) in
        [(vec![], vec![&milan]), (vec![Product::Genoa], vec![&genoa, &milan])]
    {
        let (site, policy) = (Site::turin(), Policy { products, ..Policy::default() });
        site.stand_in.serve(&milan, fs::read(folder.join("debug-vcek.der")).unwrap());
        for _ in 0..2 {
            let evidence = site.cache().gather(&supplied, &policy, &site.server, day(0)).unwrap();
            expect(&["debug"], &evidence, &Policy::default());
        }
        assert!(site.stand_in.take_requests().iter().eq(requests));
    }
}
