//! Each gets one message that names the cause, exit status 2, and no half-written output.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Output, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Bench, expect_status, text};

#[track_caller]
fn assert_one_message(output: &Output, causes: &[&str]) {
    let stderr = text(&output.stderr);
    let messages: Vec<_> = stderr.split("cfxctl: ").skip(1).collect();
    assert_eq!(messages.len(), 1, "{stderr}");
    assert!(causes.iter().all(|cause| messages[0].contains(cause)), "{stderr}");
    assert_eq!(text(&output.stdout), "");
}

#[track_caller]
pub fn assert_refused(bench: &Bench, arguments: &str, causes: &[&str]) {
    let before = bench.listing(".");
    assert_one_message(&bench.run(2, &format!("cfxctl harden --out new/out {arguments}")), causes);
    assert_eq!(bench.listing("."), before);
}

#[track_caller]
fn assert_program_refused(contents: &[u8], cause: &str) {
    let bench = Bench::new();
    bench.write("program", contents);
    fs::set_permissions(bench.path("program"), Permissions::from_mode(0o755)).unwrap();
    assert_refused(&bench, "-- ./program", &["program", cause]);
}

#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "waited in vain");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The child that `hang` started has ended, whether or not anything reaps it.
#[track_caller]
fn assert_grandchild_ends(bench: &Bench) {
    let status = format!("/proc/{}/status", text(&bench.read("pid")).trim());
    wait_until(|| fs::read_to_string(&status).map_or(true, |status| status.contains("zombie")));
}

fn start(bench: &Bench, line: &str) -> Child {
    bench.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn interrupt(cfxctl: Child) {
    kill_process(Pid::from_child(&cfxctl), Signal::INT).unwrap();
    assert_one_message(&expect_status(2, cfxctl.wait_with_output().unwrap()), &["interrupted"]);
}

#[test]
fn a_script() {
    assert_program_refused(b"#!/bin/sh\necho hello\n", "script");
}

#[test]
fn a_32_bit_program() {
    let bench = Bench::new();
    bench.compile_with("cc", "programs/empty", "-m32 -nostdlib -static -o program");
    assert_refused(&bench, "-- ./program", &["32-bit"]);
}

#[test]
fn an_arm_program() {
    const MACHINE_OFFSET: usize = 18;
    const AARCH64: u8 = 183;
    let mut program = fs::read("/bin/true").unwrap();
    program[MACHINE_OFFSET] = AARCH64;
    assert_program_refused(&program, "Arm");
}

#[test]
fn a_truncated_program() {
    let program = fs::read("/bin/true").unwrap();
    for length in [10, 100, program.len() / 2] {
        assert_program_refused(&program[..length], "truncated");
    }
}

#[test]
fn a_program_that_cannot_be_found_or_run() {
    let bench = Bench::with_mixer();
    assert_refused(&bench, "-- no-such-program", &["no-such-program", "PATH"]);
    assert_refused(&bench, "-- ./absent", &["absent", "No such file"]);
    assert_refused(&bench, "-- /usr", &["/usr", "not a regular file"]);
    fs::set_permissions(bench.path("mixer"), Permissions::from_mode(0o644)).unwrap();
    assert_refused(&bench, "-- ./mixer key1", &["mixer is not executable"]);
}

#[test]
fn a_missing_library() {
    let bench = Bench::new();
    bench.compile_with("cc", "programs/empty", "-shared -o libgone.so");
    bench.compile_with("cc", "programs/mixer", "-o mixer -L. -Wl,--no-as-needed -lgone");
    fs::remove_file(bench.path("libgone.so")).unwrap();
    assert_refused(&bench, "-- ./mixer key1", &["mixer needs the library libgone.so"]);
}

#[test]
fn a_command_that_fails() {
    assert_refused(
        &Bench::with_mixer(),
        "-- ./mixer absent",
        &["status 3", "absent: No such file"],
    );
}

#[test]
fn a_command_that_cannot_be_repeated_loses_nothing() {
    let bench = Bench::new();
    let message = bench.read("message1");
    let output = bench.run(2, "cfxctl harden --out out -- mv message1 moved");
    assert_one_message(&output, &["has to repeat it", "message1"]);
    assert_eq!(bench.read("moved"), message);
    let left = ["key1", "key2", "message2", "moved"].map(|name| bench.path(name));
    assert_eq!(bench.listing("."), left);
}

#[test]
fn a_command_that_hangs() {
    let bench = Bench::new();
    bench.compile("programs/hang");
    bench.write("pid", "");
    assert_refused(&bench, "--timeout 2 -- ./hang pid", &["did not finish within 2 s"]);
    assert_grandchild_ends(&bench);
}

#[test]
fn a_secret_that_is_missing() {
    let bench = Bench::with_mixer();
    assert_refused(&bench, "--secret-file absent -- ./mixer key1", &["secret file absent"]);
    assert_refused(&bench, "--secret-fd 99 -- ./mixer key1", &["descriptor 99 is not open"]);
    assert_refused(&bench, "--secret-socket tcp:x -- ./mixer key1", &["tcp:x"]);
}

#[test]
fn a_secret_that_is_never_read() {
    let arguments = "--secret-file key1 --secret-file key2 -- ./mixer key1";
    assert_refused(&Bench::with_mixer(), arguments, &["never read", "key2"]);
}

#[test]
fn a_profile_made_for_other_bytes() {
    let bench = Bench::with_mixer();
    bench.harden("--secret-file key1 -- ./mixer key1");
    assert_refused(&bench, "--profile out/profile.json -- true", &["other bytes", "true"]);
    assert_refused(&bench, "--profile out/report.json -- ./mixer key1", &["not a cfx profile"]);
    assert_refused(&bench, "-- out/bin/mixer key1", &["hardened already"]);
    bench.compile_with("cc", "programs/mixer", "-O1 -o mixer");
    assert_refused(&bench, "--profile out/profile.json -- ./mixer key1", &["other bytes", "mixer"]);
    assert_one_message(&bench.run(2, "cfxctl verify out"), &["mixer has changed"]);
}

#[test]
fn an_unknown_channel() {
    for list in ["power", "cache,", "ciphertext,Timing", "''"] {
        let line = format!("cfxctl harden --out out --channels {list} -- true");
        let stderr = text(&Bench::new().run(2, &line).stderr);
        assert!(stderr.contains("one of `ciphertext`, `cache`, `timing`"), "{stderr}");
    }
}

#[test]
fn a_folder_that_is_not_cfxs() {
    let bench = Bench::new();
    let before = bench.listing(".");
    assert_one_message(&bench.run(2, "cfxctl harden --out . -- true"), &["not empty"]);
    assert_one_message(&bench.run(2, "cfxctl verify ."), &["manifest.json"]);
    assert_eq!(bench.listing("."), before);
}

#[test]
fn ctrl_c_while_the_command_runs() {
    let bench = Bench::new();
    bench.compile("programs/hang");
    bench.write("pid", "");
    let before = bench.listing(".");
    let cfxctl = start(&bench, "cfxctl harden --out out -- ./hang pid");
    wait_until(|| !bench.read("pid").is_empty());
    interrupt(cfxctl);
    assert_grandchild_ends(&bench);
    assert_eq!(bench.listing("."), before);
}

#[test]
fn ctrl_c_while_rewriting_keeps_the_earlier_output() {
    let bench = Bench::with_mixer();
    let earlier = bench.harden("--secret-file key1 -- ./mixer key1");
    let before = bench.listing(".");
    let cfxctl = start(&bench, "cfxctl harden --out out --level max -- ./mixer key1");
    wait_until(|| {
        bench.listing(".").iter().any(|it| !before.contains(it) && it.join("lib").exists())
    });
    interrupt(cfxctl);
    assert_eq!(bench.listing("."), before);
    assert_eq!(bench.report(), earlier);
    bench.assert_same_output("./mixer", "out/bin/mixer", "key2");
}
