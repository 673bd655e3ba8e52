//! Divides translated code into fragments, each of which stands for instructions of one function.
//!
//! A function has one fragment for its usual paths, one for its rare ones, the same again if it is
//! optimized, and more if its instructions overlap.

use std::ops::Range;

use cfx_abi::module::Origin;

use crate::write::translation::Translation;

pub struct Fragment<'a> {
    /// The original instructions lie between this bound and the next.
    pub part: usize,
    pub code: Range<u64>,
    bytes: &'a [u8],
    /// At least one.
    origins: &'a [Origin],
}

impl Fragment<'_> {
    /// The code of each piece, and the address of its original instruction.
    pub fn pieces(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let ends = self.origins[1..].iter().map(|next| next.translated.into());
        let pieces = self.origins.iter().zip(ends.chain([self.code.end]));
        pieces.map(|(origin, end)| (origin.translated.into()..end, origin.original.into()))
    }

    pub fn bytes_of(&self, piece: &Range<u64>) -> &[u8] {
        &self.bytes
            [(piece.start - self.code.start) as usize..(piece.end - self.code.start) as usize]
    }
}

/// The fragments of the parts between the sorted `bounds`, by part and then by address.
pub fn by_part<'a>(translation: &'a Translation, bounds: &[u64]) -> Vec<Fragment<'a>> {
    let base = translation.end - translation.code.len() as u64;
    let (mut fragments, mut rest) = (Vec::new(), &translation.origins[..]);
    while let Some(first) = rest.first() {
        let after = bounds.partition_point(|bound| *bound <= first.original.into());
        let Some(&[start, end]) =
            after.checked_sub(1).and_then(|part| bounds[part..].first_chunk())
        else {
            rest = &rest[1..];
            continue;
        };
        let position = translation.origins.len() - rest.len();
        let is_optimized = translation.optimized.contains(&position);
        let within = rest.iter().zip(position..).take_while(|(origin, position)| {
            (start..end).contains(&origin.original.into())
                && translation.optimized.contains(position) == is_optimized
        });
        let origins;
        (origins, rest) = rest.split_at(within.count());
        let end = rest.first().map_or(translation.end, |next| next.translated.into());
        let code = u64::from(first.translated)..end;
        let bytes = &translation.code[(code.start - base) as usize..(code.end - base) as usize];
        fragments.push(Fragment { part: after - 1, code, bytes, origins });
    }
    fragments.sort_by_key(|fragment| fragment.part);
    fragments
}
