//! The three channels, judged by tracing programs on the processor.

#![cfg(test)]

mod ciphertext;
#[expect(dead_code, reason = "the tests of local/ use the rest")]
#[path = "../support/harness.rs"]
mod harness;
mod neighbours;
mod program;
mod repeats;
mod trace;
mod tracee;

use program::{Effort, Program};

const CACHE: &str = "--channels cache";
const BOTH: &str = "--channels cache,timing";

const QUICK: Effort = Effort { analysed: 40, traced: 2, compared: 2000 };
const THOROUGH: Effort = Effort { analysed: 40, traced: 6, compared: 20_000 };

const MBEDTLS: &[&str] = &["aes", "des", "3des", "camellia"];

fn check(name: &'static str, targets: &'static [&'static str], effort: Effort, options: &str) {
    let program = Program::new(name, targets, effort);
    program.assert_closed_by(options);
    program.assert_open_without_channels();
}

#[test]
fn openssl_aes() {
    check("openssl", &["aes"], QUICK, CACHE);
}

#[test]
fn mbedtls_ciphers() {
    check("mbedtls", MBEDTLS, QUICK, CACHE);
}

#[test]
fn nettle_aes() {
    check("nettle", &["aes"], QUICK, CACHE);
}

#[test]
fn tomcrypt_aes() {
    check("tomcrypt", &["aes"], QUICK, CACHE);
}

#[test]
fn early_exit_comparison() {
    check("hmac", &["verify:64"], QUICK, BOTH);
}

#[test]
fn idea() {
    check("idea", &["encrypt:16"], QUICK, BOTH);
}

#[test]
fn square_and_multiply() {
    check("power", &["modulo-256:6"], QUICK, BOTH);
}

#[test]
fn double_and_add() {
    check("curve", &["p256:2"], QUICK, BOTH);
}

#[test]
#[ignore = "a long run"]
fn soak_ciphers_with_more_secrets() {
    for name in ["openssl", "nettle", "tomcrypt"] {
        check(name, &["aes"], THOROUGH, CACHE);
    }
    check("mbedtls", MBEDTLS, THOROUGH, CACHE);
}

#[test]
#[ignore = "a long run"]
fn soak_longer_operations() {
    let effort = Effort { compared: 2000, ..THOROUGH };
    // The first 33 secrets of the comparison have their first wrong byte at every place.
    check("hmac", &["verify:64"], Effort { traced: 33, ..effort }, BOTH);
    check("hmac", &["verify:1024"], Effort { traced: 2, ..effort }, BOTH);
    check("idea", &["encrypt:64"], Effort { traced: 32, ..THOROUGH }, BOTH);
    check("power", &["modulo-256:32"], effort, BOTH);
    check("power", &["modulo-1024:4"], effort, BOTH);
    check("curve", &["p256:8"], effort, BOTH);
}

/// These are too long to trace.
#[test]
#[ignore = "a long run"]
fn soak_results_at_full_size() {
    let effort = Effort { analysed: 4, traced: 0, compared: 2000 };
    Program::new("power", &["modulo-1024:1024"], effort).assert_reported_closed_by(BOTH);
    Program::new("curve", &["p256:256"], effort).assert_reported_closed_by(BOTH);
}

#[test]
#[ignore = "a long run"]
fn soak_other_settings() {
    for setting in ["--optimize none", "--level max --masks aes", "--mask-everything"] {
        for (name, targets) in [
            ("mbedtls", &["aes", "des"][..]),
            ("idea", &["encrypt:16"]),
            ("power", &["modulo-256:6"]),
        ] {
            Program::new(name, targets, QUICK).assert_closed_by(&format!("{BOTH} {setting}"));
        }
    }
}

#[test]
#[ignore = "a long run"]
fn soak_libtommath() {
    Program::new("tommath", &["cmp"], QUICK).assert_closed_or_reported(BOTH);
    // Each secret takes seconds in each round's analysis.
    let effort = Effort { analysed: 1, ..QUICK };
    for targets in [&["mulmod"], &["exptmod:4"]] {
        Program::new("tommath", targets, effort).assert_closed_or_reported(BOTH);
    }
}
