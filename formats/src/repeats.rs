//! What an observer of 16-byte ciphertext blocks would have seen in one run.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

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
    /// The instructions behind `repeating_stores`, most frequent first.
    pub sites: Vec<RepeatSite>,
    /// Secrets stored in atomic words, which are never masked.
    pub atomic_words: BoundaryStores,
    /// Secrets stored in `cfx_abi::layout::is_boundary` memory, for the kernel or the processor.
    pub runtime_copies: BoundaryStores,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RepeatSite {
    /// The file that ran, as the program sees it.
    pub module: PathBuf,
    /// The instruction's virtual address in that file.
    pub address: u64,
    pub repeating_stores: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BoundaryStores {
    pub secret_stores: u64,
    pub repeating_stores: u64,
}
