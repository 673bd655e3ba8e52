//! Threaded programs, hardened from a profile.

use crate::harness::{Sandbox, assert_protected};

#[test]
fn a_memcpy_that_copies_secrets_leaves_another_threads_public_bytes_alone() {
    let sandbox = Sandbox::new();
    for compiler in ["cc", "musl-gcc"] {
        sandbox.compile_with(compiler, "programs/neighbours", "-o neighbours");
        let report = sandbox.harden("--secret-file message1 -- ./neighbours message1 200");
        assert_protected(&report.verification);
        sandbox.assert_same_output("./neighbours", "out/bin/neighbours", "message2 3000000");
    }
}

#[test]
fn what_only_looks_like_a_public_copy_is_masked_under_threads() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/accessors");
    for masking in ["", "--mask-everything"] {
        sandbox.harden(&format!("{masking} --secret-file key1 -- ./accessors key1"));
        assert_protected(&sandbox.verify(0, "-- key2 string"));
    }
}

#[test]
fn a_stale_secret_in_padding_is_masked_though_the_profile_saw_none_there() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/leftovers");
    sandbox.harden("--secret-file key1 -- ./leftovers key1");
    let verification = sandbox.verify(0, "-- key2 stale");
    assert_protected(&verification);
    // Both the bit field's update and the copy repeat in the original.
    let in_program = verification.before.sites.iter().filter(|it| it.module.ends_with("leftovers"));
    assert!(in_program.count() >= 3, "{verification:#?}");
}
