//! No result is lost in silence.

use std::os::unix::process::ExitStatusExt;

use crate::harness::Run;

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
fn exec_and_confinement_lose_nothing() {
    for case in ["replaced", "confined"] {
        let seen = Run::of("endings").observe(&[case]);
        seen.assert_probes(1);
        assert_eq!(seen.observation.warnings, [""; 0]);
    }
}

#[test]
fn code_that_cannot_be_followed_or_hardened_is_named() {
    for (case, text) in [("generated_code", "no ELF file"), ("unfollowed", "into /bin/true")] {
        let warnings = Run::of("endings").observe(&[case]).observation.warnings;
        assert!(matches!(&warnings[..], [only] if only.contains(text)), "{warnings:?}");
    }
}
