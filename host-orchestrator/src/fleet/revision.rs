//! A signed release with the workload's settings of the time: all that it takes to deploy it again,
//! offline, except the values of its files.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use cfx_formats::deployment::{Manifest, Signed};
use cfx_formats::profile::sha256_hex;
use cfx_formats::release::Release;
use cfx_formats::report::Report;

use super::state::files;
use super::{Error, Fleet};
use crate::fleet::disk;
use crate::guest::BootFiles;
use crate::system::janitor::Scratch;
use crate::terminal::progress::Step;
use crate::workload::file::WorkloadFile;
use crate::workload::{self, readiness, release};

pub const DISK: &str = "disk.img";
pub const KERNEL: &str = "bzImage";
pub const INITRAMFS: &str = "initramfs";

pub struct Revision {
    pub number: i64,
    pub signed: Signed,
    pub manifest: Manifest,
    pub workload: WorkloadFile,
    /// Holds the three files above, and the report.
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
        let boot = BootFiles::prepare(workload.kernel()?, &scratch.path().join("boot"))?;

        let step = Step::start("Signing the release");
        let shelf = fleet.state.shelf(&workload.path)?;
        let draft = Scratch::adopt(&files::draft_folder(&shelf)?)?;
        let store = |source: &Path, name: &str| {
            let bytes = fs::read(source).map_err(Error::at(source))?;
            files::write(&draft.path().join(name), &bytes).map(|()| sha256_hex(&bytes))
        };
        let disk = draft.path().join(DISK);
        let signed = fleet.key.sign(&Manifest {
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
        })?;
        // File by file, which also repairs a stored copy. Nothing refers to a new one yet.
        let stored = shelf.join(signed.id());
        fs::create_dir_all(&stored).map_err(Error::at(&stored))?;
        for name in [DISK, KERNEL, INITRAMFS, Report::FILE_NAME] {
            files::rename(&draft.path().join(name), &stored.join(name))?;
        }
        let number = fleet.state.add_revision(&workload.path, &signed, &workload.text)?;
        step.finish();
        Self::load(fleet, number)
    }

    pub fn load(fleet: &Fleet, number: i64) -> Result<Self, Error> {
        let (path, signed, settings) = fleet.state.revision(number)?;
        Ok(Self {
            number,
            manifest: fleet.key.public().open(&signed)?,
            folder: fleet.state.shelf(&path)?.join(signed.id()),
            workload: WorkloadFile::parse(path, settings)?,
            signed,
        })
    }

    /// The kernel and the initramfs, if they are still those that were signed.
    pub fn boot_files(&self) -> Result<BootFiles, Error> {
        let checked = |name, sha256: &str| {
            let path = self.folder.join(name);
            match fs::read(&path) {
                Ok(bytes) if sha256_hex(&bytes) == sha256 => Ok(path),
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    Err(Error::at(&path)(cause))
                }
                _ => Err(Error::Damaged(path)),
            }
        };
        Ok(BootFiles {
            kernel: checked(KERNEL, &self.manifest.kernel_sha256)?,
            initramfs: checked(INITRAMFS, &self.manifest.initramfs_sha256)?,
        })
    }
}
