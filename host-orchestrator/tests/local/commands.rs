//! Commands as people write them: with pipes, result files, randomness and other arguments.

use std::fs;
use std::process::Stdio;

use cfx_formats::report::{OpenKind, Verdict};

use crate::harness::{Sandbox, assert_protected, expect_status, text};

#[test]
fn the_folder_moves_and_verify_checks_what_is_in_it() {
    let sandbox = Sandbox::with_mixer();
    let summary =
        sandbox.run(0, "cfxctl harden --out first --secret-file key1 -- ./mixer key1").stdout;
    for part in [
        ": protected\n",
        "modules",
        "secret stores protected",
        " 0 after",
        "STILL OPEN",
        "Left open",
    ] {
        assert!(text(&summary).contains(part), "{}", text(&summary));
    }
    fs::rename(sandbox.path("first"), sandbox.path("out")).unwrap();
    sandbox.assert_same_output("./mixer", "out/bin/mixer", "key2");
    sandbox.shell(0, r#"cd out/lib && "$CFXCTL" verify .. && "$CFXCTL" verify .. -- ../../key2"#);

    // The analyzer's own path is longer than the launcher's, which it has to stand in for.
    sandbox.shell(0, r#"mkdir scratch && TMPDIR=$PWD/scratch "$CFXCTL" verify out"#);
    assert!(sandbox.listing("scratch").is_empty());

    // A run that reads no secret proves nothing.
    let stderr = text(&sandbox.run(2, "cfxctl verify out -- -").stderr);
    assert!(stderr.contains("read no secret"), "{stderr}");
    let stderr = text(&sandbox.run(2, "cfxctl verify out --secret-file key2 -- key1").stderr);
    assert!(stderr.contains("never read"), "{stderr}");

    fs::copy(sandbox.path("mixer"), sandbox.path("out/lib/mixer")).unwrap();
    let stderr = text(&sandbox.run(1, "cfxctl verify out").stderr);
    assert!(stderr.contains("lib/mixer is not the file that harden wrote"), "{stderr}");
}

#[test]
fn a_launcher_with_a_short_path_is_verified() {
    let sandbox = Sandbox::new();
    sandbox.compile_with("cc", "cases/byte_swap", "-o s");
    let short = tempfile::Builder::new().prefix("").tempdir().unwrap();
    let out = short.path().display();
    sandbox.run(0, &format!("cfxctl harden --out '{out}' --secret-file key1 -- ./s key1 message1"));
    sandbox.run(0, &format!("cfxctl verify '{out}'"));
}

#[test]
fn a_longer_copy_of_a_secret_takes_another_path_through_memcpy_and_is_masked() {
    let sandbox = Sandbox::new();
    sandbox.write("short", &sandbox.read("key1")[..32]);
    sandbox.write("long", vec![0x5a; 5000]);
    sandbox.harden("--secret-file short -- base64 short");
    assert_protected(&sandbox.verify(0, "-- long"));
    fs::remove_file(sandbox.path("short")).unwrap();
    assert!(text(&sandbox.run(2, "cfxctl verify out").stderr).contains("short is gone"));
}

#[test]
fn a_secret_is_followed_through_a_pipe_and_a_file() {
    let sandbox = Sandbox::new();
    let report = sandbox.harden("--secret-file key1 -- sh -c 'cat key1 | sha256sum'");
    assert_protected(&report.verification);
    assert!(sandbox.path("out/bin/sha256sum").exists());

    let report = sandbox.harden("--secret-file key1 -- sh -c 'cat key1 > copy; sha256sum copy'");
    assert_protected(&report.verification);
}

#[test]
fn a_missed_path_is_protected_with_its_profile_and_without() {
    let sandbox = Sandbox::with_mixer();
    sandbox.harden("--secret-file key1 -- ./mixer key1");
    sandbox.assert_same_output("./mixer", "out/bin/mixer", "key2 stir");
    assert_protected(&sandbox.verify(0, "-- key2 stir"));

    sandbox.harden("--secret-file key1 -- ./mixer key1 stir");
    sandbox.harden("--secret-file key1 --profile out/profile.json -- ./mixer key1");
    assert_protected(&sandbox.verify(0, "--secret-file key2 -- key2 stir"));
}

#[test]
fn piped_input_reaches_every_run_and_is_replayed_by_verify() {
    let sandbox = Sandbox::with_mixer();
    // Late, and longer than a pipe holds.
    sandbox.shell(
        0,
        r#"{ sleep 0.3; seq 20000; } | tee sent |
           "$CFXCTL" harden --out out --secret-file key1 -- ./mixer key1 input"#,
    );
    assert_protected(&sandbox.report().verification);
    assert_eq!(sandbox.read("out/stdin"), sandbox.read("sent"));
    assert!(text(&sandbox.run(0, "cfxctl verify out").stderr).contains("Replaying"));
    let stderr = sandbox.shell(0, r#""$CFXCTL" verify out <message2"#).stderr;
    assert!(!text(&stderr).contains("Replaying"));
}

#[test]
fn secret_input_is_never_stored() {
    let sandbox = Sandbox::with_mixer();
    for script in [
        r#"cat key1 | "$CFXCTL" harden --out out --secret-fd 0 -- ./mixer -"#,
        r#""$CFXCTL" harden --out out --secret-file key1 -- ./mixer - <key1"#,
        r#""$CFXCTL" harden --out out --secret-fd 5 -- ./mixer /dev/fd/5 5< <(cat key1)"#,
    ] {
        sandbox.shell(0, script);
        assert_protected(&sandbox.report().verification);
        assert!(!sandbox.path("out/stdin").exists(), "{script}");
    }
    sandbox.shell(0, r#""$CFXCTL" verify out 5<key2"#);
}

#[test]
fn an_idle_pipe_and_random_output_do_not_stop_hardening() {
    let sandbox = Sandbox::with_mixer();
    let (idle, _kept_open) = std::io::pipe().unwrap();
    let mut harden =
        sandbox.command("cfxctl harden --out out --secret-file key1 -- ./mixer key1 random");
    let output = expect_status(0, harden.stdin(Stdio::from(idle)).output().unwrap());
    assert!(text(&output.stdout).contains("its output is not comparable"));
    assert!(sandbox.report().open.iter().any(|item| item.kind == OpenKind::UncomparedOutput));
    assert_eq!(sandbox.verify(0, "").output.not_comparable, ["standard output"]);
}

#[test]
fn result_files_are_compared_and_the_users_copy_survives() {
    let sandbox = Sandbox::with_mixer();
    let verification =
        sandbox.harden("--secret-file key1 -- ./mixer key1 create result").verification;
    assert_protected(&verification);
    assert!(verification.output.same.iter().any(|output| output.ends_with("/result")));
    assert_eq!(sandbox.read("result"), sandbox.run(0, "./mixer key1").stdout);

    sandbox.write("result", "edited since");
    assert_protected(&sandbox.verify(0, ""));
    assert_eq!(sandbox.read("result"), b"edited since");

    for (arguments, output) in [("create-layout other", "/other"), ("print-layout", "output")] {
        let verification = sandbox.verify(1, &format!("-- key1 {arguments}"));
        assert_eq!(verification.verdict, Verdict::Differs);
        assert!(matches!(&verification.output.different[..], [only] if only.ends_with(output)));
    }
}

#[test]
fn randomness_is_secret_unless_declared_public() {
    let sandbox = Sandbox::new();
    let command = "-- od -N 64 /dev/urandom";
    assert_eq!(sandbox.harden(command).verification.verdict, Verdict::Protected);
    let report = sandbox.harden(&format!("--public-randomness {command}"));
    assert_eq!(report.verification.verdict, Verdict::NoSecret);
    assert_eq!(sandbox.verify(2, "").verdict, Verdict::NoSecret);
}

#[test]
fn a_secret_that_arrives_over_a_socket() {
    let sandbox = Sandbox::with_mixer();
    let report = sandbox.harden("--secret-socket door -- ./mixer message1 socket door");
    assert_protected(&report.verification);
}

#[test]
fn a_program_that_was_not_watched_is_not_called_protected() {
    let sandbox = Sandbox::with_mixer();
    let report = sandbox.harden("--secret-file key1 -- ./mixer key1 balk");
    assert_eq!(report.verification.verdict, Verdict::Unobserved);
    assert_eq!(sandbox.verify(2, "").after, None);
}
