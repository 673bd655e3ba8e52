//! From an address in translated code back to the original instruction.

use cfx_abi::module::{Header, Origin};
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::{Elf, ProgramHeader};

use super::module::{bytes_at, program_headers};

/// The header of a hardened file, given its program headers.
pub fn header(file: &[u8], segments: &[ProgramHeader]) -> Option<Header> {
    let code =
        segments.iter().find(|segment| segment.p_type == PT_LOAD && segment.is_executable())?;
    Header::parse(bytes_at(file, segments, code.p_vaddr)?)
}

/// Both addresses are virtual addresses of the ELF file.
pub fn original_address(hardened_elf: &[u8], translated_address: u64) -> Option<u64> {
    let segments = program_headers(hardened_elf, &Elf::parse_header(hardened_elf).ok()?).ok()?;
    let header =
        header(hardened_elf, &segments).filter(|header| translated_address < header.end)?;
    let size = usize::try_from(header.origin_count).ok()?.checked_mul(Origin::SIZE)?;
    let table = bytes_at(hardened_elf, &segments, header.origins_address)?.get(..size)?;
    Origin::find(table, translated_address).map(|origin| origin.original.into())
}

/// The original's address for one in translated code. An address in the original code stands for itself.
pub fn program_address(hardened_elf: &[u8], address: u64) -> Option<u64> {
    let segments = program_headers(hardened_elf, &Elf::parse_header(hardened_elf).ok()?).ok()?;
    let header = header(hardened_elf, &segments)?;
    let is_original = (header.original_start..header.original_end).contains(&address);
    if is_original { Some(address) } else { original_address(hardened_elf, address) }
}
