//! Writes a function's exception table (its LSDA) again with translated addresses.
//!
//! Only the call sites change. The actions that follow them are copied, and the types stay where they
//! are, reached by an offset that wraps around.

use gimli::{DwEhPe, EndianSlice, LittleEndian, Pointer, Reader, constants as dwarf, leb128};

use super::AddressMap;
use super::input::{Bytes, Entry};

/// The length of a 64-bit offset that wraps around.
const LONGEST_ULEB: usize = 10;

/// The table as it must be at `new_address`, or `None` if the original is not in the usual format.
pub fn translate(
    original: Pointer,
    entry: &Entry<'_>,
    map: &AddressMap<'_, '_>,
    new_address: u64,
) -> Option<Vec<u8>> {
    let address = original.direct().ok()?;
    let whole = EndianSlice::new(map.listing.module.bytes_at(address)?, LittleEndian);
    let mut reader = whole;
    let here = |reader: &Bytes<'_>| address + reader.offset_from(whole) as u64;

    let function = entry.initial_address();
    let pads_base = match DwEhPe(reader.read_u8().ok()?) {
        dwarf::DW_EH_PE_omit => function,
        encoding if encoding.application() == dwarf::DW_EH_PE_pcrel => {
            here(&reader).wrapping_add(number(&mut reader, encoding)?)
        }
        encoding => number(&mut reader, encoding)?,
    };
    let type_encoding = reader.read_u8().ok()?;
    let mut table = vec![dwarf::DW_EH_PE_omit.0, type_encoding];
    if type_encoding != dwarf::DW_EH_PE_omit.0 {
        let types = reader.read_uleb128().ok()?.wrapping_add(here(&reader));
        let offset = types.wrapping_sub(new_address + (table.len() + LONGEST_ULEB) as u64);
        let continues = |group: usize| if group + 1 < LONGEST_ULEB { 0x80 } else { 0 };
        table.extend(
            (0..LONGEST_ULEB).map(|group| (offset >> (7 * group)) as u8 & 0x7f | continues(group)),
        );
    }

    let site_encoding = DwEhPe(reader.read_u8().ok()?);
    let sites_length = reader.read_uleb128().ok()?;
    let mut original_sites = reader.split(sites_length.try_into().ok()?).ok()?;
    let actions = reader;
    let (mut sites, mut actions_length) = (Vec::new(), 0);
    let new_function = map.bound(function);
    while !original_sites.is_empty() {
        let start = function.checked_add(number(&mut original_sites, site_encoding)?)?;
        let end = start.checked_add(number(&mut original_sites, site_encoding)?)?;
        let pad = match number(&mut original_sites, site_encoding)? {
            0 => 0,
            offset => map.entry(pads_base.wrapping_add(offset))?.wrapping_sub(new_function),
        };
        let action = original_sites.read_uleb128().ok()?;
        actions_length = actions_length.max(end_of_actions(actions, action)?);
        for field in
            [map.bound(start) - new_function, map.bound(end) - map.bound(start), pad, action]
        {
            leb128::write::unsigned(&mut sites, field).ok()?;
        }
    }
    table.push(dwarf::DW_EH_PE_uleb128.0);
    leb128::write::unsigned(&mut table, sites.len() as u64).ok()?;
    table.extend(sites);
    table.extend(&actions.slice()[..actions_length]);
    Some(table)
}

/// How far into `actions` the chain that starts at this one-based position reaches.
fn end_of_actions(actions: Bytes<'_>, first: u64) -> Option<usize> {
    /// Ends a chain that loops. A chain has one record for each `catch` around a call.
    const LONGEST_CHAIN: usize = 4096;
    let Some(mut position) = usize::try_from(first).ok()?.checked_sub(1) else {
        return Some(0);
    };
    let mut end = 0;
    for _ in 0..LONGEST_CHAIN {
        let mut record = actions;
        record.skip(position).ok()?;
        record.read_sleb128().ok()?;
        let link_position = record.offset_from(actions);
        let link = record.read_sleb128().ok()?;
        end = end.max(record.offset_from(actions));
        if link == 0 {
            return Some(end);
        }
        position = link_position.checked_add_signed(link.try_into().ok()?)?;
    }
    None
}

fn number(reader: &mut Bytes<'_>, encoding: DwEhPe) -> Option<u64> {
    match encoding.format() {
        dwarf::DW_EH_PE_uleb128 => reader.read_uleb128().ok(),
        dwarf::DW_EH_PE_udata4 => reader.read_u32().ok().map(u64::from),
        dwarf::DW_EH_PE_sdata4 => reader.read_i32().ok().map(|value| i64::from(value) as u64),
        dwarf::DW_EH_PE_absptr | dwarf::DW_EH_PE_udata8 | dwarf::DW_EH_PE_sdata8 => {
            reader.read_u64().ok()
        }
        _ => None,
    }
}
