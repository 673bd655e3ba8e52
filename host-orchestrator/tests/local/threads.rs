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
