//! A module's instructions, and what is known about the flow between them.

mod discover;
pub mod effects;
mod flow;
mod functions;
mod idioms;
mod jumps;
mod liveness;
pub mod registers;
mod volatile;
mod wide;

use iced_x86::{Instruction, InstructionInfoFactory};

use crate::elf::input::Module;
use crate::unwind::input::UnwindEntries;
pub use discover::{Instructions, direct_target, falls_through};
use effects::Effects;
pub use flow::is_call;
use flow::{Exit, Flow};
use functions::Functions;
use registers::RegisterSet;
use volatile::Volatile;

pub struct Listing<'a> {
    pub module: &'a Module<'a>,
    pub unwind: UnwindEntries<'a>,
    pub instructions: Instructions,
    pub functions: Functions,
    pub flow: Flow,
    live_after: Vec<RegisterSet>,
    volatile: Volatile,
    marks: Vec<Marks>,
}

/// What the flow says about one instruction.
#[derive(Clone, Copy)]
pub struct Marks {
    /// A direct jump or call leads to it.
    pub is_branched_to: bool,
    /// It calls or jumps through a word that the loader binds to a symbol.
    pub is_bound: bool,
    /// An exception from it goes to a landing pad in its function.
    pub is_guarded: bool,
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
        let mut is_guarded = vec![false; instructions.all.len()];
        for index in unwind.guarded_code().flatten().filter_map(|at| instructions.at(at)) {
            is_guarded[index] = true;
        }
        let mut factory = InstructionInfoFactory::new();
        let effects: Vec<Effects> =
            instructions.all.iter().map(|it| Effects::of(it, &mut factory)).collect();
        let live_after = liveness::live_after(
            &instructions,
            &effects,
            &flow,
            (&functions, &starts),
            &is_wide,
            &is_guarded,
        );
        let volatile = Volatile::of(
            &instructions,
            &effects,
            &flow,
            &functions,
            &starts,
            module.has_tls_descriptors(),
        );
        let marks = is_guarded.into_iter().enumerate().map(|(index, is_guarded)| Marks {
            is_branched_to: flow.is_branched_to(index),
            is_bound: flow.edges[index].exit == Some(Exit::Bound),
            is_guarded,
        });
        let marks = marks.collect();
        Self { module, unwind, instructions, functions, flow, live_after, volatile, marks }
    }

    pub fn marks(&self, index: usize) -> Marks {
        self.marks[index]
    }

    /// Whether the instruction is a call during which no optimized code may run.
    pub fn is_cautious(&self, index: usize) -> bool {
        self.kept_cautiously(index) != RegisterSet::NONE
    }

    /// The registers for which it is.
    pub fn kept_cautiously(&self, index: usize) -> RegisterSet {
        let calls = &self.volatile.cautious;
        calls.binary_search_by_key(&index, |it| it.0).map_or(RegisterSet::NONE, |at| calls[at].1)
    }

    /// As [`Self::live_after`], for code that is not entered during a cautious call.
    pub fn optimized_live_after(&self, index: usize) -> RegisterSet {
        self.live_after[index] - self.volatile.dead_after[index]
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
