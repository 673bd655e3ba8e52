//! Who is shown AVX-512, and that its code is protected. Without it on this processor, nobody is.

use crate::harness::{Sandbox, assert_protected, text};

/// Returns whether the hardened library is shown AVX-512.
fn harden(library_flags: &str, options: &str) -> bool {
    let sandbox = Sandbox::new();
    let library = format!("-DLIBRARY {library_flags} -shared -fPIC -o libcipher.so");
    sandbox.compile_with("cc", "programs/avx512", &library);
    sandbox.compile_with("cc", "programs/avx512", "-L. -lcipher -Wl,-rpath,$ORIGIN -o avx512");
    let report = sandbox.harden(&format!("{options} --secret-file key1 -- ./avx512 key1 70"));
    assert_protected(&report.verification);
    sandbox.assert_same_output("./avx512", "out/bin/avx512", "key2 50000");
    match text(&sandbox.run(0, "out/bin/avx512").stdout).as_str() {
        "0 0\n" => false,
        "0 1\n" => true,
        shown => panic!("the program and the library were shown {shown}"),
    }
}

#[test]
fn a_library_of_cryptography_uses_it_in_both_tiers() {
    for options in ["", "--optimize none"] {
        assert_eq!(harden("", options), is_x86_feature_detected!("avx512bw"), "{options}");
    }
}

#[test]
fn a_library_that_would_stop_is_not_shown_it() {
    assert!(!harden("-DGATHER", ""));
}

#[test]
fn no_library_is_shown_it_when_channels_are_closed() {
    assert!(!harden("", "--channels cache"));
}
