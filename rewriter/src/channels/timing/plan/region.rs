//! Finds where the paths of a function wait for each other.
//!
//! At a secret branch, the path that is to go on later in the [order](super::order) waits at a *station*.
//! So does a path that would pass a station where another waits. Stations whose waits overlap make up a
//! region, which has one frame in each call of its function.

use std::collections::BTreeMap;

use cfx_abi::linear::{MOST_STATIONS, RED_ZONE};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::clobbers::Clobbers;
use super::order::{Order, Place};
use super::passage::Passage;
use crate::program::{FunctionId, Index};
use cfx_x86::registers::{Gpr, RegisterSet};

/// What a change of the stack pointer by an unknown amount is taken to lower it by.
const UNKNOWN_GROWTH: u64 = 64 << 10;

pub struct Station {
    pub place: Place,
    pub position: usize,
    /// A path may wait here while any position from this one on runs.
    pub since: usize,
    pub live: RegisterSet,
    /// The live registers in which paths may differ here.
    pub saved: RegisterSet,
}

pub struct Region {
    /// In the order's order.
    pub stations: Vec<Station>,
    /// What each position may clobber, from the first station's `since` to the last station.
    clobbers: Vec<RegisterSet>,
    start: usize,
    /// The registers that may be secret when it ends.
    pub results: RegisterSet,
    /// The red zone, if the function may use it.
    pub red_zone: u64,
    /// How far its code may lower the stack pointer.
    pub growth: u64,
}

impl Region {
    /// `forks` are the positions of the secret branches. A region with too many stations is left out.
    pub fn all_of(order: &Order, forks: &[usize], clobbers: &Clobbers<'_, '_>) -> Vec<Self> {
        let graph = clobbers.graph;
        let mut waits = BTreeMap::<usize, usize>::new();
        let add = |waits: &mut BTreeMap<usize, usize>, from: usize, to: usize| {
            let since = order.earliest_after(from, to);
            waits.entry(to).and_modify(|known| *known = since.min(*known)).or_insert(since);
        };
        for fork in forks {
            order.steps(graph, *fork).into_iter().max().inspect(|to| add(&mut waits, *fork, *to));
        }
        // Only earlier stations add to a station, so each is complete when it is taken.
        let mut groups: Vec<(usize, Vec<(usize, usize)>)> = Vec::new();
        while let Some((position, since)) = waits.pop_first() {
            for from in since..position {
                let passing = order.steps(graph, from).into_iter().filter(|to| *to > position);
                passing.for_each(|to| add(&mut waits, from, to));
            }
            let mut group = (since, vec![(position, since)]);
            while let Some((start, mut earlier)) =
                groups.pop_if(|(_, earlier)| earlier.last().is_some_and(|last| last.0 > group.0))
            {
                earlier.append(&mut group.1);
                group = (start.min(group.0), earlier);
            }
            groups.push(group);
        }
        let red_zone = red_zone(order, clobbers);
        let fitting = groups.into_iter().filter(|(_, waits)| waits.len() <= MOST_STATIONS);
        fitting.map(|(start, waits)| Self::new(order, start, &waits, red_zone, clobbers)).collect()
    }

    fn new(
        order: &Order,
        start: usize,
        waits: &[(usize, usize)],
        red_zone: u64,
        clobbers: &Clobbers<'_, '_>,
    ) -> Self {
        let facts = clobbers.facts;
        let end = waits.last().map_or(start, |last| last.0);
        let all = &facts.program.instructions.all;
        let mut region = Self {
            stations: Vec::new(),
            clobbers: order.places[start..=end]
                .iter()
                .zip(start..)
                .map(|(place, position)| match place {
                    Place::At(index) if position < end => clobbers.of(*index),
                    _ => RegisterSet::NONE,
                })
                .collect(),
            results: order
                .instructions(start..end)
                .fold(RegisterSet::FLAGS, |set, index| set | clobbers.results_of(index)),
            start,
            red_zone,
            growth: {
                let changes_stack = |index: &Index| {
                    facts.effects(*index).changes.overlaps(RegisterSet::gpr(Gpr::RSP))
                };
                let changers = order.instructions(start..end).filter(changes_stack);
                changers.map(|index| growth(&all[index])).sum::<u64>().min(16 * UNKNOWN_GROWTH)
            },
        };
        for &(position, since) in waits {
            let place = order.places[position];
            let live = match place {
                Place::At(index) | Place::Again(index) => facts.live_before(index),
                Place::Return => clobbers.live_at_return(order.all_instructions()),
            };
            let saved = live & (region.clobbered(since, position - 1) | RegisterSet::FLAGS);
            // A path that goes on from here brings registers of its own, and the station borrows dead ones.
            region.clobbers[position - start] |= saved | (RegisterSet::ALL - live);
            region.stations.push(Station { place, position, since, live, saved });
        }
        region
    }

    /// By the positions from `first` to `last`.
    pub fn clobbered(&self, first: usize, last: usize) -> RegisterSet {
        let stretch = &self.clobbers[first - self.start..=last - self.start];
        stretch.iter().fold(RegisterSet::NONE, |all, set| all | *set)
    }

    pub fn all_clobbered(&self) -> RegisterSet {
        self.clobbered(self.start, self.positions().end)
    }

    /// Those that may run while a path waits.
    pub fn positions(&self) -> std::ops::Range<usize> {
        self.start..self.start + self.clobbers.len() - 1
    }

    /// The registers that waiting paths leave in place.
    pub fn left_in_place(&self) -> RegisterSet {
        self.stations.iter().fold(RegisterSet::NONE, |set, it| set | (it.live - it.saved))
    }
}

/// Compilers use the red zone only in functions that call nothing.
fn red_zone(order: &Order, clobbers: &Clobbers<'_, '_>) -> u64 {
    let (program, mut calls) = (clobbers.facts.program, BTreeMap::<FunctionId, bool>::new());
    for index in order.all_instructions() {
        let instruction = program.instruction(index);
        if is_below_stack(instruction) {
            return RED_ZONE;
        }
        *calls.entry(program.function_of(index)).or_default() |=
            matches!(clobbers.graph[&index], Passage::Call { .. });
    }
    if calls.into_values().all(|calls| calls) { 0 } else { RED_ZONE }
}

fn is_below_stack(instruction: &Instruction) -> bool {
    instruction.memory_base() == Register::RSP && (instruction.memory_displacement32() as i32) < 0
}

/// For an instruction that changes the stack pointer.
fn growth(instruction: &Instruction) -> u64 {
    let has_constant = !matches!(instruction.op1_kind(), OpKind::Register | OpKind::Memory);
    let constant = || instruction.immediate(1) as i64;
    let lowered = match instruction.mnemonic() {
        Mnemonic::Call | Mnemonic::Ret | Mnemonic::Pop | Mnemonic::Leave => 0,
        Mnemonic::Push => 8,
        Mnemonic::Sub if has_constant => constant(),
        Mnemonic::Add | Mnemonic::And if has_constant => -constant(),
        _ => UNKNOWN_GROWTH as i64,
    };
    lowered.max(0) as u64
}
