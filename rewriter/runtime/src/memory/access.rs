//! Copies between the program's masked memory and the runtime's own.
//!
//! The program's pointers may be wild, so each copy runs under [`guarded`] and answers `EFAULT` as the
//! kernel would.

use core::arch::naked_asm;
use core::mem::offset_of;
use core::ops::BitXor;
use core::sync::atomic::{AtomicU32, Ordering};

use cfx_abi::layout::{ARENA, PAGE, SHADOW_BASE};
use linux_raw_sys::errno::{EFAULT, EINVAL};

use super::bulk::{self, VECTOR, whole_vectors};
use crate::gate::declassified;
use crate::linux::{Errno, Plain, Result};
use crate::mutex;
use crate::process::settings;
use crate::thread::Thread;

/// Runs `body`, which touches `length` bytes at `address`. A fault abandons it, so it must own nothing
/// that has a destructor.
fn guarded(address: u64, length: usize, mut body: impl FnMut()) -> Result<()> {
    extern "C" fn run(body: &mut &mut dyn FnMut()) {
        body();
    }
    let in_arena = address.checked_add(length as u64).is_some_and(|end| end <= ARENA.end);
    let mut body: &mut dyn FnMut() = &mut body;
    // SAFETY: `run` is called with the argument that it expects, and `recover` unwinds no destructor.
    let finished = length == 0 || in_arena && unsafe { call_with_recovery(&mut body, run) };
    if finished { Ok(()) } else { Err(Errno(EFAULT)) }
}

type Body<'a, 'b> = &'a mut &'b mut dyn FnMut();

/// Returns false if the signal handler sent control to [`recover`].
///
/// # Safety
///
/// FS must hold the thread's block, and `body` must own nothing that needs dropping: a fault abandons it.
#[unsafe(naked)]
unsafe extern "C" fn call_with_recovery(
    body: Body<'_, '_>,
    run: extern "C" fn(Body<'_, '_>),
) -> bool {
    naked_asm!(
        r".irp r, rbx,rbp,r12,r13,r14,r15,rax; push \r; .endr",
        "mov fs:[{recovery}], rsp",
        "call rsi",
        "mov eax, 1",
        "jmp {recover}",
        recovery = const offset_of!(Thread, recovery),
        recover = sym recover,
    )
}

/// Returns from [`call_with_recovery`] with the result in RAX.
///
/// # Safety
///
/// Only to be jumped to, while the thread is inside that call.
#[unsafe(naked)]
pub unsafe extern "C" fn recover() {
    naked_asm!(
        "mov rsp, fs:[{recovery}]",
        "mov qword ptr fs:[{recovery}], 0",
        r".irp r, rcx,r15,r14,r13,r12,rbp,rbx; pop \r; .endr",
        "ret",
        recovery = const offset_of!(Thread, recovery),
    )
}

/// # Safety
/// Must run under [`guarded`], with `address` in the arena or its shadow.
unsafe fn load<T: Plain>(address: u64) -> T {
    // SAFETY: the address is outside Rust's memory, and a fault is recovered from.
    unsafe { (address as *const T).read_unaligned() }
}

/// One store instruction, in program order. `address` must be aligned.
///
/// # Safety
/// As for [`load`].
unsafe fn store<T: Plain>(address: u64, value: T) {
    // SAFETY: the address is outside Rust's memory, and a fault is recovered from.
    unsafe { (address as *mut T).write_volatile(value) }
}

/// The program's bytes at `address`, as an integer.
///
/// # Safety
/// As for [`load`].
unsafe fn value<T: Plain + BitXor<Output = T>>(address: u64) -> T {
    // SAFETY: the caller vouches for the address.
    unsafe { load::<T>(address) ^ load::<T>(address + SHADOW_BASE) }
}

pub fn read_bytes(address: u64, into: &mut [u8]) -> Result<()> {
    guarded(address, into.len(), || {
        let (vectors, rest) = into.split_at_mut(whole_vectors(into.len()));
        let mut at = address + vectors.len() as u64;
        let (words, bytes) = rest.as_chunks_mut();
        // SAFETY: this is guarded.
        unsafe {
            bulk::unmask(address, vectors.as_mut_ptr(), vectors.len());
            for word in words {
                *word = value::<u64>(at).to_le_bytes();
                at += 8;
            }
            bytes.iter_mut().zip(at..).for_each(|(byte, at)| *byte = value(at));
        }
    })
}

/// Reads a structure of addresses, lengths or flags that is meant for the kernel.
pub fn read<T: Plain>(address: u64) -> Result<T> {
    let mut value = T::zeroed();
    read_bytes(address, value.as_bytes_mut())?;
    Ok(declassified(value))
}

/// Whether the program's bytes can be read, and differ from those at `other`.
///
/// # Safety
/// `other` must point to `length` bytes.
pub unsafe fn differs(address: u64, other: *const u8, length: usize) -> bool {
    let mut difference = 0;
    let compared = guarded(address, length, || {
        let vectors = whole_vectors(length);
        // SAFETY: this is guarded, and the caller vouches for `other`.
        unsafe {
            let at = |offset| value::<u8>(address + offset as u64) ^ other.add(offset).read();
            let in_vectors = u8::from(bulk::differs(address, other, vectors));
            difference = (vectors..length).fold(in_vectors, |so_far, offset| so_far | at(offset));
        }
    });
    compared.is_ok() && declassified(difference) != 0
}

/// How many of these bytes can be read, counting from the first.
pub fn readable_length(address: u64, length: u64) -> u64 {
    let mut readable = 0;
    while readable < length && read_bytes(address.wrapping_add(readable), &mut [0]).is_ok() {
        readable += PAGE - (address + readable) % PAGE;
    }
    readable.min(length)
}

/// The length of a C string, looking no further than `limit` bytes.
pub fn string_length(address: u64, limit: usize) -> Result<usize> {
    let mut length = 0;
    guarded(address, 1, || {
        // SAFETY: this is guarded, and the arena's last page is never mapped.
        let is_end = |at: u64| unsafe { load::<u8>(at) == load::<u8>(at + SHADOW_BASE) };
        length = (address..).take(limit).position(is_end).unwrap_or(limit);
    })?;
    Ok(declassified(length))
}

/// Writes public bytes. Masks that are zero already are left alone, and their pages clean.
pub fn write_bytes(address: u64, bytes: &[u8]) -> Result<()> {
    guarded(address, bytes.len(), || {
        let (vectors, rest) = bytes.split_at(whole_vectors(bytes.len()));
        let mut at = address + vectors.len() as u64;
        let (words, bytes) = rest.as_chunks();
        // SAFETY: this is guarded.
        unsafe {
            bulk::write_public(address, vectors);
            for word in words {
                store_public(at, u64::from_le_bytes(*word));
                at += 8;
            }
            bytes.iter().zip(at..).for_each(|(byte, at)| store_public(at, *byte));
        }
    })
}

/// # Safety
/// As for [`load`].
unsafe fn store_public<T: Plain + PartialEq>(address: u64, value: T) {
    // SAFETY: the caller vouches for the address.
    unsafe {
        if load::<T>(address + SHADOW_BASE) != T::zeroed() {
            ((address + SHADOW_BASE) as *mut T).write_unaligned(T::zeroed());
        }
        (address as *mut T).write_unaligned(value);
    }
}

/// Writes public bytes where they differ from what is there, and leaves all masks as they are.
pub fn write_changes(address: u64, bytes: &[u8]) -> Result<()> {
    guarded(address, bytes.len(), || {
        for (piece, start) in bytes.chunks(VECTOR).zip((address..).step_by(VECTOR)) {
            // SAFETY: this is guarded.
            unsafe {
                if piece.len() == VECTOR && !bulk::differs(start, piece.as_ptr(), VECTOR) {
                    continue;
                }
                for (byte, at) in piece.iter().zip(start..) {
                    let mask: u8 = load(at + SHADOW_BASE);
                    if load::<u8>(at) ^ mask != *byte {
                        store(at, byte ^ mask);
                    }
                }
            }
        }
    })
}

pub fn write<T: Plain>(address: u64, value: &T) -> Result<()> {
    write_bytes(address, value.as_bytes())
}

/// Writes bytes that may be secret under fresh masks, where the memory can have masks at all.
pub fn write_masked(thread: &mut Thread, address: u64, bytes: &[u8]) -> Result<()> {
    mask_range(thread, address, bytes.len(), bytes).or_else(|_| write_bytes(address, bytes))
}

pub fn refresh_masks(thread: &mut Thread, address: u64, length: u64) {
    // Memory that cannot be written cannot repeat either.
    let _ = mask_range(thread, address, length as usize, &[]);
}

/// Gives every granule that the range touches a fresh mask. Bytes that `new` does not cover keep their values.
/// Where another thread could be using the bytes beside the range, they are left alone.
fn mask_range(thread: &mut Thread, address: u64, length: usize, new: &[u8]) -> Result<()> {
    let (whole, widens) = (settings().granule, thread.pages.block.alone != 0);
    guarded(address, length, || {
        let end = address + length as u64;
        let mut at = if widens { address & !(whole - 1) } else { address };
        while at < end {
            let rest = new.get(at.wrapping_sub(address) as usize..).unwrap_or_default();
            if rest.len() >= VECTOR && at.is_multiple_of(VECTOR as u64) {
                let vectors = &rest[..whole_vectors(rest.len())];
                let (first, step) = thread.fresh_masks(vectors.len() as u64 / 8);
                // SAFETY: this is guarded, and `at` is aligned.
                unsafe { bulk::mask(at, vectors, first, step) };
                at += vectors.len() as u64;
            } else if let Some(word) = rest.first_chunk().filter(|_| at.is_multiple_of(8)) {
                let mask = thread.fresh_mask();
                // SAFETY: this is guarded, and `at` is aligned.
                unsafe {
                    store(at + SHADOW_BASE, mask);
                    store(at, u64::from_le_bytes(*word) ^ mask);
                }
                at += 8;
            } else {
                let is_whole = widens || at & (whole - 1) == 0 && at + whole <= end;
                let (granule, mask) = (if is_whole { whole } else { 1 }, thread.fresh_mask());
                let new_byte = |at: u64| new.get(at.wrapping_sub(address) as usize).copied();
                // SAFETY: this is guarded, and `at` is aligned.
                unsafe { mask_granule(at, granule, mask >> (64 - 8 * granule), new_byte) };
                at += granule;
            }
        }
    })
}

/// Works a byte at a time, so that the verifier sees no secret spread to a neighbour.
///
/// # Safety
/// As for [`store`].
unsafe fn mask_granule(start: u64, size: u64, mask: u64, new_byte: impl Fn(u64) -> Option<u8>) {
    let mut masked = 0_u64;
    let bytes = (&raw mut masked).cast::<u8>();
    // SAFETY: `bytes` has room for a granule, and the caller vouches for `start`.
    unsafe {
        for (offset, (at, fresh)) in (start..start + size).zip(mask.to_le_bytes()).enumerate() {
            bytes.add(offset).write_volatile(new_byte(at).unwrap_or_else(|| value(at)) ^ fresh);
        }
        for (at, word) in
            [(start + SHADOW_BASE, mask), (start, (&raw const masked).read_volatile())]
        {
            match size {
                1 => store(at, word as u8),
                4 => store(at, word as u32),
                _ => store(at, word),
            }
        }
    }
}

pub fn mask_of_word(address: u64) -> u32 {
    let mut mask = 0;
    // SAFETY: this is guarded.
    let _ = guarded(address, 4, || mask = unsafe { load(address + SHADOW_BASE) });
    mask
}

/// Replaces the value of a 32-bit word under its mask, if `update` gives a new one. Returns the old
/// value, and whether it did.
pub fn update_word(address: u64, update: impl Fn(u32) -> Option<u32>) -> Result<(u32, bool)> {
    let mut outcome = (0, false);
    if !address.is_multiple_of(4) {
        return Err(Errno(EINVAL));
    }
    guarded(address, 4, || {
        // SAFETY: this is guarded, and the word is aligned.
        let (word, mask) = unsafe {
            (AtomicU32::from_ptr(address as *mut u32), load::<u32>(address + SHADOW_BASE))
        };
        let masked = |old: u32| update(old ^ mask).map(|new| new ^ mask);
        let swapped = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, masked);
        outcome = (swapped.unwrap_or_else(|old| old) ^ mask, swapped.is_ok());
    })?;
    Ok(outcome)
}

/// For a 32-bit word that the kernel changes in place. The mask is cleared last, so a thread that finds
/// none finds the data unmasked.
pub fn unmask_word(thread: &Thread, address: u64) {
    if mask_of_word(address) == 0 {
        return;
    }
    // SAFETY: the lock's page stays mapped, and is only ever used atomically.
    let lock = unsafe { AtomicU32::from_ptr(thread.pages.block.unmask_lock as *mut u32) };
    mutex::acquire(lock);
    let _ = guarded(address, 4, || {
        // SAFETY: this is guarded, and the processor takes a word of any alignment.
        unsafe {
            core::arch::asm!(
                "mov {mask:e}, [{shadow}]",
                "lock xor [{word}], {mask:e}",
                "mov dword ptr [{shadow}], 0",
                word = in(reg) address, shadow = in(reg) address + SHADOW_BASE, mask = out(reg) _,
                options(nostack),
            );
        }
    });
    mutex::release(lock);
}
