//! Source lines and inlined functions, from DWARF.

use std::borrow::Cow;
use std::convert::Infallible;
use std::io::Read;

use addr2line::Context;
use addr2line::gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};
use cfx_formats::finding::Frame;
use goblin::elf::Elf;
use goblin::elf::section_header::SHF_COMPRESSED;

use super::debug_files::section;

/// The size of `Elf64_Chdr`, and the values of its first word.
const COMPRESSION_HEADER: usize = 24;
const ZLIB: u32 = 1;
const ZSTD: u32 = 2;
const LARGEST_SECTION: u64 = 1 << 30;

pub fn has_lines(file: &[u8]) -> bool {
    Elf::parse(file).is_ok_and(|elf| section(&elf, SectionId::DebugLine.name()).is_some())
}

/// Damaged information leaves the frames as they are.
pub fn add(file: &[u8], supplement: Option<&[u8]>, frames: &mut [Frame]) -> Option<()> {
    let (sections, shared) = (sections(file)?, sections(supplement.unwrap_or_default()));
    let dwarf = match &shared {
        Some(shared) => sections.borrow_with_sup(shared, |it| reader(it)),
        None => sections.borrow(|it| reader(it)),
    };
    let context = Context::from_dwarf(dwarf).ok()?;
    for frame in frames {
        let Ok(mut nested) = context.find_frames(frame.address).skip_all_loads() else { continue };
        let mut names = Vec::new();
        while let Ok(Some(addr2line::Frame { function, location, .. })) = nested.next() {
            if let Some(location) = location.filter(|_| names.is_empty()) {
                (frame.file, frame.line) = (location.file.map(String::from), location.line);
            }
            names.push(function.and_then(|name| name.demangle().ok().map(Cow::into_owned)));
        }
        let outermost = names.pop().flatten();
        frame.symbol = frame.symbol.take().or(outermost);
        frame.inlined = names.into_iter().flatten().collect();
    }
    Some(())
}

fn reader(bytes: &[u8]) -> EndianSlice<'_, LittleEndian> {
    EndianSlice::new(bytes, LittleEndian)
}

fn sections(file: &[u8]) -> Option<DwarfSections<Cow<'_, [u8]>>> {
    let elf = Elf::parse(file).ok()?;
    let load = |id| Ok::<_, Infallible>(contents(file, &elf, id).unwrap_or_default());
    DwarfSections::load(load).ok()
}

fn contents<'a>(file: &'a [u8], elf: &Elf, id: SectionId) -> Option<Cow<'a, [u8]>> {
    // These are large, and tell only where variables are.
    if matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists) {
        return None;
    }
    let header = section(elf, id.name())?;
    let stored = file.get(header.file_range()?)?;
    if header.sh_flags & u64::from(SHF_COMPRESSED) == 0 {
        return Some(stored.into());
    }
    let packed = stored.get(COMPRESSION_HEADER..)?;
    let decoder: Box<dyn Read> = match u32::from_le_bytes(*stored.first_chunk()?) {
        ZLIB => Box::new(flate2::bufread::ZlibDecoder::new(packed)),
        ZSTD => Box::new(zstd::Decoder::with_buffer(packed).ok()?),
        _ => return None,
    };
    let mut bytes = Vec::new();
    decoder.take(LARGEST_SECTION).read_to_end(&mut bytes).ok()?;
    Some(bytes.into())
}
