//! The call stacks of findings, in a program without frame pointers.

use std::collections::BTreeMap;

use cfx_formats::exposure::Counts;

use crate::harness::{Run, Seen, build_with};

const ROUNDS: u64 = 600;

/// The counts at a label by the program's functions on the stack, innermost first.
fn stacks(seen: &Seen, label: &str) -> BTreeMap<String, Counts> {
    let mut stacks = BTreeMap::<String, Counts>::new();
    for stack in &seen.exposure(label).stacks {
        let callers: Vec<_> = (seen.observation.exposures.return_addresses(stack))
            .filter(|(module, _)| *module == seen.profile().path)
            .map(|(_, address)| seen.function_at(address - 1))
            .filter(|&name| name != "_start")
            .collect();
        let sum = stacks.entry(callers.join(" ")).or_default();
        *sum = sum.plus(stack.counts);
    }
    stacks
}

fn observe(case: &str, is_reference: bool) -> Seen {
    let program = build_with("stacks", "cc -fomit-frame-pointer");
    Run { is_reference, ..Run::of_file(program) }.observe(&[case])
}

/// The store runs as often as the branch, and repeats from its second time in each thread.
#[track_caller]
fn assert_stacks(case: &str, threads: u64, expected: &[(&str, u64)]) {
    for is_reference in [true, false] {
        let seen = observe(case, is_reference);
        let (branches, stores) = (stacks(&seen, "branch"), stacks(&seen, "store"));
        let found = branches.iter().map(|(stack, counts)| (stack.as_str(), counts.branches));
        assert_eq!(found.collect::<BTreeMap<_, _>>(), expected.iter().copied().collect());
        let firsts = expected.iter().map(|&(stack, count)| count - stores[stack].repeating_stores);
        assert_eq!(firsts.sum::<u64>(), threads);
        assert_eq!(seen.exposure("store").counts().repeating_stores, seen.repeats_at("store"));
    }
}

#[test]
fn each_stack_has_its_count_and_recursion_is_folded() {
    let expected = [("twice once callers main", ROUNDS), ("twice callers main", 2 * ROUNDS)];
    assert_stacks("callers", 1, &expected);
    assert_stacks("recursion", 1, &[("descend descend recursion main", ROUNDS)]);
}

#[test]
fn calls_that_a_thread_has_left_are_on_no_stack() {
    assert_stacks("long_jumps", 1, &[("long_jumps main", ROUNDS)]);
    assert_stacks("signals", 1, &[("signals main", ROUNDS), ("twice handler", ROUNDS)]);
    assert_stacks("coroutines", 1, &[("coroutines main", ROUNDS), ("twice side", ROUNDS)]);
}

#[test]
fn threads_and_child_processes_have_their_own_stacks() {
    assert_stacks("company", 4, &[("company main", 2 * ROUNDS), ("twice worker", 2 * ROUNDS)]);
}

#[test]
fn executions_beyond_the_limit_on_stacks_count_without_one() {
    let stacks = stacks(&observe("many", false), "branch");
    assert_eq!([stacks["fan many main"].branches, stacks[""].branches], [256, 400 - 256]);
}
