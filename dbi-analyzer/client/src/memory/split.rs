//! Stores that cover only part of a granule whose other bytes are secret.

use super::shadow;

/// The taint around a store, as far as the nearest multiples of eight.
#[derive(Clone, Copy)]
pub struct Neighbours {
    address: u64,
    end: u64,
    /// Counted from the multiple of eight.
    before: u64,
    /// Counted from `end`.
    after: u64,
}

impl Neighbours {
    #[inline]
    pub fn of(address: u64, len: u32) -> Self {
        let end = address.wrapping_add(len.into());
        let read = |address, len: u64| if len == 0 { 0 } else { shadow::read(address, len as u32) };
        let (before, after) = (read(address & !7, address % 8), read(end, end.wrapping_neg() % 8));
        Self { address, end, before, after }
    }

    #[inline]
    pub fn are_public(self) -> bool {
        self.before | self.after == 0
    }

    /// Whether the store splits an aligned unit of 4 or 8 bytes that has a secret.
    pub fn are_within(self, size: u64) -> bool {
        let inside = size - 1;
        self.before >> (self.address & 7 & !inside) != 0
            || self.after & cfx_taint::ones((self.end.wrapping_neg() & inside) as u32) != 0
    }
}
