//! What an observer of 16-byte ciphertext blocks would have seen in one run.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::timeline::Timeline;

/// A count of repeats is a leak when chance alone would reach it less often than this.
const FALSE_ALARM_RATE: f64 = 1e-9;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Repeats {
    /// Stores that wrote secret-derived bytes or narrowed their mask, outside the boundaries.
    pub secret_stores: u64,
    /// Those of them that left a block equal to one of its earlier states.
    pub repeating_stores: u64,
    /// The distinct blocks in which that happened.
    pub repeating_blocks: u64,
    /// How many repeating stores fresh 32-bit masks would give by chance.
    pub expected_by_chance: f64,
    /// The block whose repeats chance explains least.
    pub worst_block: Tally,
    /// The instructions behind `repeating_stores`, most frequent first.
    pub sites: Vec<RepeatSite>,
    /// Secrets stored in atomic words, which get no fresh mask.
    pub atomic_words: BoundaryStores,
    /// Secrets stored in `cfx_abi::layout::is_boundary` memory, for the kernel or the processor.
    pub runtime_copies: BoundaryStores,
    pub timeline: Timeline,
}

impl Repeats {
    /// The verdict: whether the run as a whole, one instruction or one block repeated more often than
    /// fresh masks explain. Judging each keeps a busy block's allowance from covering a leak elsewhere.
    pub fn exceeds_chance(&self) -> bool {
        let Self { repeating_stores, expected_by_chance, .. } = *self;
        Tally { repeating_stores, expected_by_chance }.exceeds_chance()
            || self.worst_block.exceeds_chance()
            || self.sites.iter().any(RepeatSite::exceeds_chance)
    }
}

/// Repeats seen, against those that chance would give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub repeating_stores: u64,
    pub expected_by_chance: f64,
}

impl Tally {
    pub fn exceeds_chance(self) -> bool {
        self.surprise() > -FALSE_ALARM_RATE.ln()
    }

    /// Whichever of the two chance explains less.
    pub fn worse(self, other: Self) -> Self {
        let rank = |tally: Self| (tally.surprise(), tally.repeating_stores);
        if rank(other) > rank(self) { other } else { self }
    }

    /// Chance gives this many repeats with a probability of at most `exp(-surprise)`: Chernoff's bound
    /// on the tail of a Poisson distribution.
    fn surprise(self) -> f64 {
        let (seen, expected) = (self.repeating_stores as f64, self.expected_by_chance.max(0.0));
        if seen <= expected { 0.0 } else { seen * (seen / expected).ln() - seen + expected }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RepeatSite {
    /// The file that ran, as the program sees it.
    pub module: PathBuf,
    /// The instruction's virtual address in that file.
    pub address: u64,
    pub repeating_stores: u64,
    pub expected_by_chance: f64,
}

impl RepeatSite {
    pub fn exceeds_chance(&self) -> bool {
        let Self { repeating_stores, expected_by_chance, .. } = *self;
        Tally { repeating_stores, expected_by_chance }.exceeds_chance()
    }

    /// One entry for each instruction that repeated, most frequent first.
    pub fn ranked(sites: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut tallies = BTreeMap::<_, Tally>::new();
        for site in sites {
            let tally = tallies.entry((site.module, site.address)).or_default();
            tally.repeating_stores = tally.repeating_stores.saturating_add(site.repeating_stores);
            tally.expected_by_chance += site.expected_by_chance;
        }
        let mut ranked: Vec<_> = tallies
            .into_iter()
            .map(|((module, address), Tally { repeating_stores, expected_by_chance })| Self {
                module,
                address,
                repeating_stores,
                expected_by_chance,
            })
            .filter(|site| site.repeating_stores > 0)
            .collect();
        ranked.sort_by_key(|site| Reverse(site.repeating_stores));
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

    /// A run whose repeats all come from one instruction and fall in one block.
    fn run(address: u64, repeating_stores: u64, expected_by_chance: f64) -> Repeats {
        let module = "/a".into();
        Repeats {
            repeating_stores,
            expected_by_chance,
            worst_block: Tally { repeating_stores, expected_by_chance },
            sites: vec![RepeatSite { module, address, repeating_stores, expected_by_chance }],
            ..Repeats::default()
        }
    }

    #[test]
    fn the_verdict_allows_chance_and_no_more() {
        assert!(!Repeats::default().exceeds_chance());
        for (seen, expected, leak) in [
            (1, 0.0, true),
            (1, 1e-4, false),
            (3, 1e-4, true),
            (115, 115.0, false),
            (170, 115.0, false),
            (200, 115.0, true),
        ] {
            assert_eq!(run(0, seen, expected).exceeds_chance(), leak, "{seen} against {expected}");
        }
    }

    #[test]
    fn a_busy_block_does_not_cover_a_leak_elsewhere() {
        let (busy, leak) = (run(1, 105, 115.0), run(2, 5, 1e-6));
        assert!(!busy.exceeds_chance());
        assert!(Repeats { worst_block: leak.worst_block, ..busy.clone() }.exceeds_chance());
        assert!(Repeats { sites: leak.sites, ..busy }.exceeds_chance());
    }

    #[test]
    fn ranking_adds_up_each_site() {
        let sites = [(1, 3), (2, 2), (2, 2)].map(|(address, seen)| run(address, seen, 0.0).sites);
        let ranked = RepeatSite::ranked(sites.concat());
        let counts: Vec<_> = ranked.iter().map(|it| (it.address, it.repeating_stores)).collect();
        assert_eq!(counts, [(2, 4), (1, 3)]);
    }
}
