//! Device-mapper devices with one target each, through the kernel's `dm-ioctl.h`.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

const CONTROL: &str = "/dev/mapper/control";

const CREATE: u8 = 3;
const REMOVE: u8 = 4;
/// Suspends the device instead, with [`SUSPEND`].
const RESUME: u8 = 6;
const DEVICE_STATUS: u8 = 7;
const LOAD_TABLE: u8 = 9;
const TABLE_STATUS: u8 = 12;

const READ_ONLY: u32 = 1;
const SUSPEND: u32 = 1 << 1;
const WIPE_BUFFERS: u32 = 1 << 15;
const REMOVE_WHEN_CLOSED: u32 = 1 << 17;

/// `struct dm_ioctl`, then `struct dm_target_spec`, then that target's parameters or status.
#[repr(C)]
struct Message {
    version: [u32; 3],
    size: u32,
    target_offset: u32,
    targets: u32,
    open_count: i32,
    flags: u32,
    event: u64,
    device: u64,
    name: [u8; 128],
    uuid: [u8; 136],
    first_sector: u64,
    sectors: u64,
    next_target: u64,
    kind: [u8; 16],
    text: [u8; 512],
}

const HEADER_BYTES: u32 = std::mem::offset_of!(Message, first_sector) as u32;

/// Removed on drop, as soon as nothing uses it.
pub struct Device {
    name: String,
    pub path: PathBuf,
}

pub struct Target<'a> {
    pub kind: &'a str,
    pub parameters: String,
    pub bytes: u64,
    pub writable: bool,
}

impl Device {
    pub fn create(name: String, target: &Target) -> io::Result<Self> {
        let minor = libc::minor(Message::new(&name, 0).send(CREATE)?.device);
        let device = Self { name, path: format!("/dev/dm-{minor}").into() };
        let access = if target.writable { 0 } else { READ_ONLY };
        let mut table = Message::new(&device.name, access | WIPE_BUFFERS);
        (table.targets, table.sectors) = (1, target.bytes / 512);
        (table.kind, table.text) = (terminated(target.kind), terminated(&target.parameters));
        table.send(LOAD_TABLE)?;
        device.resume().map(|()| device)
    }

    /// Freezes the file system on it, completes all writes, and holds later ones back.
    pub fn suspend(&self) -> io::Result<()> {
        Message::new(&self.name, SUSPEND).send(RESUME).map(drop)
    }

    pub fn resume(&self) -> io::Result<()> {
        Message::new(&self.name, 0).send(RESUME).map(drop)
    }

    /// What the kernel calls it, such as `dm-3`.
    pub fn node(&self) -> Cow<'_, str> {
        self.path.file_name().unwrap_or_default().to_string_lossy()
    }

    pub fn exists(name: &str) -> bool {
        Message::new(name, 0).send(DEVICE_STATUS).is_ok()
    }

    /// The first character of the target's status.
    pub fn status(&self) -> io::Result<u8> {
        Ok(Message::new(&self.name, 0).send(TABLE_STATUS)?.text[0])
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // A device that stays behind costs a little memory, and keeps its name taken.
        let _ = Message::new(&self.name, REMOVE_WHEN_CLOSED).send(REMOVE);
    }
}

impl Message {
    fn new(name: &str, flags: u32) -> Self {
        // SAFETY: every field is an integer or an array of them.
        let empty: Self = unsafe { std::mem::zeroed() };
        let (size, name) = (size_of::<Self>() as u32, terminated(name));
        Self { version: [4, 0, 0], size, target_offset: HEADER_BYTES, flags, name, ..empty }
    }

    fn send(mut self, command: u8) -> io::Result<Self> {
        let control = File::options().read(true).write(true).open(CONTROL)?;
        // _IOWR(0xfd, command, struct dm_ioctl)
        let request = 0xc000_fd00 | HEADER_BYTES << 16 | u32::from(command);
        // SAFETY: the kernel reads and writes no more than `size` bytes, which is all of `self`.
        match unsafe { libc::ioctl(control.as_raw_fd(), request.into(), &raw mut self) } {
            0 => Ok(self),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn terminated<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| *text.as_bytes().get(index).filter(|_| index + 1 < N).unwrap_or(&0))
}
