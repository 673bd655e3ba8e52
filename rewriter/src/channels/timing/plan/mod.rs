//! Plans how no secret comes to decide which instructions run.
//!
//! A branch whose ways only compute in registers is [converted](conversion) where it stands. Any other
//! starts a *run* in a third copy of the code, which takes both ways: see `cfx_abi::linear`. The passes are
//! [`graph`], which chooses that copy's instructions, and [`order`] and [`region`], which say where paths
//! wait for each other.

mod bounds;
mod clobbers;
mod conversion;
pub mod function;
mod graph;
pub mod order;
pub mod passage;
pub mod region;

use std::collections::{BTreeMap, HashMap};

use cfx_formats::closing::Closing;
use cfx_formats::closing::DependenceKind;
use cfx_formats::dependence::{Dependences, SecretBranch};
use cranelift_entity::PrimaryMap;

use super::is_division;
use crate::facts::Facts;
use crate::program::Index;
use clobbers::Clobbers;
use conversion::Conversion;
use function::{Function, PlanId};
use graph::Graph;
use passage::Passage;

pub struct Plan<'a, 'file> {
    pub(super) facts: &'a Facts<'a, 'file>,
    pub(super) branches: BTreeMap<Index, SecretBranch>,
    due: Dependences,
    pub(super) conversions: HashMap<Index, Conversion>,
    pub(super) graph: Graph,
    /// Those with a secret branch.
    pub(super) functions: PrimaryMap<PlanId, Function>,
}

impl<'a, 'file> Plan<'a, 'file> {
    pub fn of(facts: &'a Facts<'a, 'file>, due: Dependences) -> Self {
        let branches: BTreeMap<Index, SecretBranch> = (due.iter())
            .filter_map(|(address, it)| {
                Some((facts.program.instructions.at(*address)?, it.branch?))
            })
            .collect();
        let convert = |index: &Index| Some((*index, Conversion::find(facts, *index)?));
        let conversions: HashMap<_, _> = branches.keys().filter_map(convert).collect();
        let others = branches.keys().copied().filter(|index| !conversions.contains_key(index));
        let graph = graph::of(facts, others, &conversions);
        let functions =
            Function::all_of(&branches, facts.profile, &Clobbers::new(facts, &graph, &conversions));
        Self { facts, due, branches, conversions, graph, functions }
    }

    pub fn has_secret_division(&self, index: Index) -> bool {
        let dependence = || self.due.get(&self.facts.program.address(index));
        is_division(self.facts.program.instruction(index))
            && dependence().is_some_and(|it| it.slow_operands > 0)
    }

    pub(super) fn starts_run(&self, index: Index) -> bool {
        self.branches.contains_key(&index)
            && self.functions.values().any(|function| function.forks.contains_key(&index))
    }

    /// Whether any of the module's code may be part of a run.
    pub fn has_copy(&self) -> bool {
        !self.graph.is_empty()
    }

    pub fn closings(&self) -> Vec<Closing> {
        let (mut closings, instructions) = (Vec::new(), &self.facts.program.instructions);
        for (&address, dependence) in &self.due {
            let Some(index) = instructions.at(address) else { continue };
            let mut add = |kind, outcome: Result<String, &str>| {
                let (is_closed, detail) = (outcome.is_ok(), outcome.unwrap_or_else(str::to_owned));
                closings.push(Closing { address, kind, is_closed, detail });
            };
            if dependence.branch.is_some() {
                add(DependenceKind::Branch, self.outcome_of_branch(index));
            }
            if dependence.slow_operands > 0 {
                let outcome = match is_division(&instructions.all[index]) {
                    true => Ok("divides a bit at a time".into()),
                    false => Err("only integer division has a constant-time form"),
                };
                add(DependenceKind::Latency, outcome);
            }
        }
        closings
    }

    fn outcome_of_branch(&self, index: Index) -> Result<String, &'static str> {
        if self.conversions.contains_key(&index) {
            return Ok("both ways are computed in registers".into());
        }
        let fork = self.functions.values().find_map(|function| function.forks.get(&index));
        match (fork, self.graph.get(&index)) {
            (Some(fork), _) => Ok(match fork.loop_test {
                Some(test) => format!("the loop is padded to at most {} iterations", test.bound),
                None => "both ways run, one as a decoy".into(),
            }),
            _ if !self.facts.program.instruction(index).is_jcc_short_or_near() => {
                Err("only conditional jumps on the flags are linearized")
            }
            (_, Some(passage @ Passage::Branch { .. }))
                if passage.successors().all(|next| self.graph.contains_key(&next)) =>
            {
                Err("its function has too many secret branches, or loops too deep")
            }
            _ => Err("one of its ways never ran, and cannot run as a decoy"),
        }
    }
}
