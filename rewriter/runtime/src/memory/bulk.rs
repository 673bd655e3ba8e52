//! All that touches the program's values.
//!
//! It is written in assembly so that a secret is never spilled, and each piece clears the registers that it
//! used: compiled code may push any register, and the kernel saves them all while a call waits.
//!
//! Unless a function says otherwise, the program's addresses must be in the arena, faults must be recovered
//! from, and other pointers must be valid for the length.

use core::arch::asm;
use core::mem::offset_of;

use cfx_abi::layout::SHADOW_BASE;
use cfx_abi::marker::PUBLIC_PREFIX;
use cfx_abi::tags::{GRANULE, TAG_BITS};
use cfx_abi::thread::{SavedRegisters, Spill, ThreadBlock, VectorWords};

pub const VECTOR: usize = 32;

/// Runs `body` with `at` going from `-length` up to zero. The operands point to the ends of their buffers.
macro_rules! strides {
    ($stride:literal, $length:expr, [$($body:expr),+], $($operands:tt)*) => {
        if $length != 0 {
            asm!(
                "2:", $($body,)+ concat!("add {at}, ", $stride), "jnz 2b",
                "xor eax, eax; vpxor xmm0, xmm0, xmm0; vpxor xmm1, xmm1, xmm1; vzeroupper",
                at = inout(reg) $length.wrapping_neg() => _,
                $($operands)*
                out("rax") _, out("xmm0") _, out("xmm1") _,
                options(nostack),
            )
        }
    };
}

/// Leaves four fresh masks in `ymm1`, with all their tags set.
macro_rules! draw_wide {
    () => {
        "vmovdqa ymm1, fs:[{wide}]; vpaddq ymm0, ymm1, fs:[{step}]; vpor ymm0, ymm0, fs:[{tags}]
         vmovdqa fs:[{wide}], ymm0"
    };
}

const WIDE: usize = offset_of!(ThreadBlock, generators.wide);
const WIDE_STEP: usize = offset_of!(ThreadBlock, generators.wide_step);
const TAGS: usize = offset_of!(ThreadBlock, tag_bits);

/// The part of `length` that is whole vectors.
pub fn whole_vectors(length: usize) -> usize {
    length / VECTOR * VECTOR
}

/// Copies the program's values.
///
/// # Safety
/// See the module.
pub unsafe fn unmask(from: u64, into: *mut u8, length: usize) {
    let (vectors, words) = (whole_vectors(length), length / 8 * 8);
    let ends =
        |end: usize| (from + end as u64, from + end as u64 + SHADOW_BASE, into.wrapping_add(end));
    macro_rules! copy {
        ($stride:literal, $part:expr, $($body:literal),+) => {
            let (data, masks, into) = ends($part.end);
            // SAFETY: the caller vouches for both ranges.
            unsafe {
                strides!($stride, $part.len(), [$($body),+], data = in(reg) data, masks = in(reg) masks, into = in(reg) into,);
            }
        };
    }
    copy!(
        32,
        0..vectors,
        "vmovdqu ymm0, [{data} + {at}]; vpxor ymm0, ymm0, [{masks} + {at}]",
        "vmovdqu [{into} + {at}], ymm0"
    );
    copy!(
        8,
        vectors..words,
        "mov rax, [{data} + {at}]; xor rax, [{masks} + {at}]",
        "mov [{into} + {at}], rax"
    );
    copy!(
        1,
        words..length,
        "movzx eax, byte ptr [{data} + {at}]; xor al, [{masks} + {at}]",
        "mov [{into} + {at}], al"
    );
}

/// The program's word, which is about to be handed to the kernel: see [`crate::gate::declassify`].
///
/// # Safety
/// See the module.
pub unsafe fn public_word(address: u64) -> u64 {
    let word;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "mov rax, [{data}]; xor rax, [{masks}]; .byte {public}; lea rax, [rax]",
            data = in(reg) address, masks = in(reg) address + SHADOW_BASE, public = const PUBLIC_PREFIX,
            out("rax") word, options(nostack),
        );
    }
    word
}

/// The same for a byte.
///
/// # Safety
/// See the module.
pub unsafe fn public_byte(address: u64) -> u8 {
    let byte: u64;
    // SAFETY: the caller vouches for the address.
    unsafe {
        asm!(
            "movzx eax, byte ptr [{data}]; xor al, [{masks}]; .byte {public}; lea rax, [rax]",
            data = in(reg) address, masks = in(reg) address + SHADOW_BASE, public = const PUBLIC_PREFIX,
            out("rax") byte, options(nostack),
        );
    }
    byte as u8
}

/// Writes secret `bytes`, which are whole vectors, to whole granules.
///
/// # Safety
/// See the module.
pub unsafe fn write_secret(to: u64, bytes: &[u8]) {
    let end = to + bytes.len() as u64;
    // SAFETY: the caller vouches for the destination.
    unsafe {
        strides!(
            32,
            bytes.len(),
            [
                draw_wide!(),
                "vmovdqu [{masks} + {at}], ymm1",
                "vpxor ymm0, ymm1, [{from} + {at}]",
                "vmovdqu [{data} + {at}], ymm0"
            ],
            data = in(reg) end, masks = in(reg) end + SHADOW_BASE, from = in(reg) bytes.as_ptr_range().end,
            wide = const WIDE, step = const WIDE_STEP, tags = const TAGS,
        );
    }
}

/// The same for public ones. Masks that are zero already are left alone, and their pages clean.
///
/// # Safety
/// See the module.
pub unsafe fn write_public(to: u64, bytes: &[u8]) {
    let end = to + bytes.len() as u64;
    // SAFETY: the caller vouches for the destination.
    unsafe {
        strides!(
            32,
            bytes.len(),
            [
                "vmovdqu ymm1, [{masks} + {at}]; vptest ymm1, ymm1; jz 3f",
                "vpxor xmm1, xmm1, xmm1; vmovdqu [{masks} + {at}], ymm1",
                "3: vmovdqu ymm0, [{from} + {at}]",
                "vmovdqu [{data} + {at}], ymm0"
            ],
            data = in(reg) end, masks = in(reg) end + SHADOW_BASE, from = in(reg) bytes.as_ptr_range().end,
        );
    }
}

/// Copies `bytes` as they are, to memory that has no masks.
///
/// # Safety
/// See the module.
pub unsafe fn write_raw(to: u64, bytes: &[u8]) {
    let (from, to) = (bytes.as_ptr_range().end, to + bytes.len() as u64);
    // SAFETY: the caller vouches for the destination.
    unsafe {
        if bytes.len().is_multiple_of(8) {
            strides!(8, bytes.len(), ["mov rax, [{from} + {at}]; mov [{to} + {at}], rax"], from = in(reg) from, to = in(reg) to,);
        } else {
            strides!(1, bytes.len(), ["mov al, [{from} + {at}]; mov [{to} + {at}], al"], from = in(reg) from, to = in(reg) to,);
        }
    }
}

/// Gives the granule at `address` these `tags`, and a fresh mask if there are any. For each bit `n` of
/// `replaced`, byte `n` gets the value at `from + n`. Bytes are inserted one by one, so that the verifier
/// sees no secret spread to a neighbour.
///
/// # Safety
/// See the module.
pub unsafe fn rewrite_granule(address: u64, tags: u64, replaced: u8, from: *const u8) {
    debug_assert!(address.is_multiple_of(GRANULE as u64) && tags & !TAG_BITS == 0);
    // SAFETY: the caller vouches for the granule, and for the bytes that are replaced.
    unsafe {
        asm!(
            "vmovq xmm0, qword ptr [{data}]; vmovq xmm1, qword ptr [{masks}]; vpxor xmm0, xmm0, xmm1",
            ".irp n, 0,1,2,3,4,5,6,7",
            r"test {replaced}, 1 << \n; jz 2f; vpinsrb xmm0, xmm0, byte ptr [{from} + \n], \n; 2:",
            ".endr",
            "xor eax, eax; test {kept}, {kept}; jz 3f",
            "mov rax, fs:[{weyl}]; add rax, fs:[{step}]; or rax, fs:[{tags}]; mov fs:[{weyl}], rax",
            "xor rax, fs:[{tags}]; or rax, {kept}",
            "3: mov [{masks}], rax",
            "vmovq {kept}, xmm0; xor {kept}, rax; mov [{data}], {kept}",
            "xor {kept:e}, {kept:e}; xor eax, eax; vpxor xmm0, xmm0, xmm0; vpxor xmm1, xmm1, xmm1",
            data = in(reg) address, masks = in(reg) address + SHADOW_BASE, from = in(reg) from,
            kept = inout(reg) tags => _, replaced = in(reg_byte) replaced,
            weyl = const offset_of!(ThreadBlock, generators.weyl),
            step = const offset_of!(ThreadBlock, generators.weyl_step),
            tags = const TAGS,
            out("rax") _, out("xmm0") _, out("xmm1") _,
            options(nostack),
        );
    }
}

/// Whether the program's value differs from the byte or the word at `other`. The answer is public.
///
/// # Safety
/// See the module.
pub unsafe fn differs(address: u64, other: *const u8, is_word: bool) -> bool {
    let difference: u64;
    // SAFETY: the caller vouches for both.
    unsafe {
        asm!(
            "test {is_word}, {is_word}; jnz 2f",
            "movzx eax, byte ptr [{data}]; xor al, [{masks}]; xor al, [{other}]; jmp 3f",
            "2: mov rax, [{data}]; xor rax, [{masks}]; xor rax, [{other}]",
            "3: neg rax; sbb rax, rax; .byte {public}; lea rax, [rax]",
            data = in(reg) address, masks = in(reg) address + SHADOW_BASE, other = in(reg) other,
            is_word = in(reg_byte) u8::from(is_word), public = const PUBLIC_PREFIX,
            out("rax") difference, options(nostack),
        );
    }
    difference != 0
}

/// Copies a spilled register under a fresh mask.
pub fn copy_spill(from: &Spill, into: &mut Spill) {
    const END: usize = size_of::<VectorWords>();
    // SAFETY: all accesses are within the two, and the runtime sets the FS base before anything is spilled.
    unsafe {
        strides!(
            32,
            END,
            [
                "vmovdqa ymm0, [{from} + {at} + {masked}]; vpxor ymm0, ymm0, [{from} + {at} + {mask}]",
                "vpxor ymm0, ymm0, fs:[{wide}]; vmovdqa [{into} + {at} + {masked}], ymm0",
                draw_wide!(),
                "vmovdqa [{into} + {at} + {mask}], ymm1"
            ],
            from = in(reg) from, into = in(reg) into,
            mask = const offset_of!(Spill, mask) + END, masked = const offset_of!(Spill, masked) + END,
            wide = const WIDE, step = const WIDE_STEP, tags = const TAGS,
        );
    }
}

/// The same for the registers that the gate has saved.
pub fn copy_saved(from: &SavedRegisters, into: &mut SavedRegisters) {
    const END: usize = size_of::<VectorWords>();
    into.has_avx512 = from.has_avx512;
    // SAFETY: all accesses are within the two, and the gate has been entered, so the FS base is set.
    unsafe {
        strides!(
            32,
            END,
            [
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                r"vmovdqa ymm0, [{from} + {at} + {vectors} + {end} * (\n + 1)]",
                "vpxor ymm0, ymm0, [{from} + {at} + {mask} + {end}]",
                r"vpxor ymm0, ymm0, fs:[{wide}]; vmovdqa [{into} + {at} + {vectors} + {end} * (\n + 1)], ymm0",
                ".endr",
                // These have the first words of the mask.
                "cmp {at}, -{end}; jne 3f",
                ".irp n, 0,1,2,3,4,5,6,7",
                r"vmovdqa xmm0, [{from} + {general} + 16 * \n]; vpxor xmm0, xmm0, [{from} + {mask}]",
                r"vpxor xmm0, xmm0, fs:[{wide}]; vmovdqa [{into} + {general} + 16 * \n], xmm0",
                ".endr",
                "mov rax, [{from} + {flags}]; xor rax, [{from} + {mask}]",
                "xor rax, fs:[{wide}]; mov [{into} + {flags}], rax",
                "3:",
                draw_wide!(),
                "vmovdqa [{into} + {at} + {mask} + {end}], ymm1"
            ],
            from = in(reg) from, into = in(reg) into, end = const END,
            mask = const offset_of!(SavedRegisters, mask), vectors = const offset_of!(SavedRegisters, vectors),
            general = const offset_of!(SavedRegisters, general), flags = const offset_of!(SavedRegisters, flags),
            wide = const WIDE, step = const WIDE_STEP, tags = const TAGS,
        );
    }
}

/// XORs `other` into `bytes`, which are in a kernel's signal frame or the bounce buffer.
pub fn xor(bytes: &mut [u8], other: &[u8]) {
    let length = bytes.len().min(other.len());
    // SAFETY: both have that many bytes.
    unsafe {
        strides!(
            1,
            length,
            ["mov al, [{other} + {at}]; xor [{bytes} + {at}], al"],
            bytes = in(reg) bytes.as_mut_ptr().add(length), other = in(reg) other.as_ptr().add(length),
        );
    }
}

/// The same, copying.
pub fn copy(bytes: &mut [u8], other: &[u8]) {
    // SAFETY: both have that many bytes.
    unsafe { write_raw(bytes.as_mut_ptr() as u64, &other[..bytes.len()]) }
}

/// Zeroes bytes of any length. The compiler cannot drop the stores.
pub fn wipe(bytes: &mut [u8]) {
    let (vectors, rest) = bytes.split_at_mut(whole_vectors(bytes.len()));
    let (words, rest) = rest.as_chunks_mut::<8>();
    // SAFETY: every store is within `bytes`.
    unsafe {
        strides!(
            32,
            vectors.len(),
            ["vpxor xmm0, xmm0, xmm0; vmovdqu [{end} + {at}], ymm0"],
            end = in(reg) vectors.as_mut_ptr_range().end,
        );
        for word in words {
            asm!("mov qword ptr [{}], 0", in(reg) word, options(nostack, preserves_flags));
        }
        rest.iter_mut().for_each(|byte| (&raw mut *byte).write_volatile(0));
    }
}
