//! What each descriptor refers to. It is found out at `open` or at the first use, and kept until `close`.

use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use linux_raw_sys::errno::EBADF;
use linux_raw_sys::general::{
    AT_EMPTY_PATH, AT_STATX_DONT_SYNC, F_GETFL, O_ACCMODE, O_RDONLY, S_IFIFO, S_IFMT, S_IFREG,
    S_IFSOCK, STATX_BASIC_STATS, STATX_BTIME, statx,
};

use super::ledger::{self, Page};
use super::rules::{RULES, SocketAddress};
use crate::linux::{Errno, Plain, Result};
use crate::memory::shared_objects;
use crate::syscalls::is_filtered;
use crate::thread::Thread;

plain!(statx);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Object {
    /// Nothing that a program reads its own output back from.
    Other = 1,
    File,
    /// A file that may be `/proc/PID/mem`.
    Memory,
    /// A file that may be [shared memory with masks](shared_objects).
    Marked,
    Pipe,
    UnixSocket,
}

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub object: Object,
    /// Whether it is secret whatever was written to it.
    pub is_source: bool,
    /// For the ledger: a socket's inode number, or else a hash of 60 bits.
    pub key: u64,
}

/// Zero where nothing is known.
static KNOWN: [AtomicU64; 1 << 16] = [const { AtomicU64::new(0) }; _];

/// No descriptor from this number on is known.
static KNOWN_END: AtomicU64 = AtomicU64::new(0);

static IS_CACHING: AtomicBool = AtomicBool::new(true);

/// For when another process is about to share the descriptors.
pub fn stop_caching_descriptors() {
    IS_CACHING.store(false, Relaxed);
}

fn entry(number: u32) -> Option<&'static AtomicU64> {
    // SAFETY: the FS base is set before the program starts, and the field changes only in the gate.
    let is_shared =
        IS_CACHING.load(Relaxed) && !unsafe { Thread::current() }.has_private_descriptors;
    KNOWN.get(number as usize).filter(|_| is_shared)
}

pub fn status_at(folder: i32, path: &CStr) -> Result<statx> {
    let (mut status, wanted) = (statx::zeroed(), STATX_BASIC_STATS | STATX_BTIME);
    let flags = AT_EMPTY_PATH | AT_STATX_DONT_SYNC;
    // SAFETY: the kernel reads the path and writes only `status`.
    unsafe { syscall!(__NR_statx, folder, path.as_ptr(), flags, wanted, &raw mut status) }?;
    Ok(status)
}

pub fn status_of(number: u32) -> Result<statx> {
    status_at(i32::try_from(number).map_err(|_| Errno(EBADF))?, c"")
}

pub fn kind(status: &statx) -> u32 {
    u32::from(status.stx_mode) & S_IFMT
}

fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

/// A hash of the device and the inode.
pub fn identity(status: &statx) -> u64 {
    [status.stx_dev_major.into(), status.stx_dev_minor.into(), status.stx_ino]
        .into_iter()
        .fold(1, mix)
}

/// A hash of 60 bits that outlasts the file, though file systems reuse inode numbers.
pub fn inode_key(status: &statx) -> u64 {
    let birth = if status.stx_mask & STATX_BTIME == 0 {
        [0; 2]
    } else {
        [status.stx_btime.tv_sec as u64, status.stx_btime.tv_nsec.into()]
    };
    birth.into_iter().fold(identity(status), mix) >> 4
}

/// A hash that changes when the file is written, renamed, linked or given another owner or mode.
pub fn version(status: &statx) -> u64 {
    let changed =
        [status.stx_ctime.tv_sec as u64, status.stx_ctime.tv_nsec.into(), status.stx_size];
    changed.into_iter().fold(inode_key(status), mix)
}

impl Descriptor {
    /// For one that the kernel is about to read or write.
    pub fn for_transfer(number: u32) -> Self {
        let descriptor = Self::of(number);
        if descriptor.object == Object::Marked {
            shared_objects::refuse_if_mapped(number.into());
        }
        descriptor
    }

    pub fn of(number: u32) -> Self {
        Self::known(number).unwrap_or_else(|| Self::examine(number, Arrival::Unseen))
    }

    fn known(number: u32) -> Option<Self> {
        use Object::*;
        let word = entry(number)?.load(Relaxed);
        let object = [Other, File, Memory, Marked, Pipe, UnixSocket]
            .into_iter()
            .find(|object| *object as u64 == word & 7)?;
        Some(Self { object, is_source: word & 8 != 0, key: word >> 4 })
    }

    fn keep(self, number: u32) -> Self {
        if let Some(entry) = entry(number) {
            entry.store(
                self.key << 4 | u64::from(self.is_source) << 3 | self.object as u64,
                Relaxed,
            );
            KNOWN_END.fetch_max(u64::from(number) + 1, Relaxed);
        }
        self
    }

    fn examine(number: u32, arrival: Arrival<'_>) -> Self {
        let status = match status_of(number) {
            Ok(status) => status,
            Err(error) => {
                return Self { object: Object::Other, is_source: error != Errno(EBADF), key: 0 };
            }
        };
        let address = (kind(&status) == S_IFSOCK).then(|| SocketAddress::of(number));
        let hash = inode_key(&status);
        let is_like_memory = (status.stx_size, status.stx_blksize, status.stx_dev_major)
            == (0, 1024, 0)
            && status.stx_mode & 0o777 == 0o600;
        let (object, key) = match kind(&status) {
            S_IFREG if is_like_memory => (Object::Memory, hash),
            S_IFREG if shared_objects::is_marked(&status) => (Object::Marked, hash),
            S_IFREG => (Object::File, hash),
            S_IFIFO => (Object::Pipe, hash),
            _ if address.as_ref().is_some_and(SocketAddress::is_unix) => {
                (Object::UnixSocket, status.stx_ino)
            }
            _ => (Object::Other, 0),
        };
        let is_source = RULES.lock().is_source(number, &status, address.as_ref(), arrival);
        Self { object, is_source, key }.keep(number)
    }

    /// The ends of a socket pair have neighbouring inode numbers, but for those that [`paired`] marks.
    pub fn yields_secrets(self) -> bool {
        self.is_source
            || match self.object {
                Object::Other => false,
                Object::File | Object::Memory | Object::Marked => {
                    ledger::contains(Page::Files, self.key)
                }
                Object::Pipe => ledger::contains(Page::Streams, self.key),
                Object::UnixSocket => [1, -1].into_iter().any(|step| {
                    ledger::contains(Page::Streams, self.key.wrapping_add_signed(step))
                }),
            }
    }

    /// A secret is about to be written here.
    pub fn note_secret(self) {
        match self.object {
            Object::Other => {}
            Object::File | Object::Memory | Object::Marked => ledger::insert(Page::Files, self.key),
            Object::Pipe | Object::UnixSocket => ledger::insert(Page::Streams, self.key),
        }
    }

    /// Makes it secret both ways.
    fn assume_secret(self) {
        self.note_secret();
        if self.object == Object::UnixSocket {
            ledger::insert(Page::Streams, self.key + 1);
        }
    }
}

/// How the program came by a descriptor.
#[derive(Clone, Copy)]
pub enum Arrival<'a> {
    Opened {
        folder: i32,
        path: &'a CStr,
    },
    Created,
    /// It was inherited or received, for instance.
    Unseen,
}

pub fn opened(number: u64, folder: i32, path: &CStr) {
    forget(number, number);
    if RULES.lock().refresh_paths() {
        Descriptor::examine(number as u32, Arrival::Opened { folder, path });
    }
}

/// For a pipe, a nameless file or a hardened module.
pub fn created(number: u64) {
    Descriptor::examine(number as u32, Arrival::Created);
}

pub fn paired(numbers: [u32; 2]) {
    let [one, other] = numbers.map(|number| Descriptor::examine(number, Arrival::Created));
    if one.key.abs_diff(other.key) != 1 {
        one.assume_secret();
        other.assume_secret();
    }
}

pub fn copied(from: u64, to: u64) {
    match Descriptor::known(from as u32) {
        Some(descriptor) => _ = descriptor.keep(to as u32),
        None => forget(to, to),
    }
}

pub fn forget(first: u64, last: u64) {
    let end = KNOWN_END.load(Relaxed).min(u64::from(last as u32) + 1);
    (first as u32..end as u32).filter_map(entry).for_each(|entry| entry.store(0, Relaxed));
}

pub fn is_regular_file(number: u64) -> bool {
    Descriptor::known(number as u32).is_some_and(|descriptor| descriptor.object == Object::File)
}

fn is_read_only(number: u32) -> bool {
    // SAFETY: touches no memory.
    unsafe { syscall!(__NR_fcntl, number, F_GETFL) }
        .is_ok_and(|flags| flags as u32 & O_ACCMODE == O_RDONLY)
}

/// A copy of a shared mapping misses later changes to the file, so only what looks like a key gets one.
pub fn may_be_key(number: u32) -> bool {
    const LARGEST_KEY: u64 = 1 << 20;
    let is_key = |status: statx| {
        RULES.lock().names(&status) || status.stx_size <= LARGEST_KEY && status.stx_nlink != 0
    };
    !is_filtered() && is_read_only(number) && status_of(number).is_ok_and(is_key)
}

/// For both sides of an `execve` after which the ledger is another: all that they may share is secret.
pub fn assume_all_shared_are_secret() {
    const SEARCHED: u64 = 1024;
    for number in 0..SEARCHED.max(KNOWN_END.load(Relaxed)) as u32 {
        let descriptor = Descriptor::of(number);
        if descriptor.object != Object::File || !is_read_only(number) {
            descriptor.assume_secret();
        }
    }
}
