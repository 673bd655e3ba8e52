//! `cfxctl kernel build`. What the patches do is tested in `kernel-patch/`.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use cfx_formats::document::Document;
use cfx_formats::kernel::BuiltKernel;
use cfx_formats::profile::sha256_hex;

use crate::image_builder::succeed;
use crate::project::{Project, assert_fails};

fn build(project: &Project, options: &[&str]) -> Command {
    let mut command = project.cfxctl(&["kernel", "build", "--json", "--out"]);
    command.arg(project.folder.join("kernel")).args(options);
    command
}

fn built(command: &mut Command) -> BuiltKernel {
    BuiltKernel::from_json(&succeed(command)).unwrap()
}

/// The names of the options that are on.
fn options(kernel: &BuiltKernel) -> BTreeSet<String> {
    let config = fs::read_to_string(kernel.image.with_file_name("config")).unwrap();
    let name = |line: &str| Some(line.strip_prefix("CONFIG_")?.strip_suffix("=y")?.to_owned());
    config.lines().filter_map(name).collect()
}

#[test]
fn both_kernels_have_the_production_settings_and_differ_only_in_the_patches() {
    let project = Project::plain();
    let unpatched = built(&mut build(&project, &["--unpatched"]));
    let common = options(&unpatched);
    for wanted in ["SEV_GUEST", "TSM_REPORTS", "DM_VERITY", "IPV6", "CPU_MITIGATIONS"] {
        assert!(common.contains(wanted), "{wanted}");
    }

    for wanted in ["CRYPTO_AES_NI_INTEL", "PANIC_ON_OOPS", "SECCOMP_FILTER"] {
        assert!(common.contains(wanted), "{wanted}");
    }
    for unwanted in
        ["CRYPTO_AES", "CRYPTO_AES_TI", "EFI_PARTITION", "SERIAL_8250_PCI", "BPF_SYSCALL"]
    {
        assert!(!common.contains(unwanted), "{unwanted}");
    }

    let patched = built(&mut build(&project, &[]));
    assert_eq!((unpatched.patched, patched.patched), (false, true));
    assert_eq!(patched.image, project.folder.join("kernel/bzImage"));
    assert_eq!(patched.sha256, sha256_hex(&fs::read(&patched.image).unwrap()));
    // The kernel makes these calls in the order of their addresses, and the driver asks for AES once.
    let map = fs::read_to_string(patched.image.with_file_name("System.map")).unwrap();
    let [aes, driver] = ["aesni_intel", "sev_guest"]
        .map(|name| map.find(&format!("__initcall__kmod_{name}__")).unwrap());
    assert!(aes < driver);
    let own = options(&patched);
    assert!(own.difference(&common).eq(["ACPI_DENY_RAM_ACCESS", "X86_UNIQUE_REGSAVE"]));
    assert!(common.difference(&own).eq(["ACPI_LPIT", "ACPI_MADT_WAKEUP"]));
    assert!(project.remains().is_empty());
}

#[test]
fn a_folder_of_the_users_is_refused_and_kept() {
    let project = Project::plain();
    fs::create_dir(project.folder.join("kernel")).unwrap();
    project.write("kernel/bzImage", "mine");
    assert_fails(&mut build(&project, &[]), 2, &["is not cfx's output"]);
    assert_eq!(fs::read(project.folder.join("kernel/bzImage")).unwrap(), b"mine");
}

#[test]
#[ignore = "builds a kernel"]
fn soak_a_second_build_elsewhere_gives_the_same_bytes() {
    let (project, cache) = (Project::plain(), tempfile::tempdir().unwrap());
    let first = built(&mut build(&project, &[]));
    let mut again = build(&project, &[]);
    again.env("CFX_CACHE_DIR", cache.path().join("another caché"));
    again.envs([("TZ", "Asia/Tokyo"), ("KCFLAGS", "-O1"), ("LOCALVERSION", "-mine")]);
    assert_eq!(built(&mut again), first);
    println!("both builds have SHA-256 {}", first.sha256);
}
