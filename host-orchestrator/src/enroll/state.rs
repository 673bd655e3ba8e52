//! The per-user record of production guests: one folder each.
//!
//! `enroll` holds the lock on a guest's lock file while it starts the guest. After that the guest's
//! handle says whether it is up.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::{env, io};

use cfx_formats::document::Document;
use cfx_formats::enrollment::Enrollment;

use super::Error;
use crate::hosts::Handle;

const LOCK: &str = "lock";
const HANDLE: &str = "handle.json";
/// Present if the guest is simulated, from before it has a record.
const SIMULATION: &str = "simulated";
const RECORD: &str = "guest.json";

pub struct GuestFolder {
    pub name: String,
    pub path: PathBuf,
}

impl GuestFolder {
    pub fn named(name: &str) -> Result<Self, Error> {
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || ['.', '-', '_'].contains(&it);
        let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
        if !starts_well || name.len() > 63 || !name.chars().all(is_allowed) {
            return Err(Error::BadName(name.into()));
        }
        Ok(Self { name: name.into(), path: guests_folder()?.join(name) })
    }

    pub fn existing(name: &str) -> Result<Self, Error> {
        Some(Self::named(name)?).filter(Self::exists).ok_or_else(|| Error::Unknown(name.into()))
    }

    /// Sorted by name.
    pub fn all() -> Result<Vec<Self>, Error> {
        let folder = guests_folder()?;
        let entries = match fs::read_dir(&folder) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(at(&folder))?,
        };
        let guest = |entry: fs::DirEntry| Self::existing(entry.file_name().to_str()?).ok();
        let mut guests: Vec<_> = entries.flatten().filter_map(guest).collect();
        guests.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(guests)
    }

    fn exists(&self) -> bool {
        self.path.join(LOCK).exists()
    }

    /// Takes the name, from a guest that is down if need be. It is ours while the returned file is open.
    pub fn claim(&self, simulated: bool) -> Result<File, Error> {
        fs::create_dir_all(&self.path).map_err(at(&self.path))?;
        let lock = File::create(self.path.join(LOCK)).map_err(at(&self.path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::Running(self.name.clone())),
            Err(TryLockError::Error(cause)) => return Err(at(&self.path)(cause)),
        }
        match self.handle()? {
            Some(earlier) if earlier.is_up()? => return Err(Error::Running(self.name.clone())),
            Some(earlier) => earlier.destroy()?,
            None => {}
        }
        for name in [RECORD, HANDLE, SIMULATION] {
            let _ = fs::remove_file(self.path.join(name));
        }
        if simulated {
            File::create(self.path.join(SIMULATION)).map_err(at(&self.path))?;
        }
        Ok(lock)
    }

    pub fn is_up(&self) -> Result<bool, Error> {
        let is_held = |lock: File| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock));
        let is_starting = File::open(self.path.join(LOCK)).is_ok_and(is_held);
        Ok(is_starting || self.handle()?.map_or(Ok(false), |handle| handle.is_up())?)
    }

    pub fn is_simulated(&self) -> bool {
        self.path.join(SIMULATION).exists()
    }

    /// Absent until the guest has booted.
    pub fn handle(&self) -> Result<Option<Handle>, Error> {
        let path = self.path.join(HANDLE);
        match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            json => json.and_then(|json| Ok(serde_json::from_slice(&json)?)).map_err(at(&path)),
        }
    }

    pub fn booted(&self) -> Result<Handle, Error> {
        self.handle()?.ok_or_else(|| Error::Starting(self.name.clone()))
    }

    pub fn write_handle(&self, handle: &Handle) -> Result<(), Error> {
        self.write(HANDLE, serde_json::to_vec(handle).map_err(io::Error::other))
    }

    /// Absent until the guest has been healthy.
    pub fn record(&self) -> Result<Option<Enrollment>, Error> {
        let path = self.path.join(RECORD);
        let json = match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.map_err(at(&path))?,
        };
        Enrollment::from_json(&json).map(Some).map_err(|cause| Error::Malformed { path, cause })
    }

    pub fn write_record(&self, record: &Enrollment) -> Result<(), Error> {
        self.write(RECORD, record.to_json().map_err(io::Error::other))
    }

    fn write(&self, name: &str, json: io::Result<impl AsRef<[u8]>>) -> Result<(), Error> {
        let (path, draft) = (self.path.join(name), self.path.join("draft.json"));
        json.and_then(|json| fs::write(&draft, json))
            .and_then(|()| fs::rename(&draft, &path))
            .map_err(at(&path))
    }

    pub fn remove(&self) -> Result<(), Error> {
        fs::remove_dir_all(&self.path).map_err(at(&self.path))
    }
}

fn guests_folder() -> Result<PathBuf, Error> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let state = variable("CFX_STATE_DIR")
        .or_else(|| Some(variable("XDG_STATE_HOME")?.join("cfx")))
        .or_else(|| Some(env::home_dir()?.join(".local/state/cfx")));
    Ok(state.ok_or(Error::NoStateFolder)?.join("guests"))
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    let path = path.to_owned();
    |cause| Error::State { path, cause }
}
