//! What compiled code has the client do in the middle of a segment, while the registers are lent.

use super::machine::Execution;
use crate::code::segment::{Operation, Segment};
use crate::thread::Thread;

/// `flags` holds what `lahf` and `seto al` give for the program's flags.
pub type Callout =
    extern "C" fn(loaded: u64, thread: &mut Thread, position: usize, origins: u32, flags: u16);

pub extern "C" fn report_address(
    _: u64,
    thread: &mut Thread,
    position: usize,
    origins: u32,
    _: u16,
) {
    let Some((segment, operation)) = running(thread, position) else { return };
    let (mut execution, registers) = Execution::new(thread, segment, operation);
    registers.learn_origins(origins);
    operation.rule.report_address(registers, &mut execution);
}

pub extern "C" fn report_operands(
    loaded: u64,
    thread: &mut Thread,
    position: usize,
    origins: u32,
    flags: u16,
) {
    let Some((segment, operation)) = running(thread, position) else { return };
    let (mut execution, registers) = Execution::new(thread, segment, operation);
    let [overflow, status] = flags.to_le_bytes().map(u64::from);
    execution.flags = overflow << 11 | status;
    registers.learn_origins(origins);
    operation.rule.report_operands(loaded, registers, &mut execution);
}

pub extern "C" fn transfer(_: u64, thread: &mut Thread, _: usize, _: u32, _: u16) {
    if let Some((segment, _)) = running(thread, 0) {
        thread.calls.follow(segment, thread.view.slots.program_stack.get());
    }
}

fn running(thread: &Thread, position: usize) -> Option<(&'static Segment, &'static Operation)> {
    let segment = Segment::numbered(thread.view.slots.segment.get())?;
    Some((segment, segment.operations.get(position)?))
}
