//! A function's exception table (its LSDA), and the same for a fragment of its translation.
//!
//! Only the call sites change. The actions and types stay where they are, and the new table reaches
//! them by offsets that wrap around.

use std::ops::Range;

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader, constants as dwarf};

use super::input::Bytes;
use crate::elf::input::Module;
use crate::fragments::Fragment;

/// The length of a 64-bit offset that wraps around.
const LONGEST_ULEB: usize = 10;

pub struct CallSites {
    /// The encoding of the type table, and the address from which it is indexed.
    types: Option<(DwEhPe, u64)>,
    /// Sorted, and within the function.
    sites: Vec<Site>,
}

struct Site {
    code: Range<u64>,
    landing_pad: Option<u64>,
    /// The address of the first action record.
    action: Option<u64>,
}

impl CallSites {
    /// `None` if the table at `address` is not in the usual format.
    pub fn read(module: &Module<'_>, address: u64, function: &Range<u64>) -> Option<Self> {
        let whole = EndianSlice::new(module.bytes_at(address)?, LittleEndian);
        let mut reader = whole;
        let here = |reader: &Bytes<'_>| address + reader.offset_from(whole) as u64;

        let pads_base = match DwEhPe(reader.read_u8().ok()?) {
            dwarf::DW_EH_PE_omit => function.start,
            encoding if encoding.application() == dwarf::DW_EH_PE_pcrel => {
                here(&reader).wrapping_add(number(&mut reader, encoding)?)
            }
            encoding => number(&mut reader, encoding)?,
        };
        let types = match DwEhPe(reader.read_u8().ok()?) {
            dwarf::DW_EH_PE_omit => None,
            encoding => Some((encoding, reader.read_uleb128().ok()?.wrapping_add(here(&reader)))),
        };
        let encoding = DwEhPe(reader.read_u8().ok()?);
        let length = reader.read_uleb128().ok()?;
        let mut rows = reader.split(length.try_into().ok()?).ok()?;
        let actions = here(&reader);

        // Clang lets a table run on into those of the function's other parts. The bound keeps the work
        // linear where many functions name one long table.
        let (mut sites, mut done) = (Vec::new(), function.start);
        for _ in function.clone() {
            if rows.is_empty() || done >= function.end {
                break;
            }
            let start = function.start.checked_add(number(&mut rows, encoding)?)?;
            let end = start.checked_add(number(&mut rows, encoding)?)?;
            let (pad, action) = (number(&mut rows, encoding)?, rows.read_uleb128().ok()?);
            let code = start.max(done)..end.min(function.end);
            if !code.is_empty() {
                done = code.end;
                sites.push(Site {
                    code,
                    landing_pad: (pad != 0).then(|| pads_base.wrapping_add(pad)),
                    action: action.checked_sub(1).map(|offset| actions.wrapping_add(offset)),
                });
            }
        }
        Some(Self { types, sites })
    }

    pub fn guarded_code(&self) -> impl Iterator<Item = Range<u64>> {
        self.sites.iter().filter(|site| site.landing_pad.is_some()).map(|site| site.code.clone())
    }

    fn position_of(&self, address: u64) -> Option<usize> {
        let position = self.sites.partition_point(|site| site.code.end <= address);
        self.sites.get(position)?.code.contains(&address).then_some(position)
    }

    /// The table of `fragment` as it must be at `address`. `translation_of` finds the landing pads.
    pub fn write(
        &self,
        fragment: &Fragment<'_>,
        address: u64,
        translation_of: impl Fn(u64) -> Option<u64>,
    ) -> Option<Vec<u8>> {
        let mut parts: Vec<(Range<u64>, usize)> = Vec::new();
        for (code, original) in fragment.pieces() {
            match (self.position_of(original), parts.last_mut()) {
                (Some(site), Some((part, same))) if *same == site && part.end == code.start => {
                    part.end = code.end;
                }
                (site, _) => parts.extend(site.map(|site| (code, site))),
            }
        }
        let (mut rows, mut action_fields) = (Vec::new(), Vec::new());
        for (code, site) in parts {
            let Site { landing_pad, action, .. } = self.sites[site];
            let pad = landing_pad.map_or(Some(fragment.code.start), &translation_of)?;
            let offsets = [code.start - fragment.code.start, code.end - code.start];
            for field in offsets.into_iter().chain([pad.wrapping_sub(fragment.code.start)]) {
                gimli::leb128::write::unsigned(&mut rows, field).ok()?;
            }
            action_fields.extend(action.map(|action| (rows.len(), action)));
            rows.resize(rows.len() + action.map_or(1, |_| LONGEST_ULEB), 0);
        }

        let mut table = vec![dwarf::DW_EH_PE_omit.0];
        match self.types {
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
}

fn longest_uleb(number: u64) -> [u8; LONGEST_ULEB] {
    let continues = |group: usize| if group + 1 < LONGEST_ULEB { 0x80 } else { 0 };
    std::array::from_fn(|group| (number >> (7 * group)) as u8 & 0x7f | continues(group))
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
