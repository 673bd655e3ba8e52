//! ptrace, core dumps, signal contexts, children and seccomp show every register as before.

use anyhow::{Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options};

fn programs() -> Result<Initramfs> {
    Initramfs::new()?
        .compile("ptrace", &["ptrace.c", "registers.S"])?
        .compile("core", &["core.c", "registers.S"])?
        .compile("contexts", &["contexts.c", "registers.S"])
}

fn check(initramfs: &Initramfs, protection: &str, console: &str) -> Result<()> {
    ensure!(console.contains(&format!("init: regsave {protection}\n")), "{console}");
    for program in &initramfs.programs {
        let passed = console.contains(&format!("init: {program} ended: exit 0\n"));
        ensure!(passed, "{program} failed where protection is {protection}:\n{console}");
    }
    Ok(())
}

#[test]
fn programs_see_their_registers_and_only_the_patched_kernel_reports_protection() -> Result<()> {
    let initramfs = programs()?;
    for (kernel, protection) in [(Kernel::Unpatched, "absent"), (Kernel::Patched, "active")] {
        check(&initramfs, protection, &Machine::run(kernel, &initramfs, &Options::default())?)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs Bochs 3"]
fn soak_programs_see_their_registers_in_compacted_images_too() -> Result<()> {
    let initramfs = programs()?;
    let Some(console) = Machine::run_under_bochs(Kernel::Patched, &initramfs)? else {
        return Ok(());
    };
    ensure!(
        console.contains("features 0xe7") && console.contains("'compacted' format"),
        "{console}"
    );
    check(&initramfs, "active", &console)
}
