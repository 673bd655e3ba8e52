//! Pipes, socket pairs and files. Once a secret is written to one, all that it yields is secret.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use linux_raw_sys::general::{S_IFIFO, S_IFMT, S_IFREG, S_IFSOCK, stat};

use super::key_set::KeySet;
use super::{inode_key, mix};
use crate::platform::linux;
use crate::process::process;

const CAPACITY: usize = 1 << 18;

#[repr(C)]
pub struct Channels {
    secret: KeySet<CAPACITY>,
    /// For each of `secret`, whether it is a file that has been emptied since.
    is_emptied: [AtomicBool; CAPACITY],
    paired_sockets: KeySet<CAPACITY>,
    /// The other end of each of `paired_sockets`.
    peers: [AtomicU64; CAPACITY],
}

fn key(status: &stat) -> u64 {
    inode_key(status.st_dev, status.st_ino)
}

/// The key of what is read through a descriptor. A new file may get the inode of one that is gone.
fn reading_key(descriptor: u32, status: &stat) -> u64 {
    match status.st_mode & S_IFMT {
        S_IFREG => mix(key(status) ^ linux::birth(descriptor)),
        _ => key(status),
    }
}

impl Channels {
    pub fn pair(&self, sockets: [u32; 2]) {
        let [Some(one), Some(other)] = sockets.map(linux::descriptor_status) else { return };
        for (end, peer) in [(&one, &other), (&other, &one)] {
            if let Some(position) = insert(&self.paired_sockets, key(end)) {
                self.peers[position].store(key(peer), Relaxed);
            }
        }
    }

    /// Before the secret is written, since the reader may run at once.
    pub fn send_secret(&self, descriptor: u32) {
        let Some(status) = linux::descriptor_status(descriptor) else { return };
        let reading_end = match status.st_mode & S_IFMT {
            S_IFIFO | S_IFREG => Some(reading_key(descriptor, &status)),
            S_IFSOCK => (self.paired_sockets.position(key(&status)))
                .map(|position| self.peers[position].load(Relaxed)),
            _ => None,
        };
        if let Some(position) = reading_end.and_then(|key| insert(&self.secret, key)) {
            self.is_emptied[position].store(false, Relaxed);
        }
    }

    /// A file that is empty when it is opened has lost its secrets.
    pub fn opened(&self, descriptor: u32) {
        if let Some(status) = linux::descriptor_status(descriptor)
            && (status.st_mode & S_IFMT, status.st_size) == (S_IFREG, 0)
            && let Some(position) = self.secret.position(reading_key(descriptor, &status))
        {
            self.is_emptied[position].store(true, Relaxed);
        }
    }

    pub fn carries_secrets(&self, descriptor: u32, status: &stat) -> bool {
        let position = self.secret.position(reading_key(descriptor, status));
        position.is_some_and(|position| !self.is_emptied[position].load(Relaxed))
    }
}

fn insert(set: &KeySet<CAPACITY>, key: u64) -> Option<usize> {
    set.insert(key).or_else(|| {
        process().record.shared_too_much.set(1);
        None
    })
}
