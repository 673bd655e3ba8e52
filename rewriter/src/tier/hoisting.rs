//! Moves guards out of the stretches in which the flags are live, as they are through a function's last pops.

use cfx_emit::Expect;
use cfx_emit::tags::Secrecy;

use super::ir::{Assumption, Role, Trace};
use super::values::Values;

/// The most steps through which a signal, or another thread's turn, has to wait.
const REACH: usize = 10;

pub fn hoist(trace: &mut Trace) {
    let steps = &mut trace.steps;
    let values = Values::along(steps);
    for at in 0..steps.len() {
        let step = &steps[at];
        let is_costly =
            step.is_guarded() && step.expect == Expect::NoMask && step.needs_flags_kept();
        let place = values[at].place_of(&step.instruction);
        let Some(place) =
            place.filter(|_| is_costly && step.known.secrecy(step.flow.address) == Secrecy::Public)
        else {
            continue;
        };
        // Only a store can bring a mask, and past a branch the address may be anything.
        let passed = (0..at)
            .rev()
            .take(REACH)
            .take_while(|it| matches!(steps[*it].role, Role::Plain) && !steps[*it].effects.stores);
        let mut free =
            passed.filter(|it| !steps[*it].needs_flags_kept() && steps[*it].boundary.is_some());
        let Some(first) = free.next() else { continue };
        let Some(address) = values[first].address(place, steps[first].live_before()) else {
            continue;
        };
        let size = if step.instruction.is_stack_instruction() {
            8
        } else {
            step.instruction.memory_size().size()
        };
        steps[first].must_be_unmasked.push((address, size));
        steps[at].expect = Expect::Unmasked;
        trace.assumptions.push((first + 1..at + 1, Assumption::Guarded));
    }
}
