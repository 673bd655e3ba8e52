//! A storage pool of libvirt's.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Uri, virsh};
use crate::hosts::{Error, Survey};

/// For a whole disk.
const TRANSFER_PATIENCE: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub(in crate::hosts) uri: Uri,
    #[serde(rename = "pool")]
    pub(in crate::hosts) name: String,
}

impl Pool {
    pub(in crate::hosts) fn of(uri: &Uri, survey: &Survey) -> Result<Self, Error> {
        let name = survey.pool.clone().ok_or_else(|| uri.failure("it has no storage pool"))?;
        Ok(Self { uri: uri.clone(), name })
    }

    pub fn uri(&self) -> &str {
        self.uri.as_str()
    }

    pub(super) fn on_volume(&self, action: &str, volume: &str) -> Command {
        virsh::command(&self.uri, &[action, &format!("--pool={}", self.name), volume])
    }

    /// Makes a sparse volume of zeros, and returns its path on the host.
    pub(in crate::hosts) fn create(&self, volume: &str, bytes: u64) -> Result<String, Error> {
        let options = [&format!("--capacity={bytes}b"), "--allocation=0", "--format=raw"];
        virsh::run(self.on_volume("vol-create-as", volume).args(options), &self.uri)?;
        self.path(volume)
    }

    pub(super) fn path(&self, volume: &str) -> Result<String, Error> {
        let path = virsh::run(&mut self.on_volume("vol-path", volume), &self.uri)?;
        Ok(path.trim_end_matches('\n').into())
    }

    pub(super) fn upload(&self, volume: &str, file: &Path) -> Result<String, Error> {
        let path = self.create(volume, fs::metadata(file).map_err(Error::at(file))?.len())?;
        virsh::run(self.on_volume("vol-upload", volume).arg("--file").arg(file), &self.uri)?;
        Ok(path)
    }

    /// `action` is `vol-upload` or `vol-download`. Holes stay holes.
    pub(in crate::hosts) fn transfer(
        &self,
        action: &str,
        volume: &str,
        file: &Path,
    ) -> Result<(), Error> {
        let mut command = self.on_volume(action, volume);
        command.args(["--sparse", "--file"]).arg(file);
        virsh::run_within(&mut command, &self.uri, TRANSFER_PATIENCE).map(drop)
    }

    /// libvirt itself refuses to shrink a volume.
    pub(in crate::hosts) fn grow(&self, volume: &str, bytes: u64) -> Result<(), Error> {
        virsh::run(self.on_volume("vol-resize", volume).arg(format!("{bytes}b")), &self.uri)
            .map(drop)
    }

    pub(in crate::hosts) fn has(&self, volume: &str) -> Result<bool, Error> {
        Ok(self.volumes()?.iter().any(|name| name == volume))
    }

    pub(super) fn volumes(&self) -> Result<Vec<String>, Error> {
        let table = virsh::ask(&self.uri, &["vol-list", &format!("--pool={}", self.name)])?;
        Ok(table
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .map(Into::into)
            .collect())
    }

    pub(in crate::hosts) fn delete(&self, volume: &str) -> Result<(), Error> {
        virsh::run(&mut self.on_volume("vol-delete", volume), &self.uri).map(drop)
    }
}
