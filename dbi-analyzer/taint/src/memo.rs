//! Skips a long run of register instructions that starts with the same taint as it last did.
//!
//! The rounds of a hash or a cipher do so millions of times.

use crate::registers::{Cell, Registers};
use crate::rule::Rule;

const MOST_CELLS: usize = 32;

/// A shorter run is quicker to apply than to look up.
const SHORTEST_RUN: usize = 8;

/// Consecutive rules whose effect depends on nothing but the taint of some cells.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub len: usize,
    cells: u64,
}

impl Run {
    /// The run at the start of `rules`, if it is worth remembering.
    pub fn at_start_of<'a>(rules: impl Iterator<Item = &'a Rule>) -> Option<Self> {
        let (mut len, mut cells) = (0, 0_u64);
        for named in rules.map_while(Rule::deciding_cells) {
            if (cells | named).count_ones() as usize > MOST_CELLS {
                break;
            }
            (len, cells) = (len + 1, cells | named);
        }
        (len >= SHORTEST_RUN).then_some(Self { len, cells })
    }

    #[inline]
    fn cells(self) -> impl Iterator<Item = Cell> {
        Cell::all_in(self.cells)
    }
}

impl Rule {
    /// The cells whose taint alone decides what the rule does, as long as they have no known origin.
    fn deciding_cells(&self) -> Option<u64> {
        let looks_at_values = self.size_check.is_some()
            || self.steerable.is_some()
            || self.comparison.is_some_and(|it| !it.is_incidental)
            || self.watch.is_some()
            || self.pointer.is_some_and(|rule| rule.needed_registers() != 0)
            || self.bits.is_some_and(|rule| rule.inputs == 0);
        self.concerns.filter(|_| !looks_at_values)
    }
}

/// What a run did the last time.
#[derive(Clone, Copy, Default)]
pub struct Memo {
    /// Stands for the run, and is zero if there is none.
    key: usize,
    before: [u64; MOST_CELLS],
    after: [u64; MOST_CELLS],
}

impl Memo {
    /// Has the effect of `apply`, which applies the rules of the run that `key` stands for.
    #[inline]
    pub fn replay_or(
        &mut self,
        key: usize,
        run: Run,
        registers: &mut Registers,
        apply: impl FnOnce(&mut Registers),
    ) {
        if !registers.any_steers(run.cells) {
            return;
        }
        if registers.knows_origins(run.cells) {
            return apply(registers);
        }
        if self.key == key
            && run.cells().zip(&self.before).all(|(cell, &taint)| registers.get(cell) == taint)
        {
            return run
                .cells()
                .zip(&self.after)
                .for_each(|(cell, &taint)| registers.set(cell, taint));
        }
        run.cells().zip(&mut self.before).for_each(|(cell, taint)| *taint = registers.get(cell));
        apply(registers);
        run.cells().zip(&mut self.after).for_each(|(cell, taint)| *taint = registers.get(cell));
        self.key = if registers.knows_origins(run.cells) { 0 } else { key };
    }
}
