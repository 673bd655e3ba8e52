//! Emits the linearized copy after the baseline translation, and the ways into it.

mod copy;
mod stubs;

use std::collections::BTreeMap;

use cfx_abi::marker::HAS_LINEAR_COPY;
use cfx_emit::Emitter;
use cfx_emit::tags::Secrecy;
use cfx_x86::assembler::{Assembler, Label, Target};

use super::choice::choose;
use super::plan::Plan;
use crate::baseline::Replacement;
use crate::program::Index;

/// Places in the linearized copy, by instruction.
#[derive(Default)]
pub struct Entrances {
    /// The copy of each instruction, after any station.
    copies: BTreeMap<Index, Target>,
    /// For a secret branch, where a run starts.
    starts: BTreeMap<Index, Target>,
}

impl Entrances {
    pub fn of(plan: &Plan<'_, '_>, assembler: &mut Assembler) -> Self {
        let forks = plan.functions.values().flat_map(|function| function.forks.keys());
        let mut label = |index: &Index| (*index, Target::Label(assembler.label()));
        Self {
            starts: forks.map(&mut label).collect(),
            copies: plan.graph.keys().map(label).collect(),
        }
    }

    /// The same for the code of another assembler.
    pub fn placed(&self, assembler: &Assembler, base: u64) -> Self {
        let placed = |places: &BTreeMap<Index, Target>| {
            let address = |place| Target::Address(assembler.address_of_label(label(place), base));
            places.iter().map(|(index, place)| (*index, address(*place))).collect()
        };
        Self { copies: placed(&self.copies), starts: placed(&self.starts) }
    }

    /// Tells a run that calls through a pointer where the copy of the code that follows is.
    pub fn mark(&self, assembler: &mut Assembler, index: Index) {
        self.copies.get(&index).inspect(|copy| assembler.relative(&HAS_LINEAR_COPY, **copy));
    }

    fn copy(&self, index: Index) -> Option<Label> {
        self.copies.get(&index).copied().map(label)
    }
}

fn label(place: Target) -> Label {
    let Target::Label(label) = place else { unreachable!("the copy has been written already") };
    label
}

impl Plan<'_, '_> {
    /// What becomes of the branch at `index` outside the linearized copy.
    pub fn replacement(&self, index: Index) -> Option<Replacement> {
        match self.conversions.get(&index) {
            Some(it) => {
                Some(Replacement::Choice { join: it.join, secret: it.choice.changes().into() })
            }
            None => self.starts_run(index).then_some(Replacement::Run),
        }
    }

    pub fn replace(&self, e: &mut Emitter, index: Index, entrances: &Entrances) {
        if let Some(conversion) = self.conversions.get(&index) {
            choose(e, &conversion.choice, self.facts.live_after(index));
            e.known.set(conversion.choice.changes().into(), Secrecy::Secret);
        } else {
            e.assembler.jump(entrances.starts[&index]);
        }
    }
}
