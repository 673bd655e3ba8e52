//! Which registers a stretch of linearized code may leave with other values.

use std::collections::{HashMap, HashSet};

use super::conversion::Conversion;
use super::graph::Graph;
use super::passage::Passage;
use crate::facts::Facts;
use crate::program::Index;
use cfx_x86::registers::RegisterSet;

pub struct Clobbers<'a, 'file> {
    pub facts: &'a Facts<'a, 'file>,
    pub graph: &'a Graph,
    conversions: &'a HashMap<Index, Conversion>,
    of_callee: HashMap<Index, RegisterSet>,
}

impl<'a, 'file> Clobbers<'a, 'file> {
    pub fn new(
        facts: &'a Facts<'a, 'file>,
        graph: &'a Graph,
        conversions: &'a HashMap<Index, Conversion>,
    ) -> Self {
        Self { facts, graph, conversions, of_callee: HashMap::new() }
    }

    /// Those of an instruction, with all that it calls.
    pub fn of(&mut self, index: Index) -> RegisterSet {
        let Some(callee) = self.graph[&index].callee() else { return self.own(index) };
        if !self.of_callee.contains_key(&callee) {
            self.of_callee.insert(callee, self.of_all_from(callee));
        }
        self.own(index) | self.of_callee[&callee]
    }

    /// Those of [`Self::of`] that may end up secret. A callee is taken to give back what the ABI has it save,
    /// if it restores any of that. One that does not is of those that answer in such registers.
    pub fn results_of(&mut self, index: Index) -> RegisterSet {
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
    pub fn live_at_return(&self, mut pending: Vec<Index>) -> RegisterSet {
        let (mut set, mut seen) = (RegisterSet::NONE, HashSet::new());
        while let Some(index) = pending.pop() {
            match self.graph.get(&index).filter(|_| seen.insert(index)) {
                Some(Passage::TailCall { callee: Some(callee) }) => pending.push(*callee),
                Some(Passage::Return | Passage::TailCall { .. } | Passage::Computed) => {
                    set |= self.facts.live_after(index);
                }
                passage => pending.extend(passage.into_iter().flat_map(|it| it.successors())),
            }
        }
        set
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

    fn of_all_from(&self, start: Index) -> RegisterSet {
        let (mut set, mut seen, mut pending) = (RegisterSet::NONE, HashSet::new(), vec![start]);
        while let Some(index) = pending.pop().filter(|_| set != RegisterSet::ALL) {
            if let Some(passage) = self.graph.get(&index).filter(|_| seen.insert(index)) {
                set |= self.own(index);
                pending.extend(passage.successors().chain(passage.callee()));
            }
        }
        set
    }
}
