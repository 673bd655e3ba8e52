//! Moves guards out of the stretches in which the flags are live, as they are through a function's last pops.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_emit::Expect;
use cfx_emit::tags::Secrecy;
use cfx_x86::classes::Class;

use super::ir::{Assumption, Role, Step, Trace};
use super::values::{Place, Values};

/// The most steps through which a signal, or another thread's turn, has to wait.
const REACH: usize = 12;

pub fn hoist(trace: &mut Trace) {
    let steps = &mut trace.steps;
    let values = Values::along(steps);
    for at in 0..steps.len() {
        let step = &steps[at];
        let place = values[at].place_of(&step.instruction);
        let Some(place) = place.filter(|_| {
            is_costly(step) && step.known.secrecy(step.flow.address) == Secrecy::Public
        }) else {
            continue;
        };
        // Only a store can bring a mask, and past a branch the address may be anything.
        let is_passable =
            |it: &usize| matches!(steps[*it].role, Role::Plain) && !steps[*it].effects.stores;
        let mut passed = (0..at)
            .rev()
            .take(REACH)
            .take_while(is_passable)
            .filter(|it| steps[*it].boundary.is_some());
        // Where the flags are live throughout, several guards are worth saving them for.
        let leads = |it: &usize| !steps[*it].must_be_unmasked.is_empty();
        let mut followers = (at + 1..steps.len()).take(REACH).take_while(is_passable);
        let is_followed = !step.effects.stores
            && followers.any(|it| {
                let next = values[it].place_of(&steps[it].instruction);
                is_costly(&steps[it]) && next.is_some_and(|next| next.anchor == place.anchor)
            });
        let first = passed.clone().find(|it| !steps[*it].needs_flags_kept()).or(passed.find(leads));
        let Some(first) = first.or(step.boundary.filter(|_| is_followed).map(|_| at)) else {
            continue;
        };
        let Some(address) = values[first].address(place, steps[first].live_before()) else {
            continue;
        };
        let Some(Range { start, end }) = span(&steps[first..=at], &values[first..=at], place)
        else {
            continue;
        };
        let byte =
            |offset| values[first].address(Place { offset, ..place }, steps[first].live_before());
        let (Some(lowest), Some(highest)) = (byte(start), byte(end - 1)) else { continue };
        let size = operand_size(step);
        let head = &mut steps[first];
        head.must_be_unmasked.push((address, size));
        // The first guard claims its own bytes.
        let (guarded, size) = head.must_be_unmasked[0];
        head.must_be_claimed = [lowest, highest].into();
        head.must_be_claimed.retain(|byte| *byte != guarded && *byte != guarded.plus(size - 1));
        steps[at].expect = Expect::Unmasked;
        trace.assumptions.push((first + 1..at + 1, Assumption::Guarded));
    }
}

fn is_costly(step: &Step) -> bool {
    // An atomic instruction may wait for its page before it loads.
    step.is_guarded()
        && step.expect == Expect::NoMask
        && step.needs_flags_kept()
        && step.class != Class::Atomic
}

fn operand_size(step: &Step) -> usize {
    let instruction = &step.instruction;
    if instruction.is_stack_instruction() { 8 } else { instruction.memory_size().size() }
}

/// The offsets from the anchor of `place` that these steps load from, if two pages are sure to hold them all.
fn span(steps: &[Step], values: &[Values], place: Place) -> Option<Range<i64>> {
    let mut span = place.offset..place.offset;
    for (step, values) in steps.iter().zip(values).filter(|(step, _)| step.touches_memory()) {
        let Place { offset, .. } =
            values.place_of(&step.instruction).filter(|it| it.anchor == place.anchor)?;
        span = span.start.min(offset)..span.end.max(offset.checked_add(operand_size(step) as i64)?);
    }
    (span.end.abs_diff(span.start) <= PAGE).then_some(span)
}
