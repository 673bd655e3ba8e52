//! A set of addresses, as sorted ranges that do not touch.

use core::ops::Range;

/// By default it has room for one more than the kernel's default limit on mappings can leave gaps.
pub struct RangeSet<const CAPACITY: usize = { 1 << 16 }> {
    bounds: [(u64, u64); CAPACITY],
    length: usize,
}

impl<const CAPACITY: usize> RangeSet<CAPACITY> {
    pub const EMPTY: Self = Self { bounds: [(0, 0); CAPACITY], length: 0 };

    fn ranges(&self) -> &[(u64, u64)] {
        &self.bounds[..self.length]
    }

    /// The positions of the ranges that overlap or touch `range`.
    fn near(&self, range: &Range<u64>) -> Range<usize> {
        let ranges = self.ranges();
        ranges.partition_point(|(_, end)| *end < range.start)
            ..ranges.partition_point(|(start, _)| *start <= range.end)
    }

    fn replace(&mut self, positions: Range<usize>, with: &[(u64, u64)]) {
        let kept = || with.iter().filter(|(start, end)| start < end);
        let length = self.length - positions.len() + kept().count();
        if length > CAPACITY {
            stop!("the program has more than {CAPACITY} separate mappings");
        }
        self.bounds.copy_within(positions.end..self.length, positions.start + kept().count());
        for (slot, bounds) in self.bounds[positions.start..].iter_mut().zip(kept()) {
            *slot = *bounds;
        }
        self.length = length;
    }

    /// `range` together with the ranges at `positions`.
    fn hull(&self, range: &Range<u64>, positions: &Range<usize>) -> (u64, u64) {
        let near = &self.ranges()[positions.clone()];
        let start = near.first().map_or(range.start, |(start, _)| range.start.min(*start));
        (start, near.last().map_or(range.end, |(_, end)| range.end.max(*end)))
    }

    pub fn insert(&mut self, range: &Range<u64>) {
        if !range.is_empty() {
            let positions = self.near(range);
            self.replace(positions.clone(), &[self.hull(range, &positions)]);
        }
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        if !range.is_empty() {
            let positions = self.near(range);
            let (start, end) = self.hull(range, &positions);
            self.replace(positions, &[(start, range.start), (range.end, end)]);
        }
    }

    /// The parts of `range` that are in the set.
    pub fn within(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let parts = self.ranges()[self.near(range)]
            .iter()
            .map(|(start, end)| range.start.max(*start)..range.end.min(*end));
        parts.filter(|part| !part.is_empty())
    }

    /// The parts of `range` that are not.
    pub fn gaps(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let members = self.within(range).chain(core::iter::once(range.end..range.end));
        let before = |next: &mut u64, member: Range<u64>| {
            Some(core::mem::replace(next, member.end)..member.start)
        };
        members.scan(range.start, before).filter(|gap| !gap.is_empty())
    }

    pub fn contains(&self, address: u64) -> bool {
        self.within(&(address..address + 1)).next().is_some()
    }

    pub fn count(&self) -> usize {
        self.length
    }

    /// All the addresses around this one that are in the set as it is, or outside it as it is.
    pub fn run_or_gap_at(&self, address: u64) -> Range<u64> {
        let ranges = self.ranges();
        let (before, after) = ranges.split_at(ranges.partition_point(|(_, end)| *end <= address));
        match after.first() {
            Some((start, end)) if *start <= address => *start..*end,
            next => before.last().map_or(0, |it| it.1)..next.map_or(u64::MAX, |it| it.0),
        }
    }

    /// The highest place for `length` bytes.
    pub fn highest_fit(&self, length: u64) -> Option<u64> {
        self.ranges()
            .iter()
            .rev()
            .find(|(start, end)| end - start >= length)
            .map(|(_, end)| end - length)
    }
}
