//! The Debian package, unpacked into a folder.

use std::fs;

use crate::harness::{Sandbox, text};

#[test]
fn the_package_has_a_working_program_kernel_and_firmware_with_manual_completions_and_notices() {
    let sandbox = Sandbox::new();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/package.sh");
    let shell = |script: &str| text(&sandbox.shell(0, &format!("set -e; {script}")).stdout);
    shell(&format!(
        "DPKG_DEB_COMPRESSOR_TYPE=none '{script}' \"$CFXCTL\" .; dpkg-deb --extract *.deb root"
    ));
    assert!(text(&sandbox.run(0, "root/usr/bin/cfxctl --version").stdout).starts_with("cfxctl "));

    let needs = shell("dpkg-deb --field *.deb Depends");
    for package in ["libssl3", "libsqlite3-0", "qemu-system-x86"] {
        assert!(needs.contains(package), "{needs}");
    }
    assert!(!needs.contains("linux-source") && !needs.contains(" gcc"), "{needs}");

    // With an empty cache, in which nothing may be built.
    let cfxctl = "CFX_CACHE_DIR=empty CFX_ONLY_CACHED=1 root/usr/bin/cfxctl";
    shell(&format!("{cfxctl} doctor --launch --simulate"));
    shell("truncate --size=-1 root/usr/lib/cfx/kernel/bzImage");
    let said = text(&sandbox.shell(1, &format!("{cfxctl} doctor --launch --simulate")).stderr);
    assert!(
        said.contains("bzImage does not have the hash") && said.contains("package again"),
        "{said}"
    );

    assert!(shell("man -M root/usr/share/man cfxctl-enroll-vm").contains("--workload"));
    assert!(!sandbox.path("root/usr/share/man/man1/cfxctl-keep.1.gz").exists());
    let completed = shell(
        ". root/usr/share/bash-completion/completions/cfxctl; COMP_WORDS=(cfxctl roll); COMP_CWORD=1; \
         _cfxctl cfxctl roll cfxctl; echo ${COMPREPLY[@]}",
    );
    assert_eq!(completed, "rollout rollback\n");

    let notices = fs::read_to_string(sandbox.path("root/usr/share/doc/cfxctl/copyright")).unwrap();
    // One for each program that cfxctl carries, and for each C library that a crate bundles.
    for notice in [
        "dynamorio-sys/dynamorio/License.txt",
        "zstd-sys/zstd/LICENSE",
        "\niced-x86 ",
        "\nrustls ",
        "TianoCore",
        "GNU GENERAL PUBLIC LICENSE",
    ] {
        assert!(notices.contains(notice), "{notice}");
    }
    assert!(!notices.contains("\npulldown-cmark "), "only the tests link it");
}
