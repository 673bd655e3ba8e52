//! Lets `dladdr` name a return address, which is an address in translated code.
//!
//! `dladdr` walks every dynamic symbol, while a look-up by name goes through a hash. So each exported
//! function gets a twin for each stretch of its translation, which no hash leads to.

use std::collections::BTreeSet;
use std::ops::Range;

use cfx_abi::module::Origin;
use goblin::elf::Sym;
use goblin::elf::dynamic::{DT_GNU_HASH, DT_HASH, DT_SYMTAB, DT_VERSYM};
use goblin::elf::program_header::PT_DYNAMIC;
use goblin::elf::sym::STT_FUNC;

use super::fragments;
use super::symbols::{SYMBOL_SIZE, symbol_bytes};
use crate::program::Program;
use crate::write::translation::Translation;

const TAG_SIZE: usize = 16;
const END_OF_CHAIN: u32 = 1;

/// Longer copies of the tables that have one entry for each dynamic symbol.
#[derive(Default)]
pub struct Exports {
    pub bytes: Vec<u8>,
    /// The position in the file of each dynamic tag's value, and where in `bytes` its table starts.
    pub moved: Vec<(usize, usize)>,
}

impl Exports {
    /// `None` if there is nothing to name, or the tables are not as linkers write them.
    pub fn of(program: &Program<'_>, translation: &Translation) -> Option<Self> {
        let (module, elf) = (program.module, &program.module.elf);
        let functions =
            || elf.dynsyms.iter().filter(|it| it.st_type() == STT_FUNC && it.st_shndx != 0);
        let bounds =
            functions().flat_map(|it| [it.st_value, it.st_value.saturating_add(it.st_size)]);
        let bounds = Vec::from_iter(BTreeSet::from_iter(bounds));
        let mut optimized = fragments::by_part(translation, &bounds);
        optimized.retain(|fragment| fragment.is_optimized);
        let twins = functions().flat_map(|symbol| {
            let (start, end) = (symbol.st_value, symbol.st_value.saturating_add(symbol.st_size));
            let from = |address| optimized.partition_point(|it| bounds[it.part] < address);
            let copies = optimized[from(start)..from(end)].iter().map(|it| it.code.clone());
            let copies = baseline_of(program, translation, start..end).into_iter().chain(copies);
            copies.map(move |it| Sym { st_value: it.start, st_size: it.end - it.start, ..symbol })
        });
        let twins: Vec<Sym> = twins.collect();
        let (count, added) = (elf.dynsyms.len(), Some(twins.len()).filter(|added| *added > 0)?);

        let segment = elf.program_headers.iter().find(|it| it.p_type == PT_DYNAMIC)?;
        let mut exports = Self::default();
        let mut seen = Vec::new();
        for (position, tag) in elf.dynamic.as_ref()?.dyns.iter().enumerate() {
            let original = || module.bytes_at(tag.d_val);
            let table = match tag.d_tag {
                again if seen.contains(&again) => return None,
                DT_SYMTAB => {
                    let mut table = original()?.get(..count * SYMBOL_SIZE)?.to_vec();
                    table.extend(twins.iter().copied().flat_map(symbol_bytes));
                    table
                }
                DT_VERSYM => [original()?.get(..count * 2)?, &vec![0; added * 2]].concat(),
                DT_HASH => bytes(longer_hash(original()?, count, added)?),
                DT_GNU_HASH => bytes(longer_gnu_hash(original()?, count, added)?),
                _ => continue,
            };
            seen.push(tag.d_tag);
            let value = segment.p_offset as usize + position * TAG_SIZE + 8;
            if value + 8 > module.loaded_length() {
                return None;
            }
            exports.moved.push((value, exports.bytes.len()));
            exports.bytes.extend(table);
            exports.bytes.resize(exports.bytes.len().next_multiple_of(8), 0);
        }
        Some(exports)
    }
}

fn baseline_of(
    program: &Program<'_>,
    translation: &Translation,
    code: Range<u64>,
) -> Option<Range<u64>> {
    let pieces = &translation.origins[..program.instructions.swept.len()];
    let [first, after] = [code.start, code.end]
        .map(|bound| pieces.partition_point(|it| u64::from(it.original) < bound));
    let is_named = |it: &&Origin| first < after || u64::from(it.original) == code.start;
    let end = translation.origins.get(after).map_or(translation.end, |it| it.translated.into());
    Some(pieces.get(first).filter(is_named)?.translated.into()..end)
}

/// The table's second word is the number of symbols. The twins are in no chain.
fn longer_hash(original: &[u8], count: usize, added: usize) -> Option<Vec<u32>> {
    let &[buckets, symbols] = words(original, 2)?.first_chunk()?;
    let mut table = words(original, 2 + buckets as usize + count)?;
    table[1] = (count + added) as u32;
    table.resize(table.len() + added, 0);
    (symbols as usize == count).then_some(table)
}

/// The twins lengthen the last chain, each with a hash of zero.
fn longer_gnu_hash(original: &[u8], count: usize, added: usize) -> Option<Vec<u32>> {
    let &[buckets, first_hashed, filter_words] = words(original, 3)?.first_chunk()?;
    let hashed = count.checked_sub(first_hashed as usize).filter(|hashed| *hashed > 0)?;
    let mut table = words(original, 4 + 2 * filter_words as usize + buckets as usize + hashed)?;
    *table.last_mut().filter(|last| **last & END_OF_CHAIN != 0)? &= !END_OF_CHAIN;
    table.resize(table.len() + added - 1, 0);
    table.push(END_OF_CHAIN);
    Some(table)
}

fn words(bytes: &[u8], count: usize) -> Option<Vec<u32>> {
    Some(bytes.as_chunks().0.get(..count)?.iter().copied().map(u32::from_le_bytes).collect())
}

fn bytes(words: Vec<u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
