//! Unwind and exception tables for translated code, whose addresses are the ones on the stack.
//!
//! The sweep's instructions are translated in order, so a range of original code is a range of
//! translated code, and every table carries over by mapping its addresses.

mod call_sites;
mod frames;
pub mod input;

use gimli::{DW_EH_PE_datarel, DW_EH_PE_pcrel, DW_EH_PE_sdata4, DW_EH_PE_udata4};

use crate::Error;
use crate::code::Listing;
use crate::translation::Translation;
use input::UnwindEntries;

pub struct UnwindTables {
    pub bytes: Vec<u8>,
    /// Where in `bytes` the index (`.eh_frame_hdr`) starts. It runs to their end.
    pub index_offset: usize,
}

struct AddressMap<'a, 'file> {
    listing: &'a Listing<'file>,
    translation: &'a Translation,
}

impl AddressMap<'_, '_> {
    /// The translation of the first swept instruction at or after `address`.
    fn bound(&self, address: u64) -> u64 {
        let swept = &self.translation.entries()[..self.listing.instructions.swept];
        let position = swept.partition_point(|entry| u64::from(entry.original) < address);
        self.translation
            .origins
            .get(position)
            .map_or(self.translation.end, |entry| entry.translated.into())
    }

    fn entry(&self, address: u64) -> Option<u64> {
        self.listing
            .instructions
            .at(address)
            .map(|index| self.translation.origins[index].translated.into())
    }
}

/// The tables as they must be at `address`, which is a multiple of eight.
pub fn tables(
    listing: &Listing<'_>,
    translation: &Translation,
    address: u64,
) -> Result<UnwindTables, Error> {
    let map = AddressMap { listing, translation };
    let mut bytes = Vec::new();
    let mut entries = Vec::new();
    for entry in &listing.unwind.entries {
        let call_sites = address + bytes.len() as u64;
        // Without its entry a function cannot be unwound, which stops the program; with the entry
        // but no call sites its handlers would be skipped in silence.
        match entry.lsda().map(|original| call_sites::translate(original, entry, &map, call_sites))
        {
            None => entries.push((entry, None)),
            Some(Some(table)) => {
                bytes.extend(table);
                entries.push((entry, Some(call_sites)));
            }
            Some(None) => {}
        }
    }
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    let frames_address = address + bytes.len() as u64;
    let frames = frames::translate(&entries, &map, frames_address)?;
    bytes.extend(&frames);
    let index_offset = bytes.len();
    bytes.extend(index(
        &UnwindEntries::parse(&frames, frames_address),
        frames_address,
        address + index_offset as u64,
    ));
    Ok(UnwindTables { bytes, index_offset })
}

/// The sorted table in which unwinders search for the entry of an address.
fn index(frames: &UnwindEntries<'_>, frames_address: u64, index_address: u64) -> Vec<u8> {
    const VERSION: u8 = 1;
    let relative = |address: u64| address.wrapping_sub(index_address) as u32;
    let row = |entry: &input::Entry<'_>| {
        (entry.initial_address(), frames_address + entry.offset() as u64)
    };
    let mut rows: Vec<_> = frames.entries.iter().map(row).collect();
    rows.sort_unstable();
    let encodings =
        [DW_EH_PE_pcrel | DW_EH_PE_sdata4, DW_EH_PE_udata4, DW_EH_PE_datarel | DW_EH_PE_sdata4];
    let words = [relative(frames_address).wrapping_sub(4), rows.len() as u32].into_iter();
    let words =
        words.chain(rows.into_iter().flat_map(|(start, entry)| [relative(start), relative(entry)]));
    [VERSION]
        .into_iter()
        .chain(encodings.map(|encoding| encoding.0))
        .chain(words.flat_map(u32::to_le_bytes))
        .collect()
}
