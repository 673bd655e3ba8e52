//! A module's instructions, and what is known about the flow between them.

mod discover;
pub mod effects;
mod flow;
mod liveness;
pub mod registers;
mod wide;

use iced_x86::Instruction;

use crate::elf::input::Module;
use crate::unwind::input::UnwindEntries;
pub use discover::{Instructions, direct_target, falls_through};
use flow::Flow;
use registers::RegisterSet;

pub struct Listing<'a> {
    pub module: &'a Module<'a>,
    pub unwind: UnwindEntries<'a>,
    pub instructions: Instructions,
    /// Sorted addresses at which a function starts or ends.
    pub function_bounds: Vec<u64>,
    live_after: Vec<RegisterSet>,
}

impl<'a> Listing<'a> {
    /// `executed` are addresses at which instructions are known to start.
    pub fn of(module: &'a Module<'a>, executed: impl Iterator<Item = u64>) -> Self {
        let unwind = UnwindEntries::of(module);
        let mut functions: Vec<u64> = unwind.starts().chain(module.named_functions()).collect();
        functions.sort_unstable();
        functions.dedup();

        let instructions = Instructions::discover(module, &functions, executed);
        let flow = Flow::of(module, &instructions);

        let mut function_bounds = functions.clone();
        function_bounds.extend(unwind.entries.iter().map(|entry| entry.end_address()));
        let calls = instructions.all.iter().filter(|instruction| instruction.is_call_near());
        function_bounds.extend(calls.map(Instruction::near_branch_target));
        function_bounds.sort_unstable();
        function_bounds.dedup();

        let is_wide = wide::is_wide(&instructions, &flow, &function_bounds);
        let live_after = liveness::live_after(&instructions, &flow, &functions, &is_wide);
        Self { module, unwind, instructions, function_bounds, live_after }
    }

    /// What may be read after instruction `index`: for a branch or call, at its target.
    pub fn live_after(&self, index: usize) -> RegisterSet {
        self.live_after[index]
    }

    pub fn bytes_of(&self, instruction: &Instruction) -> &'a [u8] {
        let bytes = self.module.bytes_at(instruction.ip());
        bytes.and_then(|bytes| bytes.get(..instruction.len())).unwrap_or_default()
    }
}
