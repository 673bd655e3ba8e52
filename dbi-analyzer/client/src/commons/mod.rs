//! What all analysed processes know together: the sparse tail of the journal's file.
//!
//! It starts as zeros, and the launcher never reads it.

mod key_set;
pub mod pipes;
pub mod shared_memory;

use cfx_journal::COMMONS_SIZE;

use self::key_set::KeySet;
use self::pipes::Channels;
use self::shared_memory::SharedMemory;
use crate::memory::history::SharedShards;

/// Every bit pattern is valid, and every change goes through atomics or a lock.
#[repr(C)]
pub struct Commons {
    pub shared_memory: SharedMemory,
    pub history: SharedShards,
    pub channels: Channels,
    /// Those that the journal lists.
    pub public_files: KeySet<{ 1 << 12 }>,
}

const _: () = assert!(size_of::<Commons>() <= COMMONS_SIZE);

/// SplitMix64's finalizer: a bijection in which every bit depends on every bit.
pub fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// Stands for a file, pipe or socket.
pub fn inode_key(device: u64, inode: u64) -> u64 {
    mix(mix(device) ^ inode)
}
