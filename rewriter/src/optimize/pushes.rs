//! Clears the masks for a series of pushes together: stores that alternate between the data and the
//! shadow are retired half as fast.

use iced_x86::Code;

use super::step::Step;
use crate::code::registers::{Gpr, RegisterSet};
use crate::translate::Class;

/// Within the red zone, which a signal's frame leaves alone.
const MOST_PUSHES: usize = 16;

pub fn clear_together(steps: &mut [Step]) {
    let is_push = |step: &Step| step.instruction.code() == Code::Push_r64;
    let is_bystander = |step: &Step| {
        step.class == Class::Unchanged && !step.effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP))
    };
    for series in steps.split_mut(|step| !is_push(step) && !is_bystander(step)) {
        let mut pushes: Vec<&mut Step> = series.iter_mut().filter(|step| is_push(step)).collect();
        for public in pushes.split_mut(|push| push.stores_secret()) {
            for pushes in public.chunks_mut(MOST_PUSHES) {
                pushes[0].hints.clears_below_stack = 8 * pushes.len();
                pushes.iter_mut().for_each(|push| push.hints.is_unmasked = true);
            }
        }
    }
}
