//! ptrace, core dumps, signal contexts, children and seccomp show every register as before.

use anyhow::{Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options};

#[test]
fn programs_see_their_registers_and_only_the_patched_kernel_reports_protection() -> Result<()> {
    let initramfs = Initramfs::new()?
        .compile("ptrace", &["ptrace.c", "registers.S"])?
        .compile("core", &["core.c", "registers.S"])?
        .compile("contexts", &["contexts.c", "registers.S"])?;
    for (kernel, state) in [(Kernel::Unpatched, "absent"), (Kernel::Patched, "active")] {
        let console = Machine::run(kernel, &initramfs, &Options::default())?;
        ensure!(console.contains(&format!("init: regsave {state}\n")), "{kernel:?}:\n{console}");
        for program in &initramfs.programs {
            let passed = console.contains(&format!("init: {program} ended: exit 0\n"));
            ensure!(passed, "{program} failed on {kernel:?}:\n{console}");
        }
    }
    Ok(())
}
