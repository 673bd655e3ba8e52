//! A module's instructions, blocks and functions, and the flow and the calls between them.

mod blocks;
mod calls;
mod flow;
mod functions;
mod needles;

use std::collections::HashMap;
use std::fmt;

use cfx_x86::effects::Effects;
use cfx_x86::flow::direct_target;
use cfx_x86::registers::RegisterSet;
use cranelift_entity::{EntitySet, PrimaryMap};
use iced_x86::{Code, Instruction, InstructionInfoFactory};

use crate::read::discover::Instructions;
pub use crate::read::index::{Index, Indices};
use crate::read::module::Module;
use crate::read::unwind::UnwindEntries;
pub use blocks::Blocks;
use calls::CallGraph;
pub use flow::{Exit, Flow};
pub use functions::FunctionId;
use functions::Functions;

pub struct Program<'a> {
    pub module: &'a Module<'a>,
    pub unwind: UnwindEntries<'a>,
    pub instructions: Instructions,
    pub effects: PrimaryMap<Index, Effects>,
    pub functions: Functions,
    pub flow: Flow,
    pub blocks: Blocks,
    guarded: EntitySet<Index>,
    needles: HashMap<Index, Option<RegisterSet>>,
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

        let mut guarded = EntitySet::new();
        guarded.extend(unwind.guarded_code().flatten().filter_map(|at| instructions.at(at)));
        let mut info = InstructionInfoFactory::new();
        let effects = instructions.all.values().map(|it| Effects::of(it, &mut info)).collect();
        let needles = HashMap::new();
        let mut program = Self {
            module,
            unwind,
            instructions,
            effects,
            functions,
            flow,
            blocks,
            guarded,
            needles,
        };
        program.needles = needles::find(&program);
        // Their tags must last that long.
        for (finder, needles) in &program.needles {
            program.effects[*finder].reads |= needles.unwrap_or_default();
        }
        program
    }

    /// For an instruction that finds a position, the registers that hold what its scan looks for, if they still do.
    pub fn needles(&self, finder: Index) -> Option<RegisterSet> {
        self.needles.get(&finder).copied().unwrap_or(Some(RegisterSet::NONE))
    }

    pub fn calls(&self) -> CallGraph<'_, 'a> {
        CallGraph(self)
    }

    pub fn instruction(&self, index: Index) -> &Instruction {
        &self.instructions.all[index]
    }

    pub fn address(&self, index: Index) -> u64 {
        self.instruction(index).ip()
    }

    pub fn bytes_of(&self, instruction: &Instruction) -> &'a [u8] {
        let bytes = self.module.bytes_at(instruction.ip());
        bytes.and_then(|bytes| bytes.get(..instruction.len())).unwrap_or_default()
    }

    /// The instruction at the target of a direct branch.
    pub fn target_of(&self, branch: &Instruction) -> Option<Index> {
        self.instructions.at(direct_target(branch)?)
    }

    pub fn function_of(&self, index: Index) -> FunctionId {
        self.functions.containing(self.address(index))
    }

    /// This instruction, and those that follow it in its function.
    pub fn rest_of_function(&self, index: Index) -> impl Iterator<Item = Index> {
        let (function, end) = (self.function_of(index), self.instructions.all.next_key());
        index.until(end).iter().take_while(move |it| self.function_of(*it) == function)
    }

    /// Those before it in its function, nearest first.
    pub fn earlier_in_function(&self, index: Index) -> impl Iterator<Item = Index> {
        let function = self.function_of(index);
        index.earlier().take_while(move |it| self.function_of(*it) == function)
    }

    /// Whether it calls or jumps through a word that the loader binds to a symbol.
    pub fn is_bound(&self, index: Index) -> bool {
        self.flow.edges[index].exit == Some(Exit::Bound)
    }

    /// If a stub starts at `entry` that only jumps through a bound word: that jump.
    pub fn stub_jump(&self, entry: Index) -> Option<Index> {
        let jump = match self.instruction(entry) {
            first if first.code() == Code::Endbr64 => self.instructions.at(first.next_ip())?,
            _ => entry,
        };
        (self.instruction(jump).code() == Code::Jmp_rm64 && self.is_bound(jump)).then_some(jump)
    }

    /// Whether an exception from it goes to a landing pad in its function.
    pub fn is_guarded(&self, index: Index) -> bool {
        self.guarded.contains(index)
    }

    /// Whether it starts a function, or a pointer leads to it.
    pub fn is_entered_indirectly(&self, index: Index) -> bool {
        self.instructions.is_pointed_to(index) || self.functions.starts_at(self.address(index))
    }
}

impl fmt::Display for Program<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (block, code) in self.blocks.iter() {
            writeln!(formatter, "{block}:")?;
            for instruction in code.iter().map(|index| self.instruction(index)) {
                writeln!(formatter, "  {:x}  {instruction}", instruction.ip())?;
            }
        }
        Ok(())
    }
}
