//! The file in which hardened processes record drift. They all map it, so recording needs no descriptor.
//!
//! It holds a [`Header`], then [`SLOT_COUNT`] little-endian words that each are zero or an [`Event`], then
//! a count for each of those slots, and then, for cfxctl alone, a JSON document that names the modules.
//! Version 1 has no counts, and no event in it is marked as a deviation.

use core::ops::Range;

/// The last byte is the format's version.
pub const MAGIC: u64 = u64::from_le_bytes(*b"cfxdrft\x02");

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

/// The counts start at [`SLOTS_END`]. That of slow code says how many instructions the samples at its site
/// stand for. That of a deviation says how many processes recorded it.
pub const COUNTS_END: usize = SLOTS_END + 8 * SLOT_COUNT;

/// How many slots an event may go into.
pub const PROBES: usize = 32;

/// An instruction at which slow code was sampled, or at which a channel was not closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// A position in the launcher's list of modules.
    pub module: u32,
    /// In the original file, below 2 GiB.
    pub address: u32,
    pub is_deviation: bool,
}

impl Event {
    pub fn to_word(self) -> u64 {
        (u64::from(self.module) + 1) << 32
            | u64::from(self.is_deviation) << 31
            | u64::from(self.address)
    }

    pub fn from_word(word: u64) -> Option<Self> {
        Some(Self {
            module: ((word >> 32) as u32).checked_sub(1)?,
            address: word as u32 & !(1 << 31),
            is_deviation: word >> 31 & 1 != 0,
        })
    }

    /// The event goes into the first of these that is free or holds it already.
    pub fn slots(self) -> Range<usize> {
        let hash = self.to_word().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let first = hash as usize % (SLOT_COUNT - PROBES);
        first..first + PROBES
    }
}
