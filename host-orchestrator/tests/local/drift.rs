//! The loop from a missed path, through its events, to a build that protects it.

use std::collections::BTreeSet;
use std::ops::Range;

use cfx_formats::document::Document;
use cfx_formats::drift::Drift;
use cfx_formats::report::Verdict;

use crate::harness::{Sandbox, assert_protected, text};

const PROFILED: &str = "--secret-file key1 -- ./bypaths key1 direct";

fn hardened() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/bypaths");
    assert_protected(&sandbox.harden(PROFILED).verification);
    sandbox
}

fn drift(sandbox: &Sandbox) -> Drift {
    Drift::from_json(&sandbox.run(0, "cfxctl drift --json out").stdout).unwrap()
}

fn events_in_program(sandbox: &Sandbox) -> BTreeSet<u64> {
    let mut modules = drift(sandbox).modules.into_iter();
    modules.find(|it| it.path.ends_with("bypaths")).map(|it| it.addresses).unwrap_or_default()
}

fn function(sandbox: &Sandbox, name: &str) -> Range<u64> {
    let symbols = text(&sandbox.run(0, "nm --print-size bypaths").stdout);
    let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
    let mut numbers = line.split(' ').map(|word| u64::from_str_radix(word, 16).unwrap());
    let start = numbers.next().unwrap();
    start..start + numbers.next().unwrap()
}

#[track_caller]
fn assert_one_event_in(sandbox: &Sandbox, name: &str) {
    let (events, function) = (events_in_program(sandbox), function(sandbox, name));
    assert!(events.len() == 1 && events.iter().all(|it| function.contains(it)), "{events:x?}");
}

#[test]
fn a_missed_path_is_recorded_and_then_protected() {
    let sandbox = hardened();
    sandbox.assert_same_output("./bypaths", "out/bin/bypaths", "key2 direct");
    let quiet = drift(&sandbox);
    assert!(quiet.starts > 0 && quiet.event_count() == 0, "{quiet:#x?}");

    let paths =
        [("stores", "loads_and_stores"), ("callees", "through_callees"), ("result", "only_loads")];
    for (action, loader) in paths {
        for _ in 0..2 {
            sandbox.assert_same_output("./bypaths", "out/bin/bypaths", &format!("key2 {action}"));
        }
        assert_one_event_in(&sandbox, loader);
        let log = sandbox.read("out/drift.log");
        assert!(!log.windows(8).any(|word| sandbox.read("key2").starts_with(word)));
        let listing = text(&sandbox.run(0, "cfxctl drift out").stdout);
        assert!(listing.contains("bypaths+0x") && listing.contains("--drift"), "{listing}");
        assert_eq!(sandbox.verify(1, &format!("-- key2 {action}")).verdict, Verdict::Leaks);

        sandbox.harden(&format!("--drift out {PROFILED}"));
        assert_protected(&sandbox.verify(0, &format!("-- key2 {action}")));
        assert_eq!(events_in_program(&sandbox), BTreeSet::new());
    }
    // Each build has kept what the ones before it learnt.
    assert_protected(&sandbox.verify(0, "-- key2 stores"));
}

#[test]
fn drift_is_recorded_by_daemons_and_threads_and_never_stops_a_program() {
    let sandbox = hardened();
    sandbox.assert_same_output("./bypaths", "out/bin/bypaths", "key2 stores daemon");
    assert_one_event_in(&sandbox, "loads_and_stores");
    sandbox.assert_same_output("./bypaths", "out/bin/bypaths", "key2 callees thread");
    sandbox.write("events.json", sandbox.run(0, "cfxctl drift --json out").stdout);

    let expected = sandbox.run(0, "./bypaths key2 result");
    assert_eq!(sandbox.run(0, "out/bin/bypaths key2 result emptied"), expected);
    assert_eq!(sandbox.run(0, "out/bin/bypaths key2 result"), expected);
    assert!(
        text(&sandbox.run(2, "cfxctl drift out").stderr).contains("drift.log: not a cfx drift")
    );

    sandbox.harden(&format!("--drift events.json {PROFILED}"));
    assert_protected(&sandbox.verify(0, "-- key2 callees thread"));
}

#[test]
fn drift_for_other_bytes_is_refused_and_the_folder_stays() {
    let sandbox = hardened();
    sandbox.run(0, "out/bin/bypaths key2 stores");
    let log = sandbox.read("out/drift.log");
    sandbox.compile_with("cc", "programs/bypaths", "-O1 -o bypaths");
    for (source, message) in [("out", "is for other files"), ("missing", "cannot read missing")] {
        let refusal =
            sandbox.run(2, &format!("cfxctl harden --out out --drift {source} {PROFILED}"));
        assert!(text(&refusal.stderr).contains(message), "{}", text(&refusal.stderr));
    }
    assert_eq!(sandbox.read("out/drift.log"), log);
}
