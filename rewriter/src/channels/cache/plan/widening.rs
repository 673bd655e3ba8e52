//! From the few addresses that a profile saw, to the table that they are likely to lie in.
//!
//! A load that scans too much only takes longer. A store that does makes the table's neighbours secret to
//! the next analysis, so it is widened less.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use goblin::elf::sym::STT_OBJECT;

use super::LARGEST_LOAD;
use super::span::Span;
use crate::read::module::Module;

/// With fewer samples, the largest may well be in the lower half of a table.
const TELLING_SAMPLES: u64 = 16;

/// With this many for each element, both ends of a table have been seen.
const SAMPLES_FOR_EACH: i128 = 8;

#[derive(Clone, Copy)]
pub struct Samples {
    pub count: u64,
    /// Of an element.
    pub size: i128,
    pub are_stores: bool,
}

impl Samples {
    /// For an index, which most likely starts at zero.
    pub fn of_index(self, seen: Span) -> Span {
        if self.are_complete(seen) {
            seen.within(
                if seen.least <= seen.width() { seen.least.min(0) } else { seen.least },
                seen.most,
            )
        } else if seen.least > self.rounded(4 * seen.width() + 256) {
            Self { size: 1, ..self }.around(seen)
        } else {
            let least = if seen.least < 0 { -self.rounded(-seen.least) } else { 0 };
            seen.within(least, self.rounded(seen.most.max(0) + 1) - 1)
        }
    }

    /// For addresses: wherever a table with a round size can lie that holds them all.
    pub fn around(self, seen: Span) -> Span {
        if self.are_complete(seen) {
            return seen;
        }
        let reach = self.rounded((seen.width() + self.size).max(16 * self.size)) - self.size;
        seen.within(seen.most - reach, seen.least + reach)
    }

    fn are_complete(self, seen: Span) -> bool {
        let elements = (seen.width() >> seen.fixed_bits) + 1;
        self.are_stores && elements > 1 && i128::from(self.count) >= SAMPLES_FOR_EACH * elements
    }

    fn rounded(self, length: i128) -> i128 {
        let power = length.unsigned_abs().next_power_of_two() as i128;
        if self.count < TELLING_SAMPLES { 2 * power } else { power }
    }
}

/// The module's variables and constants that have a symbol, and the pages of its segments.
pub struct Objects {
    symbols: Vec<Range<i128>>,
    segments: Vec<Range<i128>>,
}

impl Objects {
    pub fn of(module: &Module<'_>) -> Self {
        let range = |start: u64, length: u64| start.into()..i128::from(start) + i128::from(length);
        let objects =
            module.symbols().filter(|(it, _)| it.st_type() == STT_OBJECT && it.st_size > 0);
        let segments = module.segments().map(|segment| {
            let start = segment.p_vaddr / PAGE * PAGE;
            range(start, (segment.p_vaddr + segment.p_memsz).next_multiple_of(PAGE) - start)
        });
        let mut symbols: Vec<_> = objects.map(|(it, _)| range(it.st_value, it.st_size)).collect();
        symbols.sort_by_key(|symbol| (symbol.start, symbol.end));
        Self { symbols, segments: segments.collect() }
    }

    /// For addresses in the module.
    pub fn around(&self, seen: Span, samples: Samples) -> Span {
        let symbol = holding(&self.symbols, seen, samples);
        match symbol.filter(|symbol| symbol.end - symbol.start <= LARGEST_LOAD.into()) {
            Some(symbol) => seen.within(symbol.start, symbol.end - samples.size),
            None => samples.around(seen),
        }
    }

    /// Cuts `offsets` from `origin` down to the symbol or segment that holds the `known` ones.
    pub fn clip(&self, offsets: Span, known: Span, origin: i128, samples: Samples) -> Span {
        let known = known.plus(Span::only(origin));
        let holder =
            holding(&self.symbols, known, samples).or(holding(&self.segments, known, samples));
        holder.map_or(offsets, |Range { start, end }| {
            let (least, most) = (start - origin, end - samples.size - origin);
            offsets.within(offsets.least.max(least), offsets.most.min(most))
        })
    }
}

/// Among ranges that are sorted by their starts.
fn holding(ranges: &[Range<i128>], addresses: Span, samples: Samples) -> Option<&Range<i128>> {
    let after = ranges.partition_point(|range| range.start <= addresses.least);
    ranges[..after].last().filter(|range| addresses.most + samples.size <= range.end)
}
