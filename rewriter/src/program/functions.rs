//! Divides a module's code into functions.

use std::ops::Range;

use cranelift_entity::{EntityRef, entity_impl};
use iced_x86::{Code, Instruction};

use crate::read::discover::Instructions;
use crate::read::unwind::UnwindEntries;

/// The least that compilers give a function when they pad with breakpoints.
const ALIGNMENT: u64 = 16;

/// A function, or a gap between two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(u32);
entity_impl!(FunctionId, "function");

pub struct Functions {
    starts: Vec<u64>,
    /// Sorted addresses at which a function starts or ends.
    bounds: Vec<u64>,
}

impl Functions {
    /// Whatever is called starts a function too, and where no unwind entry says more, what follows padding.
    pub fn of(known: &[u64], unwind: &UnwindEntries<'_>, instructions: &Instructions) -> Self {
        let calls = instructions.all.values().filter(|instruction| instruction.is_call_near());
        let pairs = instructions.swept.iter().zip(instructions.swept.iter().skip(1));
        let pairs = pairs.map(|pair| [pair.0, pair.1].map(|it| &instructions.all[it]));
        let padded = pairs.filter(|[before, first]| {
            before.code() == Code::Int3
                && first.code() != Code::Int3
                && first.ip().is_multiple_of(ALIGNMENT)
                && !unwind.covers(first.ip())
        });
        let found = calls.map(Instruction::near_branch_target).chain(padded.map(|[_, it]| it.ip()));
        let starts = sorted(known.iter().copied().chain(found));
        let ends = unwind.entries.iter().map(|entry| entry.code.end);
        Self { bounds: sorted(starts.iter().copied().chain(ends)), starts }
    }

    /// In address order.
    pub fn starts(&self) -> &[u64] {
        &self.starts
    }

    pub fn starts_at(&self, address: u64) -> bool {
        self.starts.binary_search(&address).is_ok()
    }

    pub fn any_starts_in(&self, code: &Range<u64>) -> bool {
        let first = self.starts.partition_point(|start| *start < code.start);
        self.starts.get(first).is_some_and(|start| code.contains(start))
    }

    pub fn containing(&self, address: u64) -> FunctionId {
        FunctionId::new(self.bounds.partition_point(|bound| *bound <= address))
    }
}

pub fn sorted(addresses: impl Iterator<Item = u64>) -> Vec<u64> {
    let mut addresses: Vec<u64> = addresses.collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}
