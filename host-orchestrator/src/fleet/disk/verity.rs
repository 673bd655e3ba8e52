//! The hash tree of dm-verity.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};

use cfx_formats::deployment::Disk;
use sha2::{Digest, Sha256};

/// Returns the root hash. There must be at least two blocks, or there would be no tree.
pub fn append_tree(file: &mut File, data_blocks: u64) -> io::Result<[u8; 32]> {
    file.rewind()?;
    let mut levels = vec![hashes(BufReader::with_capacity(1 << 20, &*file), data_blocks)?];
    while levels[0].len() > Disk::BLOCK {
        levels.insert(0, hashes(&levels[0][..], (levels[0].len() / Disk::BLOCK) as u64)?);
    }
    file.seek(SeekFrom::End(0))?;
    levels.iter().try_for_each(|level| file.write_all(level))?;
    Ok(Sha256::digest(&levels[0]).into())
}

/// Padded to whole blocks.
fn hashes(mut below: impl Read, blocks: u64) -> io::Result<Vec<u8>> {
    let (mut level, mut block) = (Vec::new(), [0; Disk::BLOCK]);
    for _ in 0..blocks {
        below.read_exact(&mut block)?;
        level.extend(Sha256::digest(block));
    }
    level.resize(level.len().next_multiple_of(Disk::BLOCK), 0);
    Ok(level)
}
