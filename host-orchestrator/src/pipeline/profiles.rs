//! The profiles of earlier runs that `--profile` names.

use std::path::{Path, PathBuf};
use std::{fs, io};

use cfx_formats::document::{Document, DocumentError};
use cfx_formats::profile::{ModuleProfile, Profile, sha256_hex};

use crate::system::root::Root;

pub const FILE_NAME: &str = "profile.json";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path}: {cause}")]
    Malformed { path: PathBuf, cause: DocumentError },
    #[error("the profile {profile} was made for other bytes than {module}; analyse that run again")]
    OtherBytes { profile: PathBuf, module: PathBuf },
}

/// Refuses a profile unless it describes `program`, and every module as it is now.
pub fn load(path: &Path, program: &Path) -> Result<Profile, Error> {
    let read = |path: &Path| {
        fs::read(path).map_err(|cause| Error::Unreadable { path: path.into(), cause })
    };
    let other_bytes =
        |module: &Path| Error::OtherBytes { profile: path.into(), module: module.into() };
    let mut profile = parse(path)?;
    let sha256 = sha256_hex(&read(program)?);
    let ours = profile.modules.iter_mut().find(|module| module.sha256 == sha256);
    // The program may have moved since.
    ours.ok_or_else(|| other_bytes(program))?.path = program.into();
    profile.modules.sort_by(|one, other| one.path.cmp(&other.path));
    match profile.modules.iter().find(|module| !has_hash(&module.path, &module.sha256)) {
        Some(module) => Err(other_bytes(&module.path)),
        None => Ok(profile),
    }
}

/// The same for the modules of an image.
pub fn load_for_image(path: &Path, root: &Root) -> Result<Profile, Error> {
    let profile = parse(path)?;
    let is_there = |module: &&ModuleProfile| {
        root.read(&module.path).is_ok_and(|bytes| sha256_hex(&bytes) == module.sha256)
    };
    match profile.modules.iter().find(|module| !is_there(module)) {
        Some(module) => {
            Err(Error::OtherBytes { profile: path.into(), module: module.path.clone() })
        }
        None => Ok(profile),
    }
}

fn parse(path: &Path) -> Result<Profile, Error> {
    let file =
        fs::File::open(path).map_err(|cause| Error::Unreadable { path: path.into(), cause })?;
    Profile::from_reader(file).map_err(|cause| Error::Malformed { path: path.into(), cause })
}

pub fn has_hash(file: &Path, sha256: &str) -> bool {
    file.is_file() && fs::read(file).is_ok_and(|bytes| sha256_hex(&bytes) == sha256)
}
