//! What `harden` reports of secret branches and addresses, and what `verify` holds it to.

use cfx_formats::cost::Cost;
use cfx_formats::document::Document;
use cfx_formats::finding::FindingKind::{self, Address, Branch, Latency, Repeat};
use cfx_formats::leakage::Fate;
use cfx_formats::profile::Profile;
use cfx_formats::report::{OpenKind, Report, Verdict};
use cfx_formats::settings::Channel::{self, Cache, Ciphertext, Timing};

use crate::harness::{Sandbox, text};

#[track_caller]
fn fate<'a>(report: &'a Report, kind: FindingKind, function: &str) -> &'a Fate {
    let mut fates = report.leakage.findings.iter();
    let is_it =
        |it: &&Fate| it.finding.kind == kind && it.finding.at.symbol.as_deref() == Some(function);
    fates.find(is_it).unwrap_or_else(|| panic!("{function}: {:#?}", report.leakage))
}

#[test]
fn masking_alone_leaves_the_other_findings_open_at_their_original_addresses() {
    let sandbox = Sandbox::with_steered();
    let words = "key1 cipher decide divide flip";
    let report = sandbox.harden(&format!("--secret-file key1 -- ./steered {words}"));
    assert_eq!(
        (&report.leakage.closed_channels[..], report.leakage.rounds),
        (&[Ciphertext][..], 1)
    );
    assert!(fate(&report, Repeat, "flip").is_closed);
    let audit = sandbox.audit(1, &format!("-- out/bin/steered {words}"));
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
fn what_is_public_or_below_the_threshold_is_left_and_the_rest_is_closed() {
    let sandbox = Sandbox::with_steered();
    let harden = |options: &str| {
        let command = "./steered key1 cipher divide flip";
        sandbox
            .harden(&format!("--secret-file key1 --channels cache,timing {options} -- {command}"))
    };
    // The division gives 10 bits and the look-ups 17, so only one fits.
    let report = harden("--threshold 20");
    assert!(fate(&report, Address, "substitute").is_closed);
    assert_eq!(fate(&report, Latency, "divide").detail, "below the threshold");
    assert_eq!(report.leakage.closed_channels, [Ciphertext, Cache]);
    let printed = text(&sandbox.run(0, "cfxctl verify out").stdout);
    assert!(printed.contains("1 finding of other channels NOT CLOSED"), "{printed}");

    // A report that claims more than was done does not get past `verify`.
    let mut boastful = report;
    boastful.leakage.findings.iter_mut().for_each(|fate| fate.is_closed = true);
    sandbox.write("out/report.json", boastful.to_json().unwrap());
    assert_eq!(sandbox.verify(1, "").reopened[0].kind, Latency);

    let report = harden("--public cipher");
    assert_eq!(report.leakage.closed_channels, Channel::ALL);
    assert!(report.leakage.of_channel(Cache).next().is_none());
    assert!(
        report
            .modules
            .iter()
            .flat_map(|it| &it.closings)
            .all(|it| FindingKind::from(it.kind) != Address)
    );
    // Through another caller the look-up is not public.
    let verification = sandbox.verify(1, "-- key2 encode flip");
    assert_eq!(verification.verdict, Verdict::Reopened);
    assert_eq!(verification.reopened[0].at.symbol.as_deref(), Some("substitute"));
}

#[test]
fn an_address_that_linearizing_makes_secret_is_closed_in_a_later_round() {
    let sandbox = Sandbox::with_steered();
    let command = "--secret-file key1 -- ./steered key1 follow flip";
    let report = sandbox.harden(&format!("--channels timing {command}"));
    assert_eq!(report.leakage.closed_channels, [Ciphertext, Timing]);
    assert_eq!(fate(&report, Address, "follow").detail, "needs --channels cache");

    let report = sandbox.harden(&format!("--channels cache,timing {command}"));
    let learned = fate(&report, Address, "follow");
    assert!(learned.is_closed && learned.count_before == 0 && report.leakage.rounds > 1);
    assert_eq!(report.leakage.closed_channels, Channel::ALL);
    sandbox.verify(0, "-- key2 follow flip");
    sandbox.audit(0, "-- out/bin/steered key1 follow flip");

    let first = sandbox.read("out/lib/steered");
    let profile = Profile::from_json(&sandbox.read("out/profile.json")).unwrap();
    let module = profile.modules.iter().find(|module| module.program).unwrap();
    let again = cfx_rewriter::rewrite(&sandbox.read("steered"), Some(module), &report.masking);
    assert!(again.unwrap().elf == first);
}

#[test]
fn a_branch_over_a_system_call_stays_open_and_says_why() {
    let sandbox = Sandbox::with_steered();
    let command = "--secret-file key1 -- ./steered key1 announce decide";
    let output = sandbox.run(0, &format!("cfxctl harden --out out --channels timing {command}"));
    assert!(text(&output.stdout).contains("the timing channel is NOT CLOSED"));
    let report = sandbox.report();
    assert!(fate(&report, Branch, "decide").is_closed);
    let open = fate(&report, Branch, "announce");
    assert!(!open.is_closed && open.detail.contains("system call"), "{open:#?}");
    assert_eq!(report.leakage.closed_channels, [Ciphertext]);
    assert_eq!(sandbox.verify(0, "").still_open.len(), 1);
}

#[test]
fn bench_measures_other_channels_without_changing_the_folder() {
    let sandbox = Sandbox::with_steered();
    let report = sandbox.harden("--secret-file key1 -- ./steered key1 cipher flip");
    let printed = sandbox.run(0, "cfxctl bench out --channels cache --runs 1 --json").stdout;
    let cost = Cost::from_json(&printed).unwrap();
    assert!(cost.masking.channels.cache && cost.figures.is_some());
    assert_eq!(sandbox.report(), report);
}
