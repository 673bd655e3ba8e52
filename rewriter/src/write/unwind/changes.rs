//! Lays the rows of original code over its translation.

use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Register};

use super::expressions::reads_instruction_pointer;
use super::frames::Change;
use super::rows::{Row, Rows};
use crate::program::Program;
use crate::write::fragments::Fragment;
use cfx_x86::flow::{falls_through, is_call};

/// Each piece of `fragment` unwinds as the instruction that it stands for.
pub fn over<'a, 'file>(
    fragment: &Fragment<'_>,
    rows: &'a Rows<'file>,
    program: &Program<'_>,
) -> Vec<Change<'a, 'file>> {
    let (mut changes, mut current) = (Vec::new(), None);
    let mut change = |address: u64, row: &'a Row<'file>, original: u64| {
        let original =
            row.frame.expression.is_some_and(reads_instruction_pointer).then_some(original);
        if !current.replace(row).is_some_and(|it| std::ptr::eq(it, row)) || original.is_some() {
            changes.push(Change { address, row, original });
        }
    };
    for (code, original) in fragment.pieces() {
        let before = rows.at(original);
        change(code.start, before, original);
        let Some(index) = program.instructions.at(original) else { continue };
        let instruction = program.instruction(index);
        let after = match instruction.flow_control() {
            _ if is_call(instruction) => &Row::JUST_CALLED,
            FlowControl::Return => &Row::RETURNING,
            _ if pushes_or_pops(instruction) => rows.at(instruction.next_ip()),
            _ => continue,
        };
        for (address, has_moved) in stack_moves(fragment.bytes_of(&code), &code) {
            change(address, if has_moved { after } else { before }, original);
        }
    }
    changes
}

fn pushes_or_pops(instruction: &Instruction) -> bool {
    instruction.is_stack_instruction()
        && instruction.flow_control() == FlowControl::Next
        && instruction.stack_pointer_increment() != 0
}

/// A translation goes on after it has moved the stack pointer, and may hold several alternatives. These
/// are the addresses within it from which the pointer has moved, or again has not.
fn stack_moves(bytes: &[u8], code: &Range<u64>) -> impl Iterator<Item = (u64, bool)> {
    let instructions = Decoder::with_ip(64, bytes, code.start, DecoderOptions::NONE).into_iter();
    instructions.filter(|instruction| instruction.next_ip() < code.end).filter_map(|instruction| {
        let moves = pushes_or_pops(&instruction)
            || instruction.code() == Code::Lea_r64_m && instruction.op0_register() == Register::RSP;
        (moves || !falls_through(&instruction)).then_some((instruction.next_ip(), moves))
    })
}
