//! `--exercise`, `--ready` and `--stop-signal`, on a small server that tidies up nothing.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use cfx_formats::cost::Cost;
use cfx_formats::document::Document;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Sandbox, assert_protected, text};
use crate::site::assert_clean;
use crate::waiting::eventually;

const FIRST_PATH: &str = "--secret-file key1 --exercise './keyd ask socket 1'";
const SERVE: &str = "-- ./keyd serve key1 socket";
const DAEMON: &str = "-- ./keyd daemon key1 socket";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_with("musl-gcc -static", "programs/keyd", "-o keyd");
    sandbox
}

fn processes(sandbox: &Sandbox) -> usize {
    let folders = fs::read_dir("/proc").unwrap().flatten().map(|it| it.path().join("cwd"));
    folders.filter(|it| fs::read_link(it).is_ok_and(|it| it.starts_with(sandbox.path("")))).count()
}

fn assert_nothing_is_left(sandbox: &Sandbox) {
    assert_eq!(processes(sandbox), 0);
    assert!(!sandbox.path("socket").exists());
}

#[test]
fn verify_repeats_the_recorded_exercises_or_takes_others() {
    let sandbox = sandbox();
    let report = sandbox.harden(&format!("{FIRST_PATH} --ready socket --stop-signal USR1 {SERVE}"));
    assert_protected(&report.verification);
    fs::remove_file(sandbox.path("got-usr1")).unwrap();
    sandbox.shell(0, "mkdir elsewhere; cd elsewhere; $CFXCTL verify ../out");
    assert!(sandbox.path("got-usr1").exists() && !sandbox.path("got-term").exists());

    assert_protected(&sandbox.verify(0, "--exercise './keyd ask socket 2'"));
    let differing = sandbox.verify(1, "--exercise './keyd ask socket h'").output.different;
    assert_eq!(differing, ["the output of exercise 1 (./keyd ask socket h)"]);
    let failing = sandbox.verify(1, "--exercise './keyd ask socket h | grep -x 0'");
    assert!(failing.output.different[0].contains("failed exercise 1"), "{failing:#?}");
    assert_protected(&sandbox.verify(0, "-- serve key2 socket"));
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_daemon_is_followed_into_the_background_and_stopped() {
    let sandbox = sandbox();
    for ready in ["", "--ready socket", "--ready-run './keyd ask socket 1'"] {
        assert_protected(&sandbox.harden(&format!("{FIRST_PATH} {ready} {DAEMON}")).verification);
        fs::remove_file(sandbox.path("got-term")).unwrap();
        assert_nothing_is_left(&sandbox);
    }
    let stopped_by_an_exercise = "--exercise './keyd ask socket q || true'";
    let report = sandbox.harden(&format!("{FIRST_PATH} {stopped_by_an_exercise} {DAEMON}"));
    assert_protected(&report.verification);
    let unexercised = sandbox.run(0, &format!("cfxctl harden --out out {DAEMON}"));
    assert!(text(&unexercised.stderr).contains("drive it with --exercise"));
    assert_nothing_is_left(&sandbox);
}

#[test]
fn bench_counts_the_memory_of_the_server_and_not_of_its_client() {
    let sandbox = sandbox();
    sandbox.harden(&format!("{FIRST_PATH} {DAEMON}"));
    let measure = |status, exercise: &str| {
        let line = format!("cfxctl bench --json out --runs 1 --warmup 0 --exercise '{exercise}'");
        Cost::from_json(&sandbox.run(status, &line).stdout).unwrap()
    };
    let cost = measure(0, "./keyd ask socket 1; dd if=/dev/zero of=/dev/null bs=64M count=1");
    let memory = cost.figures.unwrap().peak_memory_bytes.original.median;
    assert!(cost.is_server && 0.0 < memory && memory < f64::from(32 << 20), "{cost:?}");
    assert_eq!(measure(1, "./keyd ask socket h").figures, None);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_script_may_start_and_drive_the_server_itself() {
    let sandbox = sandbox();
    sandbox.write("run", "rm -f socket; ./keyd daemon key1 socket && ./keyd ask socket 1");
    assert_protected(&sandbox.harden("--secret-file key1 -- sh run").verification);
    assert!(sandbox.path("out/bin/keyd").exists());
    assert_eq!(processes(&sandbox), 0);
}

#[test]
fn ssh_agent_may_run_its_own_command() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "ssh-keygen -q -N '' -t ed25519 -f id");
    let report = sandbox.harden("--secret-socket socket -- ssh-agent -a socket ssh-add id");
    assert_clean(&report.verification);
    assert_nothing_is_left(&sandbox);
}

#[test]
fn a_server_that_misbehaves_is_explained_and_leaves_nothing() {
    let sandbox = sandbox();
    let _taken = UnixListener::bind(sandbox.path("taken")).unwrap();
    let ask = "--exercise './keyd ask socket 1'";
    for (arguments, causes) in [
        (format!("--ready socket {SERVE}"), &["at least one --exercise"][..]),
        (format!("{ask} --ready localhost:80 {SERVE}"), &["expected tcp:PORT"]),
        (format!("{ask} --ready tcp:0 {SERVE}"), &["expected tcp:PORT"]),
        (format!("{ask} --stop-signal NICELY {SERVE}"), &["expected TERM"]),
        (format!("{ask} --ready key1 {SERVE}"), &["key1 is not a socket"]),
        (format!("{ask} --ready taken {SERVE}"), &["already listens"]),
        (format!("{ask} --timeout 1 {SERVE}"), &["needs --ready"]),
        (format!("{ask} --timeout 1 --ready other {DAEMON}"), &["not ready", "nothing listens"]),
        (
            format!("{ask} --ready socket -- ./keyd serve missing socket"),
            &["status 3 before it was ready", "no key"],
        ),
        (
            format!("--exercise './keyd ask other 1' {DAEMON}"),
            &["failed exercise 1", "status 7", "no answer"],
        ),
        (format!("--exercise 'sleep 99' --timeout 1 {DAEMON}"), &["did not finish within 1 s"]),
        (
            format!("--exercise './keyd ask socket x; sleep 1' {DAEMON}"),
            &["SIGABRT", "during exercise 1"],
        ),
    ] {
        let said = text(&sandbox.run(2, &format!("cfxctl harden --out out {arguments}")).stderr);
        assert!(causes.iter().all(|cause| said.contains(cause)), "{arguments}: {said}");
        assert!(!sandbox.path("out").exists());
        assert_nothing_is_left(&sandbox);
    }
}

#[test]
fn a_daemon_goes_when_cfxctl_is_interrupted_or_killed() {
    for signal in [Signal::INT, Signal::KILL] {
        let sandbox = sandbox();
        let line = format!("cfxctl harden --out out --exercise 'touch begun; sleep 999' {DAEMON}");
        let mut cfxctl = sandbox.command(&line).stderr(Stdio::null()).spawn().unwrap();
        eventually("the exercise begins", || sandbox.path("begun").exists());
        kill_process(Pid::from_child(&cfxctl), signal).unwrap();
        assert!(!cfxctl.wait().unwrap().success());
        eventually("every process goes", || processes(&sandbox) == 0);
    }
}
