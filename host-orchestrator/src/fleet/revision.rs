//! A signed release with the workload's settings of the time: all that it takes to deploy it again,
//! offline, except the values of its secrets.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cfx_formats::deployment::{BoundFile, Manifest, Signed};
use cfx_formats::profile::sha256_hex;
use cfx_formats::release::Release;
use cfx_formats::report::Report;
use cfx_formats::workload::{File, VolumeSize};

use super::state::files;
use super::{Error, Fleet};
use crate::fleet::disk;
use crate::guest::BootFiles;
use crate::hosts::MOST_STORAGE;
use crate::system::janitor::Scratch;
use crate::terminal::progress::Step;
use crate::workload::file::{Mount, Stage, WorkloadFile, mode_of};
use crate::workload::{self, readiness, release};

pub const DISK: &str = "disk.img";
pub const KERNEL: &str = "bzImage";
pub const INITRAMFS: &str = "initramfs";

#[derive(Clone)]
pub struct Revision {
    pub number: i64,
    pub signed: Signed,
    pub manifest: Manifest,
    pub workload: WorkloadFile,
    /// Holds the three files above, the report, and each public file under its hash.
    pub folder: PathBuf,
}

/// The start of a release's id, for people.
pub fn short(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

impl Revision {
    /// Signs and stores the release in `folder`, which must have passed verification.
    pub fn publish(fleet: &Fleet, workload: &WorkloadFile, folder: &Path) -> Result<Self, Error> {
        let scratch = Scratch::temporary()?;
        let step = Step::start("Checking the release");
        let container = release::open_protected(workload, folder, &scratch.path().join("image"))?;
        step.finish();
        let record: Release = release::read(folder, Release::FILE_NAME)?;
        let main = container.process(&container.command().ok_or(workload::Error::NoCommand)?)?;
        let checks = readiness::checks(&workload.settings, &container)?;
        let volumes = container.volumes(&workload.settings);
        if volumes.len() > MOST_STORAGE {
            return Err(Error::Unfit(format!(
                "the workload and its image have {} volumes, and a guest takes {MOST_STORAGE}; give some `keep = false`",
                volumes.len()
            )));
        }
        let boot = BootFiles::prepare(workload.kernel()?, &scratch.path().join("boot"))?;

        let step = Step::start("Signing the release");
        let shelf = fleet.state.shelf(&workload.path)?;
        let draft = Scratch::adopt(&files::draft_folder(&shelf)?)?;
        let store = |source: &Path, name: &str| {
            let bytes = fs::read(source).map_err(Error::at(source))?;
            files::write(&draft.path().join(name), &bytes).map(|()| sha256_hex(&bytes))
        };
        let bind = |(file, is_secret): (&File, bool)| {
            let mut bound = BoundFile {
                path: file.path.0.clone(),
                mode: mode_of(file, is_secret),
                sha256: None,
            };
            if !is_secret && !file.rotates {
                let contents = workload.mount(file, false, Stage::Production)?.contents;
                files::write(
                    &draft.path().join(bound.sha256.insert(sha256_hex(&contents))),
                    &contents,
                )?;
            }
            Ok(bound)
        };
        let disk = draft.path().join(DISK);
        let signed = fleet.key().sign(&Manifest {
            source: workload.settings.image.clone(),
            source_image_id: record.original_image_id,
            image_id: record.image_id,
            report_sha256: store(&folder.join(Report::FILE_NAME), Report::FILE_NAME)?,
            simulated: record.simulated,
            kernel_sha256: store(&boot.kernel, KERNEL)?,
            initramfs_sha256: store(&boot.initramfs, INITRAMFS)?,
            disk: disk::write(&container.image.tree, &disk).map_err(Error::at(&disk))?,
            main,
            checks,
            ready_seconds: workload.settings.timeouts.ready.0,
            stop_signal: container.stop_signal,
            stop_seconds: workload.settings.timeouts.stop.0,
            firewall: workload.settings.firewall(Stage::Production),
            volumes,
            files: workload.mounted().map(bind).collect::<Result<_, Error>>()?,
        })?;
        // File by file, which also repairs a stored copy. Nothing refers to a new one yet.
        let stored = shelf.join(signed.id());
        fs::create_dir_all(&stored).map_err(Error::at(&stored))?;
        for file in files::entries(draft.path())? {
            files::rename(&file, &stored.join(file.file_name().unwrap_or_default()))?;
        }
        fleet.state.mark(&workload.path)?;
        let number = fleet.state.add_revision(&workload.path, &signed, &workload.text)?;
        step.finish();
        Self::load(fleet, number)
    }

    pub fn load(fleet: &Fleet, number: i64) -> Result<Self, Error> {
        let (path, signed, settings) = fleet.state.revision(number)?;
        let signer = fleet.keys.all().find(|key| key.public().open::<Manifest>(&signed).is_ok());
        Ok(Self {
            number,
            manifest: signer.unwrap_or(fleet.key()).public().open(&signed)?,
            folder: fleet.state.shelf(&path)?.join(signed.id()),
            workload: WorkloadFile::parse(path, settings)?,
            signed,
        })
    }

    /// The kernel and the initramfs, if they are still those that were signed.
    pub fn boot_files(&self) -> Result<BootFiles, Error> {
        self.stored(KERNEL, &self.manifest.kernel_sha256)?;
        self.stored(INITRAMFS, &self.manifest.initramfs_sha256)?;
        Ok(BootFiles { kernel: self.folder.join(KERNEL), initramfs: self.folder.join(INITRAMFS) })
    }

    /// The release's own files, and the present values of the others.
    pub fn mounts(&self) -> Result<Vec<Mount>, Error> {
        self.mounts_with(|file, is_secret| {
            Ok(self.workload.mount(file, is_secret, Stage::Production)?)
        })
    }

    /// `read` gives the values that the release does not hold.
    pub fn mounts_with(
        &self,
        read: impl Fn(&File, bool) -> Result<Mount, Error>,
    ) -> Result<Vec<Mount>, Error> {
        let mount = |(file, is_secret): (&File, bool)| match self
            .manifest
            .files
            .iter()
            .find(|bound| bound.path == file.path.0)
        {
            Some(BoundFile { path, mode, sha256: Some(sha256) }) => Ok(Mount {
                path: path.clone(),
                mode: *mode,
                contents: self.stored(sha256, sha256)?,
            }),
            _ => read(file, is_secret),
        };
        self.workload.mounted().map(mount).collect()
    }

    /// Each with its size in MiB, which may change without a new release.
    pub fn volumes(&self) -> Vec<(PathBuf, u32)> {
        let sized = |path: &PathBuf| {
            let named = self.workload.settings.volumes.iter().find(|it| it.path.0 == *path);
            (path.clone(), named.map_or_else(VolumeSize::default, |it| it.size_mib).0)
        };
        self.manifest.volumes.iter().map(sized).collect()
    }

    /// The agent in a release of cfx's last release has none, and its manifest names none.
    pub fn has_firewall(&self) -> bool {
        let manifest = serde_json::from_str::<serde_json::Value>(&self.signed.payload);
        manifest.is_ok_and(|it| it.get("firewall").is_some())
    }

    /// Its stop signal and then SIGTERM each get the grace period.
    pub fn time_to_stop(&self) -> Duration {
        2 * Duration::from_secs(self.manifest.stop_seconds.into())
    }

    fn stored(&self, name: &str, sha256: &str) -> Result<Vec<u8>, Error> {
        let path = self.folder.join(name);
        match fs::read(&path) {
            Ok(bytes) if sha256_hex(&bytes) == sha256 => Ok(bytes),
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::at(&path)(cause)),
            _ => Err(Error::Damaged(path)),
        }
    }
}
