//! `cfxctl firmware build`, and what that firmware refuses to boot.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cfx_formats::document::Document;
use cfx_formats::kernel::BuiltFirmware;
use cfx_formats::profile::sha256_hex;
use cfxctl::guest::{BootFiles, Build};
use cfxctl::hosts::{Machine, Mode, qemu};
use cfxctl::system::tool;

use crate::hosts::machine;
use crate::image_builder::{checkout, succeed};
use crate::project::{Project, assert_fails};

/// The kernel's first words. It then finds no init, and ends the guest.
const KERNEL_RAN: &str = "Linux version";

fn build(project: &Project) -> Command {
    let mut command = project.cfxctl(&["firmware", "build", "--json", "--out"]);
    command.arg(project.folder.join("firmware"));
    command
}

fn built(command: &mut Command) -> BuiltFirmware {
    BuiltFirmware::from_json(&succeed(command)).unwrap()
}

/// Writes a copy of cfx's firmware that differs in an unused byte, and returns its hash.
pub fn write_foreign(path: &Path) -> String {
    let mut bytes = fs::read(Build::Firmware.obtain().unwrap()).unwrap();
    bytes[0x1000] ^= 1;
    fs::write(path, &bytes).unwrap();
    sha256_hex(&bytes)
}

/// Returns the console. `tamper` plays the host, once the table of hashes has been made.
fn boot(tamper: impl FnOnce(&Project, &mut Vec<OsString>)) -> String {
    let project = Project::plain();
    project.write("kernel", fs::read(Build::Kernel.obtain().unwrap()).unwrap());
    let [kernel, initramfs] = ["kernel", "initramfs"].map(|name| project.folder.join(name));
    project.write("initramfs", [0; 512]);
    let files = BootFiles { kernel, initramfs };
    let mode = Mode::Simulated { firmware: Some(Build::Firmware.obtain().unwrap()) };
    let machine = Machine { mode, ports: &[], disk_mib: None, ..machine(&files) };
    let mut arguments = qemu::arguments(&machine).unwrap();
    arguments.retain(|argument| argument != "-S");
    tamper(&project, &mut arguments);
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(arguments).current_dir(&project.folder);
    let ended = tool::capture(&mut qemu, b"", Duration::from_secs(180), |_| {}).unwrap().unwrap();
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    String::from_utf8_lossy(&fs::read(project.folder.join("console.log")).unwrap()).into()
}

#[track_caller]
fn assert_refused(reason: &str, tamper: impl FnOnce(&Project, &mut Vec<OsString>)) {
    assert_eq!(boot(tamper), format!("firmware: refusing to boot: {reason}\r\n"));
}

fn flip_last_bit(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
}

fn position(arguments: &[OsString], start: &str) -> usize {
    arguments.iter().position(|it| it.to_string_lossy().starts_with(start)).unwrap()
}

#[test]
fn a_changed_kernel_initramfs_or_command_line_does_not_boot() {
    for (file, blob) in [("kernel", "kernel"), ("initramfs", "initrd")] {
        let reason = format!("the {blob} does not match its measured hash");
        assert_refused(&reason, |project, _| flip_last_bit(&project.folder.join(file)));
    }
    assert_refused("the cmdline does not match its measured hash", |_, arguments| {
        let line = position(arguments, "console=ttyS0");
        arguments[line].push(" rdinit=/bin/sh");
    });
    assert_refused("the initrd does not match its measured hash", |_, arguments| {
        let option = position(arguments, "-initrd");
        arguments.drain(option..option + 2);
    });
}

#[test]
fn a_shim_or_a_missing_hash_does_not_boot() {
    assert_refused("the host supplied a shim, which no hash covers", |_, arguments| {
        arguments.extend(["-fw_cfg", "name=etc/boot/shim,file=kernel"].map(Into::into));
    });
    // The table starts with its GUID, and the kernel's entry at byte 118 with its own.
    for (address, reason) in [
        ("0x810c00", "the host supplied no table of hashes"),
        ("0x810c78", "the table has no hash of the kernel"),
    ] {
        assert_refused(reason, |_, arguments| {
            let store = position(arguments, &format!("loader,addr={address},"));
            arguments.drain(store - 1..=store);
        });
    }
}

/// A PCI option ROM for QEMU's `edu` device that holds the kernel as its EFI driver.
fn option_rom(kernel: &[u8]) -> Vec<u8> {
    let mut rom = [&[0; 512], kernel].concat();
    rom.resize(rom.len().next_multiple_of(512), 0);
    let blocks = u16::try_from(rom.len() / 512).unwrap().to_le_bytes();
    for (offset, bytes) in [
        (0x00, &[0x55, 0xaa][..]),
        (0x02, &blocks),
        (0x04, &[0xf1, 0x0e, 0, 0, 11, 0, 0x64, 0x86]), // EFI, a boot service driver, x64
        (0x16, &[0x00, 0x02, 0x1c, 0x00]),              // where the image and the PCI data start
        (0x1c, b"PCIR\x34\x12\xe8\x11\0\0\x18\0"),
        (0x2c, &blocks),
        (0x30, &[3, 0x80]), // EFI code, the last image
    ] {
        rom[offset..][..bytes.len()].copy_from_slice(bytes);
    }
    rom
}

#[test]
fn the_measured_kernel_boots_and_an_option_rom_does_not_run() {
    let console = boot(|project, arguments| {
        project.write("rom", option_rom(&fs::read(project.folder.join("kernel")).unwrap()));
        arguments.extend(["-device", "edu,romfile=rom"].map(Into::into));
    });
    assert!(console.starts_with("firmware: skipping an option ROM"), "{console}");
    assert!(console.contains(KERNEL_RAN) && console.contains("cfx.note="), "{console}");
}

#[test]
fn the_known_builds_are_of_the_present_series() {
    let project = Project::plain();
    let firmware = built(&mut build(&project));
    assert_eq!(firmware.image, project.folder.join("firmware/OVMF.fd"));
    assert_eq!(firmware.sha256, sha256_hex(&fs::read(&firmware.image).unwrap()));
    assert!(project.remains().is_empty());

    // A build of an earlier series would still be accepted, with whatever that let through.
    let inputs = fs::read_to_string(firmware.image.with_file_name("inputs.txt")).unwrap();
    let sources = inputs.lines().filter(|it| it.starts_with("source") || it.contains(".patch"));
    let series = format!("# Series {}\n", sha256_hex(String::from_iter(sources).as_bytes()));
    assert!(known_builds().contains(&series), "replace every line, and put in: {series}");
}

fn known_builds() -> String {
    fs::read_to_string(checkout().join("firmware/known-builds")).unwrap()
}

#[test]
fn other_firmware_and_processors_are_refused_before_any_guest_starts() {
    let project = Project::plain();
    let sha256 = write_foreign(&project.folder.join("other.fd"));
    for (setting, causes) in [
        ("guest.firmware = 'other.fd'", &["is not cfx's firmware", &sha256, "firmware build"][..]),
        ("guest.firmware = 'workload.toml'", &["is not OVMF's AmdSev build"]),
        ("guest.vcpu_type = 'host'", &["guest.vcpu_type: no vCPU type is called \"host\""]),
        ("guest.vcpu_type = 'EPYC-Milan-v3'\nguest.cpus = 65", &["runs at most 64"]),
        ("attestation.firmware_sha256 = 'abcd'", &["attestation.firmware_sha256: "]),
        ("attestation.products = ['Rome']", &["attestation.products: no such product"]),
        ("attestation.chip_ids = ['0102']", &["attestation.chip_ids: "]),
    ] {
        project.workload(&format!("command = ['id']\n{setting}")).assert_refused(causes);
    }
}

#[test]
fn a_damaged_build_is_never_used() {
    let project = Project::plain();
    let mut kernel = project.cfxctl(&["kernel", "build", "--out"]);
    succeed(kernel.arg(project.folder.join("kernel")));
    flip_last_bit(&project.folder.join("kernel/bzImage"));
    project.workload("command = ['id']\nguest.kernel = 'kernel/bzImage'");
    project.assert_refused(&["bzImage does not have the hash", "kernel build"]);

    // The cache builds again, which here fails for want of the source.
    let (cached, cache) = (Build::Firmware.cached().unwrap(), project.folder.join("cache"));
    let folder = cached.parent().unwrap();
    fs::create_dir(&cache).unwrap();
    succeed(Command::new("cp").arg("-a").arg(folder).arg(&cache));
    let mut command = build(&project);
    command.env("CFX_CACHE_DIR", &cache).env("CFX_EDK2_SOURCE", "/dev/null");
    succeed(&mut command);
    fs::write(cache.join(folder.file_name().unwrap()).join("OVMF.fd"), "").unwrap();
    assert_fails(&mut command, 2, &["is damaged", "/dev/null is not Debian's edk2"]);
}

#[test]
#[ignore = "builds the firmware"]
fn soak_a_second_build_elsewhere_gives_the_same_bytes() {
    let (project, cache) = (Project::plain(), tempfile::tempdir().unwrap());
    let (first, mut again) = (built(&mut build(&project)), build(&project));
    again.env("CFX_CACHE_DIR", cache.path().join("another caché"));
    assert_eq!(built(again.envs([("TZ", "Asia/Tokyo"), ("CFLAGS", "-O1")])), first);
    assert!(known_builds().contains(&first.sha256), "{} is not in known-builds", first.sha256);
    println!("both builds have SHA-256 {}", first.sha256);
}
