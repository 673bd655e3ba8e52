//! A release's file system, on the host's disk and under dm-verity.
//!
//! The disk has two halves, so that the next release can be written while the last one runs.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cfx_formats::delta;
use cfx_formats::deployment::Disk;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::mapper::{Device, Target};
use crate::context::Context;

const DISK: &str = "/dev/vda";
const BLOCK: u64 = Disk::BLOCK as u64;

/// dm-verity's status once a block has not matched its hash.
const CORRUPT: u8 = b'C';

#[derive(Clone, Copy)]
pub enum Slot {
    First,
    Second,
}

impl Slot {
    pub fn other(self) -> Self {
        match self {
            Self::First => Self::Second,
            Self::Second => Self::First,
        }
    }
}

pub struct MountedDisk {
    pub slot: Slot,
    folder: PathBuf,
    verity: Device,
    _half: Device,
}

impl MountedDisk {
    /// Writes `contents` to the slot and mounts it. `serial` keeps its names apart from earlier ones.
    /// With a `base`, the contents are a delta from it.
    pub fn install(
        slot: Slot,
        serial: u64,
        disk: &Disk,
        base: Option<&Self>,
        contents: impl Read,
    ) -> io::Result<Self> {
        let half = half(slot, serial).cannot("use the guest's disk")?;
        write(&half.path, base, contents)
            .cannot("write the release to the disk, which may be full")?;

        let Disk { data_blocks, root_hash } = disk;
        let (path, root_hash) = (half.path.display(), hex::encode(root_hash));
        // A read that the host fails leaves no trace in the status, so it has to end the guest.
        let parameters = format!(
            "1 {path} {path} {BLOCK} {BLOCK} {data_blocks} {data_blocks} sha256 {root_hash} - \
             1 panic_on_error"
        );
        let bytes = data_blocks.saturating_mul(BLOCK);
        let target = Target { kind: "verity", parameters, bytes, writable: false };
        let verity = Device::create(format!("verity-{serial}"), &target).cannot("open the disk")?;

        let folder = PathBuf::from(format!("/run/image-{serial}"));
        fs::create_dir(&folder)?;
        let mounted = Self { slot, folder, verity, _half: half };
        match mount(&mounted.verity.path, &mounted.folder, "erofs", MountFlags::RDONLY, c"") {
            Err(_) if mounted.is_corrupt()? => {
                Err(io::Error::other("the disk is not the one that the release names"))
            }
            outcome => outcome.cannot("mount the release").map(|()| mounted),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn is_corrupt(&self) -> io::Result<bool> {
        Ok(self.verity.status()? == CORRUPT)
    }
}

impl Drop for MountedDisk {
    fn drop(&mut self) {
        // It fails only if the mount did.
        let _ = unmount(&self.folder, UnmountFlags::DETACH);
        let _ = fs::remove_dir(&self.folder);
    }
}

fn half(slot: Slot, serial: u64) -> io::Result<Device> {
    let bytes = File::open(DISK)?.seek(SeekFrom::End(0))? / 2 / BLOCK * BLOCK;
    let parameters = format!("{DISK} {}", slot as u64 * bytes / 512);
    let target = Target { kind: "linear", parameters, bytes, writable: true };
    Device::create(format!("half-{serial}"), &target)
}

fn write(device: &Path, base: Option<&MountedDisk>, mut contents: impl Read) -> io::Result<()> {
    // Whole blocks, or the kernel would read each one before it changes a part.
    let mut device = io::BufWriter::with_capacity(1 << 20, File::create(device)?);
    match base.map(|base| File::open(&base.verity.path)).transpose()? {
        Some(base) => {
            let read_base = |block: &mut [u8; _], offset| base.read_exact_at(block, offset);
            delta::apply(read_base, io::BufReader::new(contents), &mut device)?;
        }
        None => drop(io::copy(&mut contents, &mut device)?),
    }
    // dm-verity reads from the disk itself, past the cache.
    device.into_inner()?.sync_all()
}
