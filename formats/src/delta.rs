//! A disk, told as blocks of an earlier one and new blocks.
//!
//! Each block is a little-endian 64-bit word: the number of a block of the base, or [`NEW`] followed by
//! the block's bytes.

use std::collections::HashMap;
use std::io::{self, BufRead, Write};

use sha2::{Digest, Sha256};

use crate::deployment::Disk;

const NEW: u64 = u64::MAX;

type Block = [u8; Disk::BLOCK];

/// Both disks hold whole blocks.
pub fn encode(
    mut base: impl BufRead,
    mut disk: impl BufRead,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (mut known, mut count) = (HashMap::new(), 0u64);
    while let Some(block) = next_record::<{ Disk::BLOCK }>(&mut base)? {
        known.entry(Sha256::digest(block)).or_insert(count);
        count += 1;
    }
    while let Some(block) = next_record::<{ Disk::BLOCK }>(&mut disk)? {
        match known.get(&Sha256::digest(block)) {
            Some(number) => out.write_all(&number.to_le_bytes())?,
            None => out.write_all(&[&NEW.to_le_bytes()[..], &block].concat())?,
        }
    }
    Ok(())
}

/// `read_base` fills a block from the base's bytes at an offset.
pub fn apply(
    read_base: impl Fn(&mut Block, u64) -> io::Result<()>,
    mut delta: impl BufRead,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut block = [0; Disk::BLOCK];
    while let Some(word) = next_record(&mut delta)? {
        match u64::from_le_bytes(word) {
            NEW => delta.read_exact(&mut block)?,
            number => read_base(&mut block, number.saturating_mul(Disk::BLOCK as u64))?,
        }
        out.write_all(&block)?;
    }
    Ok(())
}

fn next_record<const N: usize>(input: &mut impl BufRead) -> io::Result<Option<[u8; N]>> {
    if input.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut record = [0; N];
    input.read_exact(&mut record).map(|()| Some(record))
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn only_new_blocks_travel_wherever_the_old_ones_have_moved() {
        let disk =
            |fills: &[u8]| fills.iter().flat_map(|it| [*it; Disk::BLOCK]).collect::<Vec<_>>();
        let (base, next, mut delta) = (disk(&[1, 2, 3]), disk(&[9, 3, 1, 2, 1]), Vec::new());
        encode(&base[..], &next[..], &mut delta).unwrap();
        assert_eq!(delta.len(), 5 * 8 + Disk::BLOCK);
        let read = |block: &mut Block, offset: u64| (&base[offset as usize..]).read_exact(block);
        let mut rebuilt = Vec::new();
        apply(read, &delta[..], &mut rebuilt).unwrap();
        assert!(rebuilt == next);
        assert!(apply(read, &delta[..delta.len() - 1], &mut Vec::new()).is_err());
    }
}
