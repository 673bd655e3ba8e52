//! A file for a report: refused before the run if it cannot be written, and changed only after it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("cannot write {path}: {cause}")]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

pub struct Destination(PathBuf);

impl Destination {
    pub fn prepare(path: &Path) -> Result<Self, Error> {
        let trial = match fs::metadata(path) {
            // Opening a pipe would wait for its reader, and closing it would end what that reads.
            Ok(file) if !file.is_file() && !file.is_dir() => Ok(()),
            Ok(_) => File::options().append(true).open(path).map(drop),
            Err(_) if path.is_symlink() => Ok(()),
            Err(_) => File::create_new(path).and_then(|_| fs::remove_file(path)),
        };
        trial.map(|()| Self(path.into())).map_err(|cause| Error { path: path.into(), cause })
    }

    pub fn write(self, contents: &[u8]) -> Result<(), Error> {
        fs::write(&self.0, contents).map_err(|cause| Error { path: self.0, cause })
    }
}
