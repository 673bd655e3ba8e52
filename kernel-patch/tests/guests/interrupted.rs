//! Code that reads the frame of an interrupted kernel, whose layout and place the series changes.

use anyhow::{Context, Result, bail, ensure};
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::Options;
use cfx_kernel_patch::registers::{RAX, RDI, RSP};

use crate::holder::Holder;

/// Safe-RET is `lea 8(%rsp), %rsp; ret`.
const LEA_BYTES: u64 = 5;
/// In the patched `struct pt_regs`.
const SAVED_RIP: u64 = 248;
const SAVED_RSP: u64 = 272;
const MOST_STOPS: usize = 200;

/// Stops in the kernel, with interrupts on.
fn enter_system_call(holder: &mut Holder) -> Result<()> {
    holder.start("do_getppid")?;
    holder.stepper.run_to(&[holder.kernel_symbols.address("__x64_sys_getppid")?])
}

fn repeat_until(
    holder: &mut Holder,
    has_arrived: impl Fn(&Holder) -> bool,
    advance: impl Fn(&mut Holder) -> Result<()>,
) -> Result<()> {
    for _ in 0..MOST_STOPS {
        if has_arrived(holder) {
            return Ok(());
        }
        advance(holder)?;
    }
    bail!("still at {}", holder.kernel_symbols.describe(holder.stepper.registers.rip))
}

/// An event inside the sequence must not return into it: the kernel finishes it in the saved frame.
#[test]
fn an_event_inside_safe_ret_returns_to_the_caller() -> Result<()> {
    let options = Options { cpu: "EPYC-Milan", ..Options::default() };
    let mut holder = Holder::boot(Kernel::Patched, &options)?;
    let safe_ret = holder.kernel_symbols.address("srso_alias_safe_ret")?;
    let done = holder.program_symbols.address("done")?;
    enter_system_call(&mut holder)?;
    holder.stepper.run_to(&[done])?;
    let parent = holder.stepper.registers.general[RAX];

    let events = [Holder::interrupt, Holder::nmi, Holder::vc];
    let handlers = ["sysvec_call_function_single", "exc_nmi", "kernel_exc_vmm_communication"];
    for (event, handler) in events.into_iter().zip(handlers) {
        for (offset, skipped) in [(0, 8), (LEA_BYTES, 0)] {
            holder.park()?;
            enter_system_call(&mut holder)?;
            // Steps keep the timer out. With a breakpoint on every return, its handler outlasts its period.
            let in_safe_ret = |holder: &Holder| holder.stepper.registers.rip == safe_ret;
            repeat_until(&mut holder, in_safe_ret, |holder| holder.stepper.step())
                .context("Safe-RET is off")?;
            if offset != 0 {
                holder.stepper.step()?;
            }
            let slot = holder.stepper.registers.rsp() + skipped;
            let (caller, mut expected) =
                (holder.stepper.word(slot), holder.stepper.registers.general);
            expected[RSP] = slot + 8;

            event(&mut holder)?;
            holder.stepper.run_to(&[holder.kernel_symbols.address(handler)?])?;
            let frame = holder.stepper.registers.general[RDI];
            let saved = [SAVED_RIP, SAVED_RSP].map(|field| holder.stepper.word(frame + field));
            ensure!(saved == [caller, slot + 8], "{handler} would return to offset {offset}");
            // The handler may call the same function, and pass the caller on a deeper stack.
            let has_returned = |Holder { stepper, .. }: &Holder| {
                (stepper.registers.rip, stepper.registers.rsp()) == (caller, slot + 8)
            };
            repeat_until(&mut holder, has_returned, |holder| {
                holder.stepper.step()?;
                holder.stepper.run_to(&[caller, done])
            })
            .context("the caller was never reached")?;
            ensure!(holder.stepper.registers.general == expected, "a register has changed");
            holder.stepper.run_to(&[done])?;
            ensure!(holder.stepper.registers.general[RAX] == parent, "the call went wrong");
        }
    }
    holder.machine.console().map(drop)
}

#[test]
fn a_backtrace_leads_from_the_nmi_stack_to_the_task() -> Result<()> {
    let options = Options { environment: vec!["unknown_nmi_panic".into()], ..Options::default() };
    let mut holder = Holder::boot(Kernel::Patched, &options)?;
    enter_system_call(&mut holder)?;
    holder.nmi()?;
    holder.stepper.run_to(&[holder.kernel_symbols.address("emergency_restart")?])?;
    let console = holder.machine.transcript();
    let task = console.split_once("</NMI>").map_or("", |(_, rest)| rest);
    ensure!(task.contains("<TASK>") && task.contains("]  do_syscall_64+"), "{console}");
    Ok(())
}
