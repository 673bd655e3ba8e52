//! An image as the disk that a production guest mounts. The same image gives the same bytes.

mod erofs;
mod verity;

use std::fs::File;
use std::io;
use std::path::Path;

use cfx_formats::deployment::Disk;

use crate::oci::Tree;

const BLOCK: u64 = Disk::BLOCK as u64;

pub fn write(tree: &Tree, path: &Path) -> io::Result<Disk> {
    let mut file = File::options().read(true).write(true).create_new(true).open(path)?;
    let data_blocks = erofs::write(tree, &mut file)?;
    let root_hash = verity::append_tree(&mut file, data_blocks)?;
    file.sync_all()?;
    Ok(Disk { data_blocks, root_hash })
}
