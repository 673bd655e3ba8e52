//! Prints what the series costs, in guest instructions and in memory, as Markdown tables.

use anyhow::{Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options};

/// Memory per processor is the difference between guests with these numbers of them.
const FEW: usize = 2;
const MANY: usize = 4;

type Figures = Vec<(String, f64)>;

fn main() -> Result<()> {
    let cost = Initramfs::new()?.compile("cost", &["cost.c"])?;
    table("Guest instructions", |kernel| instructions(kernel, &cost))?;
    println!();
    let accounts = Initramfs::new()?.compile("memory", &["memory.c"])?;
    table("Bytes", |kernel| memory(kernel, &accounts))
}

fn table(title: &str, measure: impl Fn(Kernel) -> Result<Figures>) -> Result<()> {
    let (unpatched, patched) = (measure(Kernel::Unpatched)?, measure(Kernel::Patched)?);
    println!("| {title} | Unpatched | Patched | Added | Ratio |\n|---|--:|--:|--:|--:|");
    for ((name, before), (_, after)) in unpatched.into_iter().zip(patched) {
        let (added, ratio) = (after - before, after / before);
        println!("| {name} | {before:.0} | {after:.0} | {added:.0} | {ratio:.2} |");
    }
    Ok(())
}

/// One instruction per nanosecond of guest time makes the time stamp counter count instructions.
fn counting() -> Options {
    let qemu_arguments = ["-icount", "shift=0,sleep=off"].map(String::from).into();
    Options { megabytes: 256, qemu_arguments, ..Options::default() }
}

fn instructions(kernel: Kernel, initramfs: &Initramfs) -> Result<Figures> {
    let console = Machine::run(kernel, initramfs, &counting())?;
    ensure!(console.contains("init: cost ended: exit 0\n"), "{console}");
    let rows = console.lines().filter_map(|line| line.strip_prefix("cost: ")?.rsplit_once(": "));
    rows.map(|(name, count)| Ok((name.to_owned(), count.parse()?))).collect()
}

fn memory(kernel: Kernel, initramfs: &Initramfs) -> Result<Figures> {
    let accounts = |cpus| -> Result<[f64; 3]> {
        let options = Options { cpus, megabytes: 256, ..Options::default() };
        let mut machine = Machine::boot(kernel, initramfs, &options)?;
        let mut read = |label| -> Result<f64> { Ok(machine.wait_for(label)?.parse()?) };
        Ok([read("\nusable: ")?, read("\npercpu: ")?, read("\ntask: ")?])
    };
    let [usable, percpu, task] = accounts(FEW)?;
    let [usable_with_many, percpu_with_many, _] = accounts(MANY)?;
    let added = (MANY - FEW) as f64;
    let symbols = kernel.symbols()?;
    let variables = symbols.address("__per_cpu_end")? - symbols.address("__per_cpu_start")?;
    Ok(vec![
        ("Static variables, per processor".into(), variables as f64),
        ("Reserved at boot, per processor".into(), (usable - usable_with_many) / added),
        ("`Percpu` allocator, per processor".into(), (percpu_with_many - percpu) / added),
        ("`task_struct`, per thread".into(), task),
    ])
}
