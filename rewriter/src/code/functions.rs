//! Divides a module's code into functions.

use iced_x86::Instruction;

use super::discover::Instructions;
use crate::unwind::input::UnwindEntries;

pub struct Functions {
    /// Sorted addresses at which a function starts or ends.
    bounds: Vec<u64>,
}

impl Functions {
    /// Whatever is called starts a function too.
    pub fn of(starts: &[u64], unwind: &UnwindEntries<'_>, instructions: &Instructions) -> Self {
        let mut bounds = starts.to_vec();
        bounds.extend(unwind.entries.iter().map(|entry| entry.end_address()));
        let calls = instructions.all.iter().filter(|instruction| instruction.is_call_near());
        bounds.extend(calls.map(Instruction::near_branch_target));
        bounds.sort_unstable();
        bounds.dedup();
        Self { bounds }
    }

    /// A number that the addresses of one function share. A gap between two counts as a function.
    pub fn containing(&self, address: u64) -> usize {
        self.bounds.partition_point(|bound| *bound <= address)
    }
}
