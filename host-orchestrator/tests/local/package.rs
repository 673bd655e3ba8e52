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
    shell(
        "for part in kernel firmware; do (cd root/usr/lib/cfx/$part; sha256sum -c SHA256SUMS); done",
    );
    let doctor = || shell("root/usr/bin/cfxctl doctor || true");
    assert!(doctor().contains("ok       kernel packages"));
    shell("truncate --size=-1 root/usr/lib/cfx/kernel/bzImage");
    assert!(doctor().contains("bzImage does not have the hash"));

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
