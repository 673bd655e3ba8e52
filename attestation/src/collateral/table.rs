//! The table of certificates that a host may supply with a report, as the GHCB specification lays it out.
//!
//! Each entry is a GUID, an offset and a length. An entry of zeros ends them.

use crate::x509::{Certificate, Signed};

const GUID_BYTES: usize = 16;
const ENTRY_BYTES: usize = GUID_BYTES + 8;
/// The specification names five kinds.
const MOST_ENTRIES: usize = 16;

const VCEK: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const ASK: u128 = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782;

/// Passes over whatever is not a certificate. Their contents say what they are, so GUIDs do not matter.
pub fn certificates(table: &[u8]) -> Vec<Certificate> {
    let certificate = |entry: &[u8; ENTRY_BYTES]| {
        let word = |at: usize| u32::from_le_bytes(std::array::from_fn(|index| entry[at + index]));
        let (offset, length) = (word(GUID_BYTES) as usize, word(GUID_BYTES + 4) as usize);
        Certificate::parse(table.get(offset..)?.get(..length)?).ok()
    };
    let entries = table.as_chunks().0.iter().take(MOST_ENTRIES);
    entries.take_while(|entry| **entry != [0; ENTRY_BYTES]).filter_map(certificate).collect()
}

pub fn of(vcek: &Certificate, ask: &Certificate) -> Vec<u8> {
    let (mut entries, mut contents) = (Vec::new(), vec![0; ENTRY_BYTES]);
    for (guid, der) in [(VCEK, vcek.der()), (ASK, ask.der())] {
        entries.extend(guid.to_be_bytes());
        entries.extend(((2 * ENTRY_BYTES + contents.len()) as u32).to_le_bytes());
        entries.extend((der.len() as u32).to_le_bytes());
        contents.extend(der);
    }
    [entries, contents].concat()
}
