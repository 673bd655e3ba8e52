//! Finds the reserved registers that hold the program's values in each trace: those that it names, and those
//! that it lies between two uses of. So the short ways through `memmove` do not pay for its long loop.

use cfx_emit::reserved::RESERVED;
use cfx_x86::registers::RegisterSet;
use cranelift_entity::SecondaryMap;

use super::ir::{Function, Role, Trace, TraceId};
use crate::facts::dataflow::solve;

type Ways = SecondaryMap<TraceId, Vec<TraceId>>;

pub fn settle(function: &mut Function) {
    let traces = &function.traces;
    let uses = Vec::from_iter(traces.iter().map(|(id, trace)| (id, named(trace))));
    if uses.iter().all(|(_, named)| named.is_empty()) {
        return;
    }
    let (mut onward, mut back) = (Ways::new(), Ways::new());
    for (id, trace) in traces {
        // All go home before other code runs.
        let stays = |(at, _): &(usize, TraceId)| !matches!(trace.steps[*at].role, Role::Barrier);
        for (_, to) in trace.successors().filter(stays) {
            onward[id].push(to);
            back[to].push(id);
        }
    }
    let [used_before, used_after] = [onward, back].map(|ways| {
        solve(
            uses.iter().copied(),
            |id, set, send| ways[id].iter().for_each(|to| send(*to, set)),
            |_, one, other| one | other,
        )
    });
    for (id, trace) in &mut function.traces {
        trace.resident = used_before[id].unwrap_or_default() & used_after[id].unwrap_or_default();
    }
}

fn named(trace: &Trace) -> RegisterSet {
    let steps = trace.steps.iter().filter(|step| matches!(step.role, Role::Plain));
    let steps = steps.filter(|step| step.instruction.op_count() > 0);
    let registers =
        steps.flat_map(|it| ((it.effects.reads | it.effects.changes) & RESERVED).vectors());
    registers.fold(RegisterSet::NONE, |set, register| set | RegisterSet::vector(register))
}
