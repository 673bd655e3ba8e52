//! Where control goes after each instruction.

use std::collections::HashSet;

use cranelift_entity::{PrimaryMap, SecondaryMap};
use iced_x86::{FlowControl, Instruction};

use crate::read::discover::Instructions;
use crate::read::index::Index;
use crate::read::module::Module;
use cfx_x86::flow::{direct_target, goes_on, is_call};

/// How far back to look for what sets up a branch.
const LOOK_BACK: usize = 32;

/// A way out of an instruction that leads to code which is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Return,
    /// A call or jump through a word that the loader binds to a symbol.
    Bound,
    IndirectCall,
    /// An indirect jump, a trap, or a step into bytes that do not decode.
    Anywhere,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Edges {
    /// The next instruction, if control passes straight to it.
    pub next: Option<Index>,
    /// The target of a direct branch or call.
    pub target: Option<Index>,
    /// The instruction after a call.
    pub return_site: Option<Index>,
    pub exit: Option<Exit>,
}

impl Edges {
    pub fn successors(&self) -> impl Iterator<Item = Index> + use<> {
        self.next.into_iter().chain(self.target)
    }
}

pub struct Flow {
    pub edges: PrimaryMap<Index, Edges>,
    /// The instructions with an edge of any kind to instruction `n` are `sources[starts[n]..starts[n + 1]]`.
    sources: Vec<Index>,
    starts: SecondaryMap<Index, u32>,
}

impl Flow {
    pub fn of(module: &Module<'_>, instructions: &Instructions) -> Self {
        let bound_slots: HashSet<u64> = module.bound_slots().collect();
        let edges = instructions
            .all
            .values()
            .map(|instruction| edges(instruction, instructions, &bound_slots));
        let edges: PrimaryMap<Index, Edges> = edges.collect();
        let pairs = || {
            edges.iter().flat_map(|(from, edges)| {
                edges.successors().chain(edges.return_site).map(move |to| (from, to))
            })
        };
        // Each count becomes the end of its range, and moves to the start as the range is filled.
        let mut starts = SecondaryMap::new();
        starts.resize(edges.len() + 1);
        pairs().for_each(|(_, to)| starts[to] += 1);
        edges.keys().for_each(|index| starts[index.next()] += starts[index]);
        let mut sources = vec![Index::FIRST; starts[edges.next_key()] as usize];
        for (from, to) in pairs() {
            starts[to] -= 1;
            sources[starts[to] as usize] = from;
        }
        Self { edges, sources, starts }
    }

    /// The instructions that lead to this one, and the call that returns to it.
    pub fn sources(&self, index: Index) -> impl Iterator<Item = Index> {
        let range = self.starts[index] as usize..self.starts[index.next()] as usize;
        self.sources[range].iter().copied()
    }

    pub fn predecessors(&self, index: Index) -> impl Iterator<Item = Index> {
        self.sources(index).filter(move |from| self.edges[*from].successors().any(|to| to == index))
    }

    pub fn is_branched_to(&self, index: Index) -> bool {
        self.sources(index).any(|from| self.edges[from].target == Some(index))
    }

    /// The instructions that run just before this one, nearest first.
    pub fn leading_to(&self, index: Index) -> impl Iterator<Item = Index> {
        let runs_into_next = |at: &Index| {
            let edges = &self.edges[*at];
            edges.next == Some(at.next()) && edges.target.is_none()
        };
        index.earlier().take(LOOK_BACK).take_while(runs_into_next)
    }
}

fn edges(
    instruction: &Instruction,
    instructions: &Instructions,
    bound_slots: &HashSet<u64>,
) -> Edges {
    let at = |address: u64| instructions.at(address);
    let goes_on = goes_on(instruction);
    let next = at(instruction.next_ip());
    let target = direct_target(instruction).map(at);
    let is_bound = instruction.is_ip_rel_memory_operand()
        && bound_slots.contains(&instruction.ip_rel_memory_address());
    let exit = match instruction.flow_control() {
        FlowControl::Return => Some(Exit::Return),
        FlowControl::IndirectCall | FlowControl::IndirectBranch if is_bound => Some(Exit::Bound),
        FlowControl::IndirectCall => Some(Exit::IndirectCall),
        FlowControl::IndirectBranch | FlowControl::Interrupt | FlowControl::Exception => {
            Some(Exit::Anywhere)
        }
        _ => (target == Some(None) || goes_on && next.is_none()).then_some(Exit::Anywhere),
    };
    Edges {
        next: next.filter(|_| goes_on),
        target: target.flatten(),
        return_site: next.filter(|_| is_call(instruction)),
        exit,
    }
}
