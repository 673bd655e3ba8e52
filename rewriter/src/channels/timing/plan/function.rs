//! The plan for one function that has secret branches.

use std::collections::{BTreeMap, HashMap};

use cfx_abi::linear::MOST_STATIONS;
use cfx_formats::dependence::SecretBranch;
use cfx_formats::profile::ModuleProfile;
use cranelift_entity::{PrimaryMap, entity_impl};
use iced_x86::ConditionCode;
use petgraph::unionfind::UnionFind;

use super::bounds;
use super::clobbers::Clobbers;
use super::order::{Order, Place};
use super::passage::Passage;
use super::region::Region;
use crate::channels::runs::fork::LoopTest;
use crate::program::Index;
use cfx_x86::registers::RegisterSet;

/// Planning takes time for each instruction of a function and each of its secret branches.
const MOST_WORK: usize = 1 << 22;

/// Names a [`Function`] among those of a module's plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PlanId(u32);
entity_impl!(PlanId);

/// All the code that jumps connect, which may be more than a compiler's function.
pub struct Function {
    pub order: Order,
    pub regions: Vec<Region>,
    pub forks: BTreeMap<Index, Fork>,
}

/// A secret branch at which a path splits.
pub struct Fork {
    /// Positions in [`Function::regions`], and among that one's stations.
    pub region: usize,
    pub station: usize,
    pub waits_if: ConditionCode,
    pub waiting_way: Index,
    pub other_way: Index,
    /// The registers in which the paths that wait at its station may differ, up to it.
    pub differing: RegisterSet,
    pub loop_test: Option<LoopTest>,
}

impl Function {
    pub fn all_of(
        branches: &BTreeMap<Index, SecretBranch>,
        profile: &ModuleProfile,
        clobbers: &Clobbers<'_, '_>,
    ) -> PrimaryMap<PlanId, Self> {
        let (graph, all) = (clobbers.graph, &clobbers.facts.program.instructions.all);
        let can_fork = |index: &Index| {
            all[*index].is_jcc_short_or_near()
                && graph.get(index).is_some_and(|passage| {
                    matches!(passage, Passage::Branch { .. })
                        && passage.successors().all(|next| graph.contains_key(&next))
                })
        };
        let mut connected = UnionFind::<u32>::new(all.len());
        for (index, passage) in graph {
            for next in passage.successors().filter(|next| graph.contains_key(next)) {
                connected.union(index.as_u32(), next.as_u32());
            }
        }
        let mut forks = BTreeMap::<u32, Vec<Index>>::new();
        for index in branches.keys().copied().filter(can_fork) {
            forks.entry(connected.find_mut(index.as_u32())).or_default().push(index);
        }
        let mut members = HashMap::<u32, Vec<Index>>::new();
        for index in graph.keys() {
            members.entry(connected.find_mut(index.as_u32())).or_default().push(*index);
        }
        let plan = |(function, forks): (u32, Vec<Index>)| {
            let members =
                Some(&members[&function]).filter(|it| it.len() * forks.len() <= MOST_WORK)?;
            let order = Order::of(graph, members)?;
            let positions: Vec<usize> =
                forks.iter().filter_map(|fork| order.position(Place::At(*fork))).collect();
            let regions = Region::all_of(&order, &positions, clobbers);
            let mut function = Self { order, regions, forks: BTreeMap::new() };
            for index in forks {
                let fork = function.fork(index, branches, profile, clobbers);
                function.forks.extend(fork.map(|fork| (index, fork)));
            }
            Some(function)
        };
        forks.into_iter().filter_map(plan).collect()
    }

    fn fork(
        &self,
        index: Index,
        branches: &BTreeMap<Index, SecretBranch>,
        profile: &ModuleProfile,
        clobbers: &Clobbers<'_, '_>,
    ) -> Option<Fork> {
        let Passage::Branch { taken, onward } = clobbers.graph[&index] else { return None };
        let (order, mut jump) = (&self.order, *clobbers.facts.program.instruction(index));
        let waits_when_taken = order.step(index, taken)? > order.step(index, onward)?;
        let (waiting_way, other_way) =
            if waits_when_taken { (taken, onward) } else { (onward, taken) };
        if !waits_when_taken {
            jump.negate_condition_code();
        }
        let (from, to) = (order.position(Place::At(index))?, order.step(index, waiting_way)?);
        let (region, station) = self.station_at(to)?;

        let number = self.loop_tests_of(region).count();
        let loop_test = order.loops_left(from, to).next().map(|body| {
            let instructions: Vec<Index> = order.instructions(*body.start()..*body.end()).collect();
            let is_public_end = |exit: &Index| {
                let mut steps =
                    clobbers.graph[exit].successors().filter_map(|it| order.step(*exit, it));
                !branches.contains_key(exit)
                    && steps.any(|to| to > *body.end())
                    && bounds::tests_counter(clobbers.facts, *exit, &instructions)
            };
            let SecretBranch { longest_taken, longest_not_taken, .. } = branches[&index];
            let profiled = if waits_when_taken { longest_not_taken } else { longest_taken };
            let has_drifted = profile.drift.contains(&jump.ip());
            let bound = bounds::of(profiled, instructions.iter().any(is_public_end), has_drifted);
            LoopTest { number, bound }
        });
        let since = self.regions[region].stations[station].since;
        (number < MOST_STATIONS).then(|| Fork {
            region,
            station,
            waits_if: jump.condition_code(),
            waiting_way,
            other_way,
            differing: self.regions[region].clobbered(since, order.latest_before(from, to))
                | RegisterSet::FLAGS,
            loop_test,
        })
    }

    /// As [`Fork::region`] and [`Fork::station`].
    pub fn station_at(&self, position: usize) -> Option<(usize, usize)> {
        self.regions.iter().enumerate().find_map(|(number, region)| {
            let found = region.stations.binary_search_by_key(&position, |it| it.position);
            Some((number, found.ok()?))
        })
    }

    pub fn loop_tests_of(&self, region: usize) -> impl Iterator<Item = (&Fork, LoopTest)> {
        let forks = self.forks.values().filter(move |fork| fork.region == region);
        forks.filter_map(|fork| Some((fork, fork.loop_test?)))
    }
}
