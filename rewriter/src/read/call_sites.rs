//! A function's exception table, its LSDA.

use std::ops::Range;

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader, constants as dwarf};

use super::module::Module;
use super::unwind::Bytes;

pub struct CallSites {
    /// The encoding of the type table, and the address from which it is indexed.
    pub types: Option<(DwEhPe, u64)>,
    /// Sorted, and within the function.
    pub sites: Vec<Site>,
}

pub struct Site {
    pub code: Range<u64>,
    pub landing_pad: Option<u64>,
    /// The address of the first action record.
    pub action: Option<u64>,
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

    pub fn position_of(&self, address: u64) -> Option<usize> {
        let position = self.sites.partition_point(|site| site.code.end <= address);
        self.sites.get(position)?.code.contains(&address).then_some(position)
    }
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
