//! Each gets one message that names the cause, exit status 2, and no half-written output.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Sandbox, expect_status, text};
use crate::waiting::eventually;

#[track_caller]
fn assert_one_message(output: &Output, causes: &[&str]) {
    let stderr = text(&output.stderr);
    let messages: Vec<_> = stderr.split("cfxctl: ").skip(1).collect();
    assert_eq!(messages.len(), 1, "{stderr}");
    assert!(causes.iter().all(|cause| messages[0].contains(cause)), "{stderr}");
    assert_eq!(text(&output.stdout), "");
}

#[track_caller]
pub fn assert_refused(sandbox: &Sandbox, arguments: &str, causes: &[&str]) {
    let before = sandbox.listing(".");
    assert_one_message(
        &sandbox.run(2, &format!("cfxctl harden --out new/out {arguments}")),
        causes,
    );
    assert_eq!(sandbox.listing("."), before);
}

#[track_caller]
fn assert_program_refused(contents: &[u8], cause: &str) {
    let sandbox = Sandbox::new();
    sandbox.write("program", contents);
    fs::set_permissions(sandbox.path("program"), Permissions::from_mode(0o755)).unwrap();
    assert_refused(&sandbox, "-- ./program", &["program", cause]);
}

/// The child that `hang` started has ended, whether or not anything reaps it.
#[track_caller]
fn assert_grandchild_ends(sandbox: &Sandbox) {
    let status = format!("/proc/{}/status", text(&sandbox.read("pid")).trim());
    eventually("the child ends", || {
        fs::read_to_string(&status).map_or(true, |status| status.contains("zombie"))
    });
}

fn start(sandbox: &Sandbox, line: &str) -> Child {
    sandbox.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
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
    let sandbox = Sandbox::new();
    sandbox.compile_with("cc", "programs/empty", "-m32 -nostdlib -static -o program");
    assert_refused(&sandbox, "-- ./program", &["32-bit"]);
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
    let sandbox = Sandbox::with_mixer();
    assert_refused(&sandbox, "-- no-such-program", &["no-such-program", "PATH"]);
    assert_refused(&sandbox, "-- ./absent", &["absent", "No such file"]);
    assert_refused(&sandbox, "-- /usr", &["/usr", "not a regular file"]);
    fs::set_permissions(sandbox.path("mixer"), Permissions::from_mode(0o644)).unwrap();
    assert_refused(&sandbox, "-- ./mixer key1", &["mixer is not executable"]);
}

#[test]
fn a_missing_library() {
    let sandbox = Sandbox::new();
    sandbox.compile_with("cc", "programs/empty", "-shared -o libgone.so");
    sandbox.compile_with("cc", "programs/mixer", "-o mixer -L. -Wl,--no-as-needed -lgone");
    fs::remove_file(sandbox.path("libgone.so")).unwrap();
    assert_refused(&sandbox, "-- ./mixer key1", &["mixer needs the library libgone.so"]);
}

#[test]
fn a_command_that_fails() {
    assert_refused(
        &Sandbox::with_mixer(),
        "-- ./mixer absent",
        &["status 3", "absent: No such file"],
    );
}

#[test]
fn a_command_that_cannot_be_repeated_loses_nothing() {
    let sandbox = Sandbox::new();
    let message = sandbox.read("message1");
    let output = sandbox.run(2, "cfxctl harden --out out -- mv message1 moved");
    assert_one_message(&output, &["has to repeat it", "message1"]);
    assert_eq!(sandbox.read("moved"), message);
    let left = ["key1", "key2", "message2", "moved"].map(|name| sandbox.path(name));
    assert_eq!(sandbox.listing("."), left);
}

#[test]
fn a_command_that_hangs() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/hang");
    sandbox.write("pid", "");
    assert_refused(&sandbox, "--timeout 2 -- ./hang pid", &["did not finish within 2 s"]);
    assert_grandchild_ends(&sandbox);
}

#[test]
fn a_secret_that_is_missing() {
    let sandbox = Sandbox::with_mixer();
    assert_refused(&sandbox, "--secret-file absent -- ./mixer key1", &["secret file absent"]);
    assert_refused(&sandbox, "--secret-fd 99 -- ./mixer key1", &["descriptor 99 is not open"]);
    assert_refused(&sandbox, "--secret-socket tcp:x -- ./mixer key1", &["tcp:x"]);
}

#[test]
fn a_secret_that_is_never_read() {
    let arguments = "--secret-file key1 --secret-file key2 -- ./mixer key1";
    assert_refused(&Sandbox::with_mixer(), arguments, &["never read", "key2"]);
}

#[test]
fn a_profile_made_for_other_bytes() {
    let sandbox = Sandbox::with_mixer();
    sandbox.harden("--secret-file key1 -- ./mixer key1");
    assert_refused(&sandbox, "--profile out/profile.json -- true", &["other bytes", "true"]);
    assert_refused(&sandbox, "--profile out/report.json -- ./mixer key1", &["not a cfx profile"]);
    assert_refused(&sandbox, "-- out/bin/mixer key1", &["hardened already"]);
    sandbox.compile_with("cc", "programs/mixer", "-O1 -o mixer");
    assert_refused(
        &sandbox,
        "--profile out/profile.json -- ./mixer key1",
        &["other bytes", "mixer"],
    );
    assert_one_message(&sandbox.run(2, "cfxctl verify out"), &["mixer has changed"]);
}

#[test]
fn an_unknown_channel() {
    for list in ["power", "cache,", "ciphertext,Timing", "''"] {
        let line = format!("cfxctl harden --out out --channels {list} -- true");
        let stderr = text(&Sandbox::new().run(2, &line).stderr);
        assert!(stderr.contains("one of `ciphertext`, `cache`, `timing`"), "{stderr}");
    }
}

#[test]
fn a_folder_that_is_not_cfxs() {
    let sandbox = Sandbox::new();
    let before = sandbox.listing(".");
    assert_one_message(&sandbox.run(2, "cfxctl harden --out . -- true"), &["not empty"]);
    assert_one_message(&sandbox.run(2, "cfxctl verify ."), &["manifest.json"]);
    assert_eq!(sandbox.listing("."), before);
}

#[test]
fn ctrl_c_while_the_command_runs() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/hang");
    sandbox.write("pid", "");
    let before = sandbox.listing(".");
    let cfxctl = start(&sandbox, "cfxctl harden --out out -- ./hang pid");
    eventually("the program starts", || !sandbox.read("pid").is_empty());
    interrupt(cfxctl);
    assert_grandchild_ends(&sandbox);
    assert_eq!(sandbox.listing("."), before);
}

#[test]
fn ctrl_c_while_rewriting_keeps_the_earlier_output() {
    let sandbox = Sandbox::with_mixer();
    let earlier = sandbox.harden("--secret-file key1 -- ./mixer key1");
    let before = sandbox.listing(".");
    let cfxctl = start(&sandbox, "cfxctl harden --out out --level max -- ./mixer key1");
    eventually("the rewriting starts", || {
        sandbox.listing(".").iter().any(|it| !before.contains(it) && it.join("lib").exists())
    });
    interrupt(cfxctl);
    assert_eq!(sandbox.listing("."), before);
    assert_eq!(sandbox.report(), earlier);
    sandbox.assert_same_output("./mixer", "out/bin/mixer", "key2");
}
