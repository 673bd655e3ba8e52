//! The loop from a missed path, through its events, to a build that has optimized code for it.

use std::ops::Range;

use cfx_formats::document::Document;
use cfx_formats::drift::Drift;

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

fn function(sandbox: &Sandbox, name: &str) -> Range<u64> {
    let symbols = text(&sandbox.run(0, "nm --print-size bypaths").stdout);
    let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
    let mut numbers = line.split(' ').map(|word| u64::from_str_radix(word, 16).unwrap());
    let start = numbers.next().unwrap();
    start..start + numbers.next().unwrap()
}

fn slow_instructions_in(sandbox: &Sandbox, name: &str) -> u64 {
    let program = drift(sandbox).modules.into_iter().filter(|it| it.path.ends_with("bypaths"));
    let function = function(sandbox, name);
    program
        .flat_map(|it| it.instructions)
        .filter(|it| function.contains(&it.0))
        .map(|it| it.1)
        .sum()
}

#[test]
fn a_missed_path_is_protected_at_once_and_measured_until_it_is_optimized() {
    let sandbox = hardened();
    let paths = [("stores", "loads_and_stores"), ("callees", "through_callees")];
    for (action, name) in paths {
        assert_protected(&sandbox.verify(0, &format!("-- key2 {action}")));
        let arguments = format!("key2 {action} long");
        sandbox.assert_same_output("./bypaths", "out/bin/bypaths", &arguments);
        // A million rounds, of a few instructions each.
        let slow = slow_instructions_in(&sandbox, name);
        assert!((1_000_000..40_000_000).contains(&slow), "{name}: {slow}");
        let log = sandbox.read("out/drift.log");
        assert!(!log.windows(8).any(|word| sandbox.read("key2").starts_with(word)));
        let listing = text(&sandbox.run(0, "cfxctl drift out").stdout);
        for part in ["bypaths+0x", name, "instructions ran in slow code", "--drift"] {
            assert!(listing.contains(part), "{listing}");
        }

        sandbox.harden(&format!("--drift out {PROFILED}"));
        sandbox.assert_same_output("./bypaths", "out/bin/bypaths", &arguments);
        assert_eq!(slow_instructions_in(&sandbox, name), 0);
        assert_protected(&sandbox.verify(0, &format!("-- key2 {action}")));
    }
    // Each build has kept what the ones before it learnt.
    sandbox.run(0, "out/bin/bypaths key2 stores long");
    assert_eq!(slow_instructions_in(&sandbox, "loads_and_stores"), 0);
    assert_eq!(drift(&sandbox).deviation_count(), 0);
}

#[test]
fn drift_is_recorded_by_daemons_and_threads_and_never_stops_a_program() {
    let sandbox = hardened();
    sandbox.assert_same_output("./bypaths", "out/bin/bypaths", "key2 stores daemon");
    assert!(slow_instructions_in(&sandbox, "loads_and_stores") > 0);
    sandbox.assert_same_output("./bypaths", "out/bin/bypaths", "key2 callees thread");
    assert!(slow_instructions_in(&sandbox, "through_callees") > 0);
    sandbox.write("events.json", sandbox.run(0, "cfxctl drift --json out").stdout);

    let expected = sandbox.run(0, "./bypaths key2 result");
    assert_eq!(sandbox.run(0, "out/bin/bypaths key2 result emptied"), expected);
    assert_eq!(sandbox.run(0, "out/bin/bypaths key2 result"), expected);
    assert!(
        text(&sandbox.run(2, "cfxctl drift out").stderr).contains("drift.log: not a cfx drift")
    );

    sandbox.harden(&format!("--drift events.json {PROFILED}"));
    sandbox.run(0, "out/bin/bypaths key2 callees thread");
    assert_eq!(slow_instructions_in(&sandbox, "through_callees"), 0);
}

#[test]
fn drift_for_other_bytes_is_refused_and_the_folder_stays() {
    let sandbox = hardened();
    sandbox.run(0, "out/bin/bypaths key2 stores long");
    let log = sandbox.read("out/drift.log");
    sandbox.compile_with("cc", "programs/bypaths", "-O1 -o bypaths");
    for (source, message) in [("out", "is for other files"), ("missing", "cannot read missing")] {
        let refusal =
            sandbox.run(2, &format!("cfxctl harden --out out --drift {source} {PROFILED}"));
        assert!(text(&refusal.stderr).contains(message), "{}", text(&refusal.stderr));
    }
    assert_eq!(sandbox.read("out/drift.log"), log);
}
