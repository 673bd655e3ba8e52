//! What `harden` reports of secret branches and addresses, and what `verify` holds it to.

use cfx_formats::cost::Cost;
use cfx_formats::document::Document;
use cfx_formats::finding::FindingKind::{self, Address, Branch, Latency, Repeat};
use cfx_formats::leakage::Fate;
use cfx_formats::report::{OpenKind, Report};
use cfx_formats::settings::Channel::Ciphertext;

use crate::harness::Bench;

#[track_caller]
fn fate<'a>(report: &'a Report, kind: FindingKind, function: &str) -> &'a Fate {
    let mut fates = report.leakage.findings.iter();
    let is_it =
        |it: &&Fate| it.finding.kind == kind && it.finding.at.symbol.as_deref() == Some(function);
    fates.find(is_it).unwrap_or_else(|| panic!("{function}: {:#?}", report.leakage))
}

#[test]
fn masking_alone_leaves_the_other_findings_open_at_their_original_addresses() {
    let bench = Bench::with_steered();
    let words = "key1 cipher decide divide flip";
    let report = bench.harden(&format!("--secret-file key1 -- ./steered {words}"));
    assert_eq!(
        (&report.leakage.closed_channels[..], report.leakage.rounds),
        (&[Ciphertext][..], 1)
    );
    assert!(fate(&report, Repeat, "flip").is_closed);
    let audit = bench.audit(1, &format!("-- out/bin/steered {words}"));
    assert!(audit.is_hardened && audit.findings.iter().all(|it| it.finding.kind != Repeat));
    for (kind, function) in [(Address, "substitute"), (Branch, "decide"), (Latency, "divide")] {
        let Fate { finding, count_after, is_closed, detail, .. } = fate(&report, kind, function);
        assert!(!is_closed && count_after.unwrap() > 0);
        assert_eq!(*detail, format!("needs --channels {}", kind.channel()));
        let mut open = report.open.iter().filter(|item| item.kind == OpenKind::Dependence);
        assert!(open.any(|item| item.addresses.contains(&finding.at.address)));
        let again = audit.findings.iter().find(|it| it.finding.at == finding.at).unwrap();
        assert_eq!(again.finding.stacks[0].callers[0], finding.stacks[0].callers[0]);
    }
}

#[test]
fn bench_measures_other_channels_without_changing_the_folder() {
    let bench = Bench::with_steered();
    let report = bench.harden("--secret-file key1 -- ./steered key1 cipher flip");
    let printed = bench.run(0, "cfxctl bench out --channels cache --runs 1 --json").stdout;
    let cost = Cost::from_json(&printed).unwrap();
    assert!(cost.masking.channels.cache && cost.figures.is_some());
    assert_eq!(bench.report(), report);
}
