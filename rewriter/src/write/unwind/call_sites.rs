//! The exception table of a fragment of translated code.
//!
//! Only the call sites change. The actions and types stay where they are, and the new table reaches
//! them by offsets that wrap around.

use std::ops::Range;

use gimli::constants as dwarf;

use crate::read::call_sites::{CallSites, Site};
use crate::write::fragments::Fragment;

/// The length of a 64-bit offset that wraps around.
const LONGEST_ULEB: usize = 10;

/// The table of `fragment` as it must be at `address`. `translation_of` finds the landing pads.
pub fn write(
    original_table: &CallSites,
    fragment: &Fragment<'_>,
    address: u64,
    translation_of: impl Fn(u64) -> Option<u64>,
) -> Option<Vec<u8>> {
    let mut parts: Vec<(Range<u64>, usize)> = Vec::new();
    for (code, original) in fragment.pieces() {
        match (original_table.position_of(original), parts.last_mut()) {
            (Some(site), Some((part, same))) if *same == site && part.end == code.start => {
                part.end = code.end;
            }
            (site, _) => parts.extend(site.map(|site| (code, site))),
        }
    }
    let (mut rows, mut action_fields) = (Vec::new(), Vec::new());
    for (code, site) in parts {
        let Site { landing_pad, action, .. } = original_table.sites[site];
        let pad = landing_pad.map_or(Some(fragment.code.start), &translation_of)?;
        let offsets = [code.start - fragment.code.start, code.end - code.start];
        for field in offsets.into_iter().chain([pad.wrapping_sub(fragment.code.start)]) {
            gimli::leb128::write::unsigned(&mut rows, field).ok()?;
        }
        action_fields.extend(action.map(|action| (rows.len(), action)));
        rows.resize(rows.len() + action.map_or(1, |_| LONGEST_ULEB), 0);
    }

    let mut table = vec![dwarf::DW_EH_PE_omit.0];
    match original_table.types {
        None => table.push(dwarf::DW_EH_PE_omit.0),
        Some((encoding, types)) => {
            table.push(encoding.0);
            let field_end = address + (table.len() + LONGEST_ULEB) as u64;
            table.extend(longest_uleb(types.wrapping_sub(field_end)));
        }
    }
    table.push(dwarf::DW_EH_PE_uleb128.0);
    gimli::leb128::write::unsigned(&mut table, rows.len() as u64).ok()?;
    // Actions are counted from one, from the end of the rows.
    let before_actions = address + (table.len() + rows.len()) as u64 - 1;
    for (field, action) in action_fields {
        rows[field..][..LONGEST_ULEB]
            .copy_from_slice(&longest_uleb(action.wrapping_sub(before_actions)));
    }
    table.extend(rows);
    Some(table)
}

fn longest_uleb(number: u64) -> [u8; LONGEST_ULEB] {
    let continues = |group: usize| if group + 1 < LONGEST_ULEB { 0x80 } else { 0 };
    std::array::from_fn(|group| (number >> (7 * group)) as u8 & 0x7f | continues(group))
}
