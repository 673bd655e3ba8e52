//! Takes the holder through one path in the kernel, round after round, and records every store.

use std::mem;
use std::ops::Range;

use anyhow::{Result, ensure};
use cfx_kernel_patch::ram::PAGE;
use cfx_kernel_patch::registers::{NAMES, RBX};
use cfx_kernel_patch::secret;
use cfx_kernel_patch::trace::Trace;

use crate::holder::Holder;
use crate::judge::Held;
use crate::paths::{Event, Path};

/// A round that takes more steps has lost its way.
const STEP_LIMIT: usize = 2_000_000;
/// A code segment, which `iret` refuses as the stack segment.
const BAD_STACK_SEGMENT: u64 = 0x13;
const CPU_ENTRY_AREAS: Range<u64> = 0xffff_fe00_0000_0000..0xffff_fe80_0000_0000;

pub fn walk(holder: &mut Holder, path: &Path) -> Result<Trace> {
    holder.stepper.ram.forget();
    // A round that is not judged takes the page faults and finds the pages in use.
    round(holder, path, 0, false)?;
    holder.stepper.trace = Trace::default();
    for (number, bit) in secret::balanced_bits(path.rounds).into_iter().enumerate() {
        round(holder, path, number, bit)?;
    }
    Ok(mem::take(&mut holder.stepper.trace))
}

fn round(holder: &mut Holder, path: &Path, number: usize, bit: bool) -> Result<()> {
    holder.stepper.begin_round(bit);
    // A clear bit is zero in every register, which a store over zeroed memory would give away.
    let value = |register| if bit { secret::general(register, bit) } else { 0 };
    if path.held == Held::Vector {
        holder.stepper.set_register(RBX, if bit { secret::VECTOR } else { 0 })?;
        holder.start("spread_to_vectors")?;
        holder.park()?;
        if path.is_wholly_stepped() {
            // An interrupt may have come meanwhile, and its stores were not missed by a step.
            holder.stepper.sweep();
        }
    }
    for register in path.held.general_registers() {
        holder.stepper.set_register(register, value(register))?;
    }
    holder.start(path.action)?;
    match path.event {
        Event::Await(handler) => {
            holder.stepper.run_to(&[holder.kernel_symbols.address(handler)?])?
        }
        Event::Interrupt | Event::FaultingIret => holder.interrupt()?,
        Event::NmisInEntryCode(_) | Event::VcsInEntryCode(_) if path.held == Held::General => {
            holder.interrupt()?
        }
        Event::Nmi => holder.nmi()?,
        Event::Vc => holder.vc()?,
        _ => {}
    }
    follow(holder, path, number)?;
    for register in path.held.general_registers() {
        let found = holder.stepper.registers.general[register];
        ensure!(found == value(register), "{} came back as {found:#x}", NAMES[register]);
    }
    if path.is_wholly_stepped() {
        let missed = holder.stepper.sweep();
        ensure!(missed.is_empty(), "round {number} was wholly stepped, yet missed {missed:x?}");
    }
    holder.park()?;
    holder.stepper.sweep();
    Ok(())
}

/// Goes on until the action is done, stepping what the path asks for.
fn follow(holder: &mut Holder, path: &Path, round: usize) -> Result<()> {
    let done = holder.program_symbols.address("done")?;
    if path.only.is_empty() {
        return step_until(holder, path, round, &[done]);
    }
    let stops = [holder.kernel_symbols.addresses(path.only)?, vec![done]].concat();
    while holder.stepper.registers.rip != done {
        holder.stepper.run_to(&stops)?;
        let caller = holder.stepper.word(holder.stepper.registers.rsp());
        step_until(holder, path, round, &[caller, done])?;
    }
    Ok(())
}

fn step_until(holder: &mut Holder, path: &Path, round: usize, ends: &[u64]) -> Result<()> {
    let symbols = &holder.kernel_symbols;
    let skip = symbols.addresses(path.skip)?;
    let entry_code = symbols.address("__entry_text_start")?..symbols.address("__entry_text_end")?;
    let iret = symbols.address("native_irq_return_iret")?;
    let fault = symbols.address("asm_exc_general_protection")?;
    let limit = holder.stepper.steps + STEP_LIMIT;

    let mut spoil_iret = path.event == Event::FaultingIret;
    let mut entry_instructions = round;
    // Where the event that is being handled landed.
    let mut interrupted = None;
    while !ends.contains(&holder.stepper.registers.rip) {
        let stepper = &mut holder.stepper;
        ensure!(stepper.steps < limit, "the action does not end");
        let (rip, rsp) = (stepper.registers.rip, stepper.registers.rsp());
        if skip.contains(&rip) {
            stepper.run_to(&[stepper.word(rsp)])?;
            continue;
        }
        if rip == iret && mem::take(&mut spoil_iret) {
            stepper.ram.set_word(stepper.physical(rsp + 32)?, BAD_STACK_SEGMENT);
            stepper.step()?;
            ensure!(stepper.registers.rip == fault, "the iret did not fault");
            continue;
        }
        if let Event::NmisInEntryCode(period) | Event::VcsInEntryCode(period) = path.event {
            if interrupted == Some((rip, rsp)) {
                interrupted = None;
            } else if interrupted.is_none()
                && entry_code.contains(&rip)
                && may_land(path.event, rsp)
            {
                entry_instructions += 1;
                if entry_instructions.is_multiple_of(period) {
                    interrupted = Some((rip, rsp));
                    match path.event {
                        Event::VcsInEntryCode(_) => holder.vc()?,
                        _ => holder.nmi()?,
                    }
                }
            }
        }
        holder.stepper.step()?;
    }
    ensure!(!spoil_iret, "there was no iret");
    Ok(())
}

/// Linux, patched or not, panics at a #VC on the entry stack or on an empty task stack, where it runs
/// nothing that could raise one.
fn may_land(event: Event, rsp: u64) -> bool {
    let is_empty = rsp.is_multiple_of(PAGE);
    !matches!(event, Event::VcsInEntryCode(_)) || !(CPU_ENTRY_AREAS.contains(&rsp) || is_empty)
}
