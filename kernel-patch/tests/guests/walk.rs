//! Takes the holder through one path in the kernel, round after round, and records every store.

use std::mem;

use anyhow::{Result, ensure};
use cfx_kernel_patch::registers::{NAMES, RBX};
use cfx_kernel_patch::secret;
use cfx_kernel_patch::trace::Trace;

use crate::holder::Holder;
use crate::judge::Held;

/// A round that takes more steps has lost its way.
const STEP_LIMIT: usize = 2_000_000;
/// A code segment, which `iret` refuses as the stack segment.
const BAD_STACK_SEGMENT: u64 = 0x13;

/// What the host does to the program, beyond starting its action.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    None,
    Interrupt,
    Nmi,
    /// Waits for the processor to arrive at a handler.
    Await(&'static str),
    /// An NMI before one in so many instructions of the entry code, one further on in each round.
    NmisInEntryCode(usize),
    /// An interrupt, whose return is made to fault.
    FaultingIret,
}

#[derive(Clone, Copy)]
pub struct Path {
    pub name: &'static str,
    pub held: Held,
    /// A label in `guest/stepped.S`.
    pub action: &'static str,
    pub event: Event,
    /// Functions that run at full speed, with one look at memory when they return.
    pub skip: &'static [&'static str],
    /// Functions that are stepped although a skipped one calls them.
    pub except: &'static [&'static str],
    /// How many copies of the registers the kernel must be seen to write.
    pub copies: usize,
    /// Enough for the observer to tell a leak from chance, as `judge` checks. The more memory a
    /// path touches, the more it takes.
    pub rounds: usize,
}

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
        holder.stepper.gdb.set_register(RBX, if bit { secret::VECTOR } else { 0 })?;
        holder.start("spread_to_vectors")?;
        holder.park()?;
    }
    for register in path.held.general_registers() {
        holder.stepper.gdb.set_register(register, value(register))?;
    }
    holder.start(path.action)?;
    match path.event {
        Event::Await(handler) => {
            holder.stepper.run_to(&[holder.kernel_symbols.address(handler)?])?
        }
        Event::Interrupt | Event::FaultingIret => holder.interrupt()?,
        Event::Nmi => holder.nmi()?,
        _ => {}
    }
    follow(holder, path, number)?;
    for register in path.held.general_registers() {
        let found = holder.stepper.registers.general[register];
        ensure!(found == value(register), "{} came back as {found:#x}", NAMES[register]);
    }
    if path.skip.is_empty() && !matches!(path.event, Event::Await(_)) {
        let missed = holder.stepper.sweep();
        ensure!(missed == 0, "every instruction was stepped, yet {missed} blocks changed unseen");
    }
    holder.park()?;
    holder.stepper.sweep();
    Ok(())
}

/// Steps until the action is done.
fn follow(holder: &mut Holder, path: &Path, round: usize) -> Result<()> {
    let symbols = &holder.kernel_symbols;
    let (skip, except) = (symbols.addresses(path.skip)?, symbols.addresses(path.except)?);
    let entry_code = symbols.address("__entry_text_start")?..symbols.address("__entry_text_end")?;
    let iret = symbols.address("native_irq_return_iret")?;
    let done = holder.program_symbols.address("done")?;
    let limit = holder.stepper.steps + STEP_LIMIT;

    let mut spoil_iret = path.event == Event::FaultingIret;
    let mut entry_instructions = round;
    // Where the skipped function returns, the excepted one within it, and the injected NMI.
    let (mut skipped_end, mut excepted_end, mut nmi_end) = (0, None, None);
    while holder.stepper.registers.rip != done {
        let stepper = &mut holder.stepper;
        ensure!(stepper.steps < limit, "the action does not end");
        let (rip, rsp) = (stepper.registers.rip, stepper.registers.rsp());
        if skip.contains(&rip) && excepted_end.is_some() {
            stepper.run_to(&[stepper.word(rsp)])?;
            continue;
        }
        if skip.contains(&rip) || excepted_end == Some(rip) {
            if excepted_end.take() != Some(rip) {
                skipped_end = stepper.word(rsp);
            }
            stepper.run_to(&[&except[..], &[skipped_end, done]].concat())?;
            if except.contains(&stepper.registers.rip) {
                excepted_end = Some(stepper.word(stepper.registers.rsp()));
            }
            continue;
        }
        if rip == iret && mem::take(&mut spoil_iret) {
            stepper.ram.set_word(stepper.physical(rsp + 32)?, BAD_STACK_SEGMENT);
        }
        if let Event::NmisInEntryCode(period) = path.event {
            if nmi_end == Some((rip, rsp)) {
                nmi_end = None;
            } else if nmi_end.is_none() && entry_code.contains(&rip) {
                entry_instructions += 1;
                if entry_instructions.is_multiple_of(period) {
                    nmi_end = Some((rip, rsp));
                    holder.nmi()?;
                }
            }
        }
        holder.stepper.step()?;
    }
    Ok(())
}
