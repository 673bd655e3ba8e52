//! Chooses the instructions that get a linearized copy.
//!
//! They are what secret branches lead to, and the profiled functions that a pointer leads to, since a run
//! in another module may call those. Paths that can only end in a run's abandonment, and that the profile
//! never saw, are left out.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use super::conversion::Conversion;
use super::passage::Passage;
use crate::facts::Facts;
use crate::facts::dataflow::revisit;
use crate::program::{Index, Program};

/// How many instructions of functions that never ran may be copied for decoys to call.
const MOST_UNPROFILED: usize = 30_000;

const LONGEST_THUNK: usize = 64;

/// A successor that is missing abandons the run.
pub type Graph = BTreeMap<Index, Passage>;

pub fn of<'file>(
    facts: &Facts<'_, 'file>,
    branches: impl Iterator<Item = Index>,
    conversions: &HashMap<Index, Conversion>,
) -> Graph {
    let (program, all) = (facts.program, &facts.program.instructions.all);
    let has_run = |index: Index| facts.site(index).is_some();
    let called =
        program.calls().edges().filter(|(call, _)| has_run(*call)).map(|(_, callee)| callee);
    let mut search =
        Search { program, facts, conversions, called: called.collect(), graph: Graph::new() };
    search.spread(branches.collect(), MOST_UNPROFILED);
    let entries = all.keys().filter(|index| program.instructions.is_pointed_to(*index));
    let (profiled, mut others): (VecDeque<_>, VecDeque<_>) =
        entries.partition(|index| facts.is_profiled(*index));
    search.spread(profiled, 0);
    others.retain(|entry| search.may_have_run(*entry));
    search.spread(others, MOST_UNPROFILED);

    let mut graph = search.graph;
    // Steps that are cut below stay in it, which only costs visits.
    let sources = sources(&graph, Passage::all_ways);
    let may_call = |index, callee: Option<Index>, returns: &HashSet<Index>| {
        has_run(index) || callee.is_some_and(|callee| returns.contains(&callee))
    };
    let returns = closure(&graph, &sources, |index, passage, returns| match passage {
        Passage::Return | Passage::Computed => true,
        Passage::TailCall { callee } => may_call(index, callee, returns),
        Passage::Call { callee, .. } if !may_call(index, callee, returns) => false,
        _ => passage.successors().any(|next| returns.contains(&next)),
    });
    for (index, passage) in &mut graph {
        let is_call = matches!(passage, Passage::Call { .. } | Passage::TailCall { .. });
        if is_call && !may_call(*index, passage.callee(), &returns) {
            *passage = Passage::Stop;
        }
    }
    let useful = closure(&graph, &sources, |index, passage, useful| {
        has_run(index)
            || returns.contains(&index)
            || passage.successors().any(|next| useful.contains(&next))
    });
    graph.retain(|index, _| useful.contains(index));
    graph
}

/// For each instruction, those of the graph whose `ways` lead to it.
pub fn sources<Ways: Iterator<Item = Index>>(
    graph: &Graph,
    ways: impl Fn(Passage) -> Ways,
) -> HashMap<Index, Vec<Index>> {
    let mut sources = HashMap::<Index, Vec<Index>>::new();
    for (from, passage) in graph {
        ways(*passage).for_each(|to| sources.entry(to).or_default().push(*from));
    }
    sources
}

/// The least set that holds each instruction which `belongs`, given the set.
fn closure(
    graph: &Graph,
    sources: &HashMap<Index, Vec<Index>>,
    belongs: impl Fn(Index, Passage, &HashSet<Index>) -> bool,
) -> HashSet<Index> {
    let mut set = HashSet::new();
    revisit(graph.keys().copied(), |index, again| {
        if !set.contains(&index) && belongs(index, graph[&index], &set) {
            set.insert(index);
            sources.get(&index).into_iter().flatten().copied().for_each(again);
        }
    });
    set
}

struct Search<'a, 'file> {
    program: &'a Program<'file>,
    facts: &'a Facts<'a, 'file>,
    conversions: &'a HashMap<Index, Conversion>,
    /// What the profile saw called directly.
    called: HashSet<Index>,
    graph: Graph,
}

impl Search<'_, '_> {
    /// Breadth first, so that `unprofiled` is spent near the roots.
    fn spread(&mut self, mut pending: VecDeque<Index>, mut unprofiled: usize) {
        while let Some(index) = pending.pop_front() {
            let cost = usize::from(!self.facts.is_profiled(index));
            if self.graph.contains_key(&index) || cost > unprofiled {
                continue;
            }
            unprofiled -= cost;
            let passage = match self.conversions.get(&index) {
                Some(conversion) => Passage::Onward(conversion.join),
                None => {
                    let effects = self.facts.effects(index);
                    let is_function = |target| {
                        self.called.contains(&target) || self.program.stub_jump(target).is_some()
                    };
                    Passage::of(self.program, index, &effects, is_function).unwrap_or(Passage::Stop)
                }
            };
            self.graph.insert(index, passage);
            pending.extend(passage.all_ways());
        }
    }

    /// The profile lists only instructions that touch memory, and a function may jump to another before any.
    fn may_have_run(&self, entry: Index) -> bool {
        let mut pending = vec![entry];
        for _ in 0..LONGEST_THUNK {
            let Some(index) = pending.pop() else { break };
            if self.facts.is_profiled(index) {
                return true;
            }
            let effects = self.facts.effects(index);
            if !effects.loads && !effects.stores {
                let passage = Passage::of(self.program, index, &effects, |_| false);
                pending.extend(passage.into_iter().flat_map(Passage::successors));
            }
        }
        false
    }
}
