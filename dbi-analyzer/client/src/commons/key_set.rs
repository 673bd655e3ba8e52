//! A set of hashes that processes add to without a lock. A key keeps its position for good.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A key that finds this many others in its way counts as finding the set full.
const PROBES: usize = 256;

#[repr(C)]
pub struct KeySet<const N: usize>([AtomicU64; N]);

impl<const N: usize> KeySet<N> {
    /// Zero marks a free slot, so the lowest bit of every key is set.
    fn probe(key: u64) -> impl Iterator<Item = (usize, u64)> {
        (0..PROBES).map(move |step| (((key >> 32) as usize + step) % N, key | 1))
    }

    pub fn position(&self, key: u64) -> Option<usize> {
        let mut taken = Self::probe(key).take_while(|&(slot, _)| self.0[slot].load(Relaxed) != 0);
        taken.find(|&(slot, key)| self.0[slot].load(Relaxed) == key).map(|(slot, _)| slot)
    }

    /// `None` if the set is full.
    pub fn insert(&self, key: u64) -> Option<usize> {
        Self::probe(key).find_map(|(slot, key)| {
            let held = self.0[slot].compare_exchange(0, key, Relaxed, Relaxed).err();
            held.is_none_or(|held| held == key).then_some(slot)
        })
    }
}
