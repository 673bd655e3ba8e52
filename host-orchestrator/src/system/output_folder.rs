//! An output folder that appears whole or not at all.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::{env, io};

use cfx_formats::document::Document;
use cfx_formats::output_folder::Ownership;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use tempfile::TempDir;

use crate::system::interrupt::{self, Interrupted};

const DRAFT_PREFIX: &str = ".cfx-draft-";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not a folder")]
    NotAFolder(PathBuf),
    #[error("{0} is not empty and is not cfx's output; choose another folder")]
    Foreign(PathBuf),
    #[error("{0} was not written by cfx and would be overwritten; move it away")]
    InTheWay(PathBuf),
    #[error("cannot write {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

/// A draft that [`OutputFolder::commit`] puts in place, and that is removed otherwise.
pub struct OutputFolder {
    destination: PathBuf,
    draft: TempDir,
}

impl OutputFolder {
    /// Refuses a destination that is neither absent, empty nor cfx's earlier output.
    pub fn begin(destination: &Path) -> Result<Self, Error> {
        let destination = fs::canonicalize(destination)
            .or_else(|_| path::absolute(destination))
            .map_err(cannot_write(destination))?;
        users_entries(&destination)?;
        let draft_in = |folder: &Path| {
            let mut builder = tempfile::Builder::new();
            builder.prefix(DRAFT_PREFIX).permissions(Permissions::from_mode(0o777));
            builder.tempdir_in(folder)
        };
        let outside = destination.ancestors().skip(1).find(|folder| folder.exists());
        let draft = match outside.filter(|parent| is_renamable(&destination, parent)).map(draft_in)
        {
            Some(Ok(draft)) => Ok(draft),
            Some(Err(cause)) if !destination.exists() => Err(cause),
            _ => draft_in(&destination),
        };
        Ok(Self { draft: draft.map_err(cannot_write(&destination))?, destination })
    }

    /// Where to write until the commit. It is absolute, and on the destination's file system.
    pub fn path(&self) -> &Path {
        self.draft.path()
    }

    pub fn destination(&self) -> &Path {
        &self.destination
    }

    pub fn write_document<D: Document>(&self, name: &str, document: &D) -> Result<(), Error> {
        let json = document.to_json().map_err(io::Error::other);
        self.write(name, &json.map_err(cannot_write(&self.destination.join(name)))?)
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> Result<(), Error> {
        fs::write(self.path().join(name), contents)
            .map_err(cannot_write(&self.destination.join(name)))
    }

    /// Replaces cfx's earlier output. What the user has put beside it stays.
    pub fn commit(self) -> Result<(), Error> {
        interrupt::check()?;
        let written = entries(self.path()).map_err(cannot_write(&self.destination))?;
        let kept = users_entries(&self.destination)?;
        if let Some(name) = kept.iter().find(|name| written.contains(name)) {
            return Err(Error::InTheWay(self.destination.join(name)));
        }
        let entries = written.iter().map(|name| name.to_string_lossy().into_owned()).collect();
        self.write_document(Ownership::FILE_NAME, &Ownership { entries })?;
        self.put_in_place(&kept).map_err(cannot_write(&self.destination))
    }

    fn put_in_place(&self, kept: &[OsString]) -> io::Result<()> {
        let (draft, destination) = (self.path(), self.destination.as_path());
        if !destination.exists() {
            fs::create_dir_all(destination.parent().unwrap_or(destination))?;
            return fs::rename(draft, destination);
        }
        // The user's own files never pass through the draft, which is about to be removed.
        if kept.is_empty() && !draft.starts_with(destination) {
            fs::set_permissions(draft, fs::metadata(destination)?.permissions())?;
            if renameat_with(CWD, draft, CWD, destination, RenameFlags::EXCHANGE).is_ok() {
                return Ok(());
            }
        }
        self.replace_entries(kept)
    }

    /// For a destination that cannot be exchanged as a whole.
    fn replace_entries(&self, kept: &[OsString]) -> io::Result<()> {
        let written = entries(self.path())?;
        let retired = tempfile::tempdir_in(self.path())?;
        for name in entries(&self.destination)? {
            if !kept.contains(&name) && name != Ownership::FILE_NAME {
                fs::rename(self.destination.join(&name), retired.path().join(&name))?;
            }
        }
        written
            .iter()
            .try_for_each(|name| fs::rename(self.path().join(name), self.destination.join(name)))
    }
}

/// A mount point cannot be renamed, and renaming the current folder would strand the user's shell.
fn is_renamable(destination: &Path, parent: &Path) -> bool {
    let Ok(existing) = fs::metadata(destination) else { return true };
    fs::metadata(parent).is_ok_and(|parent| parent.dev() == existing.dev())
        && !env::current_dir().is_ok_and(|current| current == destination)
}

/// What the destination holds besides cfx's earlier output.
fn users_entries(destination: &Path) -> Result<Vec<OsString>, Error> {
    if fs::symlink_metadata(destination).is_err() {
        return Ok(Vec::new());
    }
    if !destination.is_dir() {
        return Err(Error::NotAFolder(destination.into()));
    }
    let mut names = entries(destination).map_err(cannot_write(destination))?;
    let marker = fs::read(destination.join(Ownership::FILE_NAME)).ok();
    match marker.and_then(|json| Ownership::from_json(&json).ok()) {
        Some(Ownership { entries }) => names.retain(|name| {
            name != Ownership::FILE_NAME && !entries.iter().any(|ours| name == ours.as_str())
        }),
        None if names.is_empty() => {}
        None => return Err(Error::Foreign(destination.into())),
    }
    Ok(names)
}

/// The sorted names in `folder`, without drafts.
fn entries(folder: &Path) -> io::Result<Vec<OsString>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| !name.as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes()));
    names.sort();
    Ok(names)
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Error {
    let path = path.to_owned();
    |cause| Error::Write { path, cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(destination: &Path, name: &str) -> Result<(), Error> {
        let folder = OutputFolder::begin(destination)?;
        fs::write(folder.path().join(name), name).unwrap();
        folder.commit()
    }

    #[test]
    fn an_abandoned_draft_leaves_nothing() {
        let parent = tempfile::tempdir().unwrap();
        let folder = OutputFolder::begin(&parent.path().join("new/out")).unwrap();
        fs::write(folder.path().join("half"), "").unwrap();
        drop(folder);
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
    }

    #[test]
    fn earlier_output_is_replaced_and_the_users_files_stay() {
        let parent = tempfile::tempdir().unwrap();
        let out = parent.path().join("new/out");
        write(&out, "first").unwrap();
        write(&out, "second").unwrap();
        assert_eq!(entries(&out).unwrap(), [Ownership::FILE_NAME, "second"]);
        fs::write(out.join("notes"), "mine").unwrap();
        write(&out, "third").unwrap();
        assert_eq!(entries(&out).unwrap(), [Ownership::FILE_NAME, "notes", "third"]);
        assert!(matches!(write(&out, "notes"), Err(Error::InTheWay(_))));
        assert_eq!(fs::read(out.join("notes")).unwrap(), b"mine");
        assert_eq!(fs::read_dir(parent.path().join("new")).unwrap().count(), 1);
    }

    #[test]
    fn a_foreign_folder_or_a_file_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("report.json");
        fs::write(&file, "{}").unwrap();
        assert!(matches!(write(folder.path(), "x"), Err(Error::Foreign(_))));
        assert!(matches!(write(&file, "x"), Err(Error::NotAFolder(_))));
        assert_eq!(entries(folder.path()).unwrap(), ["report.json"]);
    }
}
