//! `--channels cache` on tables of every shape, and where a scan has to give way.

use cfx_formats::document::Document;
use cfx_formats::drift::Drift;
use cfx_formats::leakage::Fate;
use cfx_formats::report::{Report, Verdict};
use cfx_formats::settings::Channel;

use crate::harness::{Sandbox, text};

const SHAPES: &str =
    "constants odd_shapes anywhere shuffle count changing interrupted with_signals=0";

fn harden(build: &str, options: &str, cases: &str) -> (Sandbox, Report) {
    let (sandbox, (compiler, flags)) = (Sandbox::new(), build.split_once(' ').unwrap());
    sandbox.compile_with(compiler, "programs/tables", &format!("{flags} -o tables"));
    let report = sandbox.harden(&format!("--secret-file key1 {options} -- ./tables key1 {cases}"));
    (sandbox, report)
}

#[track_caller]
fn assert_closed(report: &Report, context: &str) {
    assert_cache_closed(report, context);
    assert_eq!(report.verification.verdict, Verdict::Protected, "{context}");
}

#[track_caller]
fn assert_cache_closed(report: &Report, context: &str) {
    let open: Vec<_> =
        report.leakage.of_channel(Channel::Cache).filter(|it| !it.is_closed).collect();
    let open: Vec<_> = open.iter().map(|it| (&it.finding.at, &it.detail)).collect();
    assert!(open.is_empty(), "{context}: {open:#x?}");
    assert!(report.leakage.of_channel(Channel::Cache).any(|it| it.count_before > 0));
    assert!(report.leakage.closed_channels.contains(&Channel::Cache));
}

fn function_at(sandbox: &Sandbox, address: u64) -> String {
    let printed = text(&sandbox.run(0, &format!("addr2line -f -e tables {address:#x}")).stdout);
    printed.lines().next().unwrap().to_owned()
}

/// Runs `cases` with another key, and names the functions in which a channel has been open so far.
#[track_caller]
fn drift_after(sandbox: &Sandbox, cases: &str) -> Vec<String> {
    sandbox.assert_same_output("./tables", "out/bin/tables", &format!("key2 {cases}"));
    let drift = Drift::from_json(&sandbox.run(0, "cfxctl drift --json out").stdout).unwrap();
    let program = drift.modules.into_iter().filter(|it| it.path.ends_with("tables"));
    let function = |address| function_at(sandbox, address);
    let mut functions: Vec<_> =
        program.flat_map(|it| Vec::from_iter(it.deviations())).map(function).collect();
    functions.dedup();
    functions
}

#[test]
fn tables_of_every_shape_are_closed_however_they_are_compiled() {
    let builds = [
        ("musl-gcc -O2 -static", ""),
        ("musl-gcc -O0 -static -fpie", "--level max --masks xorshift"),
        ("musl-gcc -Os -static -fno-pie", "--optimize none"),
        ("cc -O3 -mavx2 -mbmi2", "--mask-everything"),
    ];
    for (build, options) in builds {
        let (sandbox, report) = harden(build, &format!("--channels cache {options}"), SHAPES);
        assert_closed(&report, build);
        let in_constants = |fate: &&Fate| fate.finding.at.symbol.as_deref() == Some("constants");
        let fates = report.leakage.of_channel(Channel::Cache).filter(in_constants);
        let details: Vec<_> = fates.map(|fate| &fate.detail).collect();
        let is_bounded = |detail: &&String| detail.contains("the range that the code allows");
        assert!(details.len() >= 4 && details.iter().all(is_bounded), "{build}: {details:#?}");
        assert_eq!(
            drift_after(&sandbox, &format!("{SHAPES} with_signals=3000")),
            [""; 0],
            "{build}"
        );
    }
    // The control: with masks alone, the same analysis finds the addresses.
    let (_, masked) = harden(builds[0].0, "", SHAPES);
    let remaining = masked.leakage.of_channel(Channel::Cache).filter(|it| it.count_after > Some(0));
    assert!(remaining.count() >= SHAPES.split(' ').count());
}

#[test]
fn where_a_scan_cannot_serve_the_value_is_right_and_drift_is_raised() {
    let profiled = "unbounded=100 short_table=256 short_counts=16 count beside_a_thread=0";
    let (sandbox, report) = harden("musl-gcc -O2 -static", "--channels cache", profiled);
    assert_closed(&report, profiled);
    assert_eq!(drift_after(&sandbox, profiled), [""; 0]);
    let surprises = [
        ("unbounded=4096", "scaled"),
        ("short_table=16", "look_up"),
        ("short_counts=8", "count_into"),
        ("beside_a_thread=2000", "count_in_others"),
    ];
    for (case, function) in surprises {
        assert!(!drift_after(&sandbox, "count").contains(&function.into()));
        assert!(drift_after(&sandbox, case).contains(&function.into()), "{case}");
    }
}

#[test]
fn a_table_that_is_too_large_stays_open_with_its_size() {
    let (sandbox, report) = harden("musl-gcc -O2 -static", "--channels cache", "too_large");
    let fates: Vec<_> = report.leakage.of_channel(Channel::Cache).collect();
    assert!(fates.len() == 1 && !fates[0].is_closed, "{fates:#?}");
    assert!(fates[0].detail.contains("a scan covers at most 16384"), "{fates:#?}");
    assert_eq!(drift_after(&sandbox, "too_large"), [""; 0]);
}

#[test]
fn decoys_scan_too() {
    let options = "--channels cache,timing";
    let (sandbox, report) = harden("musl-gcc -O2 -static", options, "under_a_branch");
    assert_closed(&report, options);
    assert!(report.leakage.closed_channels.contains(&Channel::Timing), "{:#?}", report.open);
    assert_eq!(drift_after(&sandbox, "under_a_branch"), [""; 0]);
}
