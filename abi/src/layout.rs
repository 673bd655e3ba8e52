//! The address space of a hardened process.
//!
//! Every byte of the program lives in [`ARENA`], and its value is `memory[a] ^ memory[a + SHADOW_BASE]`.
//! The GS base is [`GS_BASE`] in every thread. The FS base is the thread's area in [`THREAD_AREAS`];
//! the program's own thread pointer is a word in that area.

use core::ops::Range;

pub const PAGE: u64 = 4096;

/// Every address that the program can use.
pub const ARENA: Range<u64> = 0..1 << 40;

/// Page-aligned, with some of bits 12-27 set so that a byte and its mask do not alias in the cache.
pub const SHADOW_BASE: u64 = 0x0400_0555_5000;

/// The mask of `[operand]` is at `gs:[operand + MASK_DISPLACEMENT]`. AMD's processors seem to guess which
/// store a load reads from its registers and displacement, whatever its segment. With operands that are
/// equal or overlap they take a value for its mask, and then start over. This one is clear of the
/// operand, falls between two slots of 64 bits, and keeps most displacements within a byte.
pub const MASK_DISPLACEMENT: i64 = -124;

pub const GS_BASE: u64 = SHADOW_BASE.wrapping_sub(MASK_DISPLACEMENT as u64);

/// One byte for each page of [`ARENA`], which is not zero while the program can write to that page. A page
/// that can be written may still have a zero. The start is a power of two.
pub const WRITABLE_PAGES: Range<u64> = 1 << 45..(1 << 45) + ARENA.end / PAGE;

pub const SHADOW: Range<u64> = SHADOW_BASE..SHADOW_BASE + ARENA.end;

/// One area of [`THREAD_AREA_SIZE`] bytes for each thread.
pub const THREAD_AREAS: Range<u64> = 0x3000_0000_0000..0x5000_0000_0000;

/// Has room for the most that the kernel reads or writes in one call.
pub const THREAD_AREA_SIZE: u64 = (2 << 30) + (32 << 20);

/// The start of a thread's area, which holds its mask generator and its masked register spills.
pub const THREAD_BLOCK_SIZE: u64 = 2 * PAGE;

/// The offsets in a thread's area where the kernel puts signal frames.
pub const SIGNAL_STACK: Range<u64> = 32 << 10..128 << 10;

/// The offsets of the unmasked copies that system calls read and fill.
pub const BOUNCE: Range<u64> = 256 << 10..crate::linear::SPACE.start;

/// Where `address` lies in a thread's area, if it does.
pub const fn offset_in_area(address: u64) -> Option<u64> {
    if THREAD_AREAS.start <= address && address < THREAD_AREAS.end {
        Some((address - THREAD_AREAS.start) % THREAD_AREA_SIZE)
    } else {
        None
    }
}

/// Whether `address` is in a thread block. Randomness that lands there seeds a mask generator.
pub const fn is_thread_block(address: u64) -> bool {
    matches!(offset_in_area(address), Some(..THREAD_BLOCK_SIZE))
}
