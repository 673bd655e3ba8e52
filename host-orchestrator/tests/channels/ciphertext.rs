//! Secrets that would show in repeating blocks: the cases of `programs/leaks.c`.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use cfx_formats::finding::FindingKind;
use cfx_formats::report::{OpenKind, Report};

use crate::harness::{Sandbox, assert_protected, expect_status, text};
use crate::repeats;
use crate::tracee::Tracee;

const CLOSED: &str = "plain atomic x87 environment wipe selector mapped_key own_file rare_path exponent hex alphabet";

/// Two halves of 32 bytes, which are the same or not.
fn key(sandbox: &Sandbox, is_uniform: bool) -> String {
    let mut key = sandbox.read("key2");
    if is_uniform {
        key.copy_within(..32, 32);
    }
    sandbox.write("k", &key);
    hex::encode(key)
}

fn harden(sandbox: &Sandbox, cases: &str) -> Report {
    sandbox.compile("programs/leaks");
    let line = format!(
        "cfxctl harden --out out --secret-file key1 --secret-env K -- ./leaks key1 {cases}"
    );
    expect_status(0, sandbox.command(&line).env("K", key(sandbox, false)).output().unwrap());
    sandbox.report()
}

/// The instructions whose repeats tell the two keys apart.
fn leaks(sandbox: &Sandbox, program: &str, case: &str) -> Vec<u64> {
    // The two runs may differ only in their keys, and each writes to the log.
    let log = sandbox.read("out/drift.log");
    let [one, other] = [true, false].map(|is_uniform| {
        sandbox.write("out/drift.log", &log);
        let mut command = sandbox.command(&format!("{program} k {case}"));
        command.env("K", key(sandbox, is_uniform));
        repeats::record(&Tracee::start(command))
    });
    assert!(!one.is_empty());
    let addresses = one.keys().chain(other.keys().filter(|it| !one.contains_key(it)));
    addresses.copied().filter(|it| one.get(it) != other.get(it)).collect()
}

fn assert_closed(analysed: &str) {
    let sandbox = Sandbox::new();
    harden(&sandbox, analysed);
    for case in CLOSED.split(' ') {
        assert!(!leaks(&sandbox, "./leaks", case).is_empty(), "the control of {case}");
        let hardened = leaks(&sandbox, "out/bin/leaks", case);
        assert!(hardened.is_empty(), "{case}: {hardened:x?}");
    }
    let line = format!("cfxctl verify out -- key2 {CLOSED}");
    expect_status(0, sandbox.command(&line).env("K", key(&sandbox, false)).output().unwrap());
}

#[test]
fn no_case_leaks_from_a_build_that_was_analysed_on_it() {
    assert_closed(CLOSED);
}

#[test]
fn no_case_leaks_from_a_build_that_saw_its_code_with_public_data_or_not_at_all() {
    assert_closed("public");
}

#[test]
fn the_runtimes_copies_let_nobody_test_guesses_at_a_secret() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/pin");
    sandbox.write("secret", "7294\n");
    sandbox.harden("--secret-file secret -- ./pin secret");
    let learnt = |line| text(&sandbox.run(0, line).stdout);
    assert_eq!(learnt("env SHARED=1 ./pin ./pin secret"), "the PIN is 7294\n");
    assert_eq!(learnt("./pin out/bin/pin secret"), "nothing learnt from 10000 requests\n");
}

#[test]
fn what_masks_do_not_reach_is_reported_as_open() {
    let sandbox = Sandbox::new();
    let report = harden(&sandbox, "public implicit_flow secret_index signal_frame");
    assert_protected(&report.verification);
    for (case, kind) in
        [("implicit_flow", FindingKind::Branch), ("secret_index", FindingKind::Address)]
    {
        assert!(!leaks(&sandbox, "out/bin/leaks", case).is_empty(), "{case}");
        let mut open =
            report.leakage.findings.iter().filter(|it| !it.is_closed).map(|it| &it.finding);
        assert!(open.any(|it| it.kind == kind && it.at.symbol.as_deref() == Some(case)), "{case}");
    }
    assert!(report.verification.after.unwrap().secret_frames >= 64);
    let boundaries = Vec::from_iter(report.open.iter().filter(|it| it.kind == OpenKind::Boundary));
    for part in ["in unmasked signal frames", "in unmasked buffers", "leaves the flags"] {
        assert!(boundaries.iter().any(|it| it.detail.contains(part)), "{boundaries:#?}");
    }
    let summary = text(&sandbox.run(0, "cfxctl report out").stdout);
    let second_line = summary.lines().nth(1).unwrap();
    assert!(second_line.ends_with("through system-call buffers and signal frames"), "{summary}");
}

/// Looks at one block after each of 2¹⁶ stores of one secret, and then after every 2¹⁶th. That finds any
/// period up to 2³³.
fn has_period(sandbox: &Sandbox, line: &str) -> bool {
    const STEP: u64 = 1 << 16;
    let mut command = sandbox.command(line);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut requests, mut answers) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let (mut memory, mut seen) = (None, HashSet::new());
    let has_period = (0..3 * STEP).any(|look| {
        let (mut address, mut block) = ([0; 8], [0; 16]);
        requests.write_all(&u64::to_le_bytes(if look < STEP { 1 } else { STEP })).unwrap();
        answers.read_exact(&mut address).unwrap();
        let open = || File::open(format!("/proc/{}/mem", child.id())).unwrap();
        memory
            .get_or_insert_with(open)
            .read_exact_at(&mut block, u64::from_le_bytes(address))
            .unwrap();
        !seen.insert(block)
    });
    drop(requests);
    assert!(child.wait().unwrap().success());
    has_period
}

#[test]
#[ignore = "a long run"]
fn soak_masks_have_no_period_that_a_host_could_find() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/period");
    sandbox.write("requests", 1000_u64.to_le_bytes());
    sandbox.shell(0, r#""$CFXCTL" harden --out out --secret-file key1 -- ./period key1 <requests"#);
    assert!(has_period(&sandbox, "./period key2 with-32-bit-masks"));
    assert!(!has_period(&sandbox, "out/bin/period key2"));
}
