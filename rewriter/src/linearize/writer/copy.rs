//! The linearized copy of each instruction.

use std::collections::{HashMap, HashSet};

use iced_x86::Mnemonic;

use super::Labels;
use crate::assembler::{Label, Target};
use crate::code::registers::{Gpr, RegisterSet};
use crate::linearize::Plan;
use crate::linearize::order::Place;
use crate::linearize::passage::Passage;
use crate::statistics::OpenReason;
use crate::translate::{Fork, Hints, Request, StationCode, Translator};
use crate::translation::Pieces;
use crate::treatment::{Store, Treatment};

pub struct Writer<'a, 'file> {
    pub plan: &'a Plan<'a, 'file>,
    pub labels: &'a Labels,
    pub translator: &'a mut Translator,
    pub pieces: &'a mut Pieces,
    pub abandon: Label,
    /// By function, region and station.
    pub stations: &'a [Vec<Vec<StationCode>>],
    /// For the instructions of the plan's functions, which one.
    pub function_of: HashMap<usize, usize>,
    /// The live registers that the copy of each instruction puts aside for a while.
    pub parked: HashMap<usize, RegisterSet>,
}

impl<'a> Writer<'a, '_> {
    pub fn copy_all(&mut self) {
        let graph = &self.plan.graph;
        let is_reentered: HashSet<usize> = (graph.iter())
            .flat_map(|(from, it)| it.successors().chain(it.callee()).filter(move |to| to <= from))
            .collect();
        let mut instructions = graph.iter().peekable();
        while let Some((&index, &passage)) = instructions.next() {
            let following = instructions.peek().map(|(next, _)| self.arrival(**next));
            self.piece(index, |this| {
                this.station(index, Place::At(index)).inspect(|it| this.translator.arrive(it));
                this.translator.assembler.bind(this.labels.copies[&index]);
                let start = this.translator.assembler.checkpoint();
                this.translator.parked = RegisterSet::NONE;
                if is_reentered.contains(&index) || this.plan.is_pointed_to(index) {
                    this.translator.burn_fuel(this.plan.live.before(index));
                }
                let mut onward = this.copy(index, passage);
                if this.translator.assembler.failed {
                    this.translator.assembler.rewind(start);
                    onward = Some(this.abandon);
                }
                if let Some(onward) = onward.filter(|onward| Some(*onward) != following) {
                    this.translator.assembler.jump(Target::Label(onward));
                }
                this.parked.insert(index, this.translator.parked);
            });
        }
    }

    /// A signal waits for the run to end, so no piece starts at a boundary.
    pub fn piece(&mut self, index: usize, body: impl FnOnce(&mut Self)) {
        let start = self.translator.assembler.checkpoint();
        body(self);
        debug_assert!(!self.translator.assembler.failed, "at {:#x}", self.plan.address(index));
        self.pieces.add(&self.translator.assembler, start, self.plan.address(index), false);
    }

    /// The station at `place` in the function of instruction `index`.
    fn station(&self, index: usize, place: Place) -> Option<&'a StationCode> {
        let number = *self.function_of.get(&index)?;
        let function = &self.plan.functions[number];
        let (region, station) = function.station_at(function.order.position(place)?)?;
        Some(&self.stations[number][region][station])
    }

    fn arrival(&self, index: usize) -> Label {
        self.station(index, Place::At(index)).map_or(self.labels.copies[&index], |it| it.arrival)
    }

    fn step(&self, from: usize, to: usize) -> Label {
        let Some(copy) = self.labels.copies.get(&to) else { return self.abandon };
        let order = self.function_of.get(&from).map(|number| &self.plan.functions[*number].order);
        let place = order.and_then(|order| Some(order.places[order.step(from, to)?]));
        place.and_then(|place| self.station(from, place)).map_or(*copy, |station| station.arrival)
    }

    fn callee(&self, callee: Option<usize>) -> Option<Target> {
        callee
            .map(|callee| Target::Label(*self.labels.copies.get(&callee).unwrap_or(&self.abandon)))
    }

    /// Returns where control goes from its end.
    fn copy(&mut self, index: usize, passage: Passage) -> Option<Label> {
        let plan = self.plan;
        let (instruction, live) =
            (&plan.live.listing.instructions.all[index], plan.live.before(index));
        // Where paths wait in this call, they wait for its return, or no step leads here.
        let at_return = self.station(index, Place::Return);
        let awaited = Target::Label(at_return.map_or(self.abandon, |station| station.arrival));
        match passage {
            Passage::Onward(next) => {
                match plan.conversions.get(&index) {
                    Some(it) => self.translator.choose(&it.choice, plan.live.after(index)),
                    None if instruction.is_jmp_short_or_near() => {}
                    None => self.ordinary(index),
                }
                Some(self.step(index, next))
            }
            Passage::Branch { taken, onward } => Some(self.branch(index, taken, onward)),
            Passage::Call { callee, back } => {
                self.translator.log_store(instruction, live);
                self.translator.linear_call(instruction, self.callee(callee), live);
                let Some(back) = back else { return Some(self.abandon) };
                let outside = Target::Translation(plan.address(back));
                self.translator.leave_unless_running(
                    outside,
                    plan.live.listing.live_after(back) | plan.live.before(back),
                );
                Some(self.step(index, back))
            }
            Passage::TailCall { callee } => {
                let (callee, in_place) = (self.callee(callee), self.translator.assembler.label());
                self.translator.jump_if_awaited(Target::Label(in_place), live);
                self.translator.linear_jump(instruction, callee, live);
                self.translator.assembler.bind(in_place);
                let Some(station) = at_return else { return Some(self.abandon) };
                let live = [live, station.live].map(|live| live | station.frame.left_in_place);
                self.translator.call_in_place(instruction, callee, live);
                Some(station.arrival)
            }
            Passage::Computed => {
                self.translator.jump_if_awaited(Target::Label(self.abandon), live);
                self.translator.linear_jump(instruction, None, live);
                None
            }
            Passage::Return => {
                self.translator.jump_if_awaited(awaited, live);
                self.translator.end_call(live);
                self.translator.bare_return(live);
                None
            }
            Passage::Stop => Some(self.abandon),
        }
    }

    fn branch(&mut self, index: usize, taken: usize, onward: usize) -> Label {
        let (plan, live_after) = (self.plan, self.plan.live.after(index));
        let mut jump = plan.live.listing.instructions.all[index];
        if let Some(&function) = self.function_of.get(&index)
            && let Some(fork) = plan.functions[function].forks.get(&index)
        {
            self.translator.fork_run(&Fork {
                waits_if: fork.waits_if,
                station: &self.stations[function][fork.region][fork.station],
                differing: fork.differing,
                live_after,
                loop_test: fork.loop_test,
            });
            return self.step(index, fork.other_way);
        }
        let [taken, onward] = [taken, onward].map(|way| self.step(index, way));
        if !jump.is_jcc_short_or_near() {
            let opcode = plan.live.listing.bytes_of(&jump).split_last().map_or(&[][..], |it| it.1);
            self.translator.assembler.short_branch(opcode, Target::Label(taken));
        } else if plan.branches.contains_key(&index) && [taken, onward].contains(&self.abandon) {
            let is_onward_allowed = taken == self.abandon;
            if !is_onward_allowed {
                jump.negate_condition_code();
            }
            self.translator.forbid(jump.condition_code(), live_after);
            return if is_onward_allowed { onward } else { taken };
        } else {
            self.translator.assembler.jump_if(jump.condition_code(), Target::Label(taken));
        }
        onward
    }

    fn ordinary(&mut self, index: usize) {
        let Plan { live, treatments, .. } = self.plan;
        let instruction = &live.listing.instructions.all[index];
        let is_fixed = instruction.is_stack_instruction()
            && instruction.mnemonic() != Mnemonic::Leave
            || instruction.try_immediate(1).is_ok();
        let moves_stack =
            !is_fixed && live.effects(index).changes.overlaps(RegisterSet::gpr(Gpr::RSP));
        if moves_stack {
            self.translator.note_stack();
        }
        let usual = treatments.of(index);
        // A scanned store logs its whole table.
        let is_scanned = usual.scan.is_some() && !instruction.is_stack_instruction();
        if live.effects(index).stores && !is_scanned {
            self.translator.log_store(instruction, live.before(index));
        }
        // A run reports no drift, so what the profile did not see is taken to store secrets.
        let store =
            if treatments.site(instruction).is_some() { usual.store } else { Store::Secret };
        let outcome = self.translator.translate(&Request {
            instruction,
            bytes: live.listing.bytes_of(instruction),
            live_after: live.after(index),
            treatment: Treatment { store, expects_masks: true, reports_drift: false, ..usual },
            callee: None,
            drift_site: None,
            hints: Some(Hints::default()),
        });
        self.translator.assembler.failed |= outcome.open == Some(OpenReason::Untranslated);
        if moves_stack {
            self.translator.stay_on_stack(live.after(index));
        }
    }
}
