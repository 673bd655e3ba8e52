//! The rule for a hardened program: no secret is stored, or overwritten, without a fresh mask.
//!
//! A granule's mask is fresh if it has been written whole since the last store to the granule, is not zero,
//! and is new for that address. Masks are never secret, so their bits in [`super::shadow`] are free to say
//! which of their bytes have been written since then: those are *marked*.

use core::mem::offset_of;
use core::ops::Range;

use cfx_abi::layout::{
    ARENA, BOUNCE, SHADOW, SHADOW_BASE, SIGNAL_STACK, WRITABLE_PAGES, offset_in_area,
};
use cfx_abi::linear::{FRAMES, Pair, State};
use cfx_abi::tags::{GRANULE, TAG_BITS};
use cfx_abi::thread::{Staging, ThreadPages};
use cfx_taint::ones;

use super::history::Contents;
use super::shadow;
use crate::platform::read_bytes;

/// What keeps a secret in some block from repeating.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cover {
    /// Masks in the shadow.
    Shadow,
    /// The thread's unused mask, for a spill, or else the block's other granule.
    Nonce,
    /// Only that mask.
    UnusedMask,
    /// The block holds masks, whose tags may depend on a secret.
    Itself,
    Nothing,
    /// The block holds addresses of code, which concern the timing channel.
    Control,
}

const STAGING: usize = offset_of!(ThreadPages, staging);
const OPERAND: Range<usize> =
    STAGING + offset_of!(Staging, operand)..STAGING + offset_of!(Staging, link);
const LINEAR: usize = offset_of!(ThreadPages, block.linear);
const PREDICATES: Range<usize> =
    LINEAR + offset_of!(State, real)..LINEAR + offset_of!(State, failed) + size_of::<Pair>();
const FIRST_REGISTERS: Range<usize> =
    LINEAR + offset_of!(State, registers.general)..LINEAR + offset_of!(State, registers.vectors);

impl Cover {
    #[inline]
    pub fn of(block: u64) -> Self {
        if ARENA.contains(&block) {
            return Self::Shadow;
        }
        let Some(offset) = offset_in_area(block).map(|offset| offset as usize) else {
            return if SHADOW.contains(&block) { Self::Itself } else { Self::Nothing };
        };
        if [OPERAND, PREDICATES, FIRST_REGISTERS].iter().any(|range| range.contains(&offset))
            || FRAMES.contains(&(offset as u64))
        {
            Self::Nonce
        } else if (OPERAND.end..STAGING + size_of::<Staging>()).contains(&offset) {
            Self::Control
        } else {
            Self::UnusedMask
        }
    }
}

/// Whether the kernel may read or write `address` on the program's behalf.
pub fn is_for_kernel(address: u64) -> bool {
    offset_in_area(address).is_some_and(|it| BOUNCE.contains(&it) || SIGNAL_STACK.contains(&it))
}

/// Whether `address` holds masks, or other facts that are public however they are found.
#[inline]
pub fn is_bookkeeping(address: u64) -> bool {
    SHADOW.contains(&address) || WRITABLE_PAGES.contains(&address)
}

/// One store to one block, just before it runs. Sets of bytes are those of the block.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Attempt {
    /// Outside the arena zeros, but for a spill: its first word is then the mask of the first that is stored.
    pub masks: Contents,
    /// Bytes of the granules in which it overwrites a secret or changes a secret's mask, and any of `secret`.
    pub touched: u16,
    /// Bytes of those of them that hold a secret afterwards.
    pub secret: u16,
    pub marks: u16,
}

impl Attempt {
    /// For a store of the `stored` bytes. The taint of the block is `before` and will be `after`. A spill has
    /// been XORed with the bytes at `unused_mask`.
    pub fn new(
        block: u64,
        stored: u16,
        [before, after]: [u16; 2],
        unused_mask: Option<u64>,
    ) -> Self {
        let mut attempt = Self { secret: whole_granules(stored & after), ..Self::default() };
        if ARENA.contains(&block) {
            attempt.marks = shadow::read(block + SHADOW_BASE, u16::BITS) as u16;
            let disturbed = whole_granules(stored & before) | whole_granules(attempt.marks);
            attempt.touched = disturbed & whole_granules(stored) & whole_granules(before);
            attempt.secret |= attempt.touched & whole_granules(after);
        }
        attempt.touched |= attempt.secret;
        if attempt.touched != 0 && ARENA.contains(&block) {
            // Masks that cannot be read count as zero.
            read_bytes(block + SHADOW_BASE, &mut attempt.masks);
        } else if let Some(mask) = unused_mask.filter(|_| !ARENA.contains(&block)) {
            read_bytes(mask, &mut attempt.masks[..GRANULE]);
        }
        attempt
    }

    /// The store has faulted, and will be made again under the same masks.
    pub fn withdraw(&self, block: u64) {
        if self.marks != 0 {
            shadow::write(block + SHADOW_BASE, u16::BITS, self.marks.into());
        }
    }

    /// Whether the store is judged at all. One that leaves neither a secret nor a mask is a plain wipe.
    #[inline]
    pub fn counts(&self, cover: Cover) -> bool {
        cover != Cover::Control && [0, 1].into_iter().any(|granule| self.is_due(granule))
    }

    #[inline]
    fn is_due(&self, granule: usize) -> bool {
        bytes_of(self.secret, granule) != 0
            || bytes_of(self.touched, granule) != 0 && word(self.masks, granule) != 0
    }

    /// Visits what [`Self::is_fresh`] will ask about in the arena.
    #[inline]
    pub fn for_each_mask(&self, mut visit: impl FnMut(usize, u64)) {
        for granule in [0, 1].into_iter().filter(|&granule| self.is_due(granule)) {
            visit(granule, word(self.masks, granule) & !TAG_BITS);
        }
    }

    /// `after` is the block as the store left it. `is_new` is told each granule with its 56 bits, and
    /// says whether it has not been told these before.
    #[inline]
    pub fn is_fresh(
        &self,
        cover: Cover,
        after: Contents,
        mut is_new: impl FnMut(usize, u64) -> bool,
    ) -> bool {
        let mut is_fresh = true;
        for granule in [0, 1].into_iter().filter(|&granule| self.is_due(granule)) {
            let (bits, is_whole) = match cover {
                Cover::Shadow => {
                    (word(self.masks, granule), bytes_of(self.marks, granule) == u8::MAX)
                }
                Cover::Nonce if word(self.masks, 0) == 0 => {
                    (word(after, 1 - granule), !self.is_due(1 - granule))
                }
                Cover::Nonce | Cover::UnusedMask => (word(self.masks, 0), true),
                Cover::Itself => (word(after, granule), true),
                Cover::Nothing => return false,
                Cover::Control => return true,
            };
            is_fresh &= is_new(granule, bits & !TAG_BITS) && is_whole && bits & !TAG_BITS != 0;
        }
        is_fresh
    }
}

/// After a store of masks.
pub fn mark(address: u64, len: u32) {
    shadow::write(address, len, ones(len));
}

/// After a store of data, which uses up the masks of all granules that it touches.
pub fn unmark(address: u64, len: u32) {
    let (start, end) = (address & !(GRANULE as u64 - 1), address + u64::from(len));
    shadow::fill(start + SHADOW_BASE, end.next_multiple_of(GRANULE as u64) - start, false);
}

pub fn whole_granules(bytes: u16) -> u16 {
    u16::from_le_bytes(bytes.to_le_bytes().map(|granule| if granule == 0 { 0 } else { u8::MAX }))
}

#[inline]
fn bytes_of(bytes: u16, granule: usize) -> u8 {
    bytes.to_le_bytes()[granule]
}

#[inline]
fn word(block: Contents, granule: usize) -> u64 {
    (u128::from_le_bytes(block) >> (granule * u64::BITS as usize)) as u64
}
