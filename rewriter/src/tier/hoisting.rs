//! Moves guards out of the stretches in which the flags are live, and merges those of a function's last pops.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_emit::Expect;
use cfx_emit::memory::claims;
use cfx_emit::tags::Secrecy;
use cfx_x86::classes::Class;
use iced_x86::Code;

use super::ir::{Assumption, Role, Step, Trace};
use super::values::{Place, Values};

/// The most steps through which a signal, or another thread's turn, has to wait.
const REACH: usize = 12;

/// With the flags dead, fewer guards than this are as quick one by one.
const WORTH_MERGING: usize = 3;

/// `with_stores` if a public store that meets a mask may leave too.
pub fn hoist(trace: &mut Trace, with_stores: bool) {
    let steps = &mut trace.steps;
    let is_costly = |step: &Step| is_costly(step, with_stores);
    let values = Values::along(steps);
    for at in 0..steps.len() {
        let step = &steps[at];
        let place = values[at].place_of(&step.instruction);
        let Some(place) =
            place.filter(|_| step.known.secrecy(step.flow.address) == Secrecy::Public)
        else {
            continue;
        };
        // Only a store can bring a mask, and past a branch the address may be anything.
        let is_passable = |it: &usize| {
            let step = &steps[*it];
            let is_plain = step.stores_public()
                && (step.expect == Expect::Unmasked || *it > at && is_costly(step));
            matches!(step.role, Role::Plain) && (!step.effects.stores || is_plain)
        };
        let mut passed = (0..at)
            .rev()
            .take(REACH)
            .take_while(is_passable)
            .filter(|it| steps[*it].boundary.is_some());
        let leads = |it: &usize| !steps[*it].must_be_unmasked.is_empty();
        let is_alike = |it: &usize| {
            values[*it]
                .place_of(&steps[*it].instruction)
                .is_some_and(|next| next.anchor == place.anchor)
        };
        let ends_group = step.effects.stores && !step.stores_public();
        let followers = (at + 1..steps.len())
            .take(REACH)
            .take_while(is_passable)
            .filter(|it| !ends_group && steps[*it].touches_memory());
        let followers = followers.take_while(is_alike).map(|it| &steps[it]);
        let leading = |wanted: &dyn Fn(&Step) -> bool, least: usize| {
            step.boundary
                .filter(|_| 1 + followers.clone().filter(|it| wanted(it)).count() >= least)
                .map(|_| at)
        };
        let first = if is_costly(step) {
            // Where the flags are live throughout, several guards are worth saving them for.
            let free = passed.clone().find(|it| !steps[*it].needs_flags_kept());
            let leader = passed
                .find(leads)
                .filter(|it| span(&steps[*it..=at], &values[*it..=at], place).is_some());
            leader.or(free).or(leading(&is_costly, 2))
        } else if is_guarded_pop(step) {
            passed.find(leads).or(leading(&is_guarded_pop, WORTH_MERGING))
        } else {
            None
        };
        let Some(first) = first else { continue };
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
        let size = step.operand_size();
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

fn is_costly(step: &Step, with_stores: bool) -> bool {
    let is_quiet_store = step.class == Class::MemoryOperand
        && !step.effects.loads
        && step.stores_public()
        && !(step.has_met_masks || step.is_special || step.clears_stack())
        && claims::is_one_access(step.operand_size());
    // An atomic instruction may wait for its page before it loads.
    let is_load = step.is_guarded() && step.expect == Expect::NoMask && step.class != Class::Atomic;
    step.needs_flags_kept()
        && (is_load || with_stores && is_quiet_store && matches!(step.role, Role::Plain))
}

fn is_guarded_pop(step: &Step) -> bool {
    step.instruction.code() == Code::Pop_r64 && step.is_guarded() && step.expect == Expect::NoMask
}

/// The offsets from the anchor of `place` that these steps use, if two pages are sure to hold them all.
fn span(steps: &[Step], values: &[Values], place: Place) -> Option<Range<i64>> {
    let mut span = place.offset..place.offset;
    for (step, values) in steps.iter().zip(values).filter(|(step, _)| step.touches_memory()) {
        let Place { offset, .. } =
            values.place_of(&step.instruction).filter(|it| it.anchor == place.anchor)?;
        span =
            span.start.min(offset)..span.end.max(offset.checked_add(step.operand_size() as i64)?);
    }
    (span.end.abs_diff(span.start) <= PAGE).then_some(span)
}
