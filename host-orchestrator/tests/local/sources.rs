//! Where secrets come from, and what `verify` says when one was not named.

use std::fs;
use std::process::Output;

use cfx_formats::document::Document;
use cfx_formats::report::{OpenKind, Verdict, Verification};

use crate::harness::{Sandbox, assert_protected, expect_status, text};

const VALUE: &str = "8d2f6b1c9a7e4f30b5d1c8e2a4f6079b";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_with("musl-gcc -static", "programs/sources", "-o sources");
    sandbox
}

#[track_caller]
fn run(sandbox: &Sandbox, status: i32, line: &str) -> Output {
    let variables = [("K", VALUE), ("OTHER", "hunter2")];
    expect_status(status, sandbox.command(line).envs(variables).output().unwrap())
}

#[test]
fn a_variable_is_protected_and_its_value_is_recorded_nowhere() {
    let sandbox = sandbox();
    run(&sandbox, 0, "cfxctl harden --out out --secret-env K -- ./sources variable K");
    assert_protected(&sandbox.report().verification);
    run(&sandbox, 0, "cfxctl verify out");
    run(&sandbox, 1, "cfxctl audit --channels ciphertext --secret-env K -- ./sources variable K");
    run(
        &sandbox,
        0,
        "cfxctl audit --channels ciphertext --secret-env K -- out/bin/sources variable K",
    );
    sandbox.run(1, &format!("grep -r {VALUE} out"));

    for (options, message) in [
        ("--secret-env OTHER", "never read the secret variable OTHER"),
        ("--secret-env UNSET", "UNSET is empty or not exported"),
        ("--secret-env K=hunter2", "takes a variable's name"),
    ] {
        let line = format!("cfxctl harden --out out {options} -- ./sources variable K");
        let refusal = text(&run(&sandbox, 2, &line).stderr);
        assert!(refusal.contains(message) && !refusal.contains("hunter2"), "{refusal}");
    }
}

#[test]
fn one_store_of_a_secret_that_the_build_does_not_know_fails_although_nothing_repeats() {
    let sandbox = sandbox();
    run(&sandbox, 0, "cfxctl harden --out out --secret-env K -- ./sources variable K");
    let output = run(&sandbox, 1, "cfxctl verify out --json --secret-env OTHER -- once OTHER");
    let verification = Verification::from_json(&output.stdout).unwrap();
    assert_eq!(verification.verdict, Verdict::Leaks);
    let after = verification.after.unwrap();
    let mut own = after.sites.iter().filter(|site| site.module.ends_with(sandbox.path("sources")));
    let site = own.next().unwrap();
    assert_eq!((site.unmasked_stores, site.repeating_stores, own.next()), (1, 0, None));
    let name = sandbox.run(0, &format!("addr2line -fe sources {:#x}", site.address)).stdout;
    assert!(name.starts_with(b"store_once\n"), "{}", text(&name));
}

#[test]
fn randomness_does_not_vouch_for_a_secret_that_was_not_named() {
    let sandbox = sandbox();
    for (arguments, secret) in [("variable K", "variable K"), ("file key1", "/key1")] {
        let summary =
            run(&sandbox, 0, &format!("cfxctl harden --out out -- ./sources {arguments}"));
        assert!(text(&summary.stdout).contains("NOT VERIFIED"));
        let report = sandbox.report();
        assert_eq!(report.verification.verdict, Verdict::NoSecret);
        let mut exposed = report.open.iter().filter(|item| item.kind == OpenKind::ExposedSecret);
        assert!(exposed.any(|item| item.detail.contains(secret)), "{:#?}", report.open);
        run(&sandbox, 2, "cfxctl verify out");
    }
    run(&sandbox, 0, "cfxctl harden --out out -- ./sources file message1");
    assert_eq!(sandbox.report().verification.verdict, Verdict::Protected);
}

#[test]
fn a_folder_is_secret_and_so_is_a_key_that_lies_elsewhere() {
    let sandbox = sandbox();
    fs::create_dir_all(sandbox.path("my keys/old")).unwrap();
    fs::rename(sandbox.path("key1"), sandbox.path("my keys/old/one")).unwrap();
    let report = sandbox.harden("--secret-file 'my keys' -- ./sources file 'my keys/old/one'");
    assert_protected(&report.verification);
    assert_protected(&sandbox.verify(0, "--secret-file key2 -- file key2"));
    let line = "cfxctl harden --out out --secret-file 'my keys' -- ./sources file key2";
    assert!(text(&sandbox.run(2, line).stderr).contains("never read"));
}

#[test]
fn verify_takes_the_size_that_a_named_allocator_gets_for_public() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/allocator");
    let report = sandbox.harden("--secret-file key1 -- ./allocator key1");
    assert_protected(&report.verification);
}
