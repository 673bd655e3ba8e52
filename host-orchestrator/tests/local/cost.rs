//! `cfxctl bench`. Nothing here depends on how long a run takes.

use std::fs;

use cfx_formats::cost::Cost;
use cfx_formats::document::Document;

use crate::harness::{Sandbox, text};

fn hardened_spender() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_with("musl-gcc -static", "programs/spender", "-o spender");
    fs::create_dir(sandbox.path("log")).unwrap();
    sandbox.harden("--secret-file key1 -- ./spender key1 plain");
    sandbox
}

/// The result, and the order of the original's and the hardened program's runs.
#[track_caller]
fn measure(sandbox: &Sandbox, status: i32, arguments: &str) -> (Cost, String) {
    sandbox.write("log/runs", "");
    let printed = sandbox.run(status, &format!("cfxctl bench --json out {arguments}")).stdout;
    (Cost::from_json(&printed).unwrap(), text(&sandbox.read("log/runs")))
}

#[test]
fn both_programs_run_in_turn_and_their_children_count() {
    let sandbox = hardened_spender();
    let (cost, order) = measure(&sandbox, 0, "--runs 3");
    assert_eq!(order, "OHHOOHHOO");
    assert_eq!(cost.output.same, ["exit status", "standard output", "standard error"]);
    assert!(cost.runs == 3 && !cost.is_server);
    let hoard = f64::from(64 << 20);
    assert!(cost.figures.unwrap().peak_memory_bytes.original.most < hoard);

    let (cost, order) = measure(&sandbox, 0, "--runs 1 --warmup 0 -- key2 hoard-in-child");
    assert_eq!(order, "OHO");
    let memory = cost.figures.unwrap().peak_memory_bytes;
    assert!(
        memory.original.least > hoard * 0.9 && memory.hardened.least > hoard * 0.9,
        "{memory:?}"
    );
    assert_eq!(memory.ratio.unwrap().median, memory.hardened.median / memory.original.median);

    let summary = text(&sandbox.run(0, "cfxctl bench out --runs 2").stdout);
    for words in ["medians of 2 runs", "wall-clock time", "processor time", "peak memory"] {
        assert!(summary.contains(words), "{summary}");
    }
}

#[test]
fn a_program_that_goes_wrong_in_any_run_gets_no_figures() {
    let sandbox = hardened_spender();
    let (cost, _) = measure(&sandbox, 1, "--runs 3 -- key1 differ-once");
    assert_eq!((cost.output.different, cost.figures), (vec!["standard output".into()], None));
    let (cost, order) = measure(&sandbox, 1, "-- key1 fail");
    assert!(cost.figures.is_none() && cost.output.different[0].contains("status 5"), "{cost:?}");
    assert_eq!(order.matches('H').count(), 1);
}

#[test]
fn what_cannot_be_measured_is_refused_with_its_cause() {
    let sandbox = hardened_spender();
    fs::create_dir(sandbox.path("release")).unwrap();
    sandbox.write("release/release.json", "{}");
    fs::remove_file(sandbox.path("key1")).unwrap();
    for (arguments, cause) in [
        ("log", "give a folder that `cfxctl harden --out` wrote"),
        ("release", "emulated"),
        ("out --runs 0", "--runs"),
        ("out", "key1 is gone"),
        ("out -- missing plain", "the command exited with status 3"),
        ("out --ready socket -- key2 plain", "at least one --exercise"),
    ] {
        let said = text(&sandbox.run(2, &format!("cfxctl bench {arguments}")).stderr);
        assert!(said.contains(cause), "{arguments}: {said}");
    }
}
