//! Secrets are followed, in the original and in the hardened run, where control leaves the usual path.

use cfx_formats::report::{Verdict, Verification};

use crate::harness::{Sandbox, assert_protected, expect_status};

/// The secret stores that each detour ends with. All others together are far fewer.
const ROUNDS: u64 = 10_000;

const COMPILER: &str = "c++ -O2 -Wall -Wextra -Werror -pthread";

fn followed(compiler: &str, source: &str, detours: u64) -> Verification {
    let (sandbox, name) = (Sandbox::new(), source.split('.').next().unwrap());
    let source = format!("{}/tests/local/programs/{source}", env!("CARGO_MANIFEST_DIR"));
    expect_status(
        0,
        sandbox.command(&format!("{compiler} -o {name}")).arg(source).output().unwrap(),
    );
    let arguments = format!("--secret-file key1 --public-randomness -- ./{name}");
    let verification = sandbox.harden(&arguments).verification;
    assert_eq!(verification.warnings, [""; 0]);
    let runs = [Some(&verification.before), verification.after.as_ref()];
    assert_eq!(
        runs.map(|run| run.unwrap().secret_stores / ROUNDS),
        [detours; 2],
        "{verification:#?}"
    );
    verification
}

#[test]
fn signals_jumps_unwinding_plugins_children_and_filters_lose_no_secret() {
    assert_protected(&followed(COMPILER, "detours.cc", 11));
}

#[test]
fn a_secret_in_a_shared_file_mapping_has_no_mask_and_is_not_called_protected() {
    let verification = followed(&format!("{COMPILER} -DSHARED_FILES"), "detours.cc", 2);
    assert_eq!(verification.verdict, Verdict::Leaks);
}

#[test]
fn a_rust_panic_loses_no_secret() {
    assert_protected(&followed("rustc -O", "panics.rs", 1));
}

#[test]
fn a_secret_in_shared_memory_that_a_server_makes_for_itself_is_masked() {
    let sandbox = Sandbox::new();
    let source = "../../../rewriter/tests/programs/shared_objects";
    sandbox.compile_with("cc", source, "-w -DROUNDS=20 -DONLY_MASKED -o objects");
    assert_protected(&sandbox.harden("-- ./objects").verification);
}

#[test]
fn a_system_call_saves_no_register_that_still_holds_its_mask() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/reserved");
    for options in ["", "--optimize none"] {
        let arguments = format!("{options} --secret-file key1 -- ./reserved key1");
        assert_protected(&sandbox.harden(&arguments).verification);
    }
}
