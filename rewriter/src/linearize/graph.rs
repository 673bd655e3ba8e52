//! Chooses the instructions that get a linearized copy.
//!
//! They are what secret branches lead to, and the profiled functions that a pointer leads to, since a run
//! in another module may call those. Paths that can only end in a run's abandonment, and that the profile
//! never saw, are left out.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use iced_x86::{Code, InstructionInfoFactory, Mnemonic};

use super::conversion::Conversion;
use super::passage::Passage;
use crate::code::effects::Effects;
use crate::code::{Listing, direct_target};
use crate::treatment::Treatments;

/// How many instructions of functions that never ran may be copied for decoys to call.
const MOST_UNPROFILED: usize = 30_000;

const LONGEST_THUNK: usize = 64;

/// By position in the listing. A successor that is missing abandons the run.
pub type Graph = BTreeMap<usize, Passage>;

pub fn of<'file>(
    listing: &Listing<'file>,
    treatments: &Treatments<'_, 'file>,
    branches: impl Iterator<Item = usize>,
    conversions: &HashMap<usize, Conversion>,
) -> Graph {
    let all = &listing.instructions.all;
    let has_run = |index: usize| treatments.site(&all[index]).is_some();
    let calls = (0..all.len()).filter(|index| all[*index].is_call_near() && has_run(*index));
    let called = calls.filter_map(|call| listing.instructions.at(direct_target(&all[call])?));
    let mut search =
        Search { listing, treatments, conversions, called: called.collect(), graph: Graph::new() };
    search.spread(branches.collect(), MOST_UNPROFILED);
    let entries = (0..all.len()).filter(|index| listing.instructions.is_pointed_to(*index));
    let (profiled, mut others): (VecDeque<_>, VecDeque<_>) =
        entries.partition(|index| treatments.is_profiled(all[*index].ip()));
    search.spread(profiled, 0);
    others.retain(|entry| search.may_have_run(*entry));
    search.spread(others, MOST_UNPROFILED);

    let mut graph = search.graph;
    let may_call = |index, callee: Option<usize>, returns: &HashSet<usize>| {
        has_run(index) || callee.is_some_and(|callee| returns.contains(&callee))
    };
    let returns = closure(&graph, |index, passage, returns| match passage {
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
    let useful = closure(&graph, |index, passage, useful| {
        has_run(index)
            || returns.contains(&index)
            || passage.successors().any(|next| useful.contains(&next))
    });
    graph.retain(|index, _| useful.contains(index));
    graph
}

/// The least set that holds each instruction which `belongs`, given the set.
fn closure(
    graph: &Graph,
    belongs: impl Fn(usize, Passage, &HashSet<usize>) -> bool,
) -> HashSet<usize> {
    let mut dependents = HashMap::<usize, Vec<usize>>::new();
    for (index, passage) in graph {
        for needed in passage.successors().chain(passage.callee()) {
            dependents.entry(needed).or_default().push(*index);
        }
    }
    let (mut set, mut pending) = (HashSet::new(), Vec::from_iter(graph.keys().copied()));
    while let Some(index) = pending.pop() {
        if !set.contains(&index) && belongs(index, graph[&index], &set) {
            set.insert(index);
            pending.extend(dependents.get(&index).into_iter().flatten());
        }
    }
    set
}

struct Search<'a, 'file> {
    listing: &'a Listing<'file>,
    treatments: &'a Treatments<'a, 'file>,
    conversions: &'a HashMap<usize, Conversion>,
    /// What the profile saw called directly.
    called: HashSet<usize>,
    graph: Graph,
}

impl Search<'_, '_> {
    /// Breadth first, so that `unprofiled` is spent near the roots.
    fn spread(&mut self, mut pending: VecDeque<usize>, mut unprofiled: usize) {
        let mut info = InstructionInfoFactory::new();
        while let Some(index) = pending.pop_front() {
            let instruction = &self.listing.instructions.all[index];
            let cost = usize::from(!self.treatments.is_profiled(instruction.ip()));
            if self.graph.contains_key(&index) || cost > unprofiled {
                continue;
            }
            unprofiled -= cost;
            let passage = match self.conversions.get(&index) {
                Some(conversion) => Passage::Onward(conversion.join),
                None => {
                    let effects = Effects::of(instruction, &mut info);
                    let is_function =
                        |target| self.called.contains(&target) || self.is_stub(target);
                    Passage::of(self.listing, index, &effects, is_function).unwrap_or(Passage::Stop)
                }
            };
            self.graph.insert(index, passage);
            pending.extend(passage.successors().chain(passage.callee()));
        }
    }

    /// The profile lists only instructions that touch memory, and a function may jump to another before any.
    fn may_have_run(&self, entry: usize) -> bool {
        let (mut pending, mut info) = (vec![entry], InstructionInfoFactory::new());
        for _ in 0..LONGEST_THUNK {
            let Some(index) = pending.pop() else { break };
            let instruction = &self.listing.instructions.all[index];
            if self.treatments.is_profiled(instruction.ip()) {
                return true;
            }
            let effects = Effects::of(instruction, &mut info);
            if !effects.loads && !effects.stores {
                let passage = Passage::of(self.listing, index, &effects, |_| false);
                pending.extend(passage.into_iter().flat_map(Passage::successors));
            }
        }
        false
    }

    fn is_stub(&self, index: usize) -> bool {
        let all = &self.listing.instructions.all;
        let jump = index + usize::from(all[index].mnemonic() == Mnemonic::Endbr64);
        all.get(jump).is_some_and(|it| it.code() == Code::Jmp_rm64)
            && self.listing.marks(jump).is_bound
    }
}
