//! Emits the linearized copy after the baseline translation, and the ways into it.

mod copy;
mod stubs;

use std::collections::{BTreeMap, HashMap};

use super::Plan;
use super::conversion::Conversion;
use super::liveness::Liveness;
use crate::assembler::{Assembler, Label, Target};
use crate::code::registers::RegisterSet;
use crate::translate::Translator;

/// Places in the linearized copy, by position in the listing.
pub struct Labels {
    /// The copy of each instruction, after any station.
    copies: BTreeMap<usize, Label>,
    /// For a secret branch: where a run starts, and where the branch is taken without one.
    starts: HashMap<usize, [Label; 2]>,
}

/// The same for code of another assembler.
#[derive(Default)]
pub struct Entrances {
    copies: HashMap<usize, u64>,
    starts: HashMap<usize, u64>,
}

impl Labels {
    pub fn of(plan: &Plan<'_, '_>, assembler: &mut Assembler) -> Self {
        let forks = plan.functions.iter().flat_map(|function| function.forks.keys());
        Self {
            starts: forks.map(|fork| (*fork, [(); 2].map(|()| assembler.label()))).collect(),
            copies: plan.graph.keys().map(|index| (*index, assembler.label())).collect(),
        }
    }

    pub fn entrances(&self, assembler: &Assembler, base: u64) -> Entrances {
        let address = |label: Label| assembler.address_of_label(label, base);
        Entrances {
            copies: self.copies.iter().map(|(index, it)| (*index, address(*it))).collect(),
            starts: self.starts.iter().map(|(index, it)| (*index, address(it[0]))).collect(),
        }
    }
}

impl Plan<'_, '_> {
    /// Comes just before the baseline translation of instruction `index`.
    pub fn mark_baseline(&self, index: usize, labels: &Labels, assembler: &mut Assembler) {
        // The flags for drift are found from the first translation's address.
        let copy = labels.copies.get(&index).filter(|_| index > 0 && self.is_pointed_to(index));
        copy.inspect(|copy| assembler.mark_linear_copy(Target::Label(**copy)));
    }

    /// Comes just before the way into optimized code at instruction `index`.
    pub fn mark_optimized(&self, index: usize, entrances: &Entrances, assembler: &mut Assembler) {
        let copy = entrances.copies.get(&index).filter(|_| self.is_pointed_to(index));
        copy.inspect(|copy| assembler.mark_linear_copy(Target::Address(**copy)));
    }

    fn is_pointed_to(&self, index: usize) -> bool {
        self.live.listing.instructions.is_pointed_to(index)
    }

    /// For a branch that [`Self::replaces`].
    pub fn replace_in_baseline(&self, index: usize, labels: &Labels, translator: &mut Translator) {
        if let Some([start, deviation]) = labels.starts.get(&index) {
            if self.live.assumed != RegisterSet::NONE {
                translator.deviate_if_cautious(*deviation);
            }
            translator.assembler.jump(Target::Label(*start));
        } else if let Some(Conversion { choice, join }) = self.conversions.get(&index) {
            translator.choose(choice, self.live.listing.live_after(index));
            translator.assembler.jump(Target::Translation(self.address(*join)));
        }
    }

    /// The same in optimized code. Returns the instruction that has to follow, if any.
    pub fn replace_in_optimized(
        &self,
        index: usize,
        entrances: &Entrances,
        translator: &mut Translator,
    ) -> Option<usize> {
        if let Some(start) = entrances.starts.get(&index) {
            translator.assembler.jump(Target::Address(*start));
        }
        let (live, usual) =
            (Liveness { assumed: RegisterSet::ALL, ..self.live }, self.conversions.get(&index)?);
        let leaner = Conversion::find(live, index);
        let Conversion { choice, join } = leaner.as_ref().unwrap_or(usual);
        translator.choose(choice, live.after(index));
        Some(*join)
    }

    fn address(&self, index: usize) -> u64 {
        self.live.listing.instructions.all[index].ip()
    }
}
