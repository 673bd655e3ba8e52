//! How far each instruction's stack pointer is below its frame's address, where that is fixed.
//!
//! A saved frame pointer may be masked, and a core file has no masks. With these heights a debugger
//! needs no frame pointer, nor an unwind entry. They are never used to run the program.

use std::collections::HashMap;
use std::ops::Range;

use cranelift_entity::SecondaryMap;
use gimli::X86_64;
use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic, Register};

use super::rows::{Frame, Row, Rows, Rule};
use crate::program::{FunctionId, Index, Program};
use cfx_x86::effects::Effects;
use cfx_x86::flow::{falls_through, is_call};
use cfx_x86::registers::{Gpr, RegisterSet};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Height {
    Unreached,
    /// At a function's start, whatever leads there.
    Given(i32),
    Found(i32),
    Varies,
}

pub struct Heights<'a, 'file> {
    program: &'a Program<'file>,
    heights: SecondaryMap<Index, Height>,
    /// By function: the height at an indirect jump, which is that of the cases of a `switch`.
    at_switch: HashMap<FunctionId, i32>,
    info: InstructionInfoFactory,
}

impl<'a, 'file> Heights<'a, 'file> {
    pub fn of(program: &'a Program<'file>) -> Self {
        let Program { instructions, unwind, .. } = program;
        let mut this = Self {
            program,
            heights: SecondaryMap::with_default(Height::Unreached),
            at_switch: HashMap::new(),
            info: InstructionInfoFactory::new(),
        };
        let described = unwind.entries.iter().filter_map(|entry| {
            let rows = Rows::of(unwind, entry)?;
            let is_wanted = rows.0.iter().any(|(_, row)| row.frame.height().is_none());
            Some((entry.code.start, rows.0[0].1.frame.height()?, is_wanted))
        });
        let others = program.functions.starts().iter().filter(|start| !unwind.covers(**start));
        let mut roots = Vec::new();
        for (start, height, is_wanted) in described.chain(others.map(|start| (*start, 8, true))) {
            if let Some(index) = instructions.at(start) {
                this.heights[index] = Height::Given(height);
                roots.extend(is_wanted.then_some(index));
            }
        }
        roots.into_iter().for_each(|root| this.spread_from(root));

        for index in instructions.swept.iter() {
            let instruction = program.instruction(index);
            let previous = index.previous().map(|it| program.instruction(it));
            let starts_block =
                previous.is_some_and(|it| !falls_through(it) || it.mnemonic() == Mnemonic::Nop);
            if starts_block
                && this.heights[index] == Height::Unreached
                && instruction.mnemonic() != Mnemonic::Nop
                && let Some(height) = this.at_switch.get(&this.function_of(instruction))
            {
                this.heights[index] = Height::Found(*height);
                this.spread_from(index);
            }
        }
        this
    }

    /// The rows of `code`, with frame addresses taken from the stack pointer wherever possible.
    pub fn refine(&self, code: Range<u64>, rows: Option<&Rows<'file>>) -> Rows<'file> {
        let mut lost = Row::JUST_CALLED;
        lost.rules[usize::from(X86_64::RA.0)] = Rule::Undefined;
        let mut refined = vec![(code.start, rows.map_or(lost, |rows| *rows.at(code.start)))];
        for (address, index) in code.filter_map(|at| Some((at, self.program.instructions.at(at)?)))
        {
            let frame = self.at(index).map(Frame::above_stack_pointer);
            let row = match (rows.map(|rows| *rows.at(address)), frame) {
                (Some(row), Some(frame)) if row.frame.height().is_none() => Row { frame, ..row },
                (Some(row), _) => row,
                (None, Some(frame)) => Row { frame, ..Row::JUST_CALLED },
                (None, None) => lost,
            };
            if refined.last().is_some_and(|(_, last)| *last != row) {
                refined.push((address, row));
            }
        }
        Rows(refined)
    }

    fn at(&self, index: Index) -> Option<i32> {
        match self.heights[index] {
            Height::Given(height) | Height::Found(height) => Some(height),
            Height::Unreached | Height::Varies => None,
        }
    }

    fn function_of(&self, instruction: &Instruction) -> FunctionId {
        self.program.functions.containing(instruction.ip())
    }

    /// An instruction's height changes at most twice, so this is linear over all calls.
    fn spread_from(&mut self, root: Index) {
        let (program, mut pending) = (self.program, vec![root]);
        while let Some(index) = pending.pop() {
            let instruction = program.instruction(index);
            let after = self.at(index).and_then(|height| self.after(instruction, height));
            if let Some(height) = after.filter(|height| *height > 8)
                && instruction.is_jmp_near_indirect()
            {
                self.at_switch.insert(self.function_of(instruction), height);
            }
            let within = program.flow.edges[index].successors().filter(|_| !is_call(instruction));
            for successor in within.chain(program.calls().way_back(index)) {
                let merged = match (self.heights[successor], after) {
                    (given @ Height::Given(_), _) => given,
                    (Height::Unreached, Some(height)) => Height::Found(height),
                    (Height::Found(known), Some(height)) if known == height => Height::Found(known),
                    _ => Height::Varies,
                };
                if std::mem::replace(&mut self.heights[successor], merged) != merged {
                    pending.push(successor);
                }
            }
        }
    }

    fn after(&mut self, instruction: &Instruction, height: i32) -> Option<i32> {
        let immediate = || instruction.immediate(1) as i32;
        let names_pointer = instruction.op0_register() == Register::RSP;
        let rise = match instruction.code() {
            _ if is_call(instruction) => 0,
            Code::Add_rm64_imm8 | Code::Add_rm64_imm32 if names_pointer => immediate(),
            Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if names_pointer => {
                immediate().checked_neg()?
            }
            Code::Lea_r64_m
                if names_pointer
                    && instruction.memory_base() == Register::RSP
                    && instruction.memory_index() == Register::None =>
            {
                instruction.memory_displacement32() as i32
            }
            _ if instruction.stack_pointer_increment() != 0 => {
                instruction.stack_pointer_increment()
            }
            _ => {
                let changes = Effects::of(instruction, &mut self.info).changes;
                (!changes.overlaps(RegisterSet::gpr(Gpr::RSP))).then_some(0)?
            }
        };
        height.checked_sub(rise)
    }
}
