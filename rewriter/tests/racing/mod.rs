//! Correct threaded programs give the original's output, and their threads run in parallel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_formats::settings::Masking;

use crate::build;
use crate::harness::{BASELINE, EVERYTHING, SECRETS_ONLY, assert_alike, harden, run, scratch};

/// The original, and then a hardened build for each masking.
fn builds(source: &str, name: &str, flag: &str, maskings: &[Masking]) -> (PathBuf, Vec<PathBuf>) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(source);
    let program =
        build(&format!("cc -O2 -pthread -mcx16 {flag}"), &source, scratch(name).join("program"));
    let hardened =
        |(number, masking)| harden(&program, &[], masking, &scratch(&format!("{name}/{number}")));
    let hardened = maskings.iter().enumerate().map(hardened).collect();
    (program, hardened)
}

#[test]
#[ignore = "long"]
fn soak_random_race_free_programs() {
    let maskings = [SECRETS_ONLY, EVERYTHING, BASELINE];
    for flag in ["-DTHREADED", "-DPROCESSES"] {
        let (program, hardened) =
            builds("programs/random_races.c", &format!("races{flag}"), flag, &maskings);
        for seed in 2..32 {
            let outcome = |it: &Path| run(Command::new(it).env("SEED", seed.to_string()));
            let (original, build) = (outcome(&program), &hardened[seed % maskings.len()]);
            assert!(original.status.success(), "{original:?}");
            assert_alike(&original, &outcome(build), &format!("{flag}, seed {seed}"));
        }
    }
}

#[test]
fn busy_threads_get_domains_of_their_own_where_the_processor_has_keys() {
    let (program, hardened) = builds("racing/domains.c", "domains", "-Wall", &[SECRETS_ONLY]);
    let keys = |command: &mut Command| {
        let output = run(command);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().parse::<u32>().unwrap()
    };
    let is_possible = fs::read_to_string("/proc/cpuinfo").unwrap().contains(" ospke")
        && std::thread::available_parallelism().unwrap().get() > 1;
    assert_eq!(keys(&mut Command::new(&program)), 0);
    // That of frozen pages, and one for each thread.
    assert_eq!(keys(&mut Command::new(&hardened[0])) >= 3, is_possible);
    // Under a filter that kills for asking, they take turns.
    assert_eq!(keys(Command::new(&program).arg(&hardened[0])), 0);
}
