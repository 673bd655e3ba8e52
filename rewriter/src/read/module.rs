//! Reads an ELF file, and refuses one that cannot be hardened.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use goblin::container::{Container, Ctx, Endian};
use goblin::elf::dynamic::DF_TEXTREL;
use goblin::elf::header::{
    self, ELFCLASS32, ELFDATA2MSB, ELFMAG, EM_386, EM_X86_64, ET_DYN, ET_EXEC,
};
use goblin::elf::program_header::{PT_GNU_RELRO, PT_LOAD};
use goblin::elf::reloc::{R_X86_64_GLOB_DAT, R_X86_64_IRELATIVE, R_X86_64_JUMP_SLOT};
use goblin::elf::sym::{STT_FUNC, STT_GNU_IFUNC};
use goblin::elf::{Elf, Header, ProgramHeader, SectionHeader, Sym};
use goblin::elf64::header::SIZEOF_EHDR;

use super::{linkage, marks, origins};
use crate::Error;

/// Leaves room for those that cfx adds below the numbers that have a special meaning.
pub const MOST_SECTIONS: usize = 65_000;

/// Translated code must reach all of the original with 32-bit displacements.
const ADDRESS_LIMIT: u64 = 3 << 29;
const CODE_SPAN_LIMIT: u64 = 256 << 20;
/// The branch table covers the gaps between code segments too, so a small file must not have wide ones.
const CODE_GAP_LIMIT: u64 = 8 << 20;
/// Addresses are looked up by walking the segments. Real files have fewer than 20.
const MOST_SEGMENTS: u16 = 128;

pub const ELF64: Ctx = Ctx { container: Container::Big, le: Endian::Little };

/// A loadable x86-64 file whose segments lie within it and below [`ADDRESS_LIMIT`].
pub struct Module<'a> {
    pub file: &'a [u8],
    pub elf: Elf<'a>,
    /// Whether it may call `cfx_classify`, which can give masks to its read-only data.
    classifies: bool,
}

impl<'a> Module<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        check_identity(file)?;
        check_length(file)?;
        let classifies = memchr::memmem::find(file, &cfx_abi::marker::CLASSIFY).is_some();
        let module = Self { file, elf: Elf::parse(file).map_err(malformed)?, classifies };
        module.check_segments()?;
        module.check_contents()?;
        linkage::check_size(&module.elf)?;
        Ok(module)
    }

    pub fn segments(&self) -> impl Iterator<Item = &ProgramHeader> {
        self.elf.program_headers.iter().filter(|segment| segment.p_type == PT_LOAD)
    }

    pub fn is_position_independent(&self) -> bool {
        self.elf.header.e_type == ET_DYN
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn bytes_at(&self, address: u64) -> Option<&'a [u8]> {
        bytes_at(self.file, &self.elf.program_headers, address)
    }

    /// The sorted, disjoint ranges that may hold code.
    pub fn code_ranges(&self) -> Vec<Range<u64>> {
        let in_file = |segment: &ProgramHeader| segment.p_vaddr..segment.p_vaddr + segment.p_filesz;
        self.segments().filter(|segment| segment.is_executable()).map(in_file).collect()
    }

    /// Where the section headers, if there are any, say that code is.
    pub fn code_sections(&self) -> Vec<Range<u64>> {
        let sections = self.elf.section_headers.iter().filter(|section| section.is_executable());
        sections
            .map(|section| section.sh_addr..section.sh_addr.saturating_add(section.sh_size))
            .collect()
    }

    /// The whole pages that [`Self::code_ranges`] touch.
    pub fn code_span(&self) -> Range<u64> {
        let ranges = self.code_ranges();
        let start = ranges.first().map_or(0, |range| range.start);
        let end = ranges.last().map_or(0, |range| range.end);
        start / PAGE * PAGE..end.next_multiple_of(PAGE)
    }

    /// The pages before the first segment that is writable, or whose tail the loader has to zero, if they
    /// never get a mask.
    pub fn constants(&self) -> Range<u64> {
        if self.classifies {
            return 0..0;
        }
        let is_written = |it: &&ProgramHeader| it.is_write() || it.p_memsz > it.p_filesz;
        let read_only = || self.segments().take_while(|segment| !is_written(segment));
        let start = read_only().next().map_or(0, |first| first.p_vaddr / PAGE * PAGE);
        let end = read_only().last().map_or(0, |last| last.p_vaddr + last.p_memsz);
        let writable = self.segments().find(is_written);
        let limit = writable.map_or(u64::MAX, |first| first.p_vaddr / PAGE * PAGE);
        start..end.next_multiple_of(PAGE).min(limit).max(start)
    }

    /// What the loader makes read-only once it has relocated the file.
    pub fn frozen_data(&self) -> Range<u64> {
        let segment = self.elf.program_headers.iter().find(|it| it.p_type == PT_GNU_RELRO);
        segment
            .map_or(0..0, |it| it.p_vaddr..it.p_vaddr.saturating_add(it.p_memsz).min(ADDRESS_LIMIT))
    }

    pub fn section(&self, name: &str) -> Option<&SectionHeader> {
        self.elf.section_headers.iter().find(|section| self.name_of(section) == Some(name))
    }

    pub fn name_of(&self, section: &SectionHeader) -> Option<&'a str> {
        self.elf.shdr_strtab.get_at(section.sh_name)
    }

    /// How much of the file's start holds its header and segments.
    pub fn loaded_length(&self) -> usize {
        let filled = self.elf.program_headers.iter().filter(|segment| segment.p_filesz > 0);
        let ends = filled.map(|segment| segment.p_offset.saturating_add(segment.p_filesz) as usize);
        ends.fold(SIZEOF_EHDR, usize::max).min(self.file.len())
    }

    /// The dynamic symbols and then the others, each with its name.
    pub fn symbols(&self) -> impl Iterator<Item = (Sym, &'a str)> {
        let elf = &self.elf;
        [(&elf.dynsyms, &elf.dynstrtab), (&elf.syms, &elf.strtab)].into_iter().flat_map(
            |(symbols, names)| {
                symbols.iter().map(|it| (it, names.get_at(it.st_name).unwrap_or_default()))
            },
        )
    }

    /// The entry point and every function symbol.
    pub fn named_functions(&self) -> impl Iterator<Item = u64> {
        let symbols = self.elf.dynsyms.iter().chain(self.elf.syms.iter());
        let functions =
            symbols.filter(|symbol| matches!(symbol.st_type(), STT_FUNC | STT_GNU_IFUNC));
        functions.map(|symbol| symbol.st_value).chain([self.elf.entry])
    }

    /// The words that the loader fills with the address of a function or variable that it looked up.
    pub fn bound_slots(&self) -> impl Iterator<Item = u64> {
        let lazy = self.elf.pltrelocs.iter();
        let lazy =
            lazy.filter(|entry| matches!(entry.r_type, R_X86_64_JUMP_SLOT | R_X86_64_IRELATIVE));
        let eager = self.elf.dynrelas.iter().filter(|entry| entry.r_type == R_X86_64_GLOB_DAT);
        lazy.chain(eager).map(|entry| entry.r_offset)
    }

    fn check_segments(&self) -> Result<(), Error> {
        let mut previous_end = 0;
        for segment in self.segments() {
            if segment.p_vaddr < previous_end || segment.p_filesz > segment.p_memsz {
                return Err(malformed("its segments overlap or are out of order"));
            }
            if segment.p_vaddr % PAGE != segment.p_offset % PAGE {
                return Err(malformed("a segment is misaligned"));
            }
            previous_end = segment.p_vaddr.saturating_add(segment.p_memsz);
            if previous_end > ADDRESS_LIMIT {
                return Err(Error::TooLarge("its segments end above 1.5 GiB"));
            }
        }
        if previous_end == 0 {
            return Err(Error::NotLoadable);
        }
        let code = self.code_span();
        if code.end - code.start > CODE_SPAN_LIMIT {
            return Err(Error::TooLarge("it has more than 256 MiB of code"));
        }
        let code_bytes: u64 = self.code_ranges().iter().map(|range| range.end - range.start).sum();
        if code_bytes > self.file.len() as u64 {
            return Err(malformed("its code segments overlap in the file"));
        }
        if code.end - code.start > self.file.len() as u64 + CODE_GAP_LIMIT {
            return Err(Error::TooLarge(
                "its code segments lie further apart than its length and 8 MiB",
            ));
        }
        Ok(())
    }

    fn check_contents(&self) -> Result<(), Error> {
        let dynamic = self.elf.dynamic.as_ref().map(|dynamic| &dynamic.info);
        if marks::is_launcher(self)
            || origins::header(self.file, &self.elf.program_headers).is_some()
        {
            Err(Error::AlreadyHardened)
        } else if let Some(refusal) = marks::refusal(self) {
            Err(refusal)
        } else if dynamic.is_some_and(|info| info.textrel || info.flags & DF_TEXTREL != 0) {
            Err(Error::TextRelocations)
        } else {
            Ok(())
        }
    }
}

pub fn bytes_at<'a>(file: &'a [u8], segments: &[ProgramHeader], address: u64) -> Option<&'a [u8]> {
    segments.iter().filter(|segment| segment.p_type == PT_LOAD).find_map(|segment| {
        let skip = address.checked_sub(segment.p_vaddr).filter(|skip| *skip < segment.p_filesz)?;
        let content = file.get(usize::try_from(segment.p_offset).ok()?..)?;
        content.get(usize::try_from(skip).ok()?..usize::try_from(segment.p_filesz).ok()?)
    })
}

pub fn program_headers(file: &[u8], header: &Header) -> Result<Vec<ProgramHeader>, Error> {
    ProgramHeader::parse(file, header.e_phoff as usize, header.e_phnum.into(), ELF64)
        .map_err(malformed)
}

fn check_identity(file: &[u8]) -> Result<(), Error> {
    if file.starts_with(b"#!") {
        return Err(Error::Script);
    }
    if !file.starts_with(ELFMAG) {
        return Err(Error::NotElf);
    }
    let Some(&[_, _, _, _, class, byte_order, .., first, second]) = file.first_chunk::<20>() else {
        return require_length(file, SIZEOF_EHDR as u64);
    };
    let machine = match byte_order {
        ELFDATA2MSB => u16::from_be_bytes([first, second]),
        _ => u16::from_le_bytes([first, second]),
    };
    match machine {
        EM_386 | EM_X86_64 if class == ELFCLASS32 => Err(Error::ThirtyTwoBit),
        EM_X86_64 if byte_order != ELFDATA2MSB => Ok(()),
        header::EM_ARM => Err(Error::Architecture("32-bit Arm".into())),
        header::EM_AARCH64 => Err(Error::Architecture("64-bit Arm (AArch64)".into())),
        other => Err(Error::Architecture(header::machine_to_str(other).into())),
    }
}

fn check_length(file: &[u8]) -> Result<(), Error> {
    require_length(file, SIZEOF_EHDR as u64)?;
    let header = Elf::parse_header(file).map_err(malformed)?;
    if !matches!(header.e_type, ET_EXEC | ET_DYN) {
        return Err(Error::NotLoadable);
    }
    if header.e_phnum > MOST_SEGMENTS {
        return Err(Error::TooLarge("it has more than 128 program headers"));
    }
    let counts_sections_elsewhere = header.e_shnum == 0 && header.e_shoff != 0;
    if usize::from(header.e_shnum) > MOST_SECTIONS || counts_sections_elsewhere {
        return Err(Error::TooLarge("it has more than 65,000 sections"));
    }
    let table_end = |offset: u64, count: u16, size: u16| {
        offset.saturating_add(u64::from(count) * u64::from(size))
    };
    let segments_end = table_end(header.e_phoff, header.e_phnum, header.e_phentsize);
    let sections_end = table_end(header.e_shoff, header.e_shnum, header.e_shentsize);
    require_length(file, segments_end.max(sections_end))?;
    let segments = program_headers(file, &header)?;
    let ends = segments.iter().filter(|segment| segment.p_type == PT_LOAD && segment.p_filesz > 0);
    let ends = ends.map(|segment| segment.p_offset.saturating_add(segment.p_filesz));
    require_length(file, ends.max().unwrap_or(0))
}

fn require_length(file: &[u8], needed: u64) -> Result<(), Error> {
    let length = file.len() as u64;
    if length < needed { Err(Error::Truncated { length, needed }) } else { Ok(()) }
}

pub fn malformed(cause: impl ToString) -> Error {
    Error::Malformed(cause.to_string())
}
