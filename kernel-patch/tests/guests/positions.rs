//! Frames move, which is the only help for what the processor pushes itself.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::registers::RDI;

use crate::holder::Holder;

const POSITIONS: usize = 64;
/// So many fair draws miss one of the positions less than once in ten billion runs.
const MOST_DRAWS: usize = 1800;
/// So many show that a frame is fixed, or that it follows the pointer that places it.
const FEW_DRAWS: usize = 32;

/// The offsets in the TSS of the stack pointers that the processor takes for each exception.
const IST_POINTERS: [(&str, u64); 4] = [("NMI", 44), ("#DB", 52), ("#MC", 60), ("#VC", 68)];

/// Where something was at each entry.
type Draws = Vec<u64>;

#[test]
fn frames_take_64_positions_only_on_the_patched_kernel() -> Result<()> {
    Holder::on_both_kernels(|kernel, holder| {
        let (most, wanted) = match kernel {
            Kernel::Unpatched => (FEW_DRAWS, 1..=1),
            Kernel::Patched => (MOST_DRAWS, POSITIONS..=usize::MAX),
        };
        let mut names = vec!["task stack, system call".to_owned()];
        names.extend(["entry stack", "task stack, interrupt"].map(String::from));
        names.extend(IST_POINTERS.map(|(name, _)| format!("{name} stack pointer")));
        let mut all = draw(most, || system_call(holder))?;
        all.extend(draw(most, || interrupt(holder))?);
        for (name, draws) in names.iter().zip(&all) {
            let positions = distinct(draws.iter().copied());
            println!("{name}, {kernel:?}: {positions} positions in {} entries", draws.len());
            ensure!(wanted.contains(&positions), "{name}: {positions} positions");
            // A rotation would reach every position too, but by few different strides.
            let strides = distinct(draws.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])));
            ensure!(strides >= positions / 2, "{name}: only {strides} strides");
        }

        let frames = distinct(draw(FEW_DRAWS, || nmi(holder))?.remove(0));
        println!("NMI frame, {kernel:?}: {frames} positions in {FEW_DRAWS} entries");
        ensure!(if kernel == Kernel::Patched { frames >= FEW_DRAWS / 3 } else { frames == 1 });
        Ok(())
    })
}

fn distinct(values: impl IntoIterator<Item = u64>) -> usize {
    values.into_iter().collect::<BTreeSet<_>>().len()
}

/// Repeats an entry until each thing that it locates has been at all positions, or `most` times.
fn draw(most: usize, mut enter: impl FnMut() -> Result<Vec<u64>>) -> Result<Vec<Draws>> {
    let mut all: Vec<Draws> = enter()?.into_iter().map(|place| vec![place]).collect();
    while all[0].len() < most && all.iter().any(|draws| distinct(draws.clone()) < POSITIONS) {
        all.iter_mut().zip(enter()?).for_each(|(draws, place)| draws.push(place));
    }
    Ok(all)
}

/// The frame is the first argument of a handler.
fn frame_at(holder: &mut Holder, handler: &str) -> Result<u64> {
    holder.stepper.run_to(&[holder.kernel_symbols.address(handler)?])?;
    let frame = holder.stepper.registers.general[RDI];
    holder.park()?;
    Ok(frame)
}

fn system_call(holder: &mut Holder) -> Result<Vec<u64>> {
    holder.start("do_getppid")?;
    Ok(vec![frame_at(holder, "do_syscall_64")?])
}

/// The emulator can raise neither #MC nor #VC here, so their stacks are read from the TSS.
fn interrupt(holder: &mut Holder) -> Result<Vec<u64>> {
    holder.start("do_nothing")?;
    holder.interrupt()?;
    let (stepper, symbols) = (&holder.stepper, &holder.kernel_symbols);
    let entry_stack = stepper.registers.rsp();
    let tss = stepper.word(symbols.address("__per_cpu_offset")?) + symbols.address("cpu_tss_rw")?;
    let pointers = IST_POINTERS.map(|(_, offset)| stepper.word(tss + offset));
    Ok([&[entry_stack, frame_at(holder, "sysvec_call_function_single")?], &pointers[..]].concat())
}

fn nmi(holder: &mut Holder) -> Result<Vec<u64>> {
    holder.start("do_nothing")?;
    holder.nmi()?;
    let frame = holder.stepper.registers.rsp();
    holder.park()?;
    Ok(vec![frame])
}
