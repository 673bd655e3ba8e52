//! A disk on a host that outlasts guests. It only ever holds ciphertext.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Error;
use super::libvirt::Pool;
use crate::system::tool;

#[derive(Clone, Debug)]
pub struct Storage {
    /// What the guest sees as the disk's serial number.
    pub serial: String,
    /// It is in this pool of libvirt's, or else in `folder` on this machine.
    pub pool: Option<Pool>,
    pub folder: PathBuf,
}

impl Storage {
    pub fn file(&self) -> PathBuf {
        self.folder.join(format!("{}.img", self.serial))
    }

    /// No domain's name starts like this, so it does not go with a guest's own volumes.
    pub(super) fn name(&self) -> String {
        format!("cfx.volume.{}", self.serial)
    }

    /// Makes it, sparse and empty.
    pub fn create(&self, mib: u64) -> Result<(), Error> {
        match &self.pool {
            Some(pool) => pool.create(&self.name(), mib << 20).map(drop),
            None => File::create_new(self.file())
                .and_then(|file| file.set_len(mib << 20).and_then(|()| file.sync_all()))
                .map_err(Error::at(&self.file())),
        }
    }

    /// It never shrinks.
    pub fn grow(&self, mib: u64) -> Result<(), Error> {
        let grow = |file: File| {
            file.set_len(file.metadata()?.len().max(mib << 20)).and_then(|()| file.sync_all())
        };
        match &self.pool {
            Some(pool) => pool.grow(&self.name(), mib << 20),
            None => File::options()
                .write(true)
                .open(self.file())
                .and_then(grow)
                .map_err(Error::at(&self.file())),
        }
    }

    pub fn copy_to(&self, copy: &Path) -> Result<(), Error> {
        match &self.pool {
            Some(pool) => pool.transfer("vol-download", &self.name(), copy)?,
            None => copy_sparsely(&self.file(), copy)?,
        }
        sync(copy)
    }

    pub fn fill_from(&self, copy: &Path) -> Result<(), Error> {
        match &self.pool {
            Some(pool) => pool.transfer("vol-upload", &self.name(), copy),
            None => copy_sparsely(copy, &self.file()).and_then(|()| sync(&self.file())),
        }
    }

    pub fn exists(&self) -> Result<bool, Error> {
        match &self.pool {
            Some(pool) => pool.has(&self.name()),
            None => self.file().try_exists().map_err(Error::at(&self.file())),
        }
    }

    /// It may be repeated.
    pub fn delete(&self) -> Result<(), Error> {
        match &self.pool {
            _ if !self.exists()? => Ok(()),
            Some(pool) => pool.delete(&self.name()),
            None => fs::remove_file(self.file()).map_err(Error::at(&self.file())),
        }
    }
}

fn copy_sparsely(from: &Path, to: &Path) -> Result<(), Error> {
    let mut copy = Command::new("cp");
    copy.args(["--reflink=auto", "--sparse=auto", "--"]).args([from, to]);
    Ok(tool::run(&mut copy, "coreutils", |_| {}).map(drop)?)
}

fn sync(path: &Path) -> Result<(), Error> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::at(path))
}
