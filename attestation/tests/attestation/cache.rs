//! Filling the cache from a stand-in for the key server, and verifying from it.

use std::fs;

use cfx_attestation::collateral::Source::{Cached, Fetched, Repaired};
use cfx_attestation::collateral::{Error, Filled, Supplied};
use cfx_attestation::simulated::{Chip, Identity};
use cfx_attestation::verify::Policy;
use cfx_attestation::x509::Signed;

use crate::fixtures::{CLOUD, IDENTITY, MILAN, TURIN, assert_found, day, days, expect};
use crate::site::{Site, TURIN_TARGETS};
use crate::{hardware, real_evidence};

#[test]
fn a_warm_cache_makes_no_request() {
    let key = format!("/vcek/v1/Milan/{}?blSPL=1&teeSPL=2&snpSPL=24&ucodeSPL=219", "c1".repeat(64));
    let milan = ["/vcek/v1/Milan/cert_chain", &key, "/vcek/v1/Milan/crl"];
    for (world, targets) in [(&*MILAN, milan), (&TURIN, TURIN_TARGETS)] {
        let site = Site::new(world, targets);
        assert!(matches!(site.offline(), Err(Error::NotCached)));
        assert_eq!(site.sources(0, false), [Fetched; 3]);
        assert_eq!(site.stand_in.take_requests(), targets);
        assert_eq!(site.sources(7, false), [Cached; 3]);
        site.expect(&[]);
        assert_eq!(site.stand_in.take_requests(), [""; 0]);
    }
}

#[test]
fn what_only_the_host_has_is_not_asked_for() {
    let mut site = Site::new(&CLOUD, ["/vlek/v1/Milan/cert_chain", "", "/vlek/v1/Milan/crl"]);
    assert!(matches!(site.fill(0, false), Err(Error::NeedsVlek)));
    assert_eq!(site.stand_in.take_requests(), [""; 0]);
    site.supplied.certificates.push(CLOUD.chip.certificate().clone());
    site.expect(&["chain", "revocation"]);
    assert_eq!(site.sources(0, false), [Fetched; 2]);
    site.expect(&[]);

    let mut site = Site::turin();
    site.supplied.report = TURIN.edited(&[(0x1a0, &[0; 8])]).report;
    assert!(matches!(site.fill(0, false), Err(Error::Masked)));
    assert_eq!(site.stand_in.take_requests(), [""; 0]);
}

/// Well-formed and wrong, for the signer, the VCEK and the list.
fn impostors() -> [Vec<u8>; 3] {
    let older = Identity { tcb: [0; 8], ..IDENTITY };
    let older = Chip::new(&TURIN.signer, older, days(-1, 1)).unwrap();
    let crl = MILAN.root.crl(&[], days(-1, 1)).unwrap();
    [MILAN.signer.certificate().der(), older.certificate().der(), crl.der()].map(<[u8]>::to_vec)
}

#[test]
fn a_damaged_entry_is_reported_offline_and_fetched_again() {
    let site = Site::turin();
    let entries = site.fill(0, false).unwrap();
    for ((Filled { path, .. }, target), impostor) in
        entries.iter().zip(TURIN_TARGETS).zip(impostors())
    {
        let whole = fs::read(path).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() - 9] ^= 1;
        for damaged in [&[][..], &whole[..99], &flipped, &impostor] {
            fs::write(path, damaged).unwrap();
            assert!(matches!(site.offline(), Err(Error::Damaged { path: it, .. }) if it == *path));
            site.stand_in.take_requests();
            assert!(site.sources(0, false).contains(&Repaired));
            assert_eq!(site.stand_in.take_requests(), [target]);
            assert_eq!(fs::read(path).unwrap(), whole);
        }
    }
}

#[test]
fn a_wrong_answer_is_not_kept() {
    for (index, impostor) in impostors().into_iter().enumerate() {
        for answer in [impostor, b"<html>Please log in</html>".into()] {
            let site = Site::turin();
            site.stand_in.serve(TURIN_TARGETS[index], answer);
            assert!(matches!(site.fill(0, false), Err(Error::BadAnswer { .. })));
            let mut healthy = Site::turin();
            healthy.folder = site.folder;
            assert_eq!(healthy.sources(0, false)[index], Fetched);
        }
    }
}

#[test]
fn the_list_is_renewed_and_never_rolled_back() {
    let site = Site::turin();
    let publish = |revoked: &[_], from, until| {
        let crl = TURIN.root.crl(revoked, days(from, until)).unwrap();
        site.stand_in.serve(TURIN_TARGETS[2], crl.der());
    };
    site.fill(0, false).unwrap();
    assert!(site.fill(8, false).unwrap_err().to_string().contains("list expired"));
    publish(&[], 0, 20);
    assert_eq!(site.sources(8, false), [Cached, Cached, Fetched]);
    publish(&[&TURIN.signer], 1, 20);
    assert_eq!(site.sources(8, false), [Cached; 3]);
    assert_eq!(site.sources(8, true), [Cached, Cached, Fetched]);
    publish(&[], 0, 20);
    assert!(site.fill(8, true).unwrap_err().to_string().contains("older than the cached"));
    assert_found(
        &expect(&["revocation"], &site.offline().unwrap(), &TURIN.policy()),
        "revocation",
        "is revoked",
    );
}

#[test]
fn several_can_fill_at_once_and_a_failed_write_is_named() {
    let site = Site::turin();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..5 {
                    assert!(!site.sources(0, true).contains(&Repaired));
                    site.expect(&[]);
                }
            });
        }
    });
    let site = Site::turin();
    fs::write(site.folder.path().join("cache"), "in the way").unwrap();
    assert!(matches!(site.fill(0, false), Err(Error::Unwritable { .. })));
}

#[test]
fn a_real_vcek_is_fetched_checked_and_found_again() {
    let Some(folder) = real_evidence::folder() else { return };
    let (site, read) = (Site::turin(), |name| fs::read(folder.join(name)).unwrap());
    let key = "/vcek/v1/Turin/59790fb1c39f35c1?fmcSPL=1&blSPL=1&teeSPL=1&snpSPL=4&ucodeSPL=81";
    site.stand_in.serve(TURIN_TARGETS[0], read("turin-ask-ark-asvk.pem"));
    site.stand_in.serve(key, read("turin-vcek.pem"));
    let report = hardware::load(&folder, "turin", &["turin-vcek.pem"]).report;
    let supplied = Supplied::new(report, vec![]);
    // The stand-in's list is not AMD's.
    let filled = site.cache().fill(&supplied, None, &site.server, false, day(0));
    assert!(matches!(filled, Err(Error::BadAnswer { url, .. }) if url.ends_with("/crl")));
    expect(&[], &supplied.complete(Some(&site.cache()), None).unwrap(), &Policy::default());
}
