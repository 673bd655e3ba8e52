//! Which function of an ELF file holds an address.

use addr2line::gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use goblin::elf::Elf;
use goblin::elf::program_header::PT_GNU_EH_FRAME;
use goblin::elf::sym::{STT_FUNC, STT_GNU_IFUNC};

use super::bytes_at;
use super::debug_files::section;

/// A name, and the distance from its address.
pub type Symbol = (String, u64);

/// The function symbols of one file, as start, size and name.
pub struct Functions<'a>(Vec<(u64, u64, &'a str)>);

impl<'a> Functions<'a> {
    pub fn of(file: &'a [u8]) -> Self {
        let Ok(elf) = Elf::parse(file) else { return Self(Vec::new()) };
        let tables = [(&elf.syms, &elf.strtab), (&elf.dynsyms, &elf.dynstrtab)].into_iter();
        let all = tables.flat_map(|(symbols, names)| symbols.iter().map(move |it| (it, names)));
        let functions = all
            .filter(|(it, _)| matches!(it.st_type(), STT_FUNC | STT_GNU_IFUNC) && it.st_shndx != 0)
            .filter_map(|(it, names)| Some((it.st_value, it.st_size, names.get_at(it.st_name)?)));
        Self(functions.collect())
    }

    /// The innermost function that holds `address`, by the plainest of its names.
    pub fn containing(&self, address: u64) -> Option<Symbol> {
        let holding = self.0.iter().filter_map(|&(start, size, name)| {
            Some((name, address.checked_sub(start).filter(|offset| *offset < size.max(1))?))
        });
        let (name, offset) = holding.min_by_key(|(name, offset)| (*offset, name.len(), *name))?;
        Some((name.into(), offset))
    }
}

/// Where the unwind entry that covers `address` starts. Stripping leaves those entries.
pub(super) fn unwound_start(file: &[u8], elf: &Elf, address: u64) -> Option<u64> {
    let Some(index) = elf.program_headers.iter().find(|it| it.p_type == PT_GNU_EH_FRAME) else {
        // A static program has no index of them.
        let header = section(elf, ".eh_frame")?;
        let bases = BaseAddresses::default().set_eh_frame(header.sh_addr);
        let entries = EhFrame::new(file.get(header.file_range()?)?, LittleEndian);
        let entry = entries.fde_for_address(&bases, address, EhFrame::cie_from_offset);
        return Some(entry.ok()?.initial_address());
    };
    let index = index.p_vaddr;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index);
    let index = EhFrameHdr::new(bytes_at(file, elf, index)?, LittleEndian).parse(&bases, 8).ok()?;
    let entries = index.eh_frame_ptr().direct().ok()?;
    let bases = bases.set_eh_frame(entries);
    let entries = EhFrame::new(bytes_at(file, elf, entries)?, LittleEndian);
    let entry = index.table()?.fde_for_address(&entries, &bases, address, EhFrame::cie_from_offset);
    Some(entry.ok()?.initial_address())
}
