//! A set of states in which a look-up touches one line of the cache, which can be fetched ahead.
//!
//! The states lie in the order of their arrival. An index leads to them, with a tag that spares nearly all
//! looks at a wrong one.

use alloc::vec::Vec;
use core::arch::x86_64::*;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spin::Once;

use super::SHARD_COUNT;
use crate::platform::{self, linux};

const SLOTS: usize = 16;

/// A set holds fewer states than the largest index has slots, so a position has 18 bits.
const MOST_LINES: usize = 1 << 14;

const HUGE_PAGE: usize = 2 << 20;

/// The bits of a tag that belong to the position.
const POSITION_BITS: u16 = 3;

/// Slots fill from the first. States that find their line full go to the next.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line {
    /// Zero for a free slot, and negative for any other.
    tags: [u16; SLOTS],
    positions: [u16; SLOTS],
}

const FREE: Line = Line { tags: [0; SLOTS], positions: [0; SLOTS] };

/// The largest indices of all shards lie together, on huge pages.
static LARGEST: Once<&[Line]> = Once::new();
static LARGEST_TAKEN: AtomicUsize = AtomicUsize::new(0);

pub struct States {
    states: Vec<u64>,
    /// Into `small`, or to this set's part of [`LARGEST`]. Its length is zero or a power of two.
    lines: NonNull<[Line]>,
    small: Vec<Line>,
    /// The number of states at which the index grows.
    room: usize,
}

// SAFETY: only this set reaches its lines.
unsafe impl Send for States {}

impl Default for States {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Line {
    /// The set of slots with this tag, and the set of those that are taken.
    #[inline]
    fn scan(&self, tag: u16) -> (u32, u32) {
        // SAFETY: every x86-64 processor has SSE2, and the tags are two aligned vectors.
        unsafe {
            let tags = self.tags.as_ptr().cast::<[__m128i; 2]>().read();
            let (ignored, wanted) =
                (_mm_set1_epi16(POSITION_BITS as i16), _mm_set1_epi16(tag as i16));
            let equal = tags.map(|it| _mm_cmpeq_epi16(_mm_andnot_si128(ignored, it), wanted));
            let signs =
                |[low, high]: [__m128i; 2]| _mm_movemask_epi8(_mm_packs_epi16(low, high)) as u32;
            (signs(equal), signs(tags))
        }
    }
}

impl States {
    pub const EMPTY: Self = Self {
        states: Vec::new(),
        lines: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
        small: Vec::new(),
        room: 0,
    };

    pub fn len(&self) -> usize {
        self.states.len()
    }

    #[cold]
    pub fn clear(&mut self) {
        self.states.clear();
        // SAFETY: the lines are this set's own.
        unsafe { self.lines.as_mut() }.fill(FREE);
    }

    /// Makes a later [`Self::add`] of the state quick.
    #[inline]
    pub fn fetch(&self, state: u64) {
        let line = self.lines.cast::<Line>().as_ptr().wrapping_add(self.home(state));
        // SAFETY: a prefetch of any address is harmless.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
    }

    #[inline]
    fn home(&self, state: u64) -> usize {
        state as usize & self.lines.len().wrapping_sub(1)
    }

    /// Returns whether the state was known. The set must have fewer than 2¹⁸.
    #[inline(always)]
    pub fn add(&mut self, state: u64) -> bool {
        if self.states.len() == self.room {
            self.grow();
        }
        let tag = (state >> 48) as u16 & !POSITION_BITS | 1 << 15;
        let mut number = state as usize;
        loop {
            number = self.home(number as u64);
            // SAFETY: the lines are this set's own, and `grow` has made some.
            let line = unsafe { self.lines.cast::<Line>().add(number).as_mut() };
            let (mut alike, taken) = line.scan(tag);
            while alike != 0 {
                let slot = alike.trailing_zeros() as usize % SLOTS;
                let high = usize::from(line.tags[slot] & POSITION_BITS);
                if self.states.get(high << 16 | usize::from(line.positions[slot])) == Some(&state) {
                    return true;
                }
                alike &= alike - 1;
            }
            if let slot @ ..SLOTS = taken.trailing_ones() as usize {
                let position = self.states.len();
                (line.tags[slot], line.positions[slot]) =
                    (tag | (position >> 16) as u16, position as u16);
                self.states.push(state);
                return false;
            }
            number += 1;
        }
    }

    #[cold]
    fn grow(&mut self) {
        let count = (8 * self.lines.len()).max(MOST_LINES >> 9);
        self.small = alloc::vec![FREE; if count < MOST_LINES { count } else { 0 }];
        (self.lines, self.room) = match count {
            MOST_LINES => (largest_index(), usize::MAX),
            _ => (NonNull::from(&mut self.small[..]), count * SLOTS / 4 * 3),
        };
        for state in core::mem::replace(&mut self.states, Vec::with_capacity(count * SLOTS)) {
            self.add(state);
        }
    }
}

fn largest_index() -> NonNull<[Line]> {
    let all = LARGEST.call_once(|| {
        let (len, spare) = (SHARD_COUNT * MOST_LINES, HUGE_PAGE / size_of::<Line>());
        // SAFETY: a line of zeros is free.
        let mapped: &[Line] = unsafe { platform::map_zeros(len + spare) };
        let lines = &mapped[mapped.as_ptr().align_offset(HUGE_PAGE)..][..len];
        linux::prefer_huge_pages(lines);
        lines
    });
    NonNull::from(&all[LARGEST_TAKEN.fetch_add(1, Relaxed) * MOST_LINES..][..MOST_LINES])
}

/// # Safety
/// No set that has grown may be used afterwards.
pub unsafe fn start_again() {
    if let Some(lines) = LARGEST.get() {
        // SAFETY: a line of zeros is free, and the caller vouches that none is in use.
        unsafe { linux::discard(lines) };
    }
    LARGEST_TAKEN.store(0, Relaxed);
}
