//! The code of stations and of the starts of runs.

use std::collections::HashMap;

use cfx_emit::tags::Slots;
use cfx_x86::assembler::{Assembler, Target};
use cfx_x86::registers::RegisterSet;

use super::copy::Writer;
use super::{Entrances, label};
use crate::baseline::{Code, Overrides, drift_site};
use crate::channels::runs::run::{RunStart, start_run};
use crate::channels::runs::station::{self, FrameShape, StationCode};
use crate::channels::runs::{flow, start_linear_copy};
use crate::channels::timing::plan::Plan;
use crate::channels::timing::plan::function::Function;
use crate::channels::timing::plan::order::Place;
use crate::channels::timing::plan::passage::Passage;
use crate::channels::timing::plan::region::Region;
use crate::program::Index;

impl Plan<'_, '_> {
    /// `base` is the address of the baseline translation.
    pub fn write(
        &self,
        entrances: &Entrances,
        code: &mut Code,
        overrides: &dyn Overrides,
        base: u64,
    ) {
        let Some(first) = self.graph.keys().next() else { return };
        let abandon = code.piece(self.facts.program.address(*first), None, start_linear_copy);
        let assembler = &mut code.emitter.assembler;
        let stations =
            self.functions.values().map(|it| stations_of(it, entrances, assembler)).collect();
        let function_of = (self.functions.iter())
            .flat_map(|(id, it)| it.order.all_instructions().map(move |index| (index, id)))
            .collect();
        let writer =
            Writer { plan: self, entrances, overrides, abandon, stations: &stations, function_of };
        let parked = writer.copy_all(code);
        for (function, stations) in self.functions.values().zip(stations.values()) {
            self.write_stations(code, function, stations);
            self.write_starts(code, function, entrances, &parked, base);
        }
    }

    fn write_stations(&self, code: &mut Code, function: &Function, codes: &[Vec<StationCode>]) {
        let leaves =
            |index: &Index| matches!(self.graph[index], Passage::Return | Passage::TailCall { .. });
        let exit = function.order.all_instructions().find(leaves);
        for (region, codes) in function.regions.iter().zip(codes) {
            for (position, (station, here)) in region.stations.iter().zip(codes).enumerate() {
                let index = match station.place {
                    Place::At(index) | Place::Again(index) => Some(index),
                    Place::Return => exit,
                };
                let Some(address) = index.map(|index| self.facts.program.address(index)) else {
                    continue;
                };
                code.piece(address, None, |e| {
                    let mut outside = Target::Translation(address);
                    if !matches!(station.place, Place::At(_)) {
                        station::arrive(e, here);
                    }
                    if station.place == Place::Return {
                        e.assembler.bind(here.onward);
                        flow::end_call(e, here.live);
                        outside = Target::Label(e.assembler.here());
                        flow::bare_return(e, here.live);
                    } else if matches!(station.place, Place::Again(_)) {
                        e.assembler.jump(Target::Label(here.onward));
                    }
                    station::merge_paths(e, here, outside);
                    if position > 0 {
                        station::suspend(e, here, &codes[..position]);
                    }
                    if position + 1 < codes.len() {
                        station::resume(e, here);
                    }
                });
            }
        }
    }

    fn write_starts(
        &self,
        code: &mut Code,
        function: &Function,
        entrances: &Entrances,
        parked: &HashMap<Index, RegisterSet>,
        base: u64,
    ) {
        let program = self.facts.program;
        let parked_anywhere = parked.values().fold(RegisterSet::NONE, |all, set| all | *set);
        for (&index, fork) in &function.forks {
            let region = &function.regions[fork.region];
            let parked_by = |index: Index| match self.graph[&index].callee() {
                Some(_) => parked_anywhere,
                None => parked[&index],
            };
            let changed = (function.order.instructions(region.positions()))
                .fold(region.all_clobbered(), |set, index| set | parked_by(index));
            let live_after = self.facts.live_after(index);
            let run = RunStart {
                site: drift_site(index, base),
                live_after,
                saved: live_after & changed,
                loop_bound: fork.loop_test.map(|test| test.bound),
                fork: label(entrances.copies[&index]),
                waits_if: fork.waits_if,
                waiting_way: program.address(fork.waiting_way),
                other_way: program.address(fork.other_way),
            };
            code.piece(program.address(index), None, |e| {
                e.assembler.bind(label(entrances.starts[&index]));
                start_run(e, &run);
            });
        }
    }
}

fn stations_of(
    function: &Function,
    entrances: &Entrances,
    assembler: &mut Assembler,
) -> Vec<Vec<StationCode>> {
    let of_region = |(number, region): (usize, &Region)| {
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
                results: Slots::from(station.live & region.results),
                loop_tests: tests.map(|(_, test)| test.number).collect(),
                arrival: assembler.label(),
                merge: assembler.label(),
                suspension: assembler.label(),
                resumption: assembler.label(),
                onward: match station.place {
                    Place::At(index) | Place::Again(index) => label(entrances.copies[&index]),
                    Place::Return => assembler.label(),
                },
            }
        });
        stations.collect()
    };
    function.regions.iter().enumerate().map(of_region).collect()
}
