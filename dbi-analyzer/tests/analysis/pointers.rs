//! Which pointers and sizes are public although a secret went into them.

use crate::harness::{Run, build_with};

#[test]
fn secret_sizes_leave_the_heap_public() {
    for compiler in ["cc", "cc -static", "musl-gcc", "musl-gcc -static"] {
        Run::of_file(build_with("pointers", compiler)).observe(&["allocators"]).assert_probes(2);
    }
}

#[test]
fn pools_and_hash_tables_give_public_pointers() {
    Run::of("pointers").observe(&["pools_and_hash_tables"]).assert_probes(4);
}

#[test]
fn look_ups_swaps_and_other_arithmetic_stay_secret() {
    for compiler in ["cc", "cc -static"] {
        let run = Run::of_file(build_with("pointers", compiler));
        for (case, probes) in
            [("look_ups", 6), ("swaps", 2), ("out_of_descriptors", 1), ("other_arithmetic", 3)]
        {
            run.observe(&[case]).assert_probes(probes);
        }
    }
}

#[test]
fn secrets_beside_a_string_have_no_say_in_its_length() {
    Run::of("pointers").observe(&["strings"]).assert_probes(7);
}
