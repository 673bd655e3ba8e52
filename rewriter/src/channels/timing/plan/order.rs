//! Puts a function's instructions in the order in which a run's paths take turns.
//!
//! Every step leads forward in it, and a loop's instructions are together. Its steps back to the start
//! lead to a place at its end, so the path that is first in the order can always run: no other will come to
//! where it is.

use std::collections::HashMap;
use std::ops::{Range, RangeInclusive};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::DfsPostOrder;

use super::graph::Graph;
use super::passage::Passage;
use crate::program::Index;

/// Deeper loops are not told apart, and their function is not linearized.
const DEEPEST_LOOP: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// Before this instruction.
    At(Index),
    /// The end of the loop that starts at this instruction.
    Again(Index),
    /// Before any `ret`.
    Return,
}

#[derive(Default)]
pub struct Order {
    pub places: Vec<Place>,
    positions: HashMap<Place, usize>,
    /// Ranges of positions. An inner loop comes before the loops around it.
    loops: Vec<RangeInclusive<usize>>,
}

impl Order {
    /// `instructions` must hold all the successors of each that are in the graph.
    pub fn of(graph: &Graph, instructions: &[Index]) -> Option<Self> {
        let mut order = Self::default();
        order.arrange(graph, instructions, None, 0)?;
        order.places.push(Place::Return);
        order.positions = order.places.iter().copied().zip(0..).collect();
        Some(order)
    }

    /// Leaves out the steps to `start`, which is that of the loop that the instructions make up.
    fn arrange(
        &mut self,
        graph: &Graph,
        instructions: &[Index],
        start: Option<Index>,
        depth: usize,
    ) -> Option<()> {
        let mut steps = DiGraph::<Index, ()>::new();
        let nodes: HashMap<Index, NodeIndex> =
            instructions.iter().map(|index| (*index, steps.add_node(*index))).collect();
        for index in instructions {
            let successors = graph[index].successors().filter(|next| Some(*next) != start);
            for next in successors.filter_map(|next| nodes.get(&next)) {
                steps.add_edge(nodes[index], *next, ());
            }
        }
        let mut finished = vec![0; instructions.len()];
        let (mut search, mut time) = (DfsPostOrder::empty(&steps), 0..);
        for root in steps.externals(petgraph::Incoming).chain(steps.node_indices()) {
            search.move_to(root);
            while let Some(node) = search.next(&steps) {
                finished[node.index()] = time.next()?;
            }
        }
        // The node at which the search entered a component is its last to finish.
        let entry =
            |nodes: &[NodeIndex]| nodes.iter().copied().max_by_key(|it| finished[it.index()]);
        let mut components = kosaraju_scc(&steps);
        components.sort_by_cached_key(|nodes| entry(nodes).map(|node| finished[node.index()]));
        for component in components.iter().rev() {
            let entry = entry(component)?;
            if component.len() == 1 && !steps.contains_edge(entry, entry) {
                self.places.push(Place::At(steps[entry]));
                continue;
            }
            let body: Vec<Index> = component.iter().map(|node| steps[*node]).collect();
            let first = self.places.len();
            self.arrange(
                graph,
                &body,
                Some(steps[entry]),
                (depth < DEEPEST_LOOP).then_some(depth + 1)?,
            )?;
            self.loops.push(first..=self.places.len());
            self.places.push(Place::Again(steps[entry]));
        }
        Some(())
    }

    pub fn instructions(&self, positions: Range<usize>) -> impl Iterator<Item = Index> {
        self.places[positions].iter().filter_map(|place| match place {
            Place::At(index) => Some(*index),
            _ => None,
        })
    }

    pub fn all_instructions(&self) -> impl Iterator<Item = Index> {
        self.instructions(0..self.places.len())
    }

    pub fn position(&self, place: Place) -> Option<usize> {
        self.positions.get(&place).copied()
    }

    /// Where the step from one instruction to another leads.
    pub fn step(&self, from: Index, to: Index) -> Option<usize> {
        let position = self.position(Place::At(to))?;
        let is_forward = position > self.position(Place::At(from))?;
        if is_forward { Some(position) } else { self.position(Place::Again(to)) }
    }

    /// Where the steps forward from a position lead.
    pub fn steps(&self, graph: &Graph, position: usize) -> Vec<usize> {
        let Place::At(index) = self.places[position] else { return Vec::new() };
        match graph[&index] {
            Passage::Return | Passage::TailCall { .. } => vec![self.places.len() - 1],
            passage => passage.successors().filter_map(|next| self.step(index, next)).collect(),
        }
    }

    /// The loops that a step leaves, from the innermost.
    pub fn loops_left(
        &self,
        from: usize,
        to: usize,
    ) -> impl Iterator<Item = &RangeInclusive<usize>> {
        self.loops.iter().filter(move |it| it.contains(&from) && *it.end() < to)
    }

    /// The positions that may have run, one after another, once a path has stepped from `from` to `to` and
    /// until its turn comes: they start here.
    pub fn earliest_after(&self, from: usize, to: usize) -> usize {
        self.loops_left(from, to).last().map_or(from, |outermost| *outermost.start())
    }

    /// And up to such a step, they may have gone on to here.
    pub fn latest_before(&self, from: usize, to: usize) -> usize {
        self.loops_left(from, to).last().map_or(from, |outermost| *outermost.end())
    }
}
