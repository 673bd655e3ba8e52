//! Secret branches, addresses and latencies. `programs/steering.c` runs each instruction on a secret,
//! and under the label `public_NAME` on the same value made public.

use std::collections::BTreeSet;

use cfx_analyzer::Subject;
use cfx_formats::dependence::{Extent, SecretBranch};
use cfx_formats::exposure::Targets;

use crate::harness::{KEY, Run, Seen, build_with};

const ROUNDS: u64 = 640;
const RAX: u16 = 1;

/// Compiled rules must agree with the interpreter, and exactly the instructions at `labels` must be found.
#[track_caller]
fn observe_with(compiler: &str, subject: Subject, case: &str, labels: &str) -> Seen {
    let [reference, seen] = [true, false].map(|is_reference| {
        let run = Run::of_file(build_with("steering", compiler));
        Run { subject, is_reference, ..run }.observe(&[case])
    });
    assert_eq!(seen.profile().dependences, reference.profile().dependences);
    let found = seen.profile().dependences.keys().map(|&address| seen.label_at(address));
    let expected = labels.split_whitespace().map(String::from);
    assert_eq!(found.collect::<BTreeSet<_>>(), expected.collect());
    seen
}

#[track_caller]
fn observe(case: &str, labels: &str) -> Seen {
    observe_with("cc", Subject::Original, case, labels)
}

fn secrets() -> impl Iterator<Item = u64> + Clone {
    KEY.iter().cycle().take(ROUNDS as usize).map(|&byte| byte.into())
}

/// What the profile should say of a branch that went these ways.
fn branch(ways: impl Iterator<Item = bool>) -> Option<SecretBranch> {
    let ways: Vec<_> = ways.collect();
    let streaks = ways.chunk_by(bool::eq);
    let longest = |way| streaks.clone().filter(|it| it[0] == way).map(|it| it.len() as u64).max();
    Some(SecretBranch {
        executions: ways.len() as u64,
        taken: ways.iter().filter(|&&is_taken| is_taken).count() as u64,
        longest_taken: longest(true)?,
        longest_not_taken: longest(false).unwrap_or(0),
    })
}

/// The ways of a test at the end of a loop that goes back `repeats` times.
fn looping(repeats: u64) -> impl Iterator<Item = bool> {
    (0..=repeats).map(move |turn| turn < repeats)
}

const BRANCHES: &str = "odd far counted empty computed hinted walk";

#[test]
fn secret_branches_are_counted_with_their_ways_and_targets() {
    let seen = observe("branches", BRANCHES);
    for (label, expected) in [
        ("odd", branch(secrets().map(|it| it & 1 != 0))),
        ("far", branch(secrets().map(|it| it < 100))),
        ("counted", branch(secrets().flat_map(|it| looping(it & 7)))),
        ("empty", branch(secrets().map(|it| it & 1 == 0))),
        ("hinted", branch(secrets().map(|it| it == u64::from(b'q')))),
        ("walk", branch(secrets().flat_map(|it| looping(it & 3)))),
    ] {
        assert_eq!(seen.dependence(label).branch, expected, "{label}");
    }
    let targets = |label| seen.exposure(label).targets.unwrap();
    assert_eq!(targets("far"), Targets { is_indirect: false, addresses: 2, lines: 2, pages: 2 });
    assert_eq!(
        targets("computed"),
        Targets { is_indirect: true, addresses: 4, lines: 4, pages: 1 }
    );
    assert_eq!(seen.exposure("computed").counts().branches, ROUNDS);
}

#[test]
fn each_condition_is_taken_as_often_as_the_processor_took_it() {
    let labels = "o no b ae e ne be a s ns p np l ge le g".split(' ').map(|it| format!("if_{it}"));
    let labels: Vec<_> = labels.collect();
    let seen = observe("conditions", &labels.join(" "));
    let taken = labels.iter().map(|it| format!("{} ", seen.dependence(it).branch.unwrap().taken));
    assert_eq!(taken.collect::<String>().as_bytes(), seen.output.stdout);
}

#[test]
fn a_branch_at_which_the_thread_is_restarted_counts_once() {
    let expected = branch(looping((u64::from(KEY[0]) << 14) - 1));
    assert_eq!(observe("long_loop", "spin").dependence("spin").branch, expected);
}

#[test]
fn a_streak_includes_public_executions_if_a_secret_has_a_say_in_it() {
    let found = observe("partly_public", "again").dependence("again").branch;
    let (executions, taken) = (2 * ROUNDS, ROUNDS);
    let expected = SecretBranch { executions, taken, longest_taken: 9, longest_not_taken: 1 };
    assert_eq!(found, Some(expected));
}

#[test]
fn string_functions_are_not_steered_by_secrets_beside_the_string() {
    let found = |case| {
        let seen = Run::of("steering").observe(&[case]);
        let modules = seen.observation.profile.modules.into_iter();
        modules.flat_map(|module| module.dependences.into_keys()).collect::<Vec<_>>()
    };
    assert_eq!(found("strings"), [0_u64; 0]);
    assert!(!found("secret_string").is_empty());
}

#[test]
fn a_secret_that_has_no_say_is_no_finding() {
    observe("harmless", "carry near_bound");
}

#[test]
fn secret_addresses_have_their_registers_and_extents() {
    let labels = "look_up update scatter pointer offset local heap translate bit_field prefetch \
        string gather";
    let [least, most] = [secrets().min(), secrets().max()].map(|it| it.unwrap() as i64);
    for compiler in ["cc", "cc -static"] {
        let seen = observe_with(compiler, Subject::Original, "addresses", labels);
        let access = |label| seen.dependence(label).access.unwrap();
        assert!(labels.split_whitespace().all(|label| access(label).executions == ROUNDS));
        for label in ["look_up", "update", "scatter", "translate", "prefetch"] {
            assert_eq!(access(label).extent, Extent::Index { least, most }, "{label}");
            assert_eq!(access(label).secret_registers, RAX);
        }
        for (label, object, scale) in [
            ("pointer", "table", 1),
            ("offset", "state", 1),
            ("string", "table", 1),
            ("gather", "table", 4),
        ] {
            let [least, most] = [least, most].map(|it| seen.address(object) as i64 + scale * it);
            assert_eq!(access(label).extent, Extent::Module { least, most }, "{label}");
        }
        let Extent::Stack { least: low, most: high } = access("local").extent else { panic!() };
        assert_eq!((high - low, access("heap").extent), (most - least, Extent::Unknown));

        let [single, gather] = ["look_up", "gather"].map(|it| seen.exposure(it).footprint.unwrap());
        assert_eq!(single.span.lines() as i64, most / 16 - least / 16 + 1);
        assert_eq!((single.span.pages(), single.reach, single.choices), (1, 1024, 1));
        assert_eq!((gather.span, gather.reach, gather.choices), (single.span, 1024, 4));
    }
}

#[test]
fn secret_operands_of_slow_instructions_are_counted() {
    let labels = "dividend divisor root fill compare sine";
    let seen = observe("latencies", labels);
    assert!(labels.split_whitespace().all(|label| seen.dependence(label).slow_operands == ROUNDS));
    assert_eq!(seen.observation.exposures.secret_bytes, KEY.len() as u64);
    assert_eq!(Some(seen.exposure("fill").most_repetitions), secrets().max());
}

#[test]
fn in_a_hardened_run_a_guard_is_found_only_when_it_is_taken() {
    let seen = observe_with("cc", Subject::Hardened, "branches", BRANCHES);
    let taken = secrets().filter(|&it| it == u64::from(b'q'));
    let untaken = ROUNDS - taken.count() as u64;
    let found = seen.dependence("hinted").branch.unwrap();
    assert_eq!([found.executions, found.taken], [ROUNDS - untaken; 2]);
    assert_eq!(["hinted", "odd"].map(|it| seen.exposure(it).untaken_guards), [untaken, 0]);
}

#[test]
fn in_a_hardened_run_a_marked_merge_keeps_equal_bytes_public() {
    let differing = "general vector unmarked unmarked_equal";
    observe_with("cc", Subject::Hardened, "merges", differing);
    observe("merges", &format!("{differing} general_equal vector_equal"));
}
