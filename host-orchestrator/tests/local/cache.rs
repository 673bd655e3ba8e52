//! The cache of rewritten modules changes nothing in what `harden` writes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::harness::{Bench, text};

const HARDEN: &str = "CFX_CACHE_DIR=cache $CFXCTL harden --out out --secret-file key1";
const COMMAND: &str = "-- ./byte_swap key1 message1";

#[test]
fn a_module_is_reused_only_if_rewriting_it_would_give_the_same() {
    let bench = Bench::new();
    bench.compile_with("musl-gcc -static", "cases/byte_swap", "-o byte_swap");
    let harden = |options: &str| {
        bench.shell(0, &format!("{HARDEN} {options} {COMMAND}"));
        (bench.read("out/lib/byte_swap"), bench.report().modules)
    };
    let entries = || {
        let files = bench.listing("cache/modules").into_iter();
        Vec::from_iter(files.map(|file| fs::metadata(file).unwrap().ino()))
    };

    let uncached = harden("--no-cache");
    assert!(!bench.path("cache").exists());
    assert!(harden("") == uncached);
    let first = entries();
    assert!(harden("") == uncached);
    assert_eq!(entries(), first);

    fs::write(&bench.listing("cache/modules")[0], "damaged").unwrap();
    assert!(harden("") == uncached);
    assert!(entries().len() == 1 && entries() != first);

    // Other counts, then other settings, then other bytes.
    harden("--profile out/profile.json");
    assert!(harden("--masks xorshift") != uncached);
    bench.write("byte_swap", [bench.read("byte_swap"), vec![0]].concat());
    harden("");
    assert_eq!(entries().len(), 4);

    let refused = bench.shell(2, &format!("CFX_MODULE_CACHE_MIB=1G {HARDEN} {COMMAND}"));
    assert!(text(&refused.stderr).contains("whole number of MiB"));
}
