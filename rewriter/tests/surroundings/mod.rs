//! What a launcher says when its surroundings do not let it work: one line, which names the cure.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use cfx_abi::cpuid::Features;

use crate::harness::{SECRETS_ONLY, harden, run, scratch};

fn hardened(program: &str, folder: &str) -> PathBuf {
    harden(Path::new(program), &[], &SECRETS_ONLY, &scratch(folder))
}

/// The launcher is `$0`.
fn shell(script: &str, launcher: &Path) -> Output {
    run(Command::new("bash").args(["-c", script]).arg(launcher))
}

#[track_caller]
fn assert_one_line(output: &Output, status: i32, part: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = errors.lines().filter(|line| line.starts_with("cfx: ")).collect();
    assert!(matches!(lines[..], [line] if line.contains(part)), "{output:?}");
    assert_eq!(output.status.code(), Some(status), "{output:?}");
}

#[test]
fn a_missing_processor_feature_is_named() {
    // Only processors without AVX2 or without SEV have XOP and FMA4. The other bit is for the system alone.
    const CLAIMS: [(usize, u32, Option<&str>); 2] =
        [(8, 1 << 11 | 1 << 16, Some("lacks XOP, FMA4, which")), (1, 1 << 30, None)];
    let launcher = hardened("/usr/bin/true", "features");
    let (file, words) = (fs::read(&launcher).unwrap(), Features::of_this_processor().0);
    let recorded = words.map(u32::to_le_bytes).concat();
    let start = file.windows(recorded.len()).rposition(|bytes| bytes == recorded).unwrap();
    for (word, bits, complaint) in CLAIMS {
        let mut claiming = file.clone();
        claiming[start + 4 * word..][..4].copy_from_slice(&(words[word] | bits).to_le_bytes());
        fs::write(launcher.with_extension("claiming"), claiming).unwrap();
        // Written by another process, so that no descriptor here keeps it from running.
        let output = shell(r#"cp "$0.claiming" "$0" && "$0""#, &launcher);
        match complaint {
            Some(complaint) => assert_one_line(&output, 126, complaint),
            None => assert!(output.status.success() && output.stderr.is_empty(), "{output:?}"),
        }
    }
}

#[test]
fn a_limit_from_outside_is_named() {
    let launcher = hardened("/usr/bin/dd", "limits");
    let under = |limit: &str, program: &Path| {
        shell(&format!(r#"ulimit -s 8192 {limit}; "$0" bs=200M count=1 status=none"#), program)
    };
    for (limit, status, advice) in [
        ("-v 8000000", 126, "raise `ulimit -v`"),
        ("-d 300000", 1, "raise `ulimit -d` (LimitDATA=) from 300000 to 665536"),
    ] {
        assert!(under(limit, Path::new("dd")).status.success());
        assert_one_line(&under(limit, &launcher), status, advice);
    }
    assert_one_line(&under("-d 9000", &launcher), 126, "raise `ulimit -d`");
    let advised = under("-d 665536", &launcher);
    assert!(advised.status.success() && advised.stderr.is_empty(), "{advised:?}");
}

#[test]
fn a_launcher_out_of_reach_is_named_and_the_original_runs() {
    let launcher = hardened("/usr/bin/env", "out-of-reach");
    let output = shell(r#"mv "$0" "$0.moved"; "$0.moved" -i /usr/bin/env A=1"#, &launcher);
    assert_one_line(&output, 0, "/usr/bin/env runs unhardened");
    assert_eq!(output.stdout, b"A=1\n");
}
