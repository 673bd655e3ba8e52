//! How instructions are named.

use cranelift_entity::{EntityRef, IterEntityRange, entity_impl, iter_entity_range};

/// The position of an instruction among those of its module. Neighbours need not be so in memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Index(u32);
entity_impl!(Index, "instruction");

impl Index {
    pub const FIRST: Self = Self(0);

    pub fn plus(self, count: usize) -> Self {
        Self::new(self.index() + count)
    }

    pub fn next(self) -> Self {
        self.plus(1)
    }

    pub fn previous(self) -> Option<Self> {
        self.0.checked_sub(1).map(Self)
    }

    /// Nearest first.
    pub fn earlier(self) -> impl Iterator<Item = Self> {
        Self::FIRST.until(self).iter().rev()
    }

    pub fn until(self, end: Self) -> Indices {
        debug_assert!(self <= end);
        Indices { start: self, end }
    }
}

/// Consecutive instructions, up to the one before `end`.
#[derive(Clone, Copy)]
pub struct Indices {
    pub start: Index,
    pub end: Index,
}

impl Indices {
    pub fn iter(self) -> IterEntityRange<Index> {
        iter_entity_range(self.start..self.end)
    }

    pub fn len(self) -> usize {
        self.iter().len()
    }

    pub fn contains(self, index: Index) -> bool {
        (self.start..self.end).contains(&index)
    }
}
