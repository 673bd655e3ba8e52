//! Secrets on their way through a process and its children.

use cfx_abi::cpuid::Features;

use crate::harness::{Run, build_with};

#[test]
fn look_ups_by_a_secret_are_secret() {
    Run::of("flow").observe(&["tables"]).assert_probes(6);
}

#[test]
fn flags_x87_and_thread_locals_carry_secrets_and_the_stack_pointer_does_not() {
    for compiler in ["cc", "cc -no-pie", "cc -static", "musl-gcc"] {
        Run::of_file(build_with("flow", compiler)).observe(&["registers"]).assert_probes(7);
    }
}

#[test]
fn a_long_run_of_instructions_follows_each_new_input() {
    Run::of("flow").observe(&["long_runs"]).assert_probes(3);
}

#[test]
fn string_gather_and_masked_instructions_follow_each_element() {
    Run::of("flow").observe(&["element_wise"]).assert_probes(7);
}

#[test]
fn saved_vector_registers_come_back_with_exactly_their_taint() {
    Run::of("flow").observe(&["saved_state"]).assert_probes(2);
}

#[test]
fn signals_and_faults_keep_the_taint_of_registers() {
    let seen = Run::of("flow").observe(&["signal_handlers"]);
    seen.assert_probes(4);
    assert!(seen.site("faulting_store").secret_stores > 0);
    assert_eq!(seen.repeats_at("faulting_store"), 0);
}

#[test]
fn a_signal_reaches_a_busy_loop() {
    Run::of("flow").observe(&["busy_loop"]).assert_probes(2);
}

#[test]
fn threads_that_spin_and_fork_all_get_their_turns() {
    Run::of("flow").observe(&["spinning_threads"]).assert_probes(3);
}

#[test]
fn threads_keep_neighbouring_words_apart() {
    let seen = Run::of("flow").observe(&["threads"]);
    seen.assert_probes(3);
    assert_eq!([seen.observation.warnings, seen.observation.unfollowed].concat(), [""; 0]);
}

#[test]
fn secrets_follow_fork_and_exec() {
    let seen = Run::of("flow").observe(&["children"]);
    seen.assert_probes(6);
    assert_eq!([seen.observation.warnings, seen.observation.unfollowed].concat(), [""; 0]);
}

#[test]
fn cpuid_shows_the_features_that_the_profile_records() {
    let seen = Run::of("flow").observe(&["cpu_features"]);
    let features = Features::of_this_processor();
    let [_, ebx, ecx, edx] = features.without_avx512().cpuid(7, 0);
    assert_eq!(seen.output.stdout, format!("{ebx} {ecx} {edx}").as_bytes());
    assert_eq!(seen.observation.profile.cpu_features, features.0);
}
