//! Drops the steps whose results no later rule of the run reads. Most writes of flags are such.

use alloc::vec::Vec;

use crate::conditions;
use crate::registers::Cell;
use crate::rule::{Action, Rule};
use crate::steps::{Step, Steps};

const FLAGS: u64 = Cell::STATUS.bit() | Cell::OVERFLOW.bit() | Cell::CONDITIONS.bit();

/// The steps of a rule. Only a shift by a register has more than `otherwise`.
#[derive(Default)]
pub struct Variants {
    pub by_bytes: Vec<Vec<Step>>,
    pub otherwise: Vec<Step>,
}

pub fn prune(rules: &[&Rule]) -> Vec<Variants> {
    let mut dead = 0;
    let backwards = rules.iter().rev().map(|rule| {
        let dead_after = core::mem::replace(&mut dead, FLAGS);
        let mut needed = |steps| {
            let (steps, dead_before) = needed_steps(steps, dead_after);
            dead &= dead_before & !rule.pointer.map_or(0, |it| it.inputs);
            dead &= !rule.watch.as_ref().map_or(0, |it| it.cells());
            steps
        };
        match &rule.action {
            Action::Shift(shift) => Variants {
                otherwise: needed(&shift.otherwise),
                by_bytes: shift.by_bytes.iter().map(needed).collect(),
            },
            Action::Steps(steps) => Variants { otherwise: needed(steps), by_bytes: Vec::new() },
            _ => {
                dead = 0;
                Variants::default()
            }
        }
    });
    let mut variants: Vec<_> = backwards.collect();
    variants.reverse();
    variants
}

/// `dead` is the set of flags that will be written before they are read. Returns the same for before.
fn needed_steps(steps: &Steps, mut dead: u64) -> (Vec<Step>, u64) {
    let mut is_accumulator_live = false;
    let backwards = steps.steps.iter().rev().filter(|step| match **step {
        Step::Copy { from, .. } | Step::Spread { from, .. } => {
            if is_accumulator_live {
                dead &= !from.cell.bit();
            }
            is_accumulator_live && from.cell != Cell::RSP
        }
        Step::Smear => is_accumulator_live,
        Step::Reset => core::mem::take(&mut is_accumulator_live),
        Step::Write { to, .. } | Step::Merge { to } | Step::Clear { to } => {
            let is_needed = (dead | Cell::RSP.bit()) & to.cell.bit() == 0;
            is_accumulator_live |= is_needed && !matches!(step, Step::Clear { .. });
            let is_whole = to.cell != Cell::CONDITIONS || to == conditions::ALL;
            if is_whole && !matches!(step, Step::Merge { .. }) {
                dead |= to.cell.bit() & FLAGS;
            }
            is_needed
        }
    });
    let mut needed: Vec<_> = backwards.copied().collect();
    needed.reverse();
    (needed, dead)
}

/// Whether the steps decide every byte of a store.
pub fn fills_store(steps: &Steps, len: u32) -> bool {
    steps.steps.iter().any(|step| {
        matches!(step, Step::Write { to, .. } | Step::Clear { to }
            if to.cell == Cell::STORED && to.offset == 0 && u32::from(to.len) >= len)
    })
}
