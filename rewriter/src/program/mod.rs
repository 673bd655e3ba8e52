//! A module's instructions, blocks and functions, and the flow between them.

mod blocks;
mod flow;
mod functions;

use std::fmt;

use cfx_x86::effects::Effects;
use cfx_x86::flow::direct_target;
use iced_x86::{Instruction, InstructionInfoFactory};

use crate::read::discover::Instructions;
use crate::read::module::Module;
use crate::read::unwind::UnwindEntries;
pub use blocks::Blocks;
pub use flow::{Exit, Flow};
use functions::Functions;

/// The position of an instruction, as a node of a graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Index(u32);
cranelift_entity::entity_impl!(Index);

/// An instruction is named by its position in `instructions`.
pub struct Program<'a> {
    pub module: &'a Module<'a>,
    pub unwind: UnwindEntries<'a>,
    pub instructions: Instructions,
    pub effects: Vec<Effects>,
    pub functions: Functions,
    pub flow: Flow,
    pub blocks: Blocks,
    is_guarded: Vec<bool>,
}

impl<'a> Program<'a> {
    /// `executed` are addresses at which instructions are known to start.
    pub fn of(module: &'a Module<'a>, executed: impl Iterator<Item = u64>) -> Self {
        let unwind = UnwindEntries::of(module);
        let starts = functions::sorted(unwind.starts().chain(module.named_functions()));
        let instructions = Instructions::discover(module, &starts, executed);
        let flow = Flow::of(module, &instructions);
        let functions = Functions::of(&starts, &unwind, &instructions);
        let blocks = Blocks::of(&instructions, &flow, &functions);

        let mut is_guarded = vec![false; instructions.all.len()];
        for index in unwind.guarded_code().flatten().filter_map(|at| instructions.at(at)) {
            is_guarded[index] = true;
        }
        let mut info = InstructionInfoFactory::new();
        let effects = instructions.all.iter().map(|it| Effects::of(it, &mut info)).collect();
        Self { module, unwind, instructions, effects, functions, flow, blocks, is_guarded }
    }

    pub fn instruction(&self, index: usize) -> &Instruction {
        &self.instructions.all[index]
    }

    pub fn address(&self, index: usize) -> u64 {
        self.instruction(index).ip()
    }

    pub fn bytes_of(&self, instruction: &Instruction) -> &'a [u8] {
        let bytes = self.module.bytes_at(instruction.ip());
        bytes.and_then(|bytes| bytes.get(..instruction.len())).unwrap_or_default()
    }

    /// The instruction at the target of a direct branch.
    pub fn target_of(&self, branch: &Instruction) -> Option<usize> {
        self.instructions.at(direct_target(branch)?)
    }

    /// The number of its function.
    pub fn function_of(&self, index: usize) -> usize {
        self.functions.containing(self.address(index))
    }

    /// Whether it calls or jumps through a word that the loader binds to a symbol.
    pub fn is_bound(&self, index: usize) -> bool {
        self.flow.edges[index].exit == Some(Exit::Bound)
    }

    /// Whether an exception from it goes to a landing pad in its function.
    pub fn is_guarded(&self, index: usize) -> bool {
        self.is_guarded[index]
    }

    /// Whether it starts a function, or a pointer leads to it.
    pub fn is_entered_indirectly(&self, index: usize) -> bool {
        self.instructions.is_pointed_to(index) || self.functions.starts_at(self.address(index))
    }
}

impl fmt::Display for Program<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (block, code) in self.blocks.iter() {
            writeln!(formatter, "{block}:")?;
            for instruction in &self.instructions.all[code.clone()] {
                writeln!(formatter, "  {:x}  {instruction}", instruction.ip())?;
            }
        }
        Ok(())
    }
}
