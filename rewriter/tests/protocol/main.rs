//! Has spin try every interleaving of the model of the runtime's turns, domains and handshake.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::process::Command;

/// What the verifier prints for the model with these definitions.
fn verify(definitions: &[&str]) -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("domains.pml"), include_str!("domains.pml")).unwrap();
    let run = |command: &mut Command| {
        let output = command.current_dir(&folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let definitions = definitions.iter().map(|it| format!("-D{it}"));
    run(Command::new("spin").args(definitions).args(["-a", "domains.pml"]));
    run(Command::new("cc").args(["-O1", "-w", "-DSAFETY", "-DCOLLAPSE", "-o", "pan", "pan.c"]));
    run(Command::new(folder.path().join("pan")).args(["-n", "-m1000000"]))
}

fn assert_holds(size: [&str; 2]) {
    for memory in ["PRIVATE", "SHARED"] {
        let report = verify(&[size[0], size[1], memory]);
        println!("{report}");
        let is_cut_short = report.contains("not completed") || report.contains("depth too small");
        assert!(report.contains("errors: 0") && !is_cut_short);
    }
}

#[test]
fn no_interleaving_loses_a_store_or_deadlocks() {
    assert_holds(["THREADS=3", "INSTRUCTIONS=1"]);
}

#[test]
#[ignore = "long"]
fn soak_no_longer_interleaving_of_two_threads_does() {
    assert_holds(["THREADS=2", "INSTRUCTIONS=3"]);
}

#[test]
fn each_weakened_protocol_loses_a_store() {
    for weakening in ["NO_HANDSHAKE", "NO_LOOK_AFTER_TAKING", "NO_STEPPING", "NO_CLAIM"] {
        let report = verify(&["THREADS=3", "INSTRUCTIONS=1", weakening]);
        assert!(report.contains("assertion violated"), "{weakening}: {report}");
    }
}
