//! Debian's own crypto libraries, hardened with one key and message and then given others.

use crate::harness::{Sandbox, assert_protected};

fn check(case: &str, options: &str) {
    let sandbox = Sandbox::new();
    sandbox.compile(&format!("cases/{case}"));
    let report = sandbox.harden(&format!("{options} --secret-file key1 -- ./{case} key1 message1"));
    assert_protected(&report.verification);
    assert!(report.secret_stores_protected > 0);
    sandbox.assert_same_output(&format!("./{case}"), &format!("out/bin/{case}"), "key2 message2");
    assert_protected(&sandbox.verify(0, "-- key2 message2"));
}

/// One test for each file in `cases/`.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        $(#[test]
        fn $case() {
            check(stringify!($case), "");
        })*
    };
}

cases!(sodium_hash, sodium_aead, sodium_base64, sodium_ed25519, sodium_x25519, sodium_guarded);
cases!(nettle_hash, nettle_aead, nettle_base64, nettle_ed25519, nettle_x25519);
// mbedTLS has no Ed25519.
cases!(mbedtls_hash, mbedtls_aead, mbedtls_base64, mbedtls_x25519);
cases!(byte_swap, secret_paths, moving_neighbour);

#[test]
fn secrets_in_the_registers_of_a_system_call_reach_no_unmasked_copy() {
    let sandbox = Sandbox::new();
    sandbox.compile_with("cc", "cases/idle_registers", "-DCALL=SYS_getpid -o idle");
    let verification = sandbox.harden("--secret-file key1 -- ./idle key1 message1").verification;
    assert_protected(&verification);
    assert!(verification.after.unwrap().runtime_copies.repeating_stores < 100);
}

#[test]
fn level_max() {
    check("byte_swap", "--level max");
}

#[test]
fn aes_masks() {
    check("byte_swap", "--masks aes");
}

#[test]
fn xorshift_masks() {
    check("byte_swap", "--masks xorshift");
}

#[test]
fn rdrand_masks() {
    check("byte_swap", "--masks rdrand");
}

#[test]
fn mask_everything() {
    check("sodium_ed25519", "--mask-everything --channels ciphertext");
}

#[test]
fn level_fast_means_enhanced() {
    check("byte_swap", "--level fast");
}

#[test]
fn a_build_that_was_analysed_on_one_primitive_protects_the_others() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "openssl genpkey -algorithm ec -pkeyopt ec_paramgen_curve:P-256 -out curve.pem");
    sandbox.run(0, "openssl genpkey -algorithm rsa -pkeyopt rsa_keygen_bits:1024 -out rsa.pem");
    sandbox.harden("--secret-file curve.pem -- /usr/bin/openssl pkey -in curve.pem -pubout");
    assert_protected(&sandbox.verify(0, "--secret-file rsa.pem -- dgst -sign rsa.pem message1"));
}

#[test]
fn openssl_signs_another_message_with_another_key() {
    let sandbox = Sandbox::new();
    for key in ["one.pem", "other.pem"] {
        sandbox.run(0, &format!("openssl genpkey -algorithm ed25519 -out {key}"));
    }
    sandbox.write("letter", "A message of another length.\n");
    let sign = "pkeyutl -sign -rawin";
    let report = sandbox.harden(&format!(
        "--secret-file one.pem -- /usr/bin/openssl {sign} -inkey one.pem -in message1"
    ));
    assert_protected(&report.verification);
    let other = format!("{sign} -in letter -inkey other.pem");
    sandbox.assert_same_output("/usr/bin/openssl", "out/bin/openssl", &other);
    assert_protected(&sandbox.verify(0, &format!("-- {other}")));

    // Long enough that malloc grows the heap, on a path that the analysis never saw.
    sandbox.write("book", vec![b'x'; 100_003]);
    assert_protected(&sandbox.verify(0, &format!("-- {sign} -in book -inkey other.pem")));

    // A provider that the analysis never loaded.
    sandbox.assert_same_output("openssl", "out/bin/openssl", "dgst -provider legacy -md4 letter");
}
