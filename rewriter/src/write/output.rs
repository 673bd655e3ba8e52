//! Writes the hardened file: what is loaded of the original, its code no longer executable, and then
//!
//! 1. an executable segment: the header and the translated code;
//! 2. a read-only segment: new program headers, the origins and the branch table, which the runtime maps a second time;
//! 3. what only debuggers read.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_abi::module::{Header, LOW_CODE_END, MAGIC};
use goblin::elf::program_header::{PF_R, PF_W, PF_X, PT_DYNAMIC, PT_GNU_STACK, PT_LOAD, PT_PHDR};
use goblin::elf::section_header::{SHF_ALLOC, SHF_EXECINSTR, SHT_PROGBITS};
use goblin::elf::{ProgramHeader, SectionHeader};
use goblin::elf64::program_header::SIZEOF_PHDR;

use super::{debugging, sections};
use crate::Error;
use crate::program::Program;
use crate::read::module::Module;
use crate::write::translation::Translation;
use cfx_x86::assembler::BREAKPOINT;

/// The most padding to spend on keeping the new program headers at `__ehdr_start + e_phoff`, which is
/// where loaders look for their own.
const PADDING_LIMIT: u64 = 16 << 20;

const HEADER_ROOM: u64 = 128;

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
        let file_end = (module.loaded_length() as u64).next_multiple_of(PAGE);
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

    fn segment(
        &self,
        p_type: u32,
        p_flags: u32,
        Range { start, end }: Range<u64>,
    ) -> ProgramHeader {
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

/// A file that grows by loaded sections.
struct Output<'a> {
    placement: &'a Placement,
    file: Vec<u8>,
    sections: Vec<(&'static str, SectionHeader)>,
}

impl Output<'_> {
    /// Pads the file, and returns the address of its end.
    fn align(&mut self, alignment: u64) -> u64 {
        self.file.resize(self.file.len().next_multiple_of(alignment as usize), 0);
        self.file.len() as u64 - self.placement.offset + self.placement.address
    }

    /// Returns the addresses of what `fill` appends.
    fn section(
        &mut self,
        name: &'static str,
        alignment: u64,
        fill: impl FnOnce(&mut Vec<u8>),
    ) -> Range<u64> {
        let (sh_addr, sh_offset) = (self.align(alignment), self.file.len() as u64);
        fill(&mut self.file);
        let sh_size = self.file.len() as u64 - sh_offset;
        let flags = if self.sections.is_empty() { SHF_ALLOC | SHF_EXECINSTR } else { SHF_ALLOC };
        let kind = sections::kind(SHT_PROGBITS, flags, alignment);
        if sh_size > 0 {
            self.sections.push((name, SectionHeader { sh_addr, sh_offset, sh_size, ..kind }));
        }
        sh_addr..sh_addr + sh_size
    }

    fn overwrite(&mut self, address: u64, bytes: impl Iterator<Item = u8>) {
        let room = &mut self.file[self.placement.offset_of(address) as usize..];
        room.iter_mut().zip(bytes).for_each(|(old, new)| *old = new);
    }
}

pub fn write(
    program: &Program<'_>,
    placement: &Placement,
    translation: &Translation,
) -> Result<Vec<u8>, Error> {
    let module = program.module;
    // The return addresses of linearized runs are looked up in the branch table too.
    if !module.is_position_independent() && translation.end > LOW_CODE_END {
        return Err(Error::TooLarge(
            "it has fixed addresses, and with its translation exceeds 512 MiB",
        ));
    }
    let mut segments = without_execution(&module.elf.program_headers);

    let file = module.file[..module.loaded_length()].to_vec();
    let mut output = Output { placement, file, sections: Vec::new() };
    output.file.resize(placement.offset as usize, 0);
    let code = output.section(".cfx.text", 16, |file| {
        file.extend([0; HEADER_ROOM as usize]);
        file.extend(&translation.code);
        // GNU strip puts the program headers directly after this section.
        file.resize(file.len().next_multiple_of(PAGE as usize), BREAKPOINT);
    });
    let headers_start = output.align(PAGE);
    output.file.resize(output.file.len() + (segments.len() + 2) * SIZEOF_PHDR, 0);
    let headers = headers_start..output.align(8);
    let origins = output.section(".cfx.origins", 8, |file| {
        file.extend(translation.origins.iter().flat_map(|origin| origin.to_bytes()));
        file.extend(translation.correction_numbers.iter().flat_map(|it| it.to_le_bytes()));
        file.resize(file.len().next_multiple_of(16), 0);
        let words = translation.corrections.iter().flat_map(|it| [it.public, it.as_stored]);
        file.extend(words.flat_map(u128::to_le_bytes));
    });
    let original = pages_with_code(translation);
    let branches =
        output.section(".cfx.branches", PAGE, |file| branch_table(file, &original, translation));

    let dynamic = segments.iter().find(|segment| segment.p_type == PT_DYNAMIC);
    let header = Header {
        magic: MAGIC,
        address: code.start,
        end: translation.end,
        original_start: original.start,
        original_end: original.end,
        branch_table_offset: branches.start - code.start,
        origins_address: origins.start,
        origin_count: translation.origins.len() as u64,
        dynamic_address: dynamic.map_or(0, |segment| segment.p_vaddr),
        constants_start: module.constants().start,
        constants_end: module.constants().end,
        needs_turns: translation.needs_turns.into(),
        masks_everything: translation.masks_everything.into(),
        has_avx512: translation.has_avx512.into(),
        binding_count: translation.links.bindings as u64,
        shortcut_count: translation.links.shortcuts as u64,
    };
    output.overwrite(code.start, header.to_bytes());

    let after_loads =
        segments.iter().rposition(|segment| segment.p_type == PT_LOAD).map_or(0, |last| last + 1);
    let new_loads = [
        placement.segment(PT_LOAD, PF_R | PF_X, code),
        placement.segment(PT_LOAD, PF_R, headers.start..branches.end),
    ];
    segments.splice(after_loads..after_loads, new_loads);
    for segment in segments.iter_mut().filter(|segment| segment.p_type == PT_PHDR) {
        *segment = placement.segment(PT_PHDR, PF_R, headers.clone());
    }
    output.overwrite(headers.start, segments.iter().flat_map(sections::segment_bytes));
    sections::set_segments(&mut output.file, placement.offset_of(headers.start), segments.len());
    debugging::append(&mut output.file, output.sections, program, translation)?;
    Ok(output.file)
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

/// A code segment may hold as much data again, which needs no entries in the branch table.
fn pages_with_code(translation: &Translation) -> Range<u64> {
    let pages = || translation.entries().iter().map(|entry| u64::from(entry.original) / PAGE);
    pages().min().unwrap_or(0) * PAGE..pages().max().map_or(0, |last| last + 1) * PAGE
}

fn branch_table(file: &mut Vec<u8>, code: &Range<u64>, translation: &Translation) {
    let start = file.len();
    let entry_offset = |address: u64| start + 4 * (address - code.start) as usize;
    file.resize(entry_offset(code.end), 0);
    let baseline = translation.entries().iter().map(|entry| (entry.original, entry.translated));
    for (original, translated) in baseline.chain(translation.fast_entries.iter().copied()) {
        let distance = translated - original;
        file[entry_offset(original.into())..][..4].copy_from_slice(&distance.to_le_bytes());
    }
}
