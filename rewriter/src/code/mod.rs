//! A module's instructions, and what is known about the flow between them.

mod discover;
pub mod effects;
mod flow;
mod functions;
mod liveness;
pub mod registers;
mod wide;

use iced_x86::Instruction;

use crate::elf::input::Module;
use crate::unwind::input::UnwindEntries;
pub use discover::{Instructions, direct_target, falls_through};
use flow::Flow;
use functions::Functions;
use registers::RegisterSet;

pub struct Listing<'a> {
    pub module: &'a Module<'a>,
    pub unwind: UnwindEntries<'a>,
    pub instructions: Instructions,
    pub functions: Functions,
    live_after: Vec<RegisterSet>,
}

impl<'a> Listing<'a> {
    /// `executed` are addresses at which instructions are known to start.
    pub fn of(module: &'a Module<'a>, executed: impl Iterator<Item = u64>) -> Self {
        let unwind = UnwindEntries::of(module);
        let starts = functions::sorted(unwind.starts().chain(module.named_functions()));
        let instructions = Instructions::discover(module, &starts, executed);
        let flow = Flow::of(module, &instructions);

        let functions = Functions::of(&starts, &unwind, &instructions);
        let is_wide = wide::is_wide(&instructions, &flow, &functions);
        let guarded = unwind.guarded_code().flatten().filter_map(|at| instructions.at(at));
        let live_after = liveness::live_after(&instructions, &flow, &starts, &is_wide, guarded);
        Self { module, unwind, instructions, functions, live_after }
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
