//! Memory is compared after every instruction of the paths on which the kernel saves registers.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::holder::Holder;
use crate::judge::{Held, judge};
use crate::walk::{Event, Path, walk};

const SYSTEM_CALL: Path = Path {
    name: "system call",
    held: Held::AcrossSystemCall,
    action: "do_getppid",
    event: Event::None,
    skip: &[],
    except: &[],
    copies: 1,
    rounds: 34,
};
const INTERRUPT: Path = Path {
    name: "interrupt",
    held: Held::General,
    action: "do_nothing",
    event: Event::Interrupt,
    ..SYSTEM_CALL
};
const PAGE_FAULT: Path = Path {
    name: "page fault",
    action: "do_page_fault",
    event: Event::None,
    skip: &["exc_page_fault"],
    ..INTERRUPT
};
const NMI: Path = Path { name: "NMI", event: Event::Nmi, skip: &["exc_nmi"], ..INTERRUPT };
const DEBUG: Path = Path {
    name: "#DB",
    action: "do_watched_store",
    event: Event::Await("asm_exc_debug"),
    skip: &["noist_exc_debug"],
    ..INTERRUPT
};
const FAULTING_IRET: Path = Path {
    name: "faulting iret",
    event: Event::FaultingIret,
    skip: &["sysvec_call_function_single", "exc_general_protection"],
    ..INTERRUPT
};
const NMI_IN_SYSTEM_CALL: Path = Path {
    name: "NMI in a system call's entry code",
    event: Event::NmisInEntryCode(SYSTEM_CALL.rounds),
    skip: &["exc_nmi", "do_syscall_64"],
    ..SYSTEM_CALL
};
const FORK: Path = Path {
    name: "fork",
    action: "do_fork",
    skip: &["do_syscall_64", "exc_page_fault", "fpu_clone", "ret_from_fork"],
    except: &["copy_thread", "ret_from_fork_asm"],
    copies: 2,
    rounds: 44,
    ..SYSTEM_CALL
};
const CONTEXT_SWITCH: Path = Path {
    name: "context switch",
    held: Held::Vector,
    action: "do_yield",
    skip: &["do_syscall_64"],
    except: &["__switch_to", "switch_fpu_return"],
    ..SYSTEM_CALL
};
const KERNEL_FPU: Path = Path {
    name: "kernel_fpu_begin",
    action: "do_urandom_write",
    except: &["kernel_fpu_begin_mask", "switch_fpu_return"],
    ..CONTEXT_SWITCH
};

fn compare(paths: &[Path]) -> Result<()> {
    Holder::on_both_kernels(|kernel, holder| {
        for path in paths {
            let (start, steps) = (Instant::now(), holder.stepper.steps);
            let trace = walk(holder, path).context(path.name)?;
            let steps = holder.stepper.steps - steps;
            println!("{}, {kernel:?}: {steps} steps in {:.1?}", path.name, start.elapsed());
            judge(kernel, path.name, path.held, path.copies, &trace).context(path.name)?;
        }
        Ok(())
    })
}

#[test]
fn every_store_of_a_system_call_and_an_interrupt() -> Result<()> {
    compare(&[SYSTEM_CALL, INTERRUPT])
}

#[test]
fn every_store_that_enters_or_leaves_an_exception() -> Result<()> {
    compare(&[PAGE_FAULT, NMI, DEBUG, FAULTING_IRET])
}

#[test]
fn every_store_of_an_nmi_that_lands_in_entry_code() -> Result<()> {
    compare(&[NMI_IN_SYSTEM_CALL])
}

#[test]
fn every_store_that_saves_registers_for_another_task() -> Result<()> {
    compare(&[FORK, CONTEXT_SWITCH, KERNEL_FPU])
}
