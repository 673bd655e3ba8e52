//! The cache of rewritten modules changes nothing in what `harden` writes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::harness::{Sandbox, text};

const HARDEN: &str = "CFX_CACHE_DIR=cache $CFXCTL harden --out out --secret-file key1";
const COMMAND: &str = "-- ./byte_swap key1 message1";

#[test]
fn a_module_is_reused_only_if_rewriting_it_would_give_the_same() {
    let sandbox = Sandbox::new();
    sandbox.compile_with("musl-gcc -static", "cases/byte_swap", "-o byte_swap");
    let harden = |options: &str| {
        sandbox.shell(0, &format!("{HARDEN} {options} {COMMAND}"));
        (sandbox.read("out/lib/byte_swap"), sandbox.report().modules)
    };
    let entries = || {
        let files = sandbox.listing("cache/modules").into_iter();
        Vec::from_iter(files.map(|file| fs::metadata(file).unwrap().ino()))
    };

    let uncached = harden("--no-cache");
    assert!(!sandbox.path("cache").exists());
    assert!(harden("") == uncached);
    let first = entries();
    assert!(harden("") == uncached);
    assert_eq!(entries(), first);

    fs::write(&sandbox.listing("cache/modules")[0], "damaged").unwrap();
    assert!(harden("") == uncached);
    assert!(entries().len() == 1 && entries() != first);

    // Other counts, then other settings, then other bytes.
    harden("--profile out/profile.json");
    assert!(harden("--masks xorshift") != uncached);
    sandbox.write("byte_swap", [sandbox.read("byte_swap"), vec![0]].concat());
    harden("");
    assert_eq!(entries().len(), 4);

    let refused = sandbox.shell(2, &format!("CFX_MODULE_CACHE_MIB=1G {HARDEN} {COMMAND}"));
    assert!(text(&refused.stderr).contains("whole number of MiB"));
}
