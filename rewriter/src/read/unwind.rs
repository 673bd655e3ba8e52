//! Reads a module's unwind entries.

use std::collections::HashMap;
use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    UnwindSection,
};
use goblin::elf::program_header::PT_GNU_EH_FRAME;

use super::call_sites;
use crate::read::module::Module;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// Many entries share a common part, so its length must not count for each. Real ones take 32 bytes.
const LONGEST_COMMON_PART: usize = 256;

pub struct UnwindEntries<'a> {
    pub section: EhFrame<Bytes<'a>>,
    pub bases: BaseAddresses,
    /// Sorted by their code, which is not empty and does not overlap.
    pub entries: Vec<Entry<'a>>,
}

pub struct Entry<'a> {
    pub code: Range<u64>,
    pub description: FrameDescriptionEntry<Bytes<'a>>,
    guarded: Vec<Range<u64>>,
}

impl<'a> UnwindEntries<'a> {
    pub fn of(module: &Module<'a>) -> Self {
        let place = named(module).or_else(|| indexed(module)).or_else(|| recognized(module));
        let (address, bytes) = place.unwrap_or((0, &[]));
        let mut unwind = Self::parse(bytes, address);
        let code = module.code_span();
        unwind.entries.retain(|entry| code.contains(&entry.code.start));
        for entry in &mut unwind.entries {
            entry.code.end = entry.code.end.min(code.end);
            let table = entry.description.lsda().and_then(|table| table.direct().ok());
            let guarded = table.and_then(|it| call_sites::guarded_code(module, it, &entry.code));
            entry.guarded = guarded.unwrap_or_default();
        }
        unwind
    }

    /// Reads as far as the entries make sense: a module runs without them until it unwinds.
    fn parse(bytes: &'a [u8], address: u64) -> Self {
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_address_size(8);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let (mut entries, mut common_parts) = (Vec::new(), HashMap::new());
        let mut records = section.entries(&bases);
        while let Ok(Some(record)) = records.next() {
            match record {
                CieOrFde::Cie(common) if common.entry_len() <= LONGEST_COMMON_PART => {
                    common_parts.insert(common.offset(), common);
                }
                CieOrFde::Cie(_) => {}
                CieOrFde::Fde(partial) => {
                    let parsed = partial.parse(|_, _, offset| {
                        common_parts.get(&offset.0).cloned().ok_or(gimli::Error::NotCiePointer)
                    });
                    entries.extend(parsed.map(|description| Entry {
                        code: description.initial_address()..description.end_address(),
                        description,
                        guarded: Vec::new(),
                    }));
                }
            }
        }
        entries.retain(|entry| !entry.code.is_empty());
        entries.sort_by_key(|entry| entry.code.start);
        entries.dedup_by_key(|entry| entry.code.start);
        // An unwinder takes the last entry that starts at or before an address.
        let mut next_start = u64::MAX;
        for entry in entries.iter_mut().rev() {
            entry.code.end = entry.code.end.min(next_start);
            next_start = entry.code.start;
        }
        Self { section, bases, entries }
    }

    /// The first instruction of each entry.
    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.entries.iter().map(Entry::first_instruction)
    }

    pub fn covers(&self, address: u64) -> bool {
        let after = self.entries.partition_point(|entry| entry.code.start <= address);
        self.entries[..after].last().is_some_and(|entry| entry.code.contains(&address))
    }

    /// The code from which an exception goes to a handler or a clean-up in the same function.
    pub fn guarded_code(&self) -> impl Iterator<Item = Range<u64>> {
        self.entries.iter().flat_map(|entry| entry.guarded.iter().cloned())
    }
}

impl Entry<'_> {
    pub fn is_signal_trampoline(&self) -> bool {
        self.description.is_signal_trampoline()
    }

    /// An unwinder looks up the byte before a return address, and a signal handler's is the start of
    /// the trampoline. So that entry starts one byte early.
    pub fn first_instruction(&self) -> u64 {
        self.code.start + u64::from(self.is_signal_trampoline())
    }
}

fn named<'a>(module: &Module<'a>) -> Option<(u64, &'a [u8])> {
    let section = module.section(".eh_frame")?;
    let bytes = module.bytes_at(section.sh_addr)?.get(..usize::try_from(section.sh_size).ok()?)?;
    Some((section.sh_addr, bytes))
}

fn indexed<'a>(module: &Module<'a>) -> Option<(u64, &'a [u8])> {
    let index =
        module.elf.program_headers.iter().find(|segment| segment.p_type == PT_GNU_EH_FRAME)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.p_vaddr);
    let index =
        EhFrameHdr::new(module.bytes_at(index.p_vaddr)?, LittleEndian).parse(&bases, 8).ok()?;
    let address = index.eh_frame_ptr().direct().ok()?;
    Some((address, module.bytes_at(address)?))
}

/// A static program registers its entries itself. Without section headers nothing in the file points
/// to them, but they start with the common part that every compiler gives to plain functions.
fn recognized<'a>(module: &Module<'a>) -> Option<(u64, &'a [u8])> {
    const AFTER_LENGTH_BYTE: &[u8] = b"\0\0\0\0\0\0\0\x01zR\0\x01\x78\x10\x01";
    let mut segments = module.segments().filter(|_| module.elf.section_headers.is_empty());
    segments.find_map(|segment| {
        let bytes = module.bytes_at(segment.p_vaddr)?;
        let start = memchr::memmem::find(bytes, AFTER_LENGTH_BYTE)?.checked_sub(1)?;
        Some((segment.p_vaddr + start as u64, &bytes[start..]))
    })
}
