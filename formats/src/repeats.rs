//! What an observer of 16-byte ciphertext blocks would have seen in one run.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::timeline::Timeline;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Repeats {
    /// Stores that wrote a secret or disturbed a secret's granule, outside `runtime_copies`.
    pub secret_stores: u64,
    /// Those of them that had no fresh mask. Counted only in a hardened program.
    #[serde(default)]
    pub unmasked_stores: u64,
    /// Those of them that left a block equal to one of its earlier states.
    pub repeating_stores: u64,
    /// The distinct blocks in which that happened.
    pub repeating_blocks: u64,
    /// Zero, except in the reports of builds with 32-bit masks.
    pub expected_by_chance: f64,
    /// The block that repeated most.
    pub worst_block: Tally,
    /// The instructions behind `unmasked_stores` and `repeating_stores`, most frequent first.
    pub sites: Vec<RepeatSite>,
    /// Those of `secret_stores` that locked instructions made.
    pub atomic_words: BoundaryStores,
    /// Secrets that the runtime stored for the kernel to read, which knows no masks.
    pub runtime_copies: BoundaryStores,
    /// How often the kernel put a hardened program's secrets into a system call's buffer.
    #[serde(default)]
    pub secret_buffers: u64,
    /// How often it put them into a signal frame.
    #[serde(default)]
    pub secret_frames: u64,
    pub timeline: Timeline,
}

impl Repeats {
    /// The verdict. One store is enough.
    pub fn leaks(&self) -> bool {
        self.unmasked_stores > 0 || self.repeating_stores > 0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub repeating_stores: u64,
    /// As in [`Repeats`].
    pub expected_by_chance: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RepeatSite {
    /// The file that ran, as the program sees it.
    pub module: PathBuf,
    /// The instruction's virtual address in that file.
    pub address: u64,
    #[serde(default)]
    pub unmasked_stores: u64,
    pub repeating_stores: u64,
    /// As in [`Repeats`].
    pub expected_by_chance: f64,
}

impl RepeatSite {
    /// One entry for each instruction that leaked, most frequent first.
    pub fn ranked(sites: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut sums = BTreeMap::<_, Self>::new();
        for Self { module, address, unmasked_stores, repeating_stores, .. } in sites {
            let new = Self { module: module.clone(), address, ..Self::default() };
            let sum = sums.entry((module, address)).or_insert(new);
            sum.unmasked_stores = sum.unmasked_stores.saturating_add(unmasked_stores);
            sum.repeating_stores = sum.repeating_stores.saturating_add(repeating_stores);
        }
        let count = |site: &Self| site.unmasked_stores.max(site.repeating_stores);
        let mut ranked = Vec::from_iter(sums.into_values().filter(|site| count(site) > 0));
        ranked.sort_by_key(|site| Reverse(count(site)));
        ranked
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BoundaryStores {
    pub secret_stores: u64,
    pub repeating_stores: u64,
}

impl BoundaryStores {
    pub fn merge(&mut self, other: Self) {
        self.secret_stores = self.secret_stores.saturating_add(other.secret_stores);
        self.repeating_stores = self.repeating_stores.saturating_add(other.repeating_stores);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranking_adds_up_each_site() {
        let counts = [(1, 0, 3), (2, 0, 2), (2, 0, 2), (3, 5, 0), (4, 0, 0)];
        let sites = counts.map(|(address, unmasked_stores, repeating_stores)| RepeatSite {
            address,
            unmasked_stores,
            repeating_stores,
            ..RepeatSite::default()
        });
        let ranked = RepeatSite::ranked(sites);
        let ranked = ranked.iter().map(|it| (it.address, it.unmasked_stores, it.repeating_stores));
        assert_eq!(Vec::from_iter(ranked), [(3, 5, 0), (2, 0, 4), (1, 0, 3)]);
    }
}
