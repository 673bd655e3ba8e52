//! Threaded programs, hardened from a profile.

use crate::harness::{Bench, assert_protected};

#[test]
fn a_memcpy_that_copies_secrets_leaves_another_threads_public_bytes_alone() {
    let bench = Bench::new();
    for compiler in ["cc", "musl-gcc"] {
        bench.compile_with(compiler, "programs/neighbours", "-o neighbours");
        let report = bench.harden("--secret-file message1 -- ./neighbours message1 200");
        assert_protected(&report.verification);
        bench.assert_same_output("./neighbours", "out/bin/neighbours", "message2 3000000");
    }
}

#[test]
fn what_only_looks_like_a_public_copy_is_masked_under_threads() {
    let bench = Bench::new();
    bench.compile("programs/accessors");
    for masking in ["", "--mask-everything"] {
        bench.harden(&format!("{masking} --secret-file key1 -- ./accessors key1"));
        assert_protected(&bench.verify(0, "-- key2 string"));
    }
}

#[test]
fn a_stale_secret_in_padding_is_masked_though_the_profile_saw_none_there() {
    let bench = Bench::new();
    bench.compile("programs/leftovers");
    bench.harden("--secret-file key1 -- ./leftovers key1");
    let verification = bench.verify(0, "-- key2 stale");
    assert_protected(&verification);
    // Both the bit field's update and the copy repeat in the original.
    let in_program = verification.before.sites.iter().filter(|it| it.module.ends_with("leftovers"));
    assert!(in_program.count() >= 3, "{verification:#?}");
}
