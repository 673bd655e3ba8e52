//! The loop from a missed path, through its events, to a build that protects it.

use std::collections::BTreeSet;
use std::ops::Range;

use cfx_formats::document::Document;
use cfx_formats::drift::Drift;
use cfx_formats::report::Verdict;

use crate::harness::{Bench, assert_protected, text};

const PROFILED: &str = "--secret-file key1 -- ./bypaths key1 direct";

fn hardened() -> Bench {
    let bench = Bench::new();
    bench.compile("programs/bypaths");
    assert_protected(&bench.harden(PROFILED).verification);
    bench
}

fn drift(bench: &Bench) -> Drift {
    Drift::from_json(&bench.run(0, "cfxctl drift --json out").stdout).unwrap()
}

fn events_in_program(bench: &Bench) -> BTreeSet<u64> {
    let mut modules = drift(bench).modules.into_iter();
    modules.find(|it| it.path.ends_with("bypaths")).map(|it| it.addresses).unwrap_or_default()
}

fn function(bench: &Bench, name: &str) -> Range<u64> {
    let symbols = text(&bench.run(0, "nm --print-size bypaths").stdout);
    let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
    let mut numbers = line.split(' ').map(|word| u64::from_str_radix(word, 16).unwrap());
    let start = numbers.next().unwrap();
    start..start + numbers.next().unwrap()
}

#[track_caller]
fn assert_one_event_in(bench: &Bench, name: &str) {
    let (events, function) = (events_in_program(bench), function(bench, name));
    assert!(events.len() == 1 && events.iter().all(|it| function.contains(it)), "{events:x?}");
}

#[test]
fn a_missed_path_is_recorded_and_then_protected() {
    let bench = hardened();
    bench.assert_same_output("./bypaths", "out/bin/bypaths", "key2 direct");
    let quiet = drift(&bench);
    assert!(quiet.starts > 0 && quiet.event_count() == 0, "{quiet:#x?}");

    let paths =
        [("stores", "loads_and_stores"), ("callees", "through_callees"), ("result", "only_loads")];
    for (action, loader) in paths {
        for _ in 0..2 {
            bench.assert_same_output("./bypaths", "out/bin/bypaths", &format!("key2 {action}"));
        }
        assert_one_event_in(&bench, loader);
        let log = bench.read("out/drift.log");
        assert!(!log.windows(8).any(|word| bench.read("key2").starts_with(word)));
        let listing = text(&bench.run(0, "cfxctl drift out").stdout);
        assert!(listing.contains("bypaths+0x") && listing.contains("--drift"), "{listing}");
        assert_eq!(bench.verify(1, &format!("-- key2 {action}")).verdict, Verdict::Leaks);

        bench.harden(&format!("--drift out {PROFILED}"));
        assert_protected(&bench.verify(0, &format!("-- key2 {action}")));
        assert_eq!(events_in_program(&bench), BTreeSet::new());
    }
    // Each build has kept what the ones before it learnt.
    assert_protected(&bench.verify(0, "-- key2 stores"));
}

#[test]
fn drift_is_recorded_by_daemons_and_threads_and_never_stops_a_program() {
    let bench = hardened();
    bench.assert_same_output("./bypaths", "out/bin/bypaths", "key2 stores daemon");
    assert_one_event_in(&bench, "loads_and_stores");
    bench.assert_same_output("./bypaths", "out/bin/bypaths", "key2 callees thread");
    bench.write("events.json", bench.run(0, "cfxctl drift --json out").stdout);

    let expected = bench.run(0, "./bypaths key2 result");
    assert_eq!(bench.run(0, "out/bin/bypaths key2 result emptied"), expected);
    assert_eq!(bench.run(0, "out/bin/bypaths key2 result"), expected);
    assert!(text(&bench.run(2, "cfxctl drift out").stderr).contains("drift.log: not a cfx drift"));

    bench.harden(&format!("--drift events.json {PROFILED}"));
    assert_protected(&bench.verify(0, "-- key2 callees thread"));
}

#[test]
fn drift_for_other_bytes_is_refused_and_the_folder_stays() {
    let bench = hardened();
    bench.run(0, "out/bin/bypaths key2 stores");
    let log = bench.read("out/drift.log");
    bench.compile_with("cc", "programs/bypaths", "-O1 -o bypaths");
    for (source, message) in [("out", "is for other files"), ("missing", "cannot read missing")] {
        let refusal = bench.run(2, &format!("cfxctl harden --out out --drift {source} {PROFILED}"));
        assert!(text(&refusal.stderr).contains(message), "{}", text(&refusal.stderr));
    }
    assert_eq!(bench.read("out/drift.log"), log);
}
