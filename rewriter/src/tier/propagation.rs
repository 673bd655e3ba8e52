//! Finds, forward, what is known of the tags before each step.

use cfx_emit::tags::{Knowledge, Secrecy};
use cranelift_entity::SecondaryMap;

use super::demand::Wanted;
use super::ir::{Function, Role, TraceId};
use crate::facts::dataflow::solve;

pub fn propagate(
    function: &mut Function,
    wanted: &SecondaryMap<TraceId, Wanted>,
    is_all_secret: bool,
) {
    let nothing = Knowledge::nothing(is_all_secret);
    let mut is_reached: SecondaryMap<TraceId, bool> = SecondaryMap::new();
    let mut returned_to = Vec::new();
    for (id, trace) in &function.traces {
        trace.successors().filter(|(_, to)| *to != id).for_each(|(_, to)| is_reached[to] = true);
        returned_to.extend(trace.next.filter(|_| matches!(trace.last().role, Role::Barrier)));
    }
    returned_to.into_iter().for_each(|id| function.traces[id].is_entry = true);

    let traces = &function.traces;
    let arriving = |id: TraceId, mut known: Knowledge| {
        known.find_public(wanted[id].guarded);
        known.set(known.unknown(wanted[id].taken_for_secret), Secrecy::Secret);
        known.meet(known, traces[id].live)
    };
    let transfer = |id: TraceId, mut known: Knowledge, send: &mut dyn FnMut(TraceId, Knowledge)| {
        let mut ways = traces[id].successors().peekable();
        for (at, step) in traces[id].steps.iter().enumerate() {
            known = step.known_after(known);
            while let Some((_, to)) = ways.next_if(|(from, _)| *from == at) {
                send(to, arriving(to, known));
            }
        }
    };
    let join = |id: TraceId, one: Knowledge, other: Knowledge| {
        let mut known = one.meet(other, traces[id].live);
        let secret = ((one.secret | other.secret) & wanted[id].merged) - known.secret;
        (known.secret, known.unstored) = (known.secret | secret, known.unstored | secret);
        known
    };
    let seeds = traces.iter().rev().filter(|(id, trace)| trace.is_entry || !is_reached[*id]);
    let solution = solve(seeds.map(|(id, _)| (id, arriving(id, nothing))), transfer, join);
    let unreached: Vec<_> = traces.keys().map(|id| arriving(id, nothing)).collect();

    for ((id, trace), unreached) in function.traces.iter_mut().zip(unreached) {
        let mut known = solution[id].unwrap_or(unreached);
        for step in &mut trace.steps {
            step.known = known;
            known = step.known_after(known);
        }
    }
}
