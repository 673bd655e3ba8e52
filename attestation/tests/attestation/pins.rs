//! A workload keeps to the hardware, and the patch levels, that it has seen.

use cfx_attestation::product::{ChipId, Product};
use cfx_attestation::simulated::{Chip, Guest, Identity};
use cfx_attestation::verify::pins::{admit, host_of};
use cfx_attestation::verify::{Evidence, Policy};
use cfx_formats::attestation::Pins;

use crate::fixtures::{CLOUD, IDENTITY, MILAN, TURIN, days};

fn milan(chip: u8, snp: u8, microcode: u8) -> Evidence {
    let identity = Identity { chip_id: [chip; 64], tcb: [1, 2, 0, 0, 0, 0, snp, microcode] };
    MILAN.evidence_of(&Chip::new(&MILAN.signer, identity, days(-1, 1)).unwrap(), &Guest::default())
}

fn first(evidence: &Evidence) -> Pins {
    admit(None, evidence, &Policy::default(), true).unwrap()
}

/// The names of the checks that fail. `pins` follows a report that passes.
fn offer(pins: &mut Pins, evidence: &Evidence, policy: &Policy, is_new: bool) -> Vec<String> {
    match admit(Some(pins), evidence, policy, is_new) {
        Ok(next) => {
            *pins = next;
            Vec::new()
        }
        Err(failed) => failed.into_iter().map(|check| check.name).collect(),
    }
}

#[track_caller]
fn expect(failures: &[&str], pins: &mut Pins, evidence: &Evidence) {
    assert_eq!(offer(pins, evidence, &Policy::default(), false), failures);
}

#[test]
fn the_first_report_pins_its_product_and_its_chip() {
    let mut pins = first(&TURIN.evidence());
    assert_eq!(Vec::from_iter(pins.hosts.keys()), ["c1c1c1c1c1c1c1c1"]);
    expect(&[], &mut pins, &TURIN.evidence());
    expect(&["pinned-product", "pinned-chip"], &mut pins, &MILAN.evidence());
    pins.hosts.insert(host_of(&MILAN.evidence()), None);
    expect(&["pinned-product"], &mut pins, &MILAN.evidence());

    pins.hosts.clear();
    expect(&["pinned-chip"], &mut pins, &TURIN.evidence());
    let (products, chip_ids) = (vec![Product::Milan], vec![ChipId(IDENTITY.chip_id)]);
    let listed = Policy { products, chip_ids, ..Policy::default() };
    assert_eq!(offer(&mut pins, &MILAN.evidence(), &listed, true), [""; 0]);
}

#[test]
fn a_masked_id_hides_no_chip_and_a_vlek_pins_its_provider() {
    let masked = MILAN.edited(&[(0x1a0, &[0; 64])]);
    expect(&[], &mut first(&MILAN.evidence()), &masked);
    expect(&["pinned-chip"], &mut first(&milan(7, 0, 0)), &masked);
    // A provider could put any id into a report.
    expect(&["pinned-chip"], &mut first(&MILAN.evidence()), &CLOUD.evidence());
    let mut pins = first(&CLOUD.evidence());
    assert_eq!(Vec::from_iter(pins.hosts.keys()), ["provider:simulated"]);
    expect(&[], &mut pins, &CLOUD.edited(&[(0x1a0, &[9; 64])]));
}

#[test]
fn each_chips_floor_rises_by_itself_and_never_falls() {
    let mut pins = first(&milan(1, 20, 200));
    pins.hosts.insert(host_of(&milan(2, 0, 0)), None);
    expect(&["pinned-tcb"], &mut pins, &milan(2, 19, 255));
    expect(&[], &mut pins, &milan(2, 20, 210));
    expect(&[], &mut pins, &milan(1, 24, 200));
    expect(&["pinned-tcb"], &mut pins, &milan(1, 23, 255));
    expect(&[], &mut pins, &milan(1, 24, 200));
    expect(&[], &mut pins, &milan(2, 20, 210));

    // A new host starts at what all the others have reached, unless the workload names a floor.
    pins.hosts.insert(host_of(&milan(3, 0, 0)), None);
    expect(&[], &mut pins.clone(), &milan(3, 20, 200));
    expect(&["pinned-tcb"], &mut pins, &milan(3, 20, 199));
    let named = Policy { minimum_tcb: "snp=1".parse().ok(), ..Policy::default() };
    assert_eq!(offer(&mut pins, &milan(3, 20, 199), &named, true), [""; 0]);
    assert_eq!(offer(&mut pins, &milan(1, 23, 200), &named, false), ["pinned-tcb"]);
}

#[test]
fn only_a_running_guest_may_have_started_below_the_floor() {
    let mut pins = first(&MILAN.edited(&[(0x1f8, &[3]), (0x200, &[3])]));
    let early = MILAN.edited(&[(0x1f6, &[23]), (0x1f8, &[1]), (0x200, &[3])]);
    let failures = offer(&mut pins, &early, &Policy::default(), true);
    assert_eq!(failures, ["pinned-launch-tcb", "pinned-mitigations"]);
    expect(&[], &mut pins, &early);
}

#[test]
fn a_protection_once_shown_is_demanded() {
    let mut pins = first(&MILAN.evidence());
    expect(&[], &mut pins, &MILAN.edited(&[(0x40, &[0x20]), (0x200, &[6])]));
    expect(&["pinned-alias-check"], &mut pins, &MILAN.edited(&[(0x200, &[7])]));
    expect(&["pinned-mitigations"], &mut pins, &MILAN.edited(&[(0x40, &[0x20]), (0x200, &[3])]));
}

#[test]
fn a_damaged_floor_admits_nothing() {
    let mut pins = first(&MILAN.evidence());
    pins.hosts.values_mut().flatten().for_each(|floor| floor.tcb.clear());
    expect(&["pinned-tcb"], &mut pins, &MILAN.evidence());
}
