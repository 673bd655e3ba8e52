//! Correct threaded programs give the original's output, and their threads run in parallel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_formats::settings::Masking;

use crate::build;
use crate::harness::{BASELINE, EVERYTHING, SECRETS_ONLY, assert_alike, harden, run, scratch};

/// The harness makes it a secret.
const KEY: &str = "/usr/include/stdio.h";

/// Each with its arguments, in which `N` is the number of rounds, and how many accesses race in one round.
const CASES: [(&str, &str, u64); 6] = [
    ("atomic_random", "N", 1),
    ("byte_lock", "KEY N", 8),
    ("neighbour_bytes", "KEY N", 3),
    ("openmp", "KEY N 1001 2", 2),
    ("public_counter", "KEY N verbose", 1),
    ("sequence_lock", "KEY N print", 7),
];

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

/// Returns how many accesses raced in each hardened build.
fn check_cases(rounds: u64, maskings: &[Masking]) -> u64 {
    for (name, arguments, _) in CASES {
        let arguments = arguments.replace("KEY", KEY).replace('N', &rounds.to_string());
        let (program, hardened) =
            builds(&format!("racing/{name}.c"), &format!("{name}-{rounds}"), "-fopenmp", maskings);
        let outcome = |program: &Path| run(Command::new(program).args(arguments.split(' ')));
        let original = outcome(&program);
        assert!(original.status.success() && !original.stdout.is_empty(), "{original:?}");
        hardened.iter().for_each(|it| assert_alike(&original, &outcome(it), name));
    }
    CASES.iter().map(|(.., accesses)| accesses * rounds).sum()
}

#[test]
fn threads_that_share_granules_compute_what_the_original_does() {
    check_cases(1_000_000, &[SECRETS_ONLY, EVERYTHING]);
}

#[test]
#[ignore = "long"]
fn soak_a_billion_racing_accesses() {
    let accesses = check_cases(50_000_000, &[SECRETS_ONLY]);
    println!("{accesses} racing accesses");
    assert!(accesses > 1_000_000_000);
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
