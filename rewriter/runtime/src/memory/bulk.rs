//! Loops over many bytes, 32 at a time.
//!
//! They are written in assembly so that an unmasked vector is never spilled, and each clears the vector
//! registers that it used: the kernel saves those while a call waits, and puts them into core dumps.
//! Lengths are multiples of [`VECTOR`].

use core::arch::asm;

use cfx_abi::layout::SHADOW_BASE;

pub const VECTOR: usize = 32;

/// Runs `body` with `at` going from `-length` up to zero. The operands point to the ends of their buffers.
macro_rules! vector_loop {
    ($length:expr, [$($before:literal),*], [$($body:literal),+], [$($after:literal),*], $($operands:tt)*) => {
        asm!(
            $($before,)*
            "2:", $($body,)+ "add {at}, 32", "jnz 2b",
            $($after,)*
            "vpxor xmm0, xmm0, xmm0", "vpxor xmm1, xmm1, xmm1", "vpxor xmm2, xmm2, xmm2", "vzeroupper",
            at = inout(reg) $length.wrapping_neg() => _,
            $($operands)*
            out("xmm0") _, out("xmm1") _, out("xmm2") _,
            options(nostack),
        )
    };
}

/// The part of `length` that the loops can do.
pub fn whole_vectors(length: usize) -> usize {
    length / VECTOR * VECTOR
}

/// Copies the program's values.
///
/// # Safety
/// `from` must be in the arena, faults must be recovered from, and `into` must have room.
pub unsafe fn unmask(from: u64, into: *mut u8, length: usize) {
    if length == 0 {
        return;
    }
    let end = from + length as u64;
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        vector_loop!(
            length,
            [],
            [
                "vmovdqu ymm0, [{data} + {at}]",
                "vpxor ymm0, ymm0, [{masks} + {at}]",
                "vmovdqu [{into} + {at}], ymm0"
            ],
            [],
            data = in(reg) end, masks = in(reg) end + SHADOW_BASE, into = in(reg) into.add(length),
        );
    }
}

/// Writes `bytes` to the program. Word `n` gets the mask `first + n * step`.
///
/// # Safety
/// `to` must be aligned to [`VECTOR`] and in the arena, and faults must be recovered from.
pub unsafe fn mask(to: u64, bytes: &[u8], first: u64, step: u64) {
    if bytes.is_empty() {
        return;
    }
    let end = to + bytes.len() as u64;
    // SAFETY: the caller vouches for the destination.
    unsafe {
        vector_loop!(
            bytes.len(),
            [
                "vmovq xmm1, {mask}; add {mask}, {step}; vpinsrq xmm1, xmm1, {mask}, 1",
                "vmovq xmm2, {step}; vpbroadcastq ymm2, xmm2; vpaddq ymm2, ymm2, ymm2",
                "vpaddq xmm0, xmm1, xmm2; vinserti128 ymm1, ymm1, xmm0, 1; vpaddq ymm2, ymm2, ymm2"
            ],
            [
                "vpxor ymm0, ymm1, [{from} + {at}]",
                "vmovdqa [{masks} + {at}], ymm1",
                "vmovdqa [{data} + {at}], ymm0",
                "vpaddq ymm1, ymm1, ymm2"
            ],
            [],
            data = in(reg) end, masks = in(reg) end + SHADOW_BASE, from = in(reg) bytes.as_ptr_range().end,
            mask = inout(reg) first => _, step = in(reg) step,
        );
    }
}

/// Writes public `bytes` to the program. Masks that are zero already are left alone, and their pages clean.
///
/// # Safety
/// `to` must be in the arena, and faults must be recovered from.
pub unsafe fn write_public(to: u64, bytes: &[u8]) {
    if bytes.is_empty() {
        return;
    }
    let end = to + bytes.len() as u64;
    // SAFETY: the caller vouches for the destination.
    unsafe {
        vector_loop!(
            bytes.len(),
            ["vpxor xmm2, xmm2, xmm2"],
            [
                "vmovdqu ymm0, [{from} + {at}]",
                "vmovdqu ymm1, [{masks} + {at}]; vptest ymm1, ymm1; jz 3f",
                "vmovdqu [{masks} + {at}], ymm2",
                "3: vmovdqu [{data} + {at}], ymm0"
            ],
            [],
            data = in(reg) end, masks = in(reg) end + SHADOW_BASE, from = in(reg) bytes.as_ptr_range().end,
        );
    }
}

/// Whether the program's values differ from the bytes at `other`.
///
/// # Safety
/// `address` must be in the arena, faults must be recovered from, and `other` must point to `length` bytes.
pub unsafe fn differs(address: u64, other: *const u8, length: usize) -> bool {
    if length == 0 {
        return false;
    }
    let end = address + length as u64;
    let differs: u8;
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        vector_loop!(
            length,
            ["vpxor xmm1, xmm1, xmm1"],
            [
                "vmovdqu ymm0, [{data} + {at}]",
                "vpxor ymm0, ymm0, [{masks} + {at}]",
                "vpxor ymm0, ymm0, [{other} + {at}]",
                "vpor ymm1, ymm1, ymm0"
            ],
            ["vptest ymm1, ymm1; setnz {differs}"],
            data = in(reg) end, masks = in(reg) end + SHADOW_BASE, other = in(reg) other.add(length),
            differs = out(reg_byte) differs,
        );
    }
    differs != 0
}

/// Zeroes bytes of any length. The compiler cannot drop the stores.
pub fn wipe(bytes: &mut [u8]) {
    let (vectors, rest) = bytes.split_at_mut(whole_vectors(bytes.len()));
    let (words, rest) = rest.as_chunks_mut::<8>();
    // SAFETY: every store is within `bytes`.
    unsafe {
        if !vectors.is_empty() {
            vector_loop!(
                vectors.len(),
                ["vpxor xmm0, xmm0, xmm0"],
                ["vmovdqu [{end} + {at}], ymm0"],
                [],
                end = in(reg) vectors.as_mut_ptr_range().end,
            );
        }
        for word in words {
            asm!("mov qword ptr [{}], 0", in(reg) word, options(nostack, preserves_flags));
        }
        rest.iter_mut().for_each(|byte| (&raw mut *byte).write_volatile(0));
    }
}
