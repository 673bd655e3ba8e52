//! Where control goes after each instruction.

use std::collections::HashSet;

use iced_x86::{FlowControl, Instruction};

use crate::read::discover::Instructions;
use crate::read::module::Module;
use cfx_x86::flow::{direct_target, falls_through, is_call};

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
    pub next: Option<u32>,
    /// The target of a direct branch or call.
    pub target: Option<u32>,
    /// The instruction after a call.
    pub return_site: Option<u32>,
    pub exit: Option<Exit>,
}

impl Edges {
    pub fn successors(&self) -> impl Iterator<Item = usize> + use<> {
        self.next.into_iter().chain(self.target).map(|index| index as usize)
    }
}

pub struct Flow {
    pub edges: Vec<Edges>,
    /// The instructions with an edge of any kind to instruction `n` are `sources[starts[n]..starts[n + 1]]`.
    sources: Vec<u32>,
    starts: Vec<u32>,
}

impl Flow {
    pub fn of(module: &Module<'_>, instructions: &Instructions) -> Self {
        let bound_slots: HashSet<u64> = module.bound_slots().collect();
        let edges = instructions
            .all
            .iter()
            .map(|instruction| edges(instruction, instructions, &bound_slots));
        let edges: Vec<Edges> = edges.collect();
        let pairs = || {
            edges.iter().zip(0..).flat_map(|(edges, from)| {
                let return_site = edges.return_site.map(|site| site as usize);
                edges.successors().chain(return_site).map(move |to| (from, to))
            })
        };
        // Each count becomes the end of its range, and moves to the start as the range is filled.
        let mut starts = vec![0; edges.len() + 1];
        pairs().for_each(|(_, to)| starts[to] += 1);
        (1..starts.len()).for_each(|index| starts[index] += starts[index - 1]);
        let mut sources = vec![0; starts[edges.len()] as usize];
        for (from, to) in pairs() {
            starts[to] -= 1;
            sources[starts[to] as usize] = from;
        }
        Self { edges, sources, starts }
    }

    /// The instructions that lead to this one, and the call that returns to it.
    pub fn sources(&self, index: usize) -> impl Iterator<Item = usize> {
        let range = self.starts[index] as usize..self.starts[index + 1] as usize;
        self.sources[range].iter().map(|from| *from as usize)
    }

    pub fn predecessors(&self, index: usize) -> impl Iterator<Item = usize> {
        self.sources(index).filter(move |from| self.edges[*from].successors().any(|to| to == index))
    }

    pub fn is_branched_to(&self, index: usize) -> bool {
        self.sources(index).any(|from| self.edges[from].target == Some(index as u32))
    }

    /// The instructions that run just before this one, nearest first.
    pub fn leading_to(&self, index: usize) -> impl Iterator<Item = usize> {
        let runs_into_next = |at: &usize| {
            let edges = &self.edges[*at];
            edges.next == Some(*at as u32 + 1) && edges.target.is_none()
        };
        (0..index).rev().take(LOOK_BACK).take_while(runs_into_next)
    }
}

fn edges(
    instruction: &Instruction,
    instructions: &Instructions,
    bound_slots: &HashSet<u64>,
) -> Edges {
    let at = |address: u64| instructions.at(address).map(|index| index as u32);
    let goes_on = falls_through(instruction) && !is_call(instruction);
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
