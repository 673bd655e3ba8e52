//! Tells whether a hardened store that splits a secret granule has changed the granule's mask.
//!
//! One that keeps the mask and stores nothing secret takes no freshness from its neighbours.

use alloc::vec::Vec;

use cfx_abi::layout::{ARENA, SHADOW_BASE};
use cfx_taint::Store;

use super::split::{Neighbours, Splits};
use crate::platform::read_bytes;

/// The runtime clears the masks of a whole buffer before it fills it. Only the ends matter then.
const MOST_GRANULES: usize = 16;

/// The split granules whose masks a thread has stored to, with their masks from before.
#[derive(Default)]
pub struct Remasking(Vec<(u64, u64)>);

impl Remasking {
    /// Just before a store to the shadow.
    #[inline(never)]
    pub fn note(&mut self, masks: &Store, granule: u64) {
        let address = masks.address - SHADOW_BASE;
        let splits = Neighbours::of(address, masks.len).splits(granule);
        let [first, last] = ends(address, masks.len, granule);
        for (start, is_split) in [(first, splits.at_start), (last, splits.at_end)] {
            if is_split && self.0.iter().all(|&(known, _)| known != start) {
                if self.0.len() == MOST_GRANULES {
                    self.0.drain(1..MOST_GRANULES / 2);
                }
                self.0.push((start, mask_of(start, granule)));
            }
        }
    }

    /// Just before the store of the data: those of its splits that changed a mask, or found none.
    pub fn narrowed(&mut self, store: &Store, splits: Splits, granule: u64) -> Splits {
        let [first, last] = ends(store.address, store.len, granule);
        let is_narrowed = |start: u64| {
            let mask = if ARENA.contains(&start) { mask_of(start, granule) } else { 0 };
            mask == 0 || self.0.iter().any(|&(known, before)| known == start && before != mask)
        };
        let at_start = splits.at_start && is_narrowed(first);
        let at_end = splits.at_end && is_narrowed(last);
        self.0.retain(|(start, _)| !(first..=last).contains(start));
        Splits { at_start, at_end }
    }
}

/// The first and the last granule of a store.
fn ends(address: u64, len: u32, granule: u64) -> [u64; 2] {
    [address, address.wrapping_add(u64::from(len) - 1)].map(|byte| byte & !(granule - 1))
}

/// Zero if it cannot be read.
fn mask_of(start: u64, granule: u64) -> u64 {
    let mut mask = [0; 8];
    read_bytes(start + SHADOW_BASE, &mut mask[..granule as usize]);
    u64::from_le_bytes(mask)
}
