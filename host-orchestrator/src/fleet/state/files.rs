//! Writes files of the state so that a crash or a full disk leaves each whole or absent.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cfx_formats::document::Document;
use tempfile::NamedTempFile;

use crate::fleet::Error;

pub const DRAFT_PREFIX: &str = ".draft-";

pub fn write(path: &Path, contents: &[u8]) -> Result<(), Error> {
    let written = draft(path, contents).and_then(|file| Ok(file.persist(path)?));
    written.and_then(|_| sync_folder(path)).map_err(Error::at(path))
}

/// Of two processes that race, the first one's contents stay.
pub fn write_once(path: &Path, contents: &[u8]) -> Result<(), Error> {
    match draft(path, contents).and_then(|file| Ok(file.persist_noclobber(path)?)) {
        Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(Error::at(path)(cause)),
        _ => sync_folder(path).map_err(Error::at(path)),
    }
}

pub fn rename(from: &Path, to: &Path) -> Result<(), Error> {
    fs::rename(from, to).and_then(|()| sync_folder(to)).map_err(Error::at(to))
}

/// With its parent, if that is missing too.
pub fn create_folder(folder: &Path) -> Result<(), Error> {
    let synced = |()| folder.ancestors().take(2).try_for_each(sync_folder);
    fs::create_dir_all(folder).and_then(synced).map_err(Error::at(folder))
}

pub fn read_document<D: Document>(path: &Path) -> Result<D, Error> {
    let read = |file| D::from_reader(file).map_err(io::Error::other);
    File::open(path).and_then(read).map_err(Error::at(path))
}

/// None if the folder does not exist.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed
            .and_then(|it| it.map(|entry| Ok(entry?.path())).collect())
            .map_err(Error::at(folder)),
    }
}

pub fn draft_folder(parent: &Path) -> Result<PathBuf, Error> {
    let folder = tempfile::Builder::new().prefix(DRAFT_PREFIX).tempdir_in(parent);
    Ok(folder.map_err(Error::at(parent))?.keep())
}

/// Only its owner can read it.
fn draft(path: &Path, contents: &[u8]) -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::with_prefix_in(DRAFT_PREFIX, path.with_file_name(""))?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// Makes the name of `file` last.
pub fn sync_folder(file: &Path) -> io::Result<()> {
    File::open(file.with_file_name(""))?.sync_all()
}
