//! Reads a module's unwind entries.

use gimli::{
    BaseAddresses, CieOrFde, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    UnwindSection,
};
use goblin::elf::program_header::PT_GNU_EH_FRAME;

use crate::elf::input::Module;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub type Entry<'a> = FrameDescriptionEntry<Bytes<'a>>;

pub struct UnwindEntries<'a> {
    pub section: EhFrame<Bytes<'a>>,
    pub bases: BaseAddresses,
    pub entries: Vec<Entry<'a>>,
}

impl<'a> UnwindEntries<'a> {
    pub fn of(module: &Module<'a>) -> Self {
        let (address, bytes) = locate(module).unwrap_or((0, &[]));
        Self::parse(bytes, address)
    }

    /// Reads as far as the entries make sense: a module runs without them until it unwinds.
    pub fn parse(bytes: &'a [u8], address: u64) -> Self {
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_address_size(8);
        let bases = BaseAddresses::default().set_eh_frame(address);
        let mut entries = Vec::new();
        let mut records = section.entries(&bases);
        while let Ok(Some(record)) = records.next() {
            if let CieOrFde::Fde(partial) = record {
                entries.extend(partial.parse(EhFrame::cie_from_offset));
            }
        }
        Self { section, bases, entries }
    }

    /// The first instruction of each entry. That of a signal trampoline starts one byte early.
    pub fn starts(&self) -> impl Iterator<Item = u64> {
        let early = |entry: &Entry<'_>| u64::from(entry.cie().is_signal_trampoline());
        self.entries.iter().map(move |entry| entry.initial_address().wrapping_add(early(entry)))
    }
}

fn locate<'a>(module: &Module<'a>) -> Option<(u64, &'a [u8])> {
    if let Some(section) = module.section(".eh_frame") {
        let bytes =
            module.bytes_at(section.sh_addr)?.get(..usize::try_from(section.sh_size).ok()?)?;
        return Some((section.sh_addr, bytes));
    }
    let index =
        module.elf.program_headers.iter().find(|segment| segment.p_type == PT_GNU_EH_FRAME)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index.p_vaddr);
    let index =
        EhFrameHdr::new(module.bytes_at(index.p_vaddr)?, LittleEndian).parse(&bases, 8).ok()?;
    let address = index.eh_frame_ptr().direct().ok()?;
    Some((address, module.bytes_at(address)?))
}
