//! Pipes, socket pairs and nameless files. Once a secret is written to one, all that it yields is secret.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use linux_raw_sys::general::{S_IFIFO, S_IFMT, S_IFREG, S_IFSOCK, stat};

use super::inode_key;
use super::key_set::KeySet;
use crate::platform::linux;
use crate::process::process;

const CAPACITY: usize = 1 << 18;

#[repr(C)]
pub struct Channels {
    secret: KeySet<CAPACITY>,
    paired_sockets: KeySet<CAPACITY>,
    /// The other end of each of `paired_sockets`.
    peers: [AtomicU64; CAPACITY],
}

fn key(status: &stat) -> u64 {
    inode_key(status.st_dev, status.st_ino)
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
            S_IFIFO => Some(key(&status)),
            S_IFREG if status.st_nlink == 0 => Some(key(&status)),
            S_IFSOCK => (self.paired_sockets.position(key(&status)))
                .map(|position| self.peers[position].load(Relaxed)),
            _ => None,
        };
        reading_end.map(|key| insert(&self.secret, key));
    }

    pub fn carries_secrets(&self, status: &stat) -> bool {
        // A file with a name has only been given the inode of one that is gone.
        (status.st_mode & S_IFMT != S_IFREG || status.st_nlink == 0)
            && self.secret.position(key(status)).is_some()
    }
}

fn insert(set: &KeySet<CAPACITY>, key: u64) -> Option<usize> {
    set.insert(key).or_else(|| {
        process().record.shared_too_much.set(1);
        None
    })
}
