//! The files, pipes and sockets to which a secret has been written.
//!
//! All hardened processes of one user map the same ledger. It holds hashes of inodes, and only grows.

use core::fmt::Write;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

use linux_raw_sys::errno::EACCES;
use linux_raw_sys::general::{
    AT_FDCWD, MAP_ANONYMOUS, MAP_SHARED, O_CLOEXEC, O_CREAT, O_NOFOLLOW, O_NONBLOCK, O_RDWR,
    PROT_READ, PROT_WRITE, RLIMIT_FSIZE, S_IFMT, S_IFREG,
};

use super::descriptors::{identity, status_of};
use crate::limits;
use crate::linux::{Errno, File, Result};
use crate::message::Line;

const BUCKETS: usize = 1 << 14;

/// Zero marks a free place. A full bucket counts as holding every key.
type Bucket = [AtomicU64; 8];

/// Streams come and go much faster than files, so they cannot crowd those out.
#[derive(Clone, Copy)]
pub enum Page {
    Files,
    Streams,
}

type Ledger = [[Bucket; BUCKETS]; 2];

const SIZE: u64 = size_of::<Ledger>() as u64;

static ADDRESS: AtomicU64 = AtomicU64::new(0);

/// The identity of its file and whose that is, or zeros if only forked children share it.
static IDENTITY: AtomicU64 = AtomicU64::new(0);
static OWNER: AtomicU32 = AtomicU32::new(0);

const PROTECTION: u32 = PROT_READ | PROT_WRITE;

pub fn open() -> Result<()> {
    // SAFETY: the kernel picks a free address.
    let private =
        |_| unsafe { syscall!(__NR_mmap, 0, SIZE, PROTECTION, MAP_SHARED | MAP_ANONYMOUS, -1, 0) };
    map_file().or_else(private).map(|address| ADDRESS.store(address, Relaxed))
}

fn user() -> Result<u32> {
    // SAFETY: touches no memory.
    unsafe { syscall!(__NR_geteuid) }.map(|user| user as u32)
}

fn map_file() -> Result {
    let (user, mut path) = (user()?, Line::default());
    let _ = write!(path, "/dev/shm/cfx-ledger-{user}\0");
    let flags = O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    // SAFETY: the kernel only reads the path.
    let file = File(unsafe { syscall!(__NR_openat, AT_FDCWD, path.as_ptr(), flags, 0o600) }?);
    let status = status_of(file.0 as u32)?;
    // Another user may have put something in its place.
    if status.stx_uid != user
        || status.stx_nlink != 1
        || u32::from(status.stx_mode) & (S_IFMT | 0o077) != S_IFREG
    {
        return Err(Errno(EACCES));
    }
    if status.stx_size < SIZE {
        if limits::in_force(RLIMIT_FSIZE)?[0] < SIZE {
            return Err(Errno(EACCES));
        }
        // SAFETY: touches no memory. With its pages allocated, a full file system raises no `SIGBUS` later.
        unsafe { syscall!(__NR_fallocate, file.0, 0, 0, SIZE) }?;
    }
    // SAFETY: the kernel picks a free address.
    let address = unsafe { syscall!(__NR_mmap, 0, SIZE, PROTECTION, MAP_SHARED, file.0, 0) }?;
    IDENTITY.store(identity(&status), Relaxed);
    OWNER.store(user, Relaxed);
    Ok(address)
}

/// Zero if no other program can have the same ledger.
pub fn own_identity() -> u64 {
    IDENTITY.load(Relaxed)
}

/// Whether a program that is started now will open this ledger.
pub fn outlasts_exec() -> bool {
    own_identity() != 0 && user() == Ok(OWNER.load(Relaxed))
}

/// The bucket for `key`, and what stands for the key in it.
fn find(page: Page, key: u64) -> (&'static Bucket, u64) {
    let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // SAFETY: the ledger is mapped before the program starts, for good, and is only used atomically.
    let ledger = unsafe { &*(ADDRESS.load(Relaxed) as *const Ledger) };
    (&ledger[page as usize][(hash >> 40) as usize % BUCKETS], hash.max(1))
}

pub fn insert(page: Page, key: u64) {
    let (bucket, word) = find(page, key);
    let _ = bucket.iter().any(|place| {
        place.load(SeqCst) == word
            || place.compare_exchange(0, word, SeqCst, SeqCst).unwrap_or_else(|held| held ^ word)
                == 0
    });
}

pub fn contains(page: Page, key: u64) -> bool {
    let (bucket, word) = find(page, key);
    bucket.iter().map(|place| place.load(SeqCst)).find(|held| *held == 0 || *held == word)
        != Some(0)
}
