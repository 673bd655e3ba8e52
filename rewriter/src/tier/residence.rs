//! Finds the reserved registers that hold the program's values in each trace: those that it names, and those
//! that it lies between two uses of. So the short ways through `memmove` do not pay for its long loop.
//!
//! Where all sixteen would be live, each access would spill one. Then the one that is used least stays at home.

use cfx_emit::Expect;
use cfx_emit::reserved::RESERVED;
use cfx_x86::avx512::{self, is_evex};
use cfx_x86::classes::{is_plain_move, is_xor};
use cfx_x86::registers::RegisterSet;
use cranelift_entity::SecondaryMap;

use super::ir::{Function, Role, Step, Trace, TraceId};
use crate::facts::Facts;
use crate::facts::dataflow::solve;

type Ways = SecondaryMap<TraceId, Vec<TraceId>>;

pub fn settle(function: &mut Function, facts: &Facts<'_, '_>) {
    let traces = &function.traces;
    // One that is only read, as Go's register of zeros is, costs less to fetch each time than to put back once.
    let steps =
        traces.values().flat_map(|trace| &trace.steps).filter(|it| it.instruction.op_count() > 0);
    let changed =
        steps.fold(RegisterSet::NONE, |set, it| set | it.effects.changes).with_high_halves();
    let mut uses = Vec::from_iter(traces.iter().map(|(id, trace)| (id, named(trace) & changed)));
    if uses.iter().fold(RegisterSet::NONE, |set, (_, named)| set | *named) == RESERVED {
        let spare = worth_sparing(function, facts);
        uses.iter_mut().for_each(|(_, named)| *named = *named - spare);
    }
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

fn worth_sparing(function: &Function, facts: &Facts<'_, '_>) -> RegisterSet {
    let often = |is_counted: &dyn Fn(&Step) -> bool| -> u64 {
        let in_trace = |trace: &Trace| {
            let runs = trace.steps.iter().filter_map(|it| Some(facts.site(it.index)?.executions));
            let count = trace.steps.iter().filter(|step| is_counted(step)).count() as u64;
            count.saturating_mul(runs.max().unwrap_or(0).saturating_add(1))
        };
        function.traces.values().map(in_trace).fold(0, u64::saturating_add)
    };
    let uses = |register: RegisterSet| {
        often(&|step| (step.effects.reads | step.effects.changes).overlaps(register))
    };
    let least_used = RESERVED.vectors().map(RegisterSet::vector).min_by_key(|it| uses(*it));
    least_used.filter(|it| uses(*it) < often(&lacks_scratch)).unwrap_or_default()
}

fn lacks_scratch(step: &Step) -> bool {
    let (instruction, effects) = (&step.instruction, step.effects);
    let is_vector =
        is_evex(instruction) || (effects.reads | effects.changes).overlaps(RegisterSet::VECTORS);
    let loads_in_place =
        is_plain_move(instruction) || avx512::is_move(instruction) || is_xor(instruction);
    let needs_scratch =
        effects.stores || effects.loads && !loads_in_place && step.expect != Expect::Unmasked;
    is_vector && needs_scratch && (step.live_before() | effects.changes).vectors().count() == 16
}

fn named(trace: &Trace) -> RegisterSet {
    let steps = trace.steps.iter().filter(|step| matches!(step.role, Role::Plain));
    let steps = steps.filter(|step| step.instruction.op_count() > 0);
    let registers =
        steps.flat_map(|it| ((it.effects.reads | it.effects.changes) & RESERVED).vectors());
    registers.fold(RegisterSet::NONE, |set, register| set | RegisterSet::vector(register))
}
