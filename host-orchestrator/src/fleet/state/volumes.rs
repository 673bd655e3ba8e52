//! The record of each volume. It is a file of its own, so no loss of the database loses data.

use std::fs;
use std::path::PathBuf;

use cfx_formats::document::Document;
use serde::{Deserialize, Serialize};

use super::State;
use super::files::{self, entries};
use crate::fleet::Error;
use crate::hosts::Storage;
use crate::hosts::libvirt::Pool;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub guest: String,
    pub path: PathBuf,
    pub size_mib: u32,
    pub serial: String,
    pub pool: Option<Pool>,
    /// For a volume in a pod's claim, the id of the workload whose pods alone get its key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claimed_for: Option<String>,
    /// The host of a simulated guest can read its keys, so no volume serves both kinds.
    pub simulated: bool,
    /// The volume's key follows from this key of the operator's, and the salt.
    #[serde(with = "hex")]
    pub operator: [u8; 32],
    #[serde(with = "hex")]
    pub salt: [u8; 32],
    /// From then on a blank disk is an error, and is never formatted again.
    pub formatted: bool,
}

impl VolumeRecord {
    /// Nothing for this machine.
    pub fn host(&self) -> Option<&str> {
        self.claimed_for.as_ref().map(|_| "kubernetes").or(self.pool.as_ref().map(Pool::uri))
    }
}

impl Document for VolumeRecord {
    const KIND: &'static str = "volume record";
    const VERSION: u32 = 1;
}

impl State {
    /// Sorted by guest and path.
    pub fn volumes(&self, guest: Option<&str>) -> Result<Vec<VolumeRecord>, Error> {
        let top = self.folder.join("volumes");
        let folders = guest.map_or_else(|| entries(&top), |name| Ok(vec![top.join(name)]))?;
        let mut records = Vec::new();
        for folder in folders {
            for path in
                entries(&folder)?.iter().filter(|it| it.extension() == Some("json".as_ref()))
            {
                records.push(files::read_document::<VolumeRecord>(path)?);
            }
        }
        records.sort_by(|a, b| (&a.guest, &a.path).cmp(&(&b.guest, &b.path)));
        Ok(records)
    }

    pub fn storage(&self, volume: &VolumeRecord) -> Storage {
        let folder = self.folder.join("volumes").join(&volume.guest);
        Storage { serial: volume.serial.clone(), pool: volume.pool.clone(), folder }
    }

    /// Makes its storage, has `fill` write to that, and records it.
    pub fn add_volume(
        &self,
        volume: &VolumeRecord,
        fill: impl FnOnce(&Storage) -> Result<(), crate::hosts::Error>,
    ) -> Result<(), Error> {
        let storage = self.storage(volume);
        files::create_folder(&storage.folder)?;
        storage.create(cfx_formats::volume::disk_mib(volume.size_mib))?;
        let added = fill(&storage).map_err(Error::from).and_then(|()| self.save_volume(volume));
        added.inspect_err(|_| drop(storage.delete()))
    }

    pub fn save_volume(&self, volume: &VolumeRecord) -> Result<(), Error> {
        files::create_folder(&self.storage(volume).folder)?;
        files::write(&self.volume_file(volume), &volume.to_json()?)
    }

    /// Its storage is left alone.
    pub fn forget_volume(&self, volume: &VolumeRecord) -> Result<(), Error> {
        let path = self.volume_file(volume);
        fs::remove_file(&path).map_err(Error::at(&path))?;
        // It stays if the guest has others.
        let _ = fs::remove_dir(path.with_file_name(""));
        Ok(())
    }

    fn volume_file(&self, volume: &VolumeRecord) -> PathBuf {
        self.storage(volume).folder.join(format!("{}.json", volume.serial))
    }
}
