//! A volume: ext4, over dm-crypt's authenticated encryption, over dm-integrity, on a disk of the host's.
//!
//! dm-integrity only stores each block's nonce and tag, and its journal keeps them in step with the block
//! across a crash. A block that was never written has no valid tag. So all of ext4's tables are written
//! when it is made or grown, and the rest of the disk stays sparse: ext4 reads no data before it wrote it.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cfx_formats::agent::User;
use cfx_formats::volume::{JOURNAL_MIB, KEY_BYTES, Volume};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::mapper::{Device, Target};
use crate::context::{Context, checked};
use crate::files::{self, Bind};
use crate::process::wait_until;
use crate::tool;

const BLOCK: u64 = 4096;
const GROUP_BYTES: u64 = 128 << 20;
/// A group starts with at most a superblock, a block of descriptors, and its two bitmaps.
const GROUP_HEAD_BLOCKS: u64 = 4;
const BYTES_PER_INODE: u64 = 16 << 10;
/// Where the superblock has the number of blocks. No volume has more than 32 bits count.
const BLOCK_COUNT_OFFSET: u64 = 1024 + 4;
const MIB: usize = 1 << 20;
/// A random IV of 16 bytes, and an HMAC of 32 over it, the block and the block's number.
const TAG_BYTES: u32 = 48;

/// `_IOW('f', 16, __u64)`
const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
/// What dm-crypt logs for a block whose tag does not match.
const MISMATCH: &str = "INTEGRITY AEAD ERROR";
const CLOSE_PATIENCE: Duration = Duration::from_secs(60);

/// The container gets this folder and not the root, where programs would stumble over `lost+found`.
const DATA: &str = "data";

pub struct Locked {
    pub volume: Volume,
    key: [u8; KEY_BYTES],
}

/// Its devices end in this order.
struct Unlocked {
    crypt: Device,
    integrity: Device,
}

pub struct Mounted {
    path: PathBuf,
    folder: PathBuf,
    devices: Unlocked,
    /// From the moment at which it was mounted.
    kernel_log: File,
    errors_before: String,
    is_changed: bool,
    /// Why it could not be grown. Its data is no less usable for that.
    stunted: Option<io::Error>,
}

impl Locked {
    pub fn new(volume: Volume, mut attachment: impl Read) -> io::Result<Self> {
        let mut key = [0; KEY_BYTES];
        attachment.read_exact(&mut key).map(|()| Self { volume, key })
    }

    pub fn format(&self) -> io::Result<()> {
        let devices = self.unlock()?;
        // mke2fs changes parts of blocks, which the kernel reads first: at both ends, and where groups
        // have a copy of the superblock.
        let disk = File::options().write(true).open(&devices.crypt.path)?;
        [0, self.bytes() - MIB as u64]
            .iter()
            .try_for_each(|at| disk.write_all_at(&vec![0; MIB], *at))?;
        self.write_group_heads(&disk, 0)?;
        let eager = "lazy_itable_init=0,lazy_journal_init=0,nodiscard";
        // Each group that is added later has as many inodes as the first, however short that was.
        let inodes = format!("-N{}", self.bytes().max(GROUP_BYTES) / BYTES_PER_INODE);
        // So each group has its tables at its own start.
        let layout = "-O^flex_bg,^resize_inode,meta_bg";
        let options = ["-qF", "-text4", "-Tdefault", "-b4096", "-m0", layout, &inodes, "-E", eager];
        let device = devices.crypt.path.to_string_lossy();
        tool::run("/usr/sbin/mke2fs", &[&options[..], &[&device]].concat(), "")?;
        disk.sync_all()
    }

    /// A volume that is still empty gets what `image` has in its place.
    pub fn mount(&self, image: &Path, owner: &User) -> io::Result<Mounted> {
        let Volume { serial, path, .. } = &self.volume;
        let (devices, folder) = (self.unlock()?, PathBuf::from(format!("/run/volume-{serial}")));
        fs::create_dir_all(&folder)?;
        let must_grow = self.prepare_growth(&devices.crypt.path, &folder).map_err(is_not_ours)?;
        let mut kernel_log =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        kernel_log.seek(SeekFrom::End(0))?;
        mount_ext4(&devices.crypt.path, &folder).map_err(is_not_ours)?;
        let (path, errors_before) = (path.clone(), String::new());
        let mut mounted = Mounted {
            path,
            folder,
            devices,
            kernel_log,
            errors_before,
            is_changed: false,
            stunted: None,
        };
        mounted.errors_before = mounted.errors()?;

        let (root, blocks) = (File::open(&mounted.folder)?, self.bytes() / BLOCK);
        if must_grow {
            // SAFETY: the request reads one `u64`, which outlives the call.
            let returned =
                unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const blocks) };
            mounted.stunted = checked(returned).err();
        }
        let [data, draft] = [DATA, "draft"].map(|name| mounted.folder.join(name));
        if !data.try_exists()? {
            // It is left from a crash, if it is there.
            let _ = fs::remove_dir_all(&draft);
            files::seed(image, &mounted.path, owner, &draft)?;
            rustix::fs::syncfs(&root)?;
            fs::rename(draft, data)?;
            root.sync_all()?;
        }
        Ok(mounted)
    }

    /// Writes the blocks that the kernel reads when it grows a file system: the last, and each new
    /// group's descriptors and bitmaps. Returns whether there is anything to grow.
    fn prepare_growth(&self, device: &Path, folder: &Path) -> io::Result<bool> {
        let open = || File::options().read(true).write(true).open(device);
        let present = || {
            let mut count = [0; 4];
            open()?.read_exact_at(&mut count, BLOCK_COUNT_OFFSET)?;
            io::Result::Ok(u64::from(u32::from_le_bytes(count)) * BLOCK)
        };
        if present()? >= self.bytes() {
            return Ok(false);
        }
        // The journal may know of more groups than the superblock does.
        mount_ext4(device, folder)?;
        unmount(folder, UnmountFlags::empty())?;
        let present = present()?;
        self.write_group_heads(&open()?, present).map(|()| present < self.bytes())
    }

    /// Zeroes the first blocks of each group, and the last block, from the offset `from` on.
    fn write_group_heads(&self, disk: &File, from: u64) -> io::Result<()> {
        let groups = (0..self.bytes()).step_by(GROUP_BYTES as usize);
        let head = |start| (0..GROUP_HEAD_BLOCKS).map(move |index| start + index * BLOCK);
        for at in groups.flat_map(head).chain([self.bytes() - BLOCK]).filter(|at| *at >= from) {
            disk.write_all_at(&[0; BLOCK as usize], at)?;
        }
        disk.sync_all()
    }

    fn bytes(&self) -> u64 {
        u64::from(self.volume.size_mib) << 20
    }

    fn unlock(&self) -> io::Result<Unlocked> {
        let (disk, bytes, serial) = (self.disk()?, self.bytes(), &self.volume.serial);
        // The name is always the same, so the kernel refuses to have one disk open twice.
        let name = format!("integrity-{serial}");
        wait_until(CLOSE_PATIENCE, || Ok(!Device::exists(&name)))?;
        let (disk, journal) = (disk.display(), JOURNAL_MIB << 11);
        let parameters = format!(
            "{disk} 0 {TAG_BYTES} J 3 block_size:{BLOCK} journal_sectors:{journal} fix_padding"
        );
        let integrity =
            Device::create(name, &Target { kind: "integrity", parameters, bytes, writable: true })
                .cannot("use its disk, which may have been changed or cut short")?;
        let (key, below) = (hex::encode(self.key), integrity.path.display());
        let parameters = format!(
            "capi:authenc(hmac(sha256),xts(aes))-random {key} 0 {below} 0 2 \
             integrity:{TAG_BYTES}:aead sector_size:{BLOCK}"
        );
        let target = Target { kind: "crypt", parameters, bytes, writable: true };
        let crypt = Device::create(format!("crypt-{serial}"), &target).cannot("decrypt it")?;
        Ok(Unlocked { crypt, integrity })
    }

    fn disk(&self) -> io::Result<PathBuf> {
        let is_it = |disk: &fs::DirEntry| {
            fs::read_to_string(disk.path().join("serial")).is_ok_and(|it| it == self.volume.serial)
        };
        let disk = fs::read_dir("/sys/block")?.flatten().find(is_it);
        let disk = disk.ok_or_else(|| io::Error::other("the host has not attached its disk"))?;
        Ok(Path::new("/dev").join(disk.file_name()))
    }
}

fn mount_ext4(device: &Path, folder: &Path) -> io::Result<()> {
    let flags = MountFlags::NODEV | MountFlags::NOATIME;
    Ok(mount(device, folder, "ext4", flags, c"noinit_itable,errors=remount-ro")?)
}

fn is_not_ours(cause: impl Display) -> io::Error {
    io::Error::other(format!("its disk was changed, emptied or replaced ({cause})"))
}

impl Mounted {
    pub fn bind(&self) -> Bind {
        Bind { source: self.folder.join(DATA), destination: self.path.clone(), writable: true }
    }

    /// Says why the volume must not be used any more, if so.
    pub fn fault(&mut self) -> io::Result<Option<String>> {
        let mut record = [0; 2048];
        loop {
            match self.kernel_log.read(&mut record) {
                Ok(length) => {
                    let text = String::from_utf8_lossy(&record[..length]);
                    // Kernels differ in which of the two devices they name.
                    let names = |it: &Device| text.contains(&format!(" {}: {MISMATCH}", it.node()));
                    self.is_changed |= names(&self.devices.crypt) || names(&self.devices.integrity);
                }
                // Older records were overwritten.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                Err(_) => break,
            }
        }
        let path = self.path.display();
        Ok(if self.is_changed {
            Some(format!("the host has changed a block of the volume {path}"))
        } else if self.errors()? != self.errors_before {
            Some(format!("the volume {path} has failed, as when its host's disk is full"))
        } else {
            None
        })
    }

    pub fn shortage(&self) -> io::Result<Option<String>> {
        if let Some(cause) = &self.stunted {
            return Ok(Some(format!(
                "the volume {} could not be grown: {cause}",
                self.path.display()
            )));
        }
        let text = || format!("the volume {} is full (volumes.size_mib)", self.path.display());
        Ok(files::is_full(&self.folder)?.then(text))
    }

    /// dm-integrity empties its journal when it is suspended.
    pub fn freeze(&self) -> io::Result<()> {
        self.devices.crypt.suspend().and_then(|()| self.devices.integrity.suspend())
    }

    pub fn thaw(&self) -> io::Result<()> {
        self.devices.integrity.resume().and(self.devices.crypt.resume())
    }

    fn errors(&self) -> io::Result<String> {
        fs::read_to_string(format!("/sys/fs/ext4/{}/errors_count", self.devices.crypt.node()))
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        // The container's own mount may outlast this one by a moment, and the guest may end at once.
        let _ = File::open(&self.folder).map(rustix::fs::syncfs);
        let _ = unmount(&self.folder, UnmountFlags::DETACH);
    }
}
