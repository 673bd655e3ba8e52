//! The small programs that move taint between cells.

use alloc::vec::Vec;

use crate::registers::{Cell, Place, Registers, all_if, ones};

/// Inputs are gathered in an accumulator, which starts clean, before any output is written. So an
/// operand can be both.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// Adds each byte of `from` to the accumulator, starting at its byte `at`.
    Copy {
        from: Place,
        at: u8,
    },
    /// If any byte of `from` is secret, so is the accumulator from its byte `at` upwards.
    Spread {
        from: Place,
        at: u8,
    },
    /// If any byte of the accumulator is secret, all are.
    Smear,
    /// Replaces `to` with the accumulator's bytes from `at` upwards.
    Write {
        to: Place,
        at: u8,
    },
    /// Adds the accumulator to `to`, which may have kept its value.
    Merge {
        to: Place,
    },
    Clear {
        to: Place,
    },
    Reset,
}

#[derive(Clone, Debug, Default)]
pub struct Steps {
    pub steps: Vec<Step>,
    /// The set of registers that the steps name. While these and the loaded bytes are clean, the steps
    /// do nothing.
    pub cells: u64,
}

impl Steps {
    pub fn push(&mut self, step: Step) {
        match step {
            Step::Copy { from: place, .. }
            | Step::Spread { from: place, .. }
            | Step::Write { to: place, .. }
            | Step::Merge { to: place }
            | Step::Clear { to: place } => {
                if place.len == 0 {
                    return;
                }
                self.cells |= place.cell.bit() & !(Cell::LOADED.bit() | Cell::STORED.bit());
            }
            Step::Smear | Step::Reset => {}
        }
        // Neighbouring conditions share a step. The accumulator's bytes are alike when it goes to flags.
        match (self.steps.last_mut(), step) {
            (Some(Step::Write { to: last, .. }), Step::Write { to, .. })
            | (Some(Step::Merge { to: last }), Step::Merge { to })
                if to.cell == Cell::CONDITIONS
                    && (last.cell, last.offset + last.len) == (to.cell, to.offset) =>
            {
                last.len += to.len;
            }
            _ => self.steps.push(step),
        }
    }

    #[inline]
    pub fn run(&self, registers: &mut Registers) {
        let mut accumulator = 0;
        for step in &self.steps {
            match *step {
                Step::Copy { from, at } => accumulator |= registers.read(from) << at,
                Step::Spread { from, at } => {
                    accumulator |= all_if(registers.read(from) != 0) & !ones(at.into());
                }
                Step::Smear => accumulator = all_if(accumulator != 0),
                Step::Write { to, at } => registers.write(to, accumulator >> at),
                Step::Merge { to } => registers.write(to, registers.read(to) | accumulator),
                Step::Clear { to } => registers.write(to, 0),
                Step::Reset => accumulator = 0,
            }
        }
    }
}
