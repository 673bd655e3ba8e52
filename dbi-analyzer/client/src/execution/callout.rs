//! What compiled code has the client do in the middle of a segment, while the registers are lent.

use cfx_taint::compile::Errand;

use super::machine::Execution;
use crate::code::segment::Segment;
use crate::thread::Thread;

/// `flags` holds what `lahf` and `seto al` give for the program's flags.
pub extern "C" fn run_errand(
    loaded: u64,
    thread: &mut Thread,
    position: usize,
    origins: u32,
    flags: u16,
    errand: Errand,
) {
    let Some(segment) = Segment::numbered(thread.view.slots.segment.get()) else { return };
    let operation = &segment.operations[position];
    let (mut execution, registers) = Execution::for_errand(thread, segment, operation);
    execution.flags = unpack(flags);
    operation.rule.run_errand(errand, (loaded, origins), registers, &mut execution);
}

/// Is called like [`run_errand`].
pub extern "C" fn end_branch(_: u64, thread: &mut Thread, _: usize, _: u32, flags: u16) {
    if let Some(segment) = Segment::numbered(thread.view.slots.segment.get()) {
        super::end_branch(thread, segment, unpack(flags));
    }
}

fn unpack(flags: u16) -> u64 {
    let [overflow, status] = flags.to_le_bytes().map(u64::from);
    overflow << 11 | status
}

/// Is called like [`run_errand`], and needs only the thread.
pub extern "C" fn follow_transfer(_: u64, thread: &mut Thread) {
    if let Some(segment) = Segment::numbered(thread.view.slots.segment.get()) {
        thread.calls.follow(segment, thread.view.slots.program_stack.get());
    }
}
