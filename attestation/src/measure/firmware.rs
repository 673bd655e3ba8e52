//! Checks the tables at the end of an OVMF image before `sev` reads them.
//!
//! That crate indexes by the offsets that it finds there, and panics if they are wrong.

use std::collections::BTreeMap;

const PAGE: usize = 4096;
/// The reset vector follows the table.
const AFTER_TABLE: usize = 32;
/// Each entry of the table ends with its size and its GUID.
const TRAILER: usize = 18;
const METADATA_HEADER: usize = 16;
const SECTION: usize = 12;
const KERNEL_HASHES_SECTION: usize = 0x10;
const KERNEL_HASHES_BYTES: usize = 176;
/// Real sections add up to a few MiB. Each of their pages takes a hash.
const MOST_SECTION_BYTES: usize = 256 << 20;

// GUIDs as they lie in the file, read as big-endian numbers.
const TABLE: u128 = 0xde82b596_b21f_f745_baea_a366c55a082d;
const METADATA: u128 = 0x666588dc_4a98_9847_a75e_5585a7bf67cc;
const KERNEL_HASHES: u128 = 0x1f375572_3b3a_044b_927b_1da6efa8d454;
const RESET_BLOCK: u128 = 0xde71f700_7e1a_cb4f_890e_68c77e2fb44e;

#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("its size is not a whole number of pages")]
    Size,
    #[error("it does not end with an intact table of GUIDs")]
    Table,
    #[error("its SEV metadata is missing or damaged")]
    Metadata,
    #[error("it has no place for the kernel's hashes, so it would boot a kernel unmeasured")]
    KernelHashes,
    #[error("it has no SEV-ES reset address")]
    ResetBlock,
}

/// Returns the address at which the firmware looks for the kernel's hashes.
pub fn check(image: &[u8]) -> Result<usize, Flaw> {
    if image.is_empty() || !image.len().is_multiple_of(PAGE) {
        return Err(Flaw::Size);
    }
    let table = table(image).ok_or(Flaw::Table)?;
    let value = |guid| word(table.get(&guid)?, 0).filter(|value| *value != 0);
    let sections = value(METADATA).and_then(|it| sections(image, it)).ok_or(Flaw::Metadata)?;
    let mut hashes = sections.iter().filter(|(kind, _)| *kind == KERNEL_HASHES_SECTION).peekable();
    let fits = value(KERNEL_HASHES).is_some_and(|at| at % PAGE + KERNEL_HASHES_BYTES <= PAGE);
    if !fits || hashes.peek().is_none() || hashes.any(|(_, size)| *size != PAGE) {
        return Err(Flaw::KernelHashes);
    }
    value(RESET_BLOCK).and(value(KERNEL_HASHES)).ok_or(Flaw::ResetBlock)
}

/// The table is itself an entry, and is read from its end. As in `sev`, the last entry read wins.
fn table(image: &[u8]) -> Option<BTreeMap<u128, &[u8]>> {
    let (_, guid, mut rest) = last_entry(image.get(..image.len().checked_sub(AFTER_TABLE)?)?)?;
    let mut entries = BTreeMap::new();
    while guid == TABLE && rest.len() >= TRAILER {
        let (before, guid, data) = last_entry(rest)?;
        entries.insert(guid, data);
        rest = before;
    }
    (guid == TABLE).then_some(entries)
}

/// What precedes the entry, its GUID and its data.
fn last_entry(bytes: &[u8]) -> Option<(&[u8], u128, &[u8])> {
    let (rest, guid) = bytes.split_last_chunk()?;
    let (rest, size) = rest.split_last_chunk()?;
    let data_bytes = usize::from(u16::from_le_bytes(*size)).checked_sub(TRAILER)?;
    let (before, data) = rest.split_at(rest.len().checked_sub(data_bytes)?);
    Some((before, u128::from_be_bytes(*guid), data))
}

/// The kind and size of each section.
fn sections(image: &[u8], from_end: usize) -> Option<Vec<(usize, usize)>> {
    let metadata = image.get(image.len().checked_sub(from_end)?..)?;
    let (size, count) = (word(metadata, 4)?, word(metadata, 12)?);
    let listed = metadata.get(METADATA_HEADER..size)?.get(..count.checked_mul(SECTION)?)?;
    let section = |bytes| match (word(bytes, 8)?, word(bytes, 4)?) {
        (kind @ (1..=4 | KERNEL_HASHES_SECTION), size) => Some((kind, size)),
        _ => None,
    };
    let sections: Vec<_> = listed.chunks(SECTION).map(section).collect::<Option<_>>()?;
    let total: usize = sections.iter().map(|(_, size)| size).sum();
    (metadata.starts_with(b"ASEV") && total <= MOST_SECTION_BYTES).then_some(sections)
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?).try_into().ok()
}
