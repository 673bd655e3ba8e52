//! Encodes rows as `.eh_frame` for the process, or as `.debug_frame` for a debugger.

use std::ops::Range;

use gimli::write::{
    self, Address, CallFrameInstruction as Step, EndianVec, Expression, FrameTable,
};
use gimli::{
    DW_EH_PE_indirect, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DwEhPe, Encoding, Format, LittleEndian,
    Pointer, Register, X86_64,
};

use super::expressions;
use super::rows::{COLUMNS, Frame, Row, Rule};
use crate::Error;
use crate::read::module::malformed;

pub const ENCODING: Encoding = Encoding { format: Format::Dwarf32, version: 1, address_size: 8 };

const RELATIVE: DwEhPe = DwEhPe(DW_EH_PE_pcrel.0 | DW_EH_PE_sdata4.0);

/// Entries take much more memory before they are encoded than after.
const BATCH: usize = 1024;

/// Compilers keep frame addresses in these. The other registers do not matter to a backtrace.
const FRAME_POINTERS: [Register; 2] = [X86_64::RBP, X86_64::RBX];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// Translated code, whose loads unmask. The section is at this address.
    Process(u64),
    Debugger,
}

/// One entry to write.
pub struct Description<'a, 'file> {
    pub code: Range<u64>,
    pub changes: &'a [Change<'a, 'file>],
    pub is_signal_trampoline: bool,
    pub personality: Option<Pointer>,
    pub call_sites: Option<u64>,
}

/// A row, and the address from which it holds.
pub struct Change<'a, 'file> {
    pub address: u64,
    pub row: &'a Row<'file>,
    /// Where the instruction was, if the frame's address depends on that.
    pub original: Option<u64>,
}

pub struct Writer {
    reader: Reader,
    batch: FrameTable,
    bytes: EndianVec<LittleEndian>,
}

impl Writer {
    pub fn new(reader: Reader) -> Self {
        Self { reader, batch: FrameTable::default(), bytes: EndianVec::new(LittleEndian) }
    }

    pub fn add(&mut self, description: &Description<'_, '_>) -> Result<(), Error> {
        let Range { start, end } = description.code;
        let mut entry =
            write::FrameDescriptionEntry::new(self.address(start), (end - start) as u32);
        entry.lsda = description.call_sites.map(|address| self.address(address));
        let mut before = &Row::JUST_CALLED;
        for (position, change) in description.changes.iter().enumerate() {
            let offset = if position == 0 { 0 } else { (change.address - start) as u32 };
            let mut add = |step| entry.add_instruction(offset, step);
            let row = change.row;
            if row.frame != before.frame || change.original.is_some() {
                add(self.frame_step(change, &before.frame, description.is_signal_trampoline));
            }
            for column in (0..COLUMNS).filter(|column| row.rules[*column] != before.rules[*column])
            {
                add(self.rule_step(Register(column as u16), row.rules[column]));
            }
            if row.arguments_size != before.arguments_size {
                add(Step::ArgsSize(row.arguments_size));
            }
            before = row;
        }
        let common = self.batch.add_cie(self.common_part(description));
        self.batch.add_fde(common, entry);
        if self.batch.fde_count() == BATCH { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Vec<u8>, Error> {
        self.flush()?;
        let mut bytes = self.bytes.into_vec();
        if self.reader != Reader::Debugger {
            let terminator = [0; 4];
            bytes.extend(terminator);
        }
        Ok(bytes)
    }

    fn flush(&mut self) -> Result<(), Error> {
        let batch = std::mem::take(&mut self.batch);
        let bytes = std::mem::replace(&mut self.bytes, EndianVec::new(LittleEndian));
        let written = if self.reader == Reader::Debugger {
            let mut section = write::DebugFrame(bytes);
            batch.write_debug_frame(&mut section).map(|()| section.0)
        } else {
            let mut section = write::EhFrame(bytes);
            batch.write_eh_frame(&mut section).map(|()| section.0)
        };
        self.bytes = written.map_err(|cause| malformed(format!("its unwind entries: {cause}")))?;
        Ok(())
    }

    /// gimli writes a section as if it were at address zero.
    fn address(&self, address: u64) -> Address {
        Address::Constant(match self.reader {
            Reader::Process(section) => address.wrapping_sub(section),
            Reader::Debugger => address,
        })
    }

    fn common_part(&self, description: &Description<'_, '_>) -> write::CommonInformationEntry {
        // Factors of one can express every offset.
        let mut common = write::CommonInformationEntry::new(ENCODING, 1, 1, X86_64::RA);
        if self.reader != Reader::Debugger {
            common.fde_address_encoding = RELATIVE;
        }
        common.lsda_encoding = description.call_sites.map(|_| RELATIVE);
        common.signal_trampoline = description.is_signal_trampoline;
        common.personality = description.personality.map(|routine| match routine {
            Pointer::Direct(address) => (RELATIVE, self.address(address)),
            Pointer::Indirect(address) => (RELATIVE | DW_EH_PE_indirect, self.address(address)),
        });
        common.add_instruction(Step::Cfa(X86_64::RSP, 8));
        common.add_instruction(Step::Offset(X86_64::RA, -8));
        common
    }

    fn frame_step(&self, change: &Change<'_, '_>, before: &Frame<'_>, after_signal: bool) -> Step {
        let Frame { register, offset, expression } = change.row.frame;
        let Some(expression) = expression else {
            let only_moves = before.register == register && before.expression.is_none();
            return if only_moves { Step::CfaOffset(offset) } else { Step::Cfa(register, offset) };
        };
        Step::CfaExpression(Expression::raw(match change.original {
            Some(original) => expressions::at(expression, original),
            // A signal frame holds the stack pointer unmasked, for core files that have no masks.
            None if self.reader == Reader::Debugger && !after_signal => {
                expressions::unmasking(expression)
            }
            None => expression.to_vec(),
        }))
    }

    fn rule_step(&self, register: Register, rule: Rule<'_>) -> Step {
        let unmasks = self.reader == Reader::Debugger && FRAME_POINTERS.contains(&register);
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
            Rule::IsExpression(bytes) => {
                Step::ValExpression(register, Expression::raw(bytes.into()))
            }
        }
    }
}
