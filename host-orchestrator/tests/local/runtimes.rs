//! Programs whose own runtimes read return addresses, move stacks or preempt by signal.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;

use crate::harness::{Sandbox, assert_protected, text};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/local/programs");

/// The profiled run is a short one, so the long one meets what the analysis never saw.
fn assert_hardens(sandbox: &Sandbox, name: &str, [short, long]: [u32; 2]) {
    let report = sandbox.harden(&format!("--secret-file key1 -- ./{name} key1 {short}"));
    assert_protected(&report.verification);
    let [original, hardened] = [".", "out/bin"].map(|folder| format!("{folder}/{name}"));
    sandbox.assert_same_output(&original, &hardened, &format!("key2 {long}"));
}

#[test]
fn return_addresses_are_the_originals() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/return_addresses");
    assert_hardens(&sandbox, "return_addresses", [3, 5000]);
}

#[test]
fn ocaml_collects() {
    let sandbox = Sandbox::new();
    sandbox.run(0, &format!("cp '{PROGRAMS}/collector.ml' ."));
    sandbox.run(0, "ocamlopt -o collector collector.ml");
    assert_hardens(&sandbox, "collector", [100, 100_000]);
}

#[test]
fn go_moves_stacks_and_preempts() {
    let sandbox = Sandbox::new();
    sandbox.run(0, &format!("go build -ldflags=-s -o goroutines '{PROGRAMS}/goroutines.go'"));
    assert_hardens(&sandbox, "goroutines", [1000, 20_000_000]);
}

#[test]
fn go_with_cgo_works() {
    let sandbox = Sandbox::new();
    sandbox.write("manifest", format!(r#"{{"schemaVersion": 2, "key": "{}"}}"#, "5e".repeat(100)));
    let report = sandbox.harden("--secret-file manifest -- skopeo manifest-digest manifest");
    assert_protected(&report.verification);
    sandbox.assert_same_output("skopeo", "out/bin/skopeo", "copy --help");
}

/// Each is hardened from a run that tests nothing.
#[test]
#[ignore = "a long run"]
fn soak_gos_own_tests_give_the_same_verdicts() {
    let format = "{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{.Dir}}{{end}}";
    let listing =
        Sandbox::new().run(0, &format!("go list -f '{format}' runtime sync/... crypto/..."));
    let (mut count, mut differences) = (0, Vec::new());
    for (package, folder) in text(&listing.stdout).lines().filter_map(|it| it.split_once(' ')) {
        let sandbox = Sandbox::new();
        sandbox.run(0, &format!("go test -c -o test {package}"));
        sandbox.harden("-- ./test -test.list NONE");
        let [expected, found] = ["./test", "out/bin/test"].map(|program| {
            let mut command = sandbox.command(&format!("{program} -test.short -test.v"));
            // One test has another program disassemble the file of that name.
            command.arg0(sandbox.path("test"));
            let printed = text(&command.current_dir(folder).output().unwrap().stdout);
            let verdicts =
                printed.lines().filter_map(|it| it.strip_prefix("--- ")?.split_once(" ("));
            BTreeSet::from_iter(verdicts.map(|(verdict, _)| format!("{package} {verdict}")))
        });
        count += expected.len();
        differences.extend(expected.symmetric_difference(&found).cloned());
    }
    println!("{count} tests");
    assert!(count > 500 && differences.is_empty(), "{differences:#?}");
}
