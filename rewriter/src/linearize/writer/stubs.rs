//! The code of stations and of the starts of runs.

use std::collections::HashMap;

use super::Labels;
use super::copy::Writer;
use crate::assembler::{Assembler, Target};
use crate::code::registers::RegisterSet;
use crate::linearize::Plan;
use crate::linearize::function::Function;
use crate::linearize::order::Place;
use crate::linearize::passage::Passage;
use crate::translate::{DriftSite, FrameShape, RunStart, StationCode, Translator};
use crate::translation::Pieces;

impl Plan<'_, '_> {
    /// `base` is the address of the baseline translation.
    pub fn write(
        &self,
        labels: &Labels,
        translator: &mut Translator,
        pieces: &mut Pieces,
        base: u64,
    ) {
        let Some(first) = self.graph.keys().next() else { return };
        let start = translator.assembler.checkpoint();
        let abandon = translator.start_linear_copy();
        pieces.add(&translator.assembler, start, self.address(*first), false);

        let assembler = &mut translator.assembler;
        let stations: Vec<_> =
            self.functions.iter().map(|it| stations_of(it, labels, assembler)).collect();
        let function_of = (self.functions.iter().zip(0..))
            .flat_map(|(it, number)| it.order.all_instructions().map(move |index| (index, number)))
            .collect();
        let (stations, parked) = (&stations, HashMap::new());
        let mut writer = Writer {
            plan: self,
            labels,
            translator,
            pieces,
            abandon,
            stations,
            function_of,
            parked,
        };
        writer.copy_all();
        let parked_anywhere = writer.parked.values().fold(RegisterSet::NONE, |all, set| all | *set);
        for (function, stations) in self.functions.iter().zip(stations) {
            writer.stations(function, stations);
            writer.starts(function, parked_anywhere, base);
        }
    }
}

fn stations_of(
    function: &Function,
    labels: &Labels,
    assembler: &mut Assembler,
) -> Vec<Vec<StationCode>> {
    let of_region = |(number, region): (usize, &crate::linearize::region::Region)| {
        let frame = FrameShape {
            stations: region.stations.len(),
            loop_tests: function.loop_tests_of(number).count(),
            red_zone: region.red_zone,
            growth: region.growth,
            left_in_place: region.left_in_place(),
        };
        let stations = region.stations.iter().enumerate().map(|(position, station)| {
            let tests = function.loop_tests_of(number).filter(|(fork, _)| fork.station == position);
            StationCode {
                frame,
                number: position as u32 + 1,
                live: station.live,
                saved: station.saved,
                loop_tests: tests.map(|(_, test)| test.number).collect(),
                arrival: assembler.label(),
                merge: assembler.label(),
                suspension: assembler.label(),
                resumption: assembler.label(),
                onward: match station.place {
                    Place::At(index) | Place::Again(index) => labels.copies[&index],
                    Place::Return => assembler.label(),
                },
            }
        });
        stations.collect()
    };
    function.regions.iter().enumerate().map(of_region).collect()
}

impl Writer<'_, '_> {
    fn stations(&mut self, function: &Function, codes: &[Vec<StationCode>]) {
        let plan = self.plan;
        let leaves =
            |index: &usize| matches!(plan.graph[index], Passage::Return | Passage::TailCall { .. });
        let exit = function.order.all_instructions().find(leaves);
        for (region, codes) in function.regions.iter().zip(codes) {
            for (position, (station, code)) in region.stations.iter().zip(codes).enumerate() {
                let (index, place) = match station.place {
                    Place::At(index) | Place::Again(index) => (Some(index), station.place),
                    Place::Return => (exit, Place::Return),
                };
                let Some(index) = index else { continue };
                self.piece(index, |Writer { translator, .. }| {
                    let mut outside = Target::Translation(plan.address(index));
                    if !matches!(place, Place::At(_)) {
                        translator.arrive(code);
                    }
                    if place == Place::Return {
                        translator.assembler.bind(code.onward);
                        translator.end_call(code.live);
                        outside = Target::Label(translator.assembler.here());
                        translator.bare_return(code.live);
                    } else if matches!(place, Place::Again(_)) {
                        translator.assembler.jump(Target::Label(code.onward));
                    }
                    translator.merge_paths(code, outside);
                    if position > 0 {
                        translator.suspend(code, &codes[..position]);
                    }
                    if position + 1 < codes.len() {
                        translator.resume(code);
                    }
                });
            }
        }
    }

    fn starts(&mut self, function: &Function, parked_anywhere: RegisterSet, base: u64) {
        let plan = self.plan;
        for (&index, fork) in &function.forks {
            let region = &function.regions[fork.region];
            let parked_by = |index: usize| match plan.graph[&index].callee() {
                Some(_) => parked_anywhere,
                None => self.parked[&index],
            };
            let changed = (function.order.instructions(region.positions()))
                .fold(region.all_clobbered(), |set, index| set | parked_by(index));
            let live_after = plan.live.after(index).with_untracked_halves();
            let [start, deviation] = self.labels.starts[&index];
            let run = RunStart {
                site: DriftSite::of(index, base),
                live_after,
                saved: live_after & changed,
                loop_bound: fork.loop_test.map(|test| test.bound),
                fork: self.labels.copies[&index],
                waits_if: fork.waits_if,
                waiting_way: plan.address(fork.waiting_way),
                other_way: plan.address(fork.other_way),
                deviation,
            };
            self.piece(index, |this| {
                this.translator.assembler.bind(start);
                this.translator.start_run(&run);
            });
        }
    }
}
