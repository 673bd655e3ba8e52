//! Finds the loops that store secrets, and what each is to keep in reserved registers.

use cfx_emit::kept::Kept;
use cfx_emit::reserved::RESERVED;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::Mnemonic;

use super::ir::{Function, Role, Step, Trace, TraceId};

/// In a longer one, no mask waits for the last to be stored.
const SHORT: usize = 48;
const LONGEST: usize = 512;

/// Must come after masks have been shared. `is_weyl` says how they are drawn.
pub fn settle(function: &mut Function, is_weyl: bool) {
    let traces = &function.traces;
    let back_edges = traces.iter().flat_map(|(from, trace)| {
        trace.successors().filter(move |(_, to)| *to <= from).map(move |(at, to)| (to, from, at))
    });
    let mut loops = Vec::new();
    for (head, tail, jump) in back_edges {
        let ids = (head.as_u32()..=tail.as_u32()).take(LONGEST + 1).map(TraceId::from_u32);
        let steps = || ids.clone().flat_map(|id| &traces[id].steps);
        if steps().nth(LONGEST).is_some() || !ids.clone().all(|id| leaves_room(&traces[id])) {
            continue;
        }
        let length = steps().count() - traces[tail].steps.len() + jump + 1;
        let body = || steps().take(length);
        if body().any(|step| step.share.is_some()) && !body().any(Step::is_call) {
            let kept =
                Kept { sequence: is_weyl && length <= SHORT, backup: idle_register(steps()) };
            loops.push((length, ids, kept));
        }
    }
    // An inner loop has the last word.
    loops.sort_by_key(|(length, ..)| std::cmp::Reverse(*length));
    for (_, ids, kept) in loops {
        ids.for_each(|id| function.traces[id].kept = kept);
    }
}

fn leaves_room(trace: &Trace) -> bool {
    let needs_them = |step: &Step| {
        let used = step.effects.reads | step.effects.changes;
        matches!(step.role, Role::Replaced(_))
            || step.is_special
            || step.instruction.op_count() > 0 && used.overlaps(RESERVED)
            || step.instruction.mnemonic() == Mnemonic::Vzeroall
    };
    trace.resident.is_empty() && !trace.steps.iter().any(needs_them)
}

/// One that all the steps pass on untouched, and if possible not one that an unwinder reads.
fn idle_register<'a>(steps: impl Iterator<Item = &'a Step>) -> Option<Gpr> {
    let idle = steps.fold(RegisterSet::GPRS - RegisterSet::gpr(Gpr::RSP), |idle, step| {
        (idle & step.live_before()) - step.effects.reads - step.effects.changes
    });
    (idle - RegisterSet::CALLEE_SAVED).gprs().last().or(idle.gprs().last())
}
