//! A function's exception table, its LSDA.

use std::ops::Range;

use gimli::{DwEhPe, EndianSlice, LittleEndian, Reader, constants as dwarf};

use super::module::Module;
use super::unwind::Bytes;

/// The code of a function from which an exception goes to a landing pad. `None` if the table at `address` is not in
/// the usual format.
pub fn guarded_code(
    module: &Module<'_>,
    address: u64,
    function: &Range<u64>,
) -> Option<Vec<Range<u64>>> {
    let mut reader = EndianSlice::new(module.bytes_at(address)?, LittleEndian);
    // Where the pads are, and the types.
    match DwEhPe(reader.read_u8().ok()?) {
        dwarf::DW_EH_PE_omit => {}
        encoding => _ = number(&mut reader, encoding)?,
    }
    if DwEhPe(reader.read_u8().ok()?) != dwarf::DW_EH_PE_omit {
        reader.read_uleb128().ok()?;
    }
    let encoding = DwEhPe(reader.read_u8().ok()?);
    let length = reader.read_uleb128().ok()?;
    let mut rows = reader.split(length.try_into().ok()?).ok()?;

    // Clang lets a table run on into those of the function's other parts. The bound keeps the work
    // linear where many functions name one long table.
    let (mut guarded, mut done) = (Vec::new(), function.start);
    for _ in function.clone() {
        if rows.is_empty() || done >= function.end {
            break;
        }
        let start = function.start.checked_add(number(&mut rows, encoding)?)?;
        let end = start.checked_add(number(&mut rows, encoding)?)?;
        let (pad, _action) = (number(&mut rows, encoding)?, rows.read_uleb128().ok()?);
        let code = start.max(done)..end.min(function.end);
        if !code.is_empty() {
            done = code.end;
            guarded.extend((pad != 0).then_some(code));
        }
    }
    Some(guarded)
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
