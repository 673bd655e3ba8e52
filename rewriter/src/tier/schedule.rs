//! Moves accesses to memory out of the stretches in which the flags are live, since unmasking there takes
//! a slow way through vector registers.
//!
//! Accesses keep their order among themselves, so other threads see no difference.

use cfx_emit::Expect;
use cfx_x86::classes::Class;
use cfx_x86::effects::has_plain_effects;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::FlowControl;

use super::ir::{Role, Step};

/// The most instructions in a reordered group, through which a signal has to wait.
const REACH: usize = 12;

pub fn schedule(steps: &mut [Step]) {
    for at in 0..steps.len() {
        let step = &steps[at];
        let is_costly = step.class == Class::MemoryOperand
            && (step.effects.stores || step.expect != Expect::Unmasked);
        if !is_costly || !step.needs_flags_kept() || !can_move(step) || uses_flags(step) {
            continue;
        }
        let earlier = (0..at).rev().take(REACH);
        if let Some(mut order) = pass(steps, at, earlier, |passed| !passed.needs_flags_kept()) {
            order.reverse();
            reorder(steps, &order);
        } else {
            let frees_flags = |passed: &Step| !passed.live_after.overlaps(RegisterSet::FLAGS);
            if let Some(order) = pass(steps, at, (at + 1..steps.len()).take(REACH), frees_flags) {
                reorder(steps, &order);
            }
        }
    }
}

/// Carries the access at `start` past its neighbours, along with those that must stay on its side, until
/// it has passed one that `is_goal`. Returns the new order, in the direction of travel.
fn pass(
    steps: &[Step],
    start: usize,
    neighbours: impl Iterator<Item = usize>,
    is_goal: impl Fn(&Step) -> bool,
) -> Option<Vec<usize>> {
    let (mut passed, mut carried) = (Vec::new(), vec![start]);
    for at in neighbours {
        let step = &steps[at];
        let is_tied = step.touches_memory() || carried.iter().any(|it| depend(step, &steps[*it]));
        if !can_move(step) || is_tied && uses_flags(step) {
            return None;
        }
        if is_tied { &mut carried } else { &mut passed }.push(at);
        if !is_tied && is_goal(step) {
            return Some([passed, carried].concat());
        }
    }
    None
}

fn reorder(steps: &mut [Step], order: &[usize]) {
    let first = order.iter().copied().min().unwrap_or(0);
    let moved: Vec<Step> = order.iter().map(|at| steps[*at].clone()).collect();
    let group = &mut steps[first..first + order.len()];
    let (mut live, start) = (group[group.len() - 1].live_after, group[0].boundary);
    for (place, step) in group.iter_mut().zip(moved).rev() {
        // The steps that set the flags keep their order, and so what is needed of those.
        let tags_needed = (live - RegisterSet::FLAGS) | (step.tags_needed & RegisterSet::FLAGS);
        *place = Step { live_after: live, tags_needed, boundary: None, recipe: None, ..step };
        live = place.live_before();
    }
    group[0].boundary = start;
}

/// Unwind rows describe the stack pointer at each instruction, so nothing passes a change to it. A guard needs
/// a boundary to leave from. A signal is stepped to the end of a group, and a scan takes thousands of steps.
fn can_move(step: &Step) -> bool {
    matches!(step.class, Class::Unchanged | Class::MemoryOperand | Class::Inert)
        && matches!(step.role, Role::Plain)
        && step.instruction.flow_control() == FlowControl::Next
        && has_plain_effects(&step.instruction)
        && !matches!(step.expect, Expect::NoMask | Expect::NoTag)
        && step.flow.announced_before.is_empty()
        && !step.is_pinned
        && !step.is_special
        && !step.effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP))
}

fn uses_flags(step: &Step) -> bool {
    (step.effects.reads | step.effects.changes).overlaps(RegisterSet::FLAGS)
}

fn depend(one: &Step, other: &Step) -> bool {
    let (one, other) = (&one.effects, &other.effects);
    one.changes.overlaps(other.reads | other.changes) || other.changes.overlaps(one.reads)
}
