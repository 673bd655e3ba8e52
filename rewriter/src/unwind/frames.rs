//! Writes `.eh_frame` again with translated addresses.

use gimli::write::{
    self, Address, CallFrameInstruction as Rule, EndianVec, Expression, FrameTable,
};
use gimli::{
    CallFrameInstruction as Read, CommonInformationEntry, DW_EH_PE_indirect, DW_EH_PE_pcrel,
    DW_EH_PE_sdata4, DwEhPe, Encoding, Format, LittleEndian, Pointer,
};

use super::AddressMap;
use super::input::{Bytes, Entry, UnwindEntries};
use crate::Error;
use crate::elf::input::malformed;

const RELATIVE: DwEhPe = DwEhPe(DW_EH_PE_pcrel.0 | DW_EH_PE_sdata4.0);

struct Converter<'a, 'file> {
    original: &'a UnwindEntries<'file>,
    map: &'a AddressMap<'a, 'file>,
    section_address: u64,
}

/// Each entry comes with the address of its translated call-site table. One that makes no sense is left out.
pub fn translate<'file>(
    entries: &[(&Entry<'file>, Option<u64>)],
    map: &AddressMap<'_, 'file>,
    section_address: u64,
) -> Result<Vec<u8>, Error> {
    let converter = Converter { original: &map.listing.unwind, map, section_address };
    let mut table = FrameTable::default();
    for &(entry, call_sites) in entries {
        let common = converter.common(entry.cie(), call_sites.is_some());
        if let Some((common, entry)) = common.zip(converter.entry(entry, call_sites)) {
            let common = table.add_cie(common);
            table.add_fde(common, entry);
        }
    }
    let mut section = write::EhFrame(EndianVec::new(LittleEndian));
    table
        .write_eh_frame(&mut section)
        .map_err(|cause| malformed(format!("its unwind entries: {cause}")))?;
    let terminator = [0; 4];
    Ok([section.0.slice(), &terminator].concat())
}

impl<'file> Converter<'_, 'file> {
    /// gimli writes a section as if it were at address zero.
    fn address(&self, address: u64) -> Address {
        Address::Constant(address.wrapping_sub(self.section_address))
    }

    fn common(
        &self,
        original: &CommonInformationEntry<Bytes<'file>>,
        has_call_sites: bool,
    ) -> Option<write::CommonInformationEntry> {
        let encoding = Encoding { format: Format::Dwarf32, version: 1, address_size: 8 };
        // Factors of one can express every offset.
        let mut common =
            write::CommonInformationEntry::new(encoding, 1, 1, original.return_address_register());
        common.fde_address_encoding = RELATIVE;
        common.lsda_encoding = has_call_sites.then_some(RELATIVE);
        common.signal_trampoline = original.is_signal_trampoline();
        common.personality = original.personality().map(|routine| match routine {
            Pointer::Direct(address) => (RELATIVE, self.address(address)),
            Pointer::Indirect(address) => (RELATIVE | DW_EH_PE_indirect, self.address(address)),
        });
        let mut instructions = original.instructions(&self.original.section, &self.original.bases);
        while let Some(instruction) = instructions.next().ok()? {
            if instruction != Read::Nop {
                common.add_instruction(self.rule(&instruction, original)?);
            }
        }
        Some(common)
    }

    fn entry(
        &self,
        original: &Entry<'file>,
        call_sites: Option<u64>,
    ) -> Option<write::FrameDescriptionEntry> {
        let mut location = original.initial_address();
        // An unwinder looks up the byte before a return address, and a signal's is the trampoline's start.
        let start = self.map.bound(location) - u64::from(original.cie().is_signal_trampoline());
        let length = self
            .map
            .bound(original.end_address())
            .checked_sub(start)
            .filter(|length| *length > 0)?;
        let mut entry = write::FrameDescriptionEntry::new(self.address(start), length as u32);
        entry.lsda = call_sites.map(|address| self.address(address));
        let mut offset = 0;
        let mut instructions = original.instructions(&self.original.section, &self.original.bases);
        while let Some(instruction) = instructions.next().ok()? {
            match instruction {
                Read::Nop => {}
                Read::AdvanceLoc { delta } => {
                    location = location.checked_add(
                        original.cie().code_alignment_factor().checked_mul(delta.into())?,
                    )?;
                    offset = (self.map.bound(location) - start) as u32;
                }
                _ => entry.add_instruction(offset, self.rule(&instruction, original.cie())?),
            }
        }
        Some(entry)
    }

    fn rule(
        &self,
        instruction: &Read<usize>,
        common: &CommonInformationEntry<Bytes<'file>>,
    ) -> Option<Rule> {
        let signed = |factored: i64| {
            i32::try_from(factored.checked_mul(common.data_alignment_factor())?).ok()
        };
        let unsigned = |factored: u64| signed(factored.try_into().ok()?);
        let raw = |expression: gimli::UnwindExpression<usize>| {
            Some(Expression::raw(expression.get(&self.original.section).ok()?.0.slice().to_vec()))
        };
        Some(match *instruction {
            Read::DefCfa { register, offset } => Rule::Cfa(register, offset.try_into().ok()?),
            Read::DefCfaSf { register, factored_offset } => {
                Rule::Cfa(register, signed(factored_offset)?)
            }
            Read::DefCfaRegister { register } => Rule::CfaRegister(register),
            Read::DefCfaOffset { offset } => Rule::CfaOffset(offset.try_into().ok()?),
            Read::DefCfaOffsetSf { factored_offset } => Rule::CfaOffset(signed(factored_offset)?),
            Read::DefCfaExpression { expression } => Rule::CfaExpression(raw(expression)?),
            Read::Undefined { register } => Rule::Undefined(register),
            Read::SameValue { register } => Rule::SameValue(register),
            Read::Offset { register, factored_offset } => {
                Rule::Offset(register, unsigned(factored_offset)?)
            }
            Read::OffsetExtendedSf { register, factored_offset } => {
                Rule::Offset(register, signed(factored_offset)?)
            }
            Read::ValOffset { register, factored_offset } => {
                Rule::ValOffset(register, unsigned(factored_offset)?)
            }
            Read::ValOffsetSf { register, factored_offset } => {
                Rule::ValOffset(register, signed(factored_offset)?)
            }
            Read::Register { dest_register, src_register } => {
                Rule::Register(dest_register, src_register)
            }
            Read::Expression { register, expression } => {
                Rule::Expression(register, raw(expression)?)
            }
            Read::ValExpression { register, expression } => {
                Rule::ValExpression(register, raw(expression)?)
            }
            Read::Restore { register } => Rule::Restore(register),
            Read::RememberState => Rule::RememberState,
            Read::RestoreState => Rule::RestoreState,
            Read::ArgsSize { size } => Rule::ArgsSize(size.try_into().ok()?),
            _ => return None,
        })
    }
}
