//! Applies the rules of a segment that has just run.

mod machine;

use self::machine::{Execution, Seen};
use crate::code::segment::{Ending, Operation, Segment};
use crate::code::trampoline::Frame;
use crate::memory::races;
use crate::process::process;
use crate::thread::{MEMOS, Thread};

/// DynamoRIO holds back a signal that arrives while the client runs until the thread next leaves the
/// code cache, which a loop never does by itself. So it is made to, about once a millisecond.
const SEGMENTS_BETWEEN_DISPATCHES: u32 = 1 << 15;

#[inline]
pub fn finish_segment(thread: &mut Thread, frame: &mut Frame) {
    let Some(segment) = Segment::numbered(thread.view.slots.segment.take()) else { return };
    run(thread, segment, &segment.operations, Some(frame));
    thread.segments_since_dispatch = thread.segments_since_dispatch.saturating_add(1);
    match segment.ending {
        Ending::Cpuid => {
            let answer = process().features.cpuid(frame.rax as u32, frame.rcx as u32);
            [frame.rax, frame.rbx, frame.rcx, frame.rdx] = answer.map(u64::from);
        }
        Ending::Jump if thread.segments_since_dispatch >= SEGMENTS_BETWEEN_DISPATCHES => {
            thread.segments_since_dispatch = 0;
            frame.return_to_dispatcher();
        }
        _ => {}
    }
}

/// Brings the thread's taint up to a fault at `address`, and returns the operation that faulted.
pub fn stop_at_fault(thread: &mut Thread, address: u64) -> Option<&'static Operation> {
    let Some(segment) = Segment::numbered(thread.view.slots.segment.take()) else {
        let last = thread.last_segment?.operations.last().filter(|it| it.address == address)?;
        thread.judge.cancel();
        return Some(last);
    };
    let done = segment.operations.partition_point(|operation| operation.address < address);
    run(thread, segment, &segment.operations[..done], None);
    segment.operations.get(done)
}

#[inline]
fn run(thread: &mut Thread, segment: &'static Segment, done: &[Operation], frame: Option<&Frame>) {
    thread.last_segment = Some(segment);
    if let Some(executions) = segment.executions {
        // Threads may lose a count between them, which is cheaper than a locked addition.
        executions.set(executions.get() + 1);
    }
    let process = process();
    if !process.may_hold_secrets() && !segment.has_source {
        return;
    }
    thread.judge.conclude();
    thread.racer.conclude_atomic();
    let (Some(operation), Some(last)) = (done.first(), done.last()) else { return };
    let (view, judge, seen) = (thread.view, &mut thread.judge, Seen::default());
    let racer = races::are_possible().then_some(&mut thread.racer);
    let mut execution = Execution { process, view, frame, segment, operation, judge, racer, seen };
    let mut rest = done;
    while let [operation, others @ ..] = rest {
        // A fault may have cut the run short.
        if let Some(run) = operation.run
            && let Some((operations, others)) = rest.split_at_checked(run.len)
        {
            let key = core::ptr::from_ref(operation).addr();
            thread.memos[key % MEMOS].replay_or(key, run, &mut thread.registers, |registers| {
                execution.apply_all(operations, registers);
            });
            rest = others;
        } else {
            execution.apply(operation, &mut thread.registers);
            rest = others;
        }
    }
    // The frame holds the registers from before the last instruction.
    thread.registers.publish_copies_of_size(|number| {
        frame?.general(number).filter(|_| last.rule.changed_registers >> number & 1 == 0)
    });
}
