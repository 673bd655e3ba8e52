//! Applies the rules of a segment that has just run.

pub mod callout;
mod cpuid;
mod machine;

use core::sync::atomic::Ordering::Relaxed;

use cfx_taint::Store;

use self::machine::{Execution, Seen};
use crate::code::segment::{Ending, Operation, Segment, Transfer};
use crate::code::trampoline::Frame;
use crate::compiled::handover::{ADDRESS_IS_REPORTED, Handover, STORE_IS_LEFT};
use crate::counts::count;
use crate::process::process;
use crate::thread::{MEMOS, Thread};
use crate::turns::Turn;

/// DynamoRIO holds back a signal that arrives while the client runs until the thread next leaves the
/// code cache, which a loop never does by itself. So it is made to, about once a millisecond.
const SEGMENTS_BETWEEN_DISPATCHES: i64 = 1 << 15;

/// Who did the start of a segment's work.
#[derive(Clone, Copy)]
enum Begun {
    No,
    /// Compiled code applied the earlier rules.
    Compiled {
        is_address_reported: bool,
    },
    /// It did all but this.
    CompiledUpTo(Store),
}

#[inline]
pub fn finish_segment(thread: &mut Thread, frame: &mut Frame) {
    let Some(segment) = Segment::numbered(thread.view.slots.segment.take()) else { return };
    thread.take_back();
    thread.take_turn();
    let Handover { store_address: address, store_taint: taint, .. } = thread.handover;
    let (first, begun) = match core::mem::take(&mut thread.handover.stop) {
        0 => (0, Begun::No),
        stop @ ..STORE_IS_LEFT => {
            let is_address_reported = stop & ADDRESS_IS_REPORTED != 0;
            ((stop & !ADDRESS_IS_REPORTED) as usize - 1, Begun::Compiled { is_address_reported })
        }
        stop => {
            let len = (stop - STORE_IS_LEFT) as u32;
            let store = Store { address, len, taint };
            (segment.operations.len() - 1, Begun::CompiledUpTo(store))
        }
    };
    thread.handover.until_dispatch -= 1;
    run(thread, segment, &segment.operations[first..], Some(frame), begun);
    thread.calls.follow(segment, thread.view.slots.program_stack.get());
    if segment.is_listed.is_some_and(|flag| flag.load(Relaxed)) && !restarts(thread, segment) {
        end_branch(thread, segment, frame.flags);
    }
    if thread.turn.is_some() {
        segment.warm();
    }
    thread.lend();
    match segment.ending {
        Ending::Cpuid => {
            let answer =
                cpuid::answer(segment.operations[0].address, frame.rax as u32, frame.rcx as u32);
            [frame.rax, frame.rbx, frame.rcx, frame.rdx] = answer.map(u64::from);
        }
        _ if restarts(thread, segment) => {
            thread.handover.until_dispatch = SEGMENTS_BETWEEN_DISPATCHES;
            thread.judge.queue.flush();
            if thread.turn.as_ref().is_some_and(Turn::is_wanted) {
                thread.give_turn_up();
            }
            frame.return_to_dispatcher();
        }
        _ => {}
    }
}

/// For a segment whose branch is on the watchlist.
#[inline(never)]
fn end_branch(thread: &mut Thread, segment: &'static Segment, flags: u64) {
    let Some(branch) = segment.operations.last() else { return };
    let (mut execution, _) = Execution::for_errand(thread, segment, branch);
    execution.flags = flags;
    let is_taken = branch.rule.is_taken(&execution);
    thread.sightings.end_branch(segment.place(branch.address), branch.address, is_taken);
}

/// Whether the thread is to pass through the dispatcher before the segment's last instruction.
fn restarts(thread: &Thread, segment: &Segment) -> bool {
    segment.ending == Ending::Jump && thread.handover.until_dispatch < 0
}

/// Brings the thread's taint up to a fault at `address`, and returns the operation that faulted.
pub fn stop_at_fault(thread: &mut Thread, address: u64) -> Option<&'static Operation> {
    let Some(segment) = Segment::numbered(thread.view.slots.segment.take()) else {
        let segment = thread.last_segment?;
        let last = segment.operations.last().filter(|it| it.address == address)?;
        thread.judge.cancel();
        if let Some(Transfer::Call { .. }) = segment.transfer {
            thread.calls.leave(thread.calls.slot);
        }
        return Some(last);
    };
    let done = segment.operations.partition_point(|operation| operation.address < address);
    run(thread, segment, &segment.operations[..done], None, Begun::No);
    segment.operations.get(done)
}

#[inline]
fn run(
    thread: &mut Thread,
    segment: &'static Segment,
    done: &[Operation],
    frame: Option<&Frame>,
    begun: Begun,
) {
    thread.last_segment = Some(segment);
    if let Some(executions) = segment.executions {
        count(executions);
    }
    let process = process();
    if !process.may_hold_secrets() && !segment.has_source {
        return;
    }
    thread.judge.conclude();
    let (Some(operation), Some(last)) = (done.first(), done.last()) else { return };
    let is_reported = matches!(begun, Begun::Compiled { is_address_reported: true });
    let mut execution = Execution {
        process,
        view: thread.view,
        frame,
        segment,
        operation,
        restarts: restarts(thread, segment),
        judge: &mut thread.judge,
        page_cache: thread
            .turn
            .as_ref()
            .map(|it| &it.page_cache)
            .filter(|_| !matches!(begun, Begun::No)),
        seen: Seen::default(),
        flags: frame.map_or(0, |frame| frame.flags),
        context: thread.calls.context(),
        sightings: &mut thread.sightings,
        reported_access: is_reported.then_some(operation.address),
    };
    if let Begun::CompiledUpTo(store) = begun {
        return execution.finish_store(store);
    }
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
