//! Writes the hardened file: the original, its code no longer executable, and then
//!
//! 1. an executable segment: the header and the translated code;
//! 2. a read-only segment: new program headers, the origins and the unwind tables;
//! 3. the branch table, which the runtime maps itself.

use cfx_abi::layout::PAGE;
use cfx_abi::module::{Header, LOW_CODE_END, MAGIC, Origin};
use cfx_formats::settings::Masking;
use goblin::elf::ProgramHeader;
use goblin::elf::program_header::{
    PF_R, PF_W, PF_X, PT_GNU_EH_FRAME, PT_GNU_STACK, PT_LOAD, PT_PHDR,
};
use goblin::elf64::program_header::SIZEOF_PHDR;

use super::input::Module;
use crate::Error;
use crate::code::Listing;
use crate::translation::Translation;
use crate::unwind;

/// The most padding to spend on keeping the new program headers at `__ehdr_start + e_phoff`, which is
/// where loaders look for their own.
const PADDING_LIMIT: u64 = 16 << 20;

const HEADER_ROOM: u64 = 128;
const PHOFF_FIELD: usize = 32;
const PHNUM_FIELD: usize = 56;

/// Where the appended bytes start, in memory and in the file.
pub struct Placement {
    address: u64,
    offset: u64,
}

impl Placement {
    pub fn after(module: &Module<'_>) -> Self {
        let base = module
            .segments()
            .next()
            .map_or(0, |first| first.p_vaddr.saturating_sub(first.p_offset));
        let memory_end = module.segments().last().map_or(0, |last| last.p_vaddr + last.p_memsz);
        let memory_end = memory_end.next_multiple_of(PAGE);
        let file_end = (module.file.len() as u64).next_multiple_of(PAGE);
        if (memory_end - base).abs_diff(file_end) > PADDING_LIMIT {
            return Self { address: memory_end, offset: file_end };
        }
        let offset = file_end.max(memory_end - base);
        Self { address: base + offset, offset }
    }

    pub fn code_address(&self) -> u64 {
        self.address + HEADER_ROOM
    }

    fn offset_of(&self, address: u64) -> u64 {
        address - self.address + self.offset
    }

    fn segment(&self, p_type: u32, p_flags: u32, start: u64, end: u64) -> ProgramHeader {
        ProgramHeader {
            p_type,
            p_flags,
            p_offset: self.offset_of(start),
            p_vaddr: start,
            p_paddr: start,
            p_filesz: end - start,
            p_memsz: end - start,
            p_align: if p_type == PT_LOAD { PAGE } else { 4 },
        }
    }
}

pub fn write(
    listing: &Listing<'_>,
    placement: &Placement,
    translation: &Translation,
    masking: &Masking,
) -> Result<Vec<u8>, Error> {
    let module = listing.module;
    let mut segments = without_execution(&module.elf.program_headers);
    segments.retain(|segment| segment.p_type != PT_GNU_EH_FRAME);
    let segment_count = segments.len() + 3;

    let code_end = translation.end;
    // Return addresses are looked up in the branch table too.
    if !module.is_position_independent() && code_end > LOW_CODE_END {
        return Err(Error::TooLarge(
            "it has fixed addresses, and with its translation exceeds 512 MiB",
        ));
    }
    let tables_address = code_end.next_multiple_of(PAGE);
    let origins_address = tables_address + (segment_count * SIZEOF_PHDR) as u64;
    let unwind_address = origins_address + (translation.origins.len() * Origin::SIZE) as u64;
    let unwind = unwind::tables(listing, translation, unwind_address)?;
    let tables_end = unwind_address + unwind.bytes.len() as u64;
    let original = module.code_span();
    let header = Header {
        magic: MAGIC,
        address: placement.address,
        end: code_end,
        original_start: original.start,
        original_end: original.end,
        branch_table_offset: placement.offset_of(tables_end.next_multiple_of(PAGE)),
        origins_address,
        origin_count: translation.origins.len() as u64,
        granule: masking.level.granule().into(),
    };

    let after_loads =
        segments.iter().rposition(|segment| segment.p_type == PT_LOAD).map_or(0, |last| last + 1);
    let new_loads = [
        placement.segment(PT_LOAD, PF_R | PF_X, placement.address, code_end),
        placement.segment(PT_LOAD, PF_R, tables_address, tables_end),
    ];
    segments.splice(after_loads..after_loads, new_loads);
    let unwind_index = unwind_address + unwind.index_offset as u64;
    segments.push(placement.segment(PT_GNU_EH_FRAME, PF_R, unwind_index, tables_end));
    for segment in segments.iter_mut().filter(|segment| segment.p_type == PT_PHDR) {
        *segment = placement.segment(PT_PHDR, PF_R, tables_address, origins_address);
    }

    let segment_count =
        u16::try_from(segment_count).map_err(|_| Error::TooLarge("it has too many segments"))?;
    let mut file = module.file.to_vec();
    file[PHOFF_FIELD..][..8].copy_from_slice(&placement.offset_of(tables_address).to_le_bytes());
    file[PHNUM_FIELD..][..2].copy_from_slice(&segment_count.to_le_bytes());
    file.resize(placement.offset as usize, 0);
    file.extend(header.to_bytes());
    file.resize(placement.offset_of(placement.code_address()) as usize, 0);
    file.extend_from_slice(&translation.code);
    file.resize(placement.offset_of(tables_address) as usize, 0);
    file.extend(segments.iter().flat_map(segment_bytes));
    file.extend(translation.origins.iter().flat_map(|origin| origin.to_bytes()));
    file.extend(unwind.bytes);
    append_branch_table(&mut file, &header, translation);
    Ok(file)
}

/// The same segments, with no right to execute the original code or the stack.
fn without_execution(segments: &[ProgramHeader]) -> Vec<ProgramHeader> {
    let mut segments = segments.to_vec();
    if !segments.iter().any(|segment| segment.p_type == PT_GNU_STACK) {
        segments.push(ProgramHeader {
            p_type: PT_GNU_STACK,
            p_flags: PF_W,
            ..ProgramHeader::default()
        });
    }
    for segment in
        segments.iter_mut().filter(|segment| matches!(segment.p_type, PT_LOAD | PT_GNU_STACK))
    {
        segment.p_flags = segment.p_flags & !PF_X | PF_R;
    }
    segments
}

fn segment_bytes(segment: &ProgramHeader) -> impl Iterator<Item = u8> {
    let kind = u64::from(segment.p_flags) << 32 | u64::from(segment.p_type);
    let ProgramHeader { p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align, .. } = *segment;
    [kind, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align]
        .into_iter()
        .flat_map(u64::to_le_bytes)
}

fn append_branch_table(file: &mut Vec<u8>, header: &Header, translation: &Translation) {
    let entry_offset = |address: u64| {
        (header.branch_table_offset + 4 * (address - header.original_start)) as usize
    };
    file.resize(entry_offset(header.original_end), 0);
    for entry in translation.entries() {
        let distance = entry.translated - entry.original;
        file[entry_offset(entry.original.into())..][..4].copy_from_slice(&distance.to_le_bytes());
    }
}
