//! Encodes rows as `.debug_frame`.

use std::ops::Range;

use gimli::write::{
    self, Address, CallFrameInstruction as Step, EndianVec, Expression, FrameTable,
};
use gimli::{Encoding, Format, LittleEndian, Register, X86_64};

use super::expressions;
use super::rows::{COLUMNS, Frame, Row, Rule};
use crate::Error;
use crate::read::module::malformed;

pub const ENCODING: Encoding = Encoding { format: Format::Dwarf32, version: 1, address_size: 8 };

/// Entries take much more memory before they are encoded than after.
const BATCH: usize = 1024;

/// Compilers keep frame addresses in these. The other registers do not matter to a backtrace.
const FRAME_POINTERS: [Register; 2] = [X86_64::RBP, X86_64::RBX];

/// A row, and the address from which it holds.
pub struct Change<'a, 'file> {
    pub address: u64,
    pub row: &'a Row<'file>,
    /// Where the instruction was, if the frame's address depends on that.
    pub original: Option<u64>,
}

pub struct Writer {
    batch: FrameTable,
    section: write::DebugFrame<EndianVec<LittleEndian>>,
}

impl Default for Writer {
    fn default() -> Self {
        Self { batch: FrameTable::default(), section: EndianVec::new(LittleEndian).into() }
    }
}

impl Writer {
    /// Adds one entry.
    pub fn add(
        &mut self,
        code: &Range<u64>,
        changes: &[Change<'_, '_>],
        is_signal_trampoline: bool,
    ) -> Result<(), Error> {
        let Range { start, end } = *code;
        let mut entry =
            write::FrameDescriptionEntry::new(Address::Constant(start), (end - start) as u32);
        let mut before = &Row::JUST_CALLED;
        for (position, change) in changes.iter().enumerate() {
            let offset = if position == 0 { 0 } else { (change.address - start) as u32 };
            let mut add = |step| entry.add_instruction(offset, step);
            let row = change.row;
            if row.frame != before.frame || change.original.is_some() {
                add(frame_step(change, &before.frame, is_signal_trampoline));
            }
            for column in (0..COLUMNS).filter(|column| row.rules[*column] != before.rules[*column])
            {
                add(rule_step(Register(column as u16), row.rules[column]));
            }
            before = row;
        }
        let common = self.batch.add_cie(common_part(is_signal_trampoline));
        self.batch.add_fde(common, entry);
        if self.batch.fde_count() == BATCH { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Vec<u8>, Error> {
        self.flush()?;
        Ok(self.section.0.into_vec())
    }

    fn flush(&mut self) -> Result<(), Error> {
        let written = std::mem::take(&mut self.batch).write_debug_frame(&mut self.section);
        written.map_err(|cause| malformed(format!("its unwind entries: {cause}")))
    }
}

fn common_part(is_signal_trampoline: bool) -> write::CommonInformationEntry {
    // Factors of one can express every offset.
    let mut common = write::CommonInformationEntry::new(ENCODING, 1, 1, X86_64::RA);
    common.signal_trampoline = is_signal_trampoline;
    common.add_instruction(Step::Cfa(X86_64::RSP, 8));
    common.add_instruction(Step::Offset(X86_64::RA, -8));
    common
}

fn frame_step(change: &Change<'_, '_>, before: &Frame<'_>, after_signal: bool) -> Step {
    let Frame { register, offset, expression } = change.row.frame;
    let Some(expression) = expression else {
        let only_moves = before.register == register && before.expression.is_none();
        return if only_moves { Step::CfaOffset(offset) } else { Step::Cfa(register, offset) };
    };
    Step::CfaExpression(Expression::raw(match change.original {
        Some(original) => expressions::at(expression, original),
        // A signal frame holds the stack pointer unmasked, for core files that have no masks.
        None if !after_signal => expressions::unmasking(expression),
        None => expression.to_vec(),
    }))
}

fn rule_step(register: Register, rule: Rule<'_>) -> Step {
    let unmasks = FRAME_POINTERS.contains(&register);
    let loaded_from = |address: Vec<u8>| {
        let value = [address, expressions::unmasked_load()].concat();
        Step::ValExpression(register, Expression::raw(value))
    };
    match rule {
        Rule::At(offset) if unmasks => loaded_from(expressions::plus(offset)),
        Rule::AtExpression(address) if unmasks => loaded_from(expressions::unmasking(address)),
        Rule::Unchanged => Step::Restore(register),
        Rule::Undefined => Step::Undefined(register),
        Rule::At(offset) => Step::Offset(register, offset),
        Rule::Is(offset) => Step::ValOffset(register, offset),
        Rule::In(other) => Step::Register(register, other),
        Rule::AtExpression(bytes) => Step::Expression(register, Expression::raw(bytes.into())),
        Rule::IsExpression(bytes) => Step::ValExpression(register, Expression::raw(bytes.into())),
    }
}
