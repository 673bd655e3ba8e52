//! Each field of a genuine report is refused alone, and by name.

use cfx_attestation::collateral::Supplied;
use cfx_attestation::product::{ChipId, KeyKind, Product};
use cfx_attestation::simulated::{Chip, Guest, Identity};
use cfx_attestation::verify::{Policy, describe};
use cfx_formats::attestation::{Outcome, Verdict};
use cfx_formats::document::Document;

use crate::fixtures::{CLOUD, IDENTITY, MILAN, TURIN, World, assert_found, days, expect};

#[test]
fn versions_2_to_6_are_accepted_on_each_product() {
    let genoa = World::new(Product::Genoa, KeyKind::Vcek);
    for (world, product) in [(&*MILAN, "Milan"), (&genoa, "Genoa"), (&TURIN, "Turin")] {
        for version in 0..8 {
            let failures: &[_] = if matches!(version, 2..=6) { &[] } else { &["version"] };
            let verdict = expect(failures, &world.edited(&[(0, &[version])]), &world.policy());
            assert_eq!(verdict.product.as_deref(), Some(product));
        }
    }
    expect(&[], &MILAN.edited(&[(0, &[2]), (0x188, &[0, 0])]), &MILAN.policy());
    expect(&[], &genoa.edited(&[(0x188, &[0x19, 0xa0])]), &genoa.policy());
}

#[test]
fn production_policy_refuses_each_weakness() {
    let cases: [(&str, usize, &[u8]); 11] = [
        ("debug", 0x0a, &[0x0b]),
        ("migration-agent", 0x0a, &[0x07]),
        ("vmpl", 0x30, &[1]),
        ("vmpl", 0x33, &[1]),
        ("signature", 0x34, &[2]),
        ("signing-key", 0x48, &[1 << 2]),
        ("signing-key", 0x48, &[7 << 2]),
        ("tcb", 0x186, &[25]),
        ("product", 0x189, &[0x11]),
        ("product", 0x188, &[0x17]),
        ("chip-id", 0x1df, &[0]),
    ];
    for (check, at, value) in cases {
        expect(&[check], &MILAN.edited(&[(at, value)]), &MILAN.policy());
    }
    expect(&["tcb"], &TURIN.edited(&[(0x180, &[9])]), &TURIN.policy());
    expect(&["chip-id"], &TURIN.edited(&[(0x1a8, &[1])]), &TURIN.policy());
}

#[test]
fn a_policy_can_allow_debugging_migration_and_another_vmpl() {
    let evidence = MILAN.edited(&[(0x0a, &[0x0f]), (0x30, &[2])]);
    expect(&["vmpl", "debug", "migration-agent"], &evidence, &MILAN.policy());
    let policy =
        Policy { allow_debug: true, allow_migration_agent: true, vmpl: 2, ..MILAN.policy() };
    assert_found(&expect(&[], &evidence, &policy), "debug", "is allowed");
    expect(&["vmpl"], &MILAN.evidence(), &policy);
}

#[test]
fn a_policy_can_require_hiding_and_fixed_pages() {
    let policy =
        Policy { require_ciphertext_hiding: true, require_no_page_moves: true, ..TURIN.policy() };
    expect(&["ciphertext-hiding", "page-moves"], &TURIN.evidence(), &policy);
    expect(&["page-moves"], &TURIN.edited(&[(0x40, &[0x10])]), &policy);
    expect(&["ciphertext-hiding"], &TURIN.edited(&[(0x0b, &[0x03])]), &policy);
    expect(&[], &TURIN.edited(&[(0x0b, &[0x02]), (0x40, &[0x50])]), &policy);
}

#[test]
fn the_floor_holds_for_the_reported_the_launch_and_the_committed_tcb() {
    let floor = |world: &World, text: &str| Policy {
        minimum_tcb: Some(text.parse().unwrap()),
        ..world.policy()
    };
    let all = ["tcb-floor", "launch-tcb-floor", "committed-tcb-floor"];
    expect(&[], &MILAN.evidence(), &floor(&MILAN, "bootloader=1,tee=2,snp=24,microcode=219"));
    expect(&all, &MILAN.evidence(), &floor(&MILAN, "snp=25,microcode=1"));
    expect(&[], &TURIN.evidence(), &floor(&TURIN, "fmc=1,bootloader=2,tee=3,snp=4"));
    expect(&all, &TURIN.evidence(), &floor(&TURIN, "snp=5"));
    expect(&all[1..2], &MILAN.edited(&[(0x1f6, &[23])]), &floor(&MILAN, "snp=24"));
    expect(&all[2..], &MILAN.edited(&[(0x1e6, &[23])]), &floor(&MILAN, "snp=24"));
}

#[test]
fn a_patched_platform_has_the_bulletins_levels_in_each_part_that_no_floor_names() {
    let milan = |snp, microcode, edits: &[(usize, &[u8])]| {
        let identity = Identity { tcb: [4, 0, 0, 0, 0, 0, snp, microcode], ..IDENTITY };
        let chip = Chip::new(&MILAN.signer, identity, days(-1, 1)).unwrap();
        let mut evidence = MILAN.evidence_of(&chip, &Guest::default());
        let mut bytes = *evidence.report.bytes();
        edits.iter().for_each(|(at, value)| bytes[*at..][..value.len()].copy_from_slice(value));
        evidence.report = chip.sign(bytes).unwrap();
        evidence
    };
    let (milan_x, unlisted): (&[(_, &[_])], &[(_, &[_])]) = (&[(0x18a, &[2])], &[(0x18a, &[3])]);
    for (evidence, floor, is_patched) in [
        (milan(31, 222, &[]), "", true),
        (milan(30, 255, &[]), "", false),
        (milan(255, 221, &[]), "", false),
        (milan(31, 222, &[(0x1f6, &[30])]), "", false),
        (milan(31, 71, milan_x), "", true),
        (milan(31, 70, milan_x), "", false),
        (milan(24, 222, &[]), "snp=24", true),
        (milan(24, 219, &[]), "snp=24", false),
        (milan(255, 255, unlisted), "", false),
        (milan(31, 5, unlisted), "microcode=5", true),
        (milan(8, 115, &[(0, &[2])]), "snp=8", false),
        (milan(8, 115, &[(0, &[2])]), "snp=8,microcode=115", true),
    ] {
        let policy = Policy { minimum_tcb: floor.parse().ok(), ..MILAN.policy() };
        assert_found(
            &expect(&[], &evidence, &policy),
            "patched",
            if is_patched { "yes" } else { "no;" },
        );
        let failures: &[_] = if is_patched { &[] } else { &["patched"] };
        expect(failures, &evidence, &Policy { require_patched: true, ..policy });
    }
}

#[test]
fn venice_is_refused_by_name() {
    let report = TURIN.edited(&[(0, &[6]), (0x188, &[0x1a, 0x50, 0])]).report;
    let said = Supplied::new(report, vec![]).complete(None, None).err().unwrap().to_string();
    assert!(said.contains("family 0x1a, model 0x50") && said.contains("Venice"), "{said}");
}

#[test]
fn a_policy_can_require_products_the_alias_check_and_mitigations() {
    let only = |products: &[_]| Policy { products: products.into(), ..MILAN.policy() };
    expect(&[], &MILAN.evidence(), &only(&[Product::Genoa, Product::Milan]));
    expect(&["allowed-product"], &MILAN.evidence(), &only(&[Product::Turin]));

    let policy = Policy { require_alias_check: true, minimum_mitigations: 5, ..MILAN.policy() };
    let report = |version, platform, launch, current| {
        MILAN.edited(&[
            (0, &[version]),
            (0x40, &[platform]),
            (0x1f8, &[launch]),
            (0x200, &[current]),
        ])
    };
    assert_found(&expect(&[], &report(5, 0x21, 5, 7), &policy), "smt", "on");
    expect(&["alias-check"], &report(5, 0xdf, 5, 5), &policy);
    for evidence in [report(5, 0x20, 4, 5), report(5, 0x20, 5, 3), report(4, 0x20, 5, 5)] {
        expect(&["mitigations"], &evidence, &policy);
    }
}

#[test]
fn an_expected_chip_must_be_proven() {
    let masked = |world: &World| world.edited(&[(0x1a0, &[0; 64])]);
    for world in [&*MILAN, &CLOUD] {
        let policy = |id| Policy { chip_ids: vec![ChipId([3; 64]), ChipId(id)], ..world.policy() };
        expect(&[], &world.evidence(), &policy(IDENTITY.chip_id));
        expect(&["chip-id"], &world.evidence(), &policy([2; 64]));
        expect(&["chip-id"], &masked(world), &policy([2; 64]));
        let verdict = expect(&[], &masked(world), &world.policy());
        assert_eq!(verdict.check("chip-id").unwrap().outcome, Outcome::NotChecked);
    }
    let chip_ids = vec![ChipId(IDENTITY.chip_id)];
    expect(&[], &masked(&MILAN), &Policy { chip_ids: chip_ids.clone(), ..MILAN.policy() });
    expect(&["chip-id"], &masked(&CLOUD), &Policy { chip_ids, ..CLOUD.policy() });
}

#[test]
fn a_wrong_measurement_or_a_replayed_report_is_explained_with_both_values() {
    let (measurement, host_data, report_data) = ([1; 48], [2; 32], [3; 64]);
    let policy = Policy {
        measurement: Some(measurement),
        host_data: Some(host_data),
        report_data: Some(report_data),
        ..MILAN.policy()
    };
    let guest = Guest { measurement, host_data, report_data, ..Guest::default() };
    expect(&[], &MILAN.evidence_of(&MILAN.chip, &guest), &policy);
    let placed = [(0x90, &measurement[..]), (0xc0, &host_data), (0x50, &report_data)];
    expect(&[], &MILAN.edited(&placed), &policy);

    let verdict = expect(&["measurement", "host-data", "report-data"], &MILAN.evidence(), &policy);
    let text = describe(&verdict);
    assert!(text.starts_with("REFUSED: measurement, host-data, report-data [simulated"), "{text}");
    assert!(text.contains(&format!("found:    {}\n", "00".repeat(48))), "{text}");
    assert!(text.contains(&format!("expected: {}\n", "01".repeat(48))), "{text}");
    assert_eq!(Verdict::from_json(&verdict.to_json().unwrap()).unwrap(), verdict);
}
