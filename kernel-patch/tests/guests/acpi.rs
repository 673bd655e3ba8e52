//! ACPI code from the host reaches the guest's RAM only on the unpatched kernel.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options};
use cfx_kernel_patch::{output_of, package_path};
use tempfile::TempDir;

/// The virtual address of physical address zero, for the kernel's image.
const KERNEL_MAP: u64 = 0xffff_ffff_8000_0000;
/// The host name follows the system's name in `init_uts_ns`. Nothing in this guest depends on it.
const HOST_NAME: u64 = 65;

#[derive(Debug, PartialEq)]
struct Reach {
    read_ram: bool,
    wrote_ram: bool,
    read_device: bool,
    refusals_logged: bool,
}

fn reach(kernel: Kernel, initramfs: &Initramfs) -> Result<Reach> {
    let symbols = kernel.symbols()?;
    let banner = symbols.address("linux_banner")? - KERNEL_MAP;
    let host_name = symbols.address("init_uts_ns")? + HOST_NAME - KERNEL_MAP;
    let source = fs::read_to_string(package_path("guest/reach-ram.asl"))?
        .replace("READ_ADDRESS", &format!("{banner:#x}"))
        .replace("WRITE_ADDRESS", &format!("{host_name:#x}"));
    let folder = TempDir::new()?;
    fs::write(folder.path().join("table.asl"), source)?;
    output_of(Command::new("iasl").arg("table.asl").current_dir(&folder))?;

    let table = format!("file={}", folder.path().join("table.aml").display());
    let qemu_arguments = ["-acpitable", &table, "-debugcon", "file:port"].map(String::from).into();
    let options = Options { qemu_arguments, ..Options::default() };
    let mut machine = Machine::boot(kernel, initramfs, &options)?;
    let console = machine.finish()?;
    let (ram, sent) = (machine.ram()?, machine.output("port"));
    ensure!(&ram.read(banner) == b"Linux ve", "the banner is not where the table reads");
    Ok(Reach {
        read_ram: sent.contains("Linux ve"),
        wrote_ram: &ram.read(host_name) == b"written",
        read_device: sent.contains("device."),
        refusals_logged: console.contains("AE_AML_ILLEGAL_ADDRESS"),
    })
}

#[test]
fn aml_reaches_ram_only_on_the_unpatched_kernel() -> Result<()> {
    let initramfs = Initramfs::new()?;
    for (kernel, open) in [(Kernel::Unpatched, true), (Kernel::Patched, false)] {
        let expected =
            Reach { read_ram: open, wrote_ram: open, read_device: true, refusals_logged: !open };
        assert_eq!(reach(kernel, &initramfs)?, expected, "{kernel:?}");
    }
    Ok(())
}
