//! RAM is read from outside once per entry, while a program holds a secret only in registers.

use std::collections::BTreeSet;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options, PATIENCE};
use cfx_kernel_patch::ram::Ram;
use cfx_kernel_patch::secret;
use cfx_kernel_patch::trace::{Sighting, Trace};

use crate::judge::{Held, judge};

/// Rounds that find the pages in use, and are not judged.
const WARM_UP: u64 = 16;
/// All of RAM is compared in one round of so many, and the pages that ever changed in each.
const SWEEP_PERIOD: u64 = 64;

#[test]
fn one_look_per_entry_reads_only_the_unpatched_kernel() -> Result<()> {
    // Four times the 128 combinations of a frame's position and the bit.
    compare(512, Held::Vector)
}

/// A host can hide XSAVE, and the kernel then saves with FXSAVE.
#[test]
fn vector_registers_are_masked_without_xsave_too() -> Result<()> {
    compare(128, Held::Sse)
}

#[test]
#[ignore = "long"]
fn soak_one_look_per_entry() -> Result<()> {
    compare(10_000, Held::Vector)
}

fn compare(rounds: u64, vectors: Held) -> Result<()> {
    // In the order of `guest/sampled.c`.
    let entries = [
        ("sampled system call", Held::AcrossSystemCall),
        ("sampled interrupt", Held::General),
        ("sampled context switch", vectors),
        ("sampled kernel_fpu_begin", vectors),
    ];
    let (holder, cpu) = match vectors {
        Held::Sse => ("sampled-sse.S", "max,-xsave"),
        _ => ("sampled.S", "max"),
    };
    let initramfs = Initramfs::new()?.compile("sampled", &["sampled.c", holder])?;
    let length = WARM_UP + rounds;
    let options =
        Options { cpu, environment: vec![format!("ROUNDS={length}")], ..Options::default() };
    for kernel in [Kernel::Unpatched, Kernel::Patched] {
        let mut machine = Machine::boot(kernel, &initramfs, &options)?;
        let mailbox = machine.wait_for("mailbox at ")?.parse()?;
        let mut ram = machine.ram()?;
        for (index, (name, held)) in (0..).zip(entries) {
            let trace = sample(&mut ram, mailbox, index * length, length);
            judge(kernel, name, held, &trace.with_context(|| machine.transcript())?)?;
        }
        ensure!(machine.finish()?.contains("sampled ended: exit 0"), "{}", machine.transcript());
    }
    Ok(())
}

fn sample(ram: &mut Ram, mailbox: u64, rounds_before: u64, length: u64) -> Result<Trace> {
    let mut trace = Trace::default();
    let mut ever_changed = BTreeSet::new();
    for index in 0..length {
        let (round, start) = (rounds_before + index + 1, Instant::now());
        while ram.word(mailbox) != round {
            ensure!(start.elapsed() < PATIENCE, "the guest did not reach round {round}");
            thread::sleep(Duration::from_micros(50));
        }
        if index == 0 {
            ram.forget();
        }
        if index >= WARM_UP {
            trace.begin(secret::bit(round));
        }
        let sweep = index < WARM_UP || index % SWEEP_PERIOD == 0 || index == length - 1;
        let changes = if sweep { ram.all_changes() } else { ram.busy_changes() };
        ram.set_word(mailbox + 8, round);

        trace.record_changes(None, &changes);
        // A block that stays as it was is evidence too.
        let changed: BTreeSet<_> = changes.iter().map(|change| change.0).collect();
        for &address in ever_changed.difference(&changed) {
            let content = ram.known(address);
            trace.record(Sighting { address, content, changed: false, site: None });
        }
        ever_changed.extend(changed);
    }
    Ok(trace)
}
