//! Two processors, threads, signals, fork and NMIs leave every register intact.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options, PATIENCE};

#[test]
fn registers_survive_stress() -> Result<()> {
    stress(1, false)
}

#[test]
#[ignore = "long"]
fn soak_registers_survive_stress() -> Result<()> {
    stress(40, true)
}

/// The guest goes on until it has met each quota, so a busy host makes the run longer, not weaker.
fn stress(scale: u32, parallel: bool) -> Result<()> {
    let initramfs = Initramfs::new()?.compile("stress", &["stress.c", "registers.S"])?;
    let quotas = [("CHECKS", 50_000), ("SIGNALS", 1000), ("NMIS", 300)];
    let environment = quotas.map(|(name, quota)| format!("{name}={}", quota * scale)).into();
    let options = Options { cpus: 2, parallel, megabytes: 128, environment, ..Options::default() };
    let mut machine = Machine::boot(Kernel::Patched, &initramfs, &options)?;
    machine.wait_for("stress ready")?;

    let (mut gdb, start) = (machine.gdb()?, Instant::now());
    // Injection fails once the guest has powered off. Should it fail sooner, the quota is not met.
    while gdb.raise_nmi().and_then(|()| gdb.run_for(Duration::from_millis(5))).is_ok() {
        ensure!(start.elapsed() < PATIENCE * scale, "no end:\n{}", machine.transcript());
    }
    drop(gdb);
    ensure!(machine.finish()?.contains("stress ended: exit 0\n"), "{}", machine.transcript());
    println!("stress: {}", machine.wait_for("intact: ")?);
    Ok(())
}
