//! What a leak test must find on each kernel.

use anyhow::{Result, ensure};
use cfx_kernel_patch::audit::audit;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::observer::{Sign, observe};
use cfx_kernel_patch::registers::{NAMES, R11, RAX, RCX, RSP};
use cfx_kernel_patch::secret::TAGGED_BLOCKS;
use cfx_kernel_patch::trace::Trace;

/// Where the secret is.
#[derive(Clone, Copy, PartialEq)]
pub enum Held {
    General,
    /// All general registers but the number of the call and the two that `syscall` overwrites.
    AcrossSystemCall,
    Vector,
    /// The vector registers of a processor without AVX.
    Sse,
}

impl Held {
    pub fn general_registers(self) -> Vec<usize> {
        let holds = |number: &usize| match self {
            Self::General => *number != RSP,
            Self::AcrossSystemCall => ![RSP, RAX, RCX, R11].contains(number),
            Self::Vector | Self::Sse => false,
        };
        (0..NAMES.len()).filter(holds).collect()
    }

    fn blocks(self) -> usize {
        match self {
            Self::Vector => TAGGED_BLOCKS,
            Self::Sse => TAGGED_BLOCKS / 2,
            Self::General | Self::AcrossSystemCall => self.general_registers().len(),
        }
    }
}

/// The control must give away every bit. The patched kernel must give away nothing, although it
/// wrote the registers in every round.
pub fn judge(kernel: Kernel, name: &str, held: Held, trace: &Trace) -> Result<()> {
    let (verdict, audit, rounds) = (observe(trace), audit(trace), trace.rounds.len());
    println!(
        "{name}, {kernel:?}: {} of {rounds} bits recovered, {} leaking signs, {} saves, {} repeats",
        verdict.recovered,
        verdict.leaks.len(),
        audit.saves.iter().sum::<usize>(),
        audit.repeats.len(),
    );
    for number in held.general_registers() {
        ensure!(audit.registers.contains(&number), "{} was never seen saved", NAMES[number]);
    }
    let ones = trace.rounds.iter().filter(|round| round.bit).count();
    ensure!(verdict.threshold <= ones.min(rounds - ones), "too few rounds to see any leak");
    if kernel == Kernel::Unpatched {
        ensure!(verdict.recovered == rounds, "the observer cannot read the control");
        ensure!(!audit.repeats.is_empty(), "the audit finds no repeat in the control");
        return Ok(());
    }

    let symbols = kernel.symbols()?;
    let repeats = audit.repeats.iter().map(|seen| {
        let store = seen.site.map(|site| symbols.describe(site.rip));
        format!("repeat: {seen:x?} by {store:?}")
    });
    let leaks = verdict.leaks.iter().map(|sign| match sign {
        Sign::Store { site, .. } => format!("leak: {sign:x?} at {}", symbols.describe(site.rip)),
        _ => format!("leak: {sign:x?}"),
    });
    let findings: Vec<_> = repeats.take(12).chain(leaks.take(12)).collect();
    ensure!(findings.is_empty(), "{}", findings.join("\n"));
    let expected = held.blocks();
    ensure!(
        audit.saves.iter().all(|&saves| saves >= expected),
        "some rounds show fewer than {expected} saved blocks: {:?}",
        audit.saves
    );
    Ok(())
}
