//! No result is lost in silence.

use std::os::unix::process::ExitStatusExt;

use cfx_analyzer::Observation;

use crate::harness::{Run, build_with};

#[test]
fn a_fatal_signal_loses_nothing() {
    let run = Run::of("endings");
    for (case, signal) in [("terminated", libc::SIGTERM), ("killed", libc::SIGKILL)] {
        let session = run.session();
        let output = run.command(&session, &[case]).output().unwrap();
        assert_eq!(output.status.signal(), Some(signal));
        run.finish(session, output).assert_probes(1);
    }
}

#[test]
fn stores_are_judged_before_another_process_can_know_of_them() {
    let seen = Run::of("endings").observe(&["killed_while_running"]);
    assert_eq!(seen.repeats_at("same_again"), 999);
}

#[test]
fn exec_and_confinement_lose_nothing() {
    for case in ["replaced", "confined", "filtered", "watched"] {
        let seen = Run::of("endings").observe(&[case]);
        seen.assert_probes(1);
        assert_eq!([seen.observation.warnings, seen.observation.unfollowed].concat(), [""; 0]);
    }
}

#[test]
fn code_that_cannot_be_followed_or_hardened_is_named() {
    for (case, text) in [("generated_code", "no ELF file"), ("unfollowed", "into /memfd:nameless")]
    {
        let run = Run::of("endings");
        let Observation { warnings, unfollowed, generated_code, .. } =
            run.observe(&[case]).observation;
        assert_eq!(
            generated_code,
            Vec::from_iter((case == "generated_code").then_some(run.program))
        );
        assert_eq!(unfollowed.is_empty(), case == "generated_code");
        let warnings = [warnings, unfollowed].concat();
        assert!(matches!(&warnings[..], [only] if only.contains(text)), "{warnings:?}");
    }
}

#[test]
fn a_program_in_a_jail_without_the_analyzer_runs_and_is_named() {
    let run = Run::of_file(build_with("endings", "cc -static"));
    std::fs::copy(&run.program, run.path("copy")).unwrap();
    let unfollowed = run.observe(&["jailed"]).observation.unfollowed;
    assert_eq!(unfollowed, ["the analyzer could not follow a process into /copy"]);
}
