//! Which registers a stretch of linearized code may leave with other values.

use std::cell::OnceCell;
use std::collections::HashMap;

use cranelift_entity::SecondaryMap;

use super::conversion::Conversion;
use super::graph::{self, Graph};
use super::passage::Passage;
use crate::facts::Facts;
use crate::facts::dataflow::solve;
use crate::program::Index;
use cfx_x86::registers::RegisterSet;

type Sets = SecondaryMap<Index, Option<RegisterSet>>;

pub struct Clobbers<'a, 'file> {
    pub facts: &'a Facts<'a, 'file>,
    pub graph: &'a Graph,
    conversions: &'a HashMap<Index, Conversion>,
    /// What may be clobbered from each instruction on. This and the next are solved once, if a run needs them.
    onward: OnceCell<Sets>,
    /// What may be read after the returns that each leads to.
    after_return: OnceCell<Sets>,
}

impl<'a, 'file> Clobbers<'a, 'file> {
    pub fn new(
        facts: &'a Facts<'a, 'file>,
        graph: &'a Graph,
        conversions: &'a HashMap<Index, Conversion>,
    ) -> Self {
        Self { facts, graph, conversions, onward: OnceCell::new(), after_return: OnceCell::new() }
    }

    /// Those of an instruction, with all that it calls.
    pub fn of(&self, index: Index) -> RegisterSet {
        let Some(callee) = self.graph[&index].callee() else { return self.own(index) };
        let onward =
            self.onward.get_or_init(|| self.gather(Passage::all_ways, |index, _| self.own(index)));
        self.own(index) | onward[callee].unwrap_or_default()
    }

    /// Those of [`Self::of`] that may end up secret. A callee is taken to give back what the ABI has it save,
    /// if it restores any of that. One that does not is of those that answer in such registers.
    pub fn results_of(&self, index: Index) -> RegisterSet {
        let (passage, program) = (self.graph[&index], self.facts.program);
        let restores = |callee: Index| {
            let restored = program.rest_of_function(callee).filter(|it| {
                program.effects[*it].loads && program.instruction(*it).is_stack_instruction()
            });
            restored
                .map(|it| program.effects[it].changes)
                .any(|it| it.overlaps(RegisterSet::CALLEE_SAVED))
        };
        let keeps = passage.runs_unknown_code() || passage.callee().is_some_and(restores);
        self.of(index) - if keeps { RegisterSet::CALLEE_SAVED } else { RegisterSet::NONE }
    }

    /// What may be read after any of these instructions has returned, by way of tail calls too.
    pub fn live_at_return(&self, instructions: impl Iterator<Item = Index>) -> RegisterSet {
        let ways = |passage: Passage| {
            let is_tail_call = matches!(passage, Passage::TailCall { .. });
            passage.successors().chain(passage.callee().filter(|_| is_tail_call))
        };
        let read = |index, passage| match passage {
            Passage::Return | Passage::TailCall { callee: None } | Passage::Computed => {
                self.facts.live_after(index)
            }
            _ => RegisterSet::NONE,
        };
        let live = self.after_return.get_or_init(|| self.gather(ways, read));
        instructions.filter_map(|index| live[index]).fold(RegisterSet::NONE, |all, set| all | set)
    }

    /// A translation may borrow any register that is dead.
    fn own(&self, index: Index) -> RegisterSet {
        if self.graph[&index].runs_unknown_code() {
            return RegisterSet::ALL;
        }
        let converted = self.conversions.get(&index).map(|conversion| conversion.choice.changes());
        let dead = RegisterSet::ALL - self.facts.live_after(index);
        self.facts.effects(index).changes | converted.unwrap_or_default() | dead
    }

    /// For each instruction, the union of `own` over itself and all that its `ways` lead to.
    fn gather<Ways: Iterator<Item = Index>>(
        &self,
        ways: impl Fn(Passage) -> Ways,
        own: impl Fn(Index, Passage) -> RegisterSet,
    ) -> Sets {
        let sources = graph::sources(self.graph, ways);
        solve(
            self.graph.iter().map(|(index, passage)| (*index, own(*index, *passage))),
            |index, set, send| {
                sources.get(&index).into_iter().flatten().for_each(|from| send(*from, set))
            },
            |_, one, other| one | other,
        )
    }
}
