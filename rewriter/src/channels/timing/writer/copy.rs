//! The linearized copy of each instruction.

use std::collections::{HashMap, HashSet};

use cfx_emit::tags::Slot;
use cfx_emit::{Emitter, Site};
use cfx_x86::assembler::{Label, Target};
use cfx_x86::registers::{Gpr, RegisterSet};
use cranelift_entity::PrimaryMap;
use iced_x86::{InstructionInfoFactory, Mnemonic};

use super::Entrances;
use crate::baseline::{Code, Overrides, sequence_of};
use crate::channels::runs::fork::{self, Fork};
use crate::channels::runs::station::{self, StationCode};
use crate::channels::runs::{flow, log};
use crate::channels::timing::choice::choose;
use crate::channels::timing::plan::Plan;
use crate::channels::timing::plan::function::PlanId;
use crate::channels::timing::plan::order::Place;
use crate::channels::timing::plan::passage::Passage;
use crate::program::Index;

pub struct Writer<'a, 'file> {
    pub plan: &'a Plan<'a, 'file>,
    pub entrances: &'a Entrances,
    pub overrides: &'a dyn Overrides,
    pub abandon: Label,
    /// By function, region and station.
    pub stations: &'a PrimaryMap<PlanId, Vec<Vec<StationCode>>>,
    /// For the instructions of the plan's functions, which one.
    pub function_of: HashMap<Index, PlanId>,
}

impl<'a> Writer<'a, '_> {
    /// Returns the live registers that the copy of each instruction puts aside for a while.
    pub fn copy_all(&self, code: &mut Code) -> HashMap<Index, RegisterSet> {
        let (facts, graph, mut parked) = (self.plan.facts, &self.plan.graph, HashMap::new());
        let is_reentered: HashSet<Index> = (graph.iter())
            .flat_map(|(from, it)| it.all_ways().filter(move |to| to <= from))
            .collect();
        let mut instructions = graph.iter().peekable();
        while let Some((&index, &passage)) = instructions.next() {
            let following = instructions.peek().map(|(next, _)| self.arrival(**next));
            // A signal waits for the run to end, so no piece starts at a boundary.
            code.piece(facts.program.address(index), None, |e| {
                self.station(index, Place::At(index)).inspect(|it| station::arrive(e, it));
                e.assembler.bind(self.copy_of(index));
                (e.parked, e.sequence) = (RegisterSet::NONE, sequence_of(index));
                let mut onward = None;
                let is_copied = cfx_emit::instructions::attempt(e, |e| {
                    if is_reentered.contains(&index)
                        || facts.program.instructions.is_pointed_to(index)
                    {
                        flow::burn_fuel(e, facts.live_before(index));
                    }
                    onward = self.copy(e, index, passage);
                });
                let onward = if is_copied { onward } else { Some(self.abandon) };
                if let Some(onward) = onward.filter(|onward| Some(*onward) != following) {
                    e.assembler.jump(Target::Label(onward));
                }
                parked.insert(index, e.parked);
            });
        }
        parked
    }

    /// Or the way to abandon the run, if it has none.
    pub fn copy_of(&self, index: Index) -> Label {
        self.entrances.copy(index).unwrap_or(self.abandon)
    }

    /// The station at `place` in the function of instruction `index`.
    fn station(&self, index: Index, place: Place) -> Option<&'a StationCode> {
        let id = *self.function_of.get(&index)?;
        let function = &self.plan.functions[id];
        let (region, station) = function.station_at(function.order.position(place)?)?;
        Some(&self.stations[id][region][station])
    }

    fn arrival(&self, index: Index) -> Label {
        self.station(index, Place::At(index)).map_or(self.copy_of(index), |it| it.arrival)
    }

    fn step(&self, from: Index, to: Index) -> Label {
        let Some(copy) = self.entrances.copy(to) else { return self.abandon };
        let order = self.function_of.get(&from).map(|id| &self.plan.functions[*id].order);
        let place = order.and_then(|order| Some(order.places[order.step(from, to)?]));
        place.and_then(|place| self.station(from, place)).map_or(copy, |station| station.arrival)
    }

    fn callee(&self, callee: Option<Index>) -> Option<Target> {
        callee.map(|callee| Target::Label(self.copy_of(callee)))
    }

    /// Returns where control goes from its end.
    fn copy(&self, e: &mut Emitter, index: Index, passage: Passage) -> Option<Label> {
        let plan = self.plan;
        let (instruction, live) =
            (plan.facts.program.instruction(index), plan.facts.live_before(index));
        // Where paths wait in this call, they wait for its return, or no step leads here.
        let at_return = self.station(index, Place::Return);
        let awaited = Target::Label(at_return.map_or(self.abandon, |station| station.arrival));
        match passage {
            Passage::Onward(next) => {
                match plan.conversions.get(&index) {
                    Some(it) => choose(e, &it.choice, plan.facts.live_after(index)),
                    None if instruction.is_jmp_short_or_near() => {}
                    None => self.ordinary(e, index),
                }
                Some(self.step(index, next))
            }
            Passage::Branch { taken, onward } => Some(self.branch(e, index, taken, onward)),
            Passage::Call { callee, back } => {
                log::log_store(e, instruction, live);
                flow::linear_call(e, instruction, self.callee(callee), live);
                let Some(back) = back else { return Some(self.abandon) };
                let outside = Target::Translation(plan.facts.program.address(back));
                flow::leave_unless_running(
                    e,
                    outside,
                    plan.facts.live_after(back) | plan.facts.live_before(back),
                );
                Some(self.step(index, back))
            }
            Passage::TailCall { callee } => {
                let (callee, in_place) = (self.callee(callee), e.assembler.label());
                flow::jump_if_awaited(e, Target::Label(in_place), live);
                flow::linear_jump(e, instruction, callee, live);
                e.assembler.bind(in_place);
                let Some(station) = at_return else { return Some(self.abandon) };
                let live = [live, station.live].map(|live| live | station.frame.left_in_place);
                flow::call_in_place(e, instruction, callee, live);
                Some(station.arrival)
            }
            Passage::Computed => {
                flow::jump_if_awaited(e, Target::Label(self.abandon), live);
                flow::linear_jump(e, instruction, None, live);
                None
            }
            Passage::Return => {
                flow::jump_if_awaited(e, awaited, live);
                flow::end_call(e, live);
                flow::bare_return(e, live);
                None
            }
            Passage::Stop => Some(self.abandon),
        }
    }

    fn branch(&self, e: &mut Emitter, index: Index, taken: Index, onward: Index) -> Label {
        let (plan, live_after) = (self.plan, self.plan.facts.live_after(index));
        let mut jump = *plan.facts.program.instruction(index);
        if let Some(&function) = self.function_of.get(&index)
            && let Some(fork) = plan.functions[function].forks.get(&index)
        {
            fork::fork_run(
                e,
                &Fork {
                    waits_if: fork.waits_if,
                    station: &self.stations[function][fork.region][fork.station],
                    differing: fork.differing,
                    live_after,
                    loop_test: fork.loop_test,
                },
            );
            return self.step(index, fork.other_way);
        }
        let [taken, onward] = [taken, onward].map(|way| self.step(index, way));
        if !jump.is_jcc_short_or_near() {
            let opcode = plan.facts.program.bytes_of(&jump).split_last().map_or(&[][..], |it| it.1);
            e.assembler.short_branch(opcode, Target::Label(taken));
        } else if plan.branches.contains_key(&index) && [taken, onward].contains(&self.abandon) {
            let is_onward_allowed = taken == self.abandon;
            if !is_onward_allowed {
                jump.negate_condition_code();
            }
            fork::forbid(e, jump.condition_code(), live_after);
            return if is_onward_allowed { onward } else { taken };
        } else {
            e.assembler.jump_if(jump.condition_code(), Target::Label(taken));
        }
        onward
    }

    fn ordinary(&self, e: &mut Emitter, index: Index) {
        let facts = self.plan.facts;
        let (instruction, effects) = (facts.program.instruction(index), facts.effects(index));
        let is_fixed = instruction.is_stack_instruction()
            && instruction.mnemonic() != Mnemonic::Leave
            || instruction.try_immediate(1).is_ok();
        let moves_stack = !is_fixed && effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP));
        if moves_stack {
            flow::note_stack(e);
        }
        // A scanned store logs its whole table.
        let is_scanned =
            self.overrides.special(index).is_some() && !instruction.is_stack_instruction();
        if effects.stores && !is_scanned {
            log::log_store(e, instruction, facts.live_before(index));
        }
        let mut flow = facts.flow(index, instruction, &mut InstructionInfoFactory::new());
        // What a decoy clears may be in use on the real path.
        flow.cleared = flow.cleared - Slot::HIGH_HALVES;
        flow.announced = None;
        let original = (instruction, facts.program.bytes_of(instruction));
        if !self.overrides.translate(
            e,
            index,
            &Site::new(original, effects, &flow, facts.live_after(index)),
        ) {
            e.refuse();
        }
        if moves_stack {
            flow::stay_on_stack(e, facts.live_after(index));
        }
    }
}
