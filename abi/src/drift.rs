//! The file in which hardened processes record drift. They all map it, so recording needs no descriptor.
//!
//! It holds a [`Header`], then [`SLOT_COUNT`] little-endian words that each are zero or an [`Event`], and
//! then, for cfxctl alone, a JSON document that names the modules.

use core::ops::Range;

/// The last byte is the format's version.
pub const MAGIC: u64 = u64::from_le_bytes(*b"cfxdrft\x01");

#[repr(C)]
pub struct Header {
    pub magic: u64,
    /// How many hardened programs have started with this file.
    pub starts: u64,
    /// How many events found no free slot.
    pub lost: u64,
}

pub const SLOT_COUNT: usize = 1 << 16;
pub const SLOTS_START: usize = size_of::<Header>();
pub const SLOTS_END: usize = SLOTS_START + 8 * SLOT_COUNT;

/// How many slots an event may go into.
const PROBES: usize = 32;

/// An unprofiled instruction that loaded masked data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// A position in the launcher's list of modules.
    pub module: u32,
    /// In the original file.
    pub address: u32,
}

impl Event {
    pub fn to_word(self) -> u64 {
        (u64::from(self.module) + 1) << 32 | u64::from(self.address)
    }

    pub fn from_word(word: u64) -> Option<Self> {
        Some(Self { module: ((word >> 32) as u32).checked_sub(1)?, address: word as u32 })
    }

    /// The event goes into the first of these that is free or holds it already.
    pub fn slots(self) -> Range<usize> {
        let hash = self.to_word().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let first = hash as usize % (SLOT_COUNT - PROBES);
        first..first + PROBES
    }
}
