//! Memory is compared after every instruction of the paths on which the kernel saves registers.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cfx_kernel_patch::secret;
use cfx_kernel_patch::symbols::Symbols;
use cfx_kernel_patch::trace::Trace;

use crate::holder::Holder;
use crate::judge::judge;
use crate::paths::*;
use crate::walk::walk;

fn compare(paths: &[Path]) -> Result<()> {
    Holder::on_both_kernels(|kernel, holder| {
        for path in paths {
            let (start, steps) = (Instant::now(), holder.stepper.steps);
            let trace = walk(holder, path).context(path.name)?;
            let steps = holder.stepper.steps - steps;
            println!("{}, {kernel:?}: {steps} steps in {:.1?}", path.name, start.elapsed());
            judge(kernel, path.name, path.held, &trace).context(path.name)?;
            if let Some(saver) = path.saver {
                let stored = stored_by(saver, &holder.kernel_symbols, &trace);
                let all = stored.iter().eq(&path.held.general_registers());
                ensure!(all, "{}: {saver} stored only registers {stored:?}", path.name);
            }
        }
        Ok(())
    })
}

fn stored_by(function: &str, symbols: &Symbols, trace: &Trace) -> BTreeSet<usize> {
    let prefix = format!("{function}+");
    let sightings = trace.rounds.iter().flat_map(|round| &round.sightings);
    sightings
        .filter(|seen| {
            seen.site.is_some_and(|site| symbols.describe(site.rip).starts_with(&prefix))
        })
        .flat_map(|seen| secret::registers_in(seen.content))
        .collect()
}

#[test]
fn every_store_of_a_system_call_and_an_interrupt() -> Result<()> {
    compare(&[SYSTEM_CALL, INTERRUPT])
}

#[test]
#[ignore = "long"]
fn soak_every_store_into_and_out_of_an_exception() -> Result<()> {
    compare(&[PAGE_FAULT, NMI, DEBUG, FAULTING_IRET])
}

#[test]
fn every_store_of_an_nmi_that_lands_in_entry_code() -> Result<()> {
    compare(&[NMI_IN_SYSTEM_CALL])
}

#[test]
fn every_store_of_a_vc_from_user_mode() -> Result<()> {
    compare(&[VC])
}

#[test]
#[ignore = "long"]
fn soak_every_store_of_a_vc_that_lands_in_entry_code() -> Result<()> {
    compare(&[VC_IN_SYSTEM_CALL, VC_IN_INTERRUPT])
}

#[test]
#[ignore = "long"]
fn soak_every_store_for_another_task() -> Result<()> {
    compare(&[FORK, CONTEXT_SWITCH, KERNEL_FPU])
}

#[test]
#[ignore = "long"]
fn soak_every_store_of_whole_paths() -> Result<()> {
    compare(&[DEBUG, CONTEXT_SWITCH].map(Path::whole))
}

/// With a period of 8 and 48 rounds, each instruction is interrupted six times.
#[test]
#[ignore = "long"]
fn soak_every_store_of_dense_nmis() -> Result<()> {
    let dense = |path| Path { event: Event::NmisInEntryCode(8), rounds: 48, ..path };
    compare(&[NMI_IN_SYSTEM_CALL, NMI_IN_INTERRUPT].map(dense))
}
