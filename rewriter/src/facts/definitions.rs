//! Finds the instructions that last wrote a register or a slot of the frame.

use std::collections::HashSet;

use iced_x86::{Instruction, OpKind, Register};

use super::Facts;
use crate::program::{Index, Program};
use cfx_x86::effects::Effects;
use cfx_x86::flow::is_call;
use cfx_x86::registers::{Gpr, RegisterSet};

/// How many instructions may be looked at for one value.
const BUDGET: usize = 8000;

/// How many instructions a value is followed through. A loop's own value ends here too.
const DEEPEST: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Register(Gpr),
    /// At an offset from RSP or RBP. Stores through other registers are taken to miss it.
    Slot(Gpr, i32),
}

impl Location {
    pub fn of(instruction: &Instruction, operand: u32) -> Option<Self> {
        match instruction.op_kind(operand) {
            OpKind::Register => {
                Gpr::containing(instruction.op_register(operand)).map(Self::Register)
            }
            OpKind::Memory => {
                let is_in_frame =
                    matches!(instruction.memory_base(), Register::RSP | Register::RBP)
                        && instruction.memory_index() == Register::None
                        && instruction.segment_prefix() != Register::FS;
                let frame = Gpr::containing(instruction.memory_base()).filter(|_| is_in_frame)?;
                Some(Self::Slot(frame, instruction.memory_displacement32() as i32))
            }
            _ => None,
        }
    }

    pub fn register(self) -> Gpr {
        let (Self::Register(register) | Self::Slot(register, _)) = self;
        register
    }
}

/// The writers whose values can reach an instruction.
pub struct Definitions {
    pub writers: Vec<Index>,
    /// The writers, and all that lies between them and that instruction.
    pub passed: Vec<Index>,
}

pub struct Search<'a, 'file> {
    pub facts: &'a Facts<'a, 'file>,
    pub program: &'a Program<'file>,
    budget: usize,
    depth: usize,
}

impl<'a, 'file> Search<'a, 'file> {
    pub fn new(facts: &'a Facts<'a, 'file>) -> Self {
        Self { facts, program: facts.program, budget: BUDGET, depth: 0 }
    }

    pub fn instruction(&self, index: Index) -> &'a Instruction {
        self.program.instruction(index)
    }

    pub fn effects(&self, index: Index) -> Effects {
        self.program.effects[index]
    }

    /// Follows a value one instruction further back, unless it has been followed far enough.
    pub fn deeper<T>(&mut self, follow: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        // What one operand takes must leave something for the next.
        let reserved = if self.depth == 0 { 0 } else { self.budget / 4 };
        self.budget = if self.depth == 0 { BUDGET } else { self.budget - reserved };
        self.depth += 1;
        let found = if self.depth > DEEPEST { None } else { follow(self) };
        self.depth -= 1;
        self.budget += reserved;
        found
    }

    /// A callee is taken to follow the ABI.
    pub fn writes(&mut self, index: Index, location: Location) -> bool {
        let (instruction, effects) = (self.instruction(index), self.effects(index));
        let register = RegisterSet::gpr(location.register());
        if is_call(instruction) {
            return !(RegisterSet::CALLEE_SAVED | RegisterSet::gpr(Gpr::RSP)).overlaps(register);
        }
        let stores_there = match (location, Location::of(instruction, 0)) {
            (Location::Slot(frame, offset), Some(Location::Slot(other, start))) => {
                let distance = i64::from(offset) - i64::from(start);
                frame == other && (0..instruction.memory_size().size() as i64).contains(&distance)
            }
            _ => false,
        };
        effects.changes.overlaps(register) || effects.stores && stores_there
    }

    /// Whether a pointer leads to the instruction. Within a function that never jumps through one, what
    /// looks like it is a number in a table.
    fn is_entry(&self, index: Index) -> bool {
        let program = self.program;
        let jumps_indirectly = || {
            let mut function =
                program.earlier_in_function(index).chain(program.rest_of_function(index));
            function.any(|it| program.instruction(it).is_jmp_near_indirect())
        };
        program.instructions.is_pointed_to(index)
            && (program.functions.starts_at(program.address(index))
                || program.flow.sources(index).next().is_none()
                || jumps_indirectly())
    }

    /// `None` if the value may come from unknown code. This runs for each operand and gives up early, so it
    /// walks by itself: a data-flow solution would cost as much as the module is long.
    pub fn definitions(&mut self, before: Index, location: Location) -> Option<Definitions> {
        let (program, mut seen) = (self.program, HashSet::new());
        let mut found = Definitions { writers: Vec::new(), passed: Vec::new() };
        let mut pending = vec![before];
        while let Some(index) = pending.pop() {
            if self.is_entry(index) {
                return None;
            }
            // Streams that overlap the sweep's start at numbers that only look like pointers.
            let swept = program.instructions.swept;
            let counts = |it: &Index| swept.contains(*it) || !swept.contains(before);
            let sources = program.flow.sources(index).filter(counts);
            for source in sources.filter(|source| seen.insert(*source)) {
                self.budget = self.budget.checked_sub(1)?;
                let enters = program.calls().callee(source) == Some(index);
                if enters && location != Location::Register(location.register()) {
                    return None;
                }
                found.passed.push(source);
                let is_writer = !enters && self.writes(source, location);
                if is_writer { &mut found.writers } else { &mut pending }.push(source);
            }
        }
        (!found.writers.is_empty()).then_some(found)
    }
}
