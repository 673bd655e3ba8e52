//! Files of the source tree that `cfxctl` carries inside itself.

use std::path::Path;
use std::{fs, io};

/// A path from the top of the source tree, and its contents.
pub type File = (&'static str, &'static [u8]);

macro_rules! carried {
    ($($path:literal),*) => {
        [$(($path, include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/../", $path)))),*]
    };
}

pub(crate) use carried;

pub fn unpack(files: impl IntoIterator<Item = File>, folder: &Path) -> io::Result<()> {
    files.into_iter().try_for_each(|(name, bytes)| {
        let path = folder.join(name);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, bytes)
    })
}
