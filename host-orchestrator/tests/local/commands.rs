//! Commands as people write them: with pipes, result files, randomness and other arguments.

use std::fs;
use std::process::Stdio;

use cfx_formats::report::{OpenKind, Verdict};

use crate::harness::{Bench, assert_protected, expect_status, text};

#[test]
fn the_folder_moves_and_verify_checks_what_is_in_it() {
    let bench = Bench::with_mixer();
    let summary =
        bench.run(0, "cfxctl harden --out first --secret-file key1 -- ./mixer key1").stdout;
    for part in [": protected\n", "modules", "secret stores protected", " 0 after", "Left open"] {
        assert!(text(&summary).contains(part), "{}", text(&summary));
    }
    fs::rename(bench.path("first"), bench.path("out")).unwrap();
    bench.assert_same_output("./mixer", "out/bin/mixer", "key2");
    bench.shell(0, r#"cd out/lib && "$CFXCTL" verify .. && "$CFXCTL" verify .. -- ../../key2"#);

    // The analyzer's own path is longer than the launcher's, which it has to stand in for.
    bench.shell(0, r#"mkdir scratch && TMPDIR=$PWD/scratch "$CFXCTL" verify out"#);
    assert!(bench.listing("scratch").is_empty());

    // A run that reads no secret proves nothing.
    let stderr = text(&bench.run(2, "cfxctl verify out -- -").stderr);
    assert!(stderr.contains("read no secret"), "{stderr}");
    let stderr = text(&bench.run(2, "cfxctl verify out --secret-file key2 -- key1").stderr);
    assert!(stderr.contains("never read"), "{stderr}");

    fs::copy(bench.path("mixer"), bench.path("out/lib/mixer")).unwrap();
    let stderr = text(&bench.run(1, "cfxctl verify out").stderr);
    assert!(stderr.contains("lib/mixer is not the file that harden wrote"), "{stderr}");
}

#[test]
fn a_launcher_with_a_short_path_is_verified() {
    let bench = Bench::new();
    bench.compile_with("cc", "cases/byte_swap", "-o s");
    let short = tempfile::Builder::new().prefix("").tempdir().unwrap();
    let out = short.path().display();
    bench.run(0, &format!("cfxctl harden --out '{out}' --secret-file key1 -- ./s key1 message1"));
    bench.run(0, &format!("cfxctl verify '{out}'"));
}

#[test]
fn a_longer_copy_of_a_secret_takes_another_path_through_memcpy_and_is_masked() {
    let bench = Bench::new();
    bench.write("short", &bench.read("key1")[..32]);
    bench.write("long", vec![0x5a; 5000]);
    bench.harden("--secret-file short -- base64 short");
    assert_protected(&bench.verify(0, "-- long"));
    fs::remove_file(bench.path("short")).unwrap();
    assert!(text(&bench.run(2, "cfxctl verify out").stderr).contains("short is gone"));
}

#[test]
fn a_secret_is_followed_through_a_pipe_but_not_through_a_file() {
    let bench = Bench::new();
    let report = bench.harden("--secret-file key1 -- sh -c 'cat key1 | sha256sum'");
    assert_protected(&report.verification);
    assert!(bench.path("out/bin/sha256sum").exists());

    let report = bench.harden("--secret-file key1 -- sh -c 'cat key1 > copy; sha256sum copy'");
    assert_eq!(report.verification.verdict, Verdict::NoSecret);
    assert!(
        report.open.iter().any(|item| item.detail.contains("through a named file")),
        "{:#?}",
        report.open
    );
}

#[test]
fn a_missed_path_leaks_until_its_profile_is_merged() {
    let bench = Bench::with_mixer();
    bench.harden("--secret-file key1 -- ./mixer key1");
    bench.assert_same_output("./mixer", "out/bin/mixer", "key2 stir");
    assert_eq!(bench.verify(1, "-- key2 stir").verdict, Verdict::Leaks);

    bench.harden("--secret-file key1 -- ./mixer key1 stir");
    bench.harden("--secret-file key1 --profile out/profile.json -- ./mixer key1");
    assert_protected(&bench.verify(0, "--secret-file key2 -- key2 stir"));
}

#[test]
fn piped_input_reaches_every_run_and_is_replayed_by_verify() {
    let bench = Bench::with_mixer();
    // Late, and longer than a pipe holds.
    bench.shell(
        0,
        r#"{ sleep 0.3; seq 20000; } | tee sent |
           "$CFXCTL" harden --out out --secret-file key1 -- ./mixer key1 input"#,
    );
    assert_protected(&bench.report().verification);
    assert_eq!(bench.read("out/stdin"), bench.read("sent"));
    assert!(text(&bench.run(0, "cfxctl verify out").stderr).contains("Replaying"));
    let stderr = bench.shell(0, r#""$CFXCTL" verify out <message2"#).stderr;
    assert!(!text(&stderr).contains("Replaying"));
}

#[test]
fn secret_input_is_never_stored() {
    let bench = Bench::with_mixer();
    for script in [
        r#"cat key1 | "$CFXCTL" harden --out out --secret-fd 0 -- ./mixer -"#,
        r#""$CFXCTL" harden --out out --secret-file key1 -- ./mixer - <key1"#,
        r#""$CFXCTL" harden --out out --secret-fd 5 -- ./mixer /dev/fd/5 5< <(cat key1)"#,
    ] {
        bench.shell(0, script);
        assert_protected(&bench.report().verification);
        assert!(!bench.path("out/stdin").exists(), "{script}");
    }
    bench.shell(0, r#""$CFXCTL" verify out 5<key2"#);
}

#[test]
fn an_idle_pipe_and_random_output_do_not_stop_hardening() {
    let bench = Bench::with_mixer();
    let (idle, _kept_open) = std::io::pipe().unwrap();
    let mut harden =
        bench.command("cfxctl harden --out out --secret-file key1 -- ./mixer key1 random");
    let output = expect_status(0, harden.stdin(Stdio::from(idle)).output().unwrap());
    assert!(text(&output.stdout).contains("its output is not comparable"));
    assert!(bench.report().open.iter().any(|item| item.kind == OpenKind::UncomparedOutput));
    assert_eq!(bench.verify(0, "").output.not_comparable, ["standard output"]);
}

#[test]
fn result_files_are_compared_and_the_users_copy_survives() {
    let bench = Bench::with_mixer();
    let verification =
        bench.harden("--secret-file key1 -- ./mixer key1 create result").verification;
    assert_protected(&verification);
    assert!(verification.output.same.iter().any(|output| output.ends_with("/result")));
    assert_eq!(bench.read("result"), bench.run(0, "./mixer key1").stdout);

    bench.write("result", "edited since");
    assert_protected(&bench.verify(0, ""));
    assert_eq!(bench.read("result"), b"edited since");

    for (arguments, output) in [("create-layout other", "/other"), ("print-layout", "output")] {
        let verification = bench.verify(1, &format!("-- key1 {arguments}"));
        assert_eq!(verification.verdict, Verdict::Differs);
        assert!(matches!(&verification.output.different[..], [only] if only.ends_with(output)));
    }
}

#[test]
fn randomness_is_secret_unless_declared_public() {
    let bench = Bench::new();
    let command = "-- od -N 64 /dev/urandom";
    assert_eq!(bench.harden(command).verification.verdict, Verdict::Protected);
    let report = bench.harden(&format!("--public-randomness {command}"));
    assert_eq!(report.verification.verdict, Verdict::NoSecret);
    assert_eq!(bench.verify(2, "").verdict, Verdict::NoSecret);
}

#[test]
fn a_secret_that_arrives_over_a_socket() {
    let bench = Bench::with_mixer();
    let report = bench.harden("--secret-socket door -- ./mixer message1 socket door");
    assert_protected(&report.verification);
}

#[test]
fn a_program_that_was_not_watched_is_not_called_protected() {
    let bench = Bench::with_mixer();
    let report = bench.harden("--secret-file key1 -- ./mixer key1 balk");
    assert_eq!(report.verification.verdict, Verdict::Unobserved);
    assert_eq!(bench.verify(2, "").after, None);
}
