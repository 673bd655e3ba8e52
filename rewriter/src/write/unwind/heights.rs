//! How far each instruction's stack pointer is below its frame's address, where that is fixed.
//!
//! A saved frame pointer may be masked, and a core file has no masks. With these heights a debugger
//! needs no frame pointer, nor an unwind entry. They are never used to run the program.

use std::collections::HashMap;
use std::ops::Range;

use gimli::X86_64;
use iced_x86::{Code, Mnemonic, Register};

use super::rows::{Frame, Row, Rows, Rule};
use crate::facts::dataflow::Solver;
use crate::program::{FunctionId, Index, Program};
use cfx_x86::flow::{falls_through, is_call};
use cfx_x86::registers::{Gpr, RegisterSet};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Height {
    /// At a function's start, whatever leads there.
    Given(i32),
    Found(i32),
    Varies,
}

impl Height {
    fn fixed(self) -> Option<i32> {
        match self {
            Self::Given(height) | Self::Found(height) => Some(height),
            Self::Varies => None,
        }
    }

    /// A height changes at most twice, so all spreading together is linear.
    fn join(self, arriving: Self) -> Self {
        if matches!(self, Self::Given(_)) || self == arriving { self } else { Self::Varies }
    }
}

pub struct Heights<'a, 'file> {
    program: &'a Program<'file>,
    solver: Solver<Index, Height>,
    /// The last height seen at an indirect jump, which is that of the cases of a `switch`.
    at_switch: HashMap<FunctionId, i32>,
}

impl<'a, 'file> Heights<'a, 'file> {
    pub fn of(program: &'a Program<'file>) -> Self {
        let Program { instructions, unwind, .. } = program;
        let mut this = Self { program, solver: Solver::depth_first(), at_switch: HashMap::new() };
        let described = unwind.entries.iter().filter_map(|entry| {
            let rows = Rows::of(unwind, entry)?;
            let is_wanted = rows.0.iter().any(|(_, row)| row.frame.height().is_none());
            Some((entry.code.start, rows.0[0].1.frame.height()?, is_wanted))
        });
        let others = program.functions.starts().iter().filter(|start| !unwind.covers(**start));
        let mut roots = Vec::new();
        for (start, height, is_wanted) in described.chain(others.map(|start| (*start, 8, true))) {
            if let Some(index) = instructions.at(start) {
                this.solver.facts[index] = Some(Height::Given(height));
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
                && this.solver.facts[index].is_none()
                && instruction.mnemonic() != Mnemonic::Nop
                && let Some(height) = this.at_switch.get(&program.function_of(index))
            {
                this.solver.facts[index] = Some(Height::Found(*height));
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
            let frame =
                self.solver.facts[index].and_then(Height::fixed).map(Frame::above_stack_pointer);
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

    fn spread_from(&mut self, root: Index) {
        let Self { program, solver, at_switch } = self;
        let transfer = |index: Index, before: Height, send: &mut dyn FnMut(Index, Height)| {
            let instruction = program.instruction(index);
            let after = before.fixed().and_then(|height| after(program, index, height));
            if let Some(height) = after.filter(|height| *height > 8)
                && instruction.is_jmp_near_indirect()
            {
                at_switch.insert(program.function_of(index), height);
            }
            let onward = program.flow.edges[index].successors().filter(|_| !is_call(instruction));
            for successor in onward.chain(program.calls().way_back(index)) {
                send(successor, after.map_or(Height::Varies, Height::Found));
            }
        };
        solver.spread_from(root, transfer, |_, known, arriving| known.join(arriving));
    }
}

fn after(program: &Program<'_>, index: Index, height: i32) -> Option<i32> {
    let instruction = program.instruction(index);
    let immediate = || instruction.immediate(1) as i32;
    let names_pointer = instruction.op0_register() == Register::RSP;
    let rise = match instruction.code() {
        _ if is_call(instruction) => 0,
        Code::Add_rm64_imm8 | Code::Add_rm64_imm32 if names_pointer => immediate(),
        Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32 if names_pointer => immediate().checked_neg()?,
        Code::Lea_r64_m
            if names_pointer
                && instruction.memory_base() == Register::RSP
                && instruction.memory_index() == Register::None =>
        {
            instruction.memory_displacement32() as i32
        }
        _ if instruction.stack_pointer_increment() != 0 => instruction.stack_pointer_increment(),
        _ => {
            let changes = program.effects[index].changes;
            (!changes.overlaps(RegisterSet::gpr(Gpr::RSP))).then_some(0)?
        }
    };
    height.checked_sub(rise)
}
