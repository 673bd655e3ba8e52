//! Copies between the program's masked memory and the runtime's own.
//!
//! The program's pointers may be wild, so each copy runs under [`guarded`] and answers `EFAULT` as the
//! kernel would. Every write keeps the invariant of [`cfx_abi::tags`], and needs the thread's turn. A copy
//! that has to wait for a page starts again, with the other threads stopped.

use core::arch::{asm, naked_asm};
use core::mem::offset_of;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};

use cfx_abi::layout::{ARENA, PAGE, SHADOW_BASE};
use cfx_abi::tags::{GRANULE, TAG_BITS};
use linux_raw_sys::errno::{EFAULT, EINVAL};
use linux_raw_sys::general::MADV_DONTNEED;

use super::bulk::{self, whole_vectors};
use crate::linux::{Errno, Plain, Result};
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
    while length != 0 && !(in_arena && unsafe { call_with_recovery(&mut body, run) }) {
        // SAFETY: the FS base is set, and no caller holds a reference to these fields.
        let thread = unsafe { Thread::current() };
        let (page, need) = thread.denied.take().ok_or(Errno(EFAULT))?;
        let end = (address + length as u64).next_multiple_of(PAGE);
        thread.turn.claim(page..end.max(page + PAGE), need);
    }
    Ok(())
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
        r".irp r, edx,esi,edi,r8d,r9d,r10d,r11d; xor \r, \r; .endr",
        "vzeroall",
        "mov qword ptr fs:[{recovery}], 0",
        r".irp r, rcx,r15,r14,r13,r12,rbp,rbx; pop \r; .endr",
        "ret",
        recovery = const offset_of!(Thread, recovery),
    )
}

/// # Safety
/// Must run under [`guarded`], with `address` in the arena.
unsafe fn mask_at<T: Plain>(address: u64) -> T {
    // SAFETY: the address is outside Rust's memory, and a fault is recovered from.
    unsafe { ((address + SHADOW_BASE) as *const T).read_unaligned() }
}

pub fn mask<T: Plain>(address: u64) -> Result<T> {
    let mut mask = T::zeroed();
    // SAFETY: this is guarded.
    guarded(address, size_of::<T>(), || mask = unsafe { mask_at(address) })?;
    Ok(mask)
}

/// `into` must be in the bounce buffer, since the bytes may be secret.
pub fn read_bytes(address: u64, into: &mut [u8]) -> Result<()> {
    // SAFETY: this is guarded.
    guarded(address, into.len(), || unsafe { bulk::unmask(address, into.as_mut_ptr(), into.len()) })
}

/// Reads a structure of addresses, lengths or flags that is meant for the kernel.
pub fn read<T: Plain>(address: u64) -> Result<T> {
    let mut value = T::zeroed();
    guarded(address, size_of::<T>(), || {
        let (words, bytes) = value.as_bytes_mut().as_chunks_mut();
        let rest = address + size_of_val(words) as u64;
        // SAFETY: this is guarded.
        unsafe {
            for (word, at) in words.iter_mut().zip((address..).step_by(8)) {
                *word = bulk::public_word(at).to_le_bytes();
            }
            bytes.iter_mut().zip(rest..).for_each(|(byte, at)| *byte = bulk::public_byte(at));
        }
    })?;
    Ok(value)
}

/// `None` if these words have a mask, or cannot be read.
pub fn read_if_unmasked<const N: usize>(address: u64) -> Option<[u64; N]> {
    let mut words = None;
    let read = guarded(address, 8 * N, || {
        // SAFETY: this is guarded, and what has no mask is public.
        unsafe {
            let is_unmasked = mask_at::<[u64; N]>(address).iter().all(|mask| *mask == 0);
            words = is_unmasked.then(|| (address as *const [u64; N]).read_unaligned());
        }
    });
    read.ok().and(words)
}

/// Changes when the bytes do, but tells nothing of a secret among them: a masked granule counts by its mask.
pub fn checksum(address: u64, length: usize) -> u64 {
    let (start, mut sum) = (address / 8 * 8, 0_u64);
    let _ = guarded(address, length, || {
        for at in (start..address + length as u64).step_by(8) {
            // SAFETY: this is guarded, and a granule lies within one page.
            let word = unsafe {
                Some(mask_at(at)).filter(|mask| *mask != 0).unwrap_or_else(|| bulk::public_word(at))
            };
            sum = (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
    });
    sum
}

/// Whether any of these bytes is secret. Memory that cannot be read has none.
pub fn has_secret(address: u64, length: u64) -> bool {
    /// The masks of a wild range would take long to read, and can all be read.
    const STRETCH: u64 = 1 << 20;
    let (mut masks, mut done) = (0, 0);
    while done < length && masks & TAG_BITS == 0 {
        let (start, part) = (address.wrapping_add(done), STRETCH.min(length - done));
        let rest = start.wrapping_add(part / 8 * 8);
        // SAFETY: this is guarded.
        let scanned = guarded(start, part as usize, || unsafe {
            masks = (0..part / 8).fold(0, |any, word| any | mask_at::<u64>(start + 8 * word));
            masks |= (rest..start + part).fold(0, |any, at| any | u64::from(mask_at::<u8>(at)));
        });
        done += part;
        if scanned.is_err() || done < length && readable_length(address + done, 1) == 0 {
            break;
        }
    }
    masks & TAG_BITS != 0
}

/// The offsets from the first secret byte to the last.
pub fn secret_extent(address: u64, length: u64) -> Option<Range<u64>> {
    let mut secret = (0..length).filter(|offset| has_secret(address + offset, 1));
    let first = has_secret(address, length).then(|| secret.next())??;
    Some(first..secret.next_back().unwrap_or(first) + 1)
}

/// How many of these bytes can be read, counting from the first.
pub fn readable_length(address: u64, length: u64) -> u64 {
    let mut readable = 0;
    while readable < length && read::<u8>(address.wrapping_add(readable)).is_ok() {
        readable += PAGE - (address + readable) % PAGE;
    }
    readable.min(length)
}

/// The length of a C string, looking no further than `limit` bytes.
pub fn string_length(address: u64, limit: usize) -> Result<usize> {
    let mut length = 0;
    guarded(address, 1, || {
        // SAFETY: this is guarded, and the arena's last page is never mapped.
        let is_end = |at: u64| unsafe { !bulk::differs(at, &0, false) };
        length = (address..).take(limit).position(is_end).unwrap_or(limit);
    })?;
    Ok(length)
}

pub fn write<T: Plain>(address: u64, value: &T) -> Result<()> {
    write_bytes(address, value.as_bytes())
}

/// Writes public bytes.
pub fn write_bytes(address: u64, bytes: &[u8]) -> Result<()> {
    // SAFETY: this is guarded.
    guarded(address, bytes.len(), || unsafe { store(address, bytes, false) })
}

/// Writes secret bytes under fresh masks, where the memory can have masks at all.
pub fn write_secret(address: u64, bytes: &[u8]) -> Result<()> {
    // SAFETY: this is guarded.
    let masked = |at, bytes: &[u8]| guarded(at, bytes.len(), || unsafe { store(at, bytes, true) });
    masked(address, bytes).or_else(|_| {
        let (mut at, mut rest) = (address, bytes);
        while !rest.is_empty() {
            let (piece, after) = rest.split_at(rest.len().min((PAGE - at % PAGE) as usize));
            masked(at, piece).or_else(|_| write_bytes(at, piece))?;
            (at, rest) = (at + piece.len() as u64, after);
        }
        Ok(())
    })
}

pub fn write_as(address: u64, bytes: &[u8], is_secret: bool) -> Result<()> {
    if is_secret { write_secret(address, bytes) } else { write_bytes(address, bytes) }
}

/// Writes public bytes where they differ from what is there. The others stay as secret as they are.
pub fn write_changes(address: u64, bytes: &[u8]) -> Result<()> {
    guarded(address, bytes.len(), || {
        for (piece, start) in bytes.chunks(8).zip((address..).step_by(8)) {
            // SAFETY: this is guarded.
            unsafe {
                if piece.len() == 8 && !bulk::differs(start, piece.as_ptr(), true) {
                    continue;
                }
                for (byte, at) in piece.chunks(1).zip(start..) {
                    if bulk::differs(at, byte.as_ptr(), false) {
                        store(at, byte, false);
                    }
                }
            }
        }
    })
}

/// The granule that holds `at`, the offsets in it of the bytes from there to `end`, and their masks' bits.
fn part_of_granule(at: u64, end: u64) -> (u64, Range<u64>, u64) {
    let granule = at / GRANULE as u64 * GRANULE as u64;
    let offsets = at - granule..(end - granule).min(GRANULE as u64);
    let bits = u64::MAX >> (64 - 8 * (offsets.end - offsets.start)) << (8 * offsets.start);
    (granule, offsets, bits)
}

/// # Safety
/// As for [`mask_at`].
unsafe fn store(mut at: u64, mut bytes: &[u8], is_secret: bool) {
    while !bytes.is_empty() {
        let (granule, offsets, bits) = part_of_granule(at, at + bytes.len() as u64);
        let vectors = if at == granule { whole_vectors(bytes.len()) } else { 0 };
        let length = if vectors == 0 { (offsets.end - offsets.start) as usize } else { vectors };
        let (piece, rest) = bytes.split_at(length);
        // SAFETY: the caller vouches for the range, and a granule lies within one page.
        unsafe {
            let old: u64 = mask_at(granule);
            if vectors != 0 && is_secret {
                bulk::write_secret(at, piece);
            } else if vectors != 0 {
                bulk::write_public(at, piece);
            } else if is_secret || old & bits != 0 {
                let tags = TAG_BITS & if is_secret { old | bits } else { old & !bits };
                let replaced = u8::MAX >> (8 - length) << offsets.start;
                bulk::rewrite_granule(
                    granule,
                    tags,
                    replaced,
                    piece.as_ptr().wrapping_sub(offsets.start as usize),
                );
            } else {
                bulk::write_raw(at, piece);
            }
        }
        (at, bytes) = (at + length as u64, rest);
    }
}

/// Makes bytes public that the kernel has just written in place. Their masks must be private.
pub fn adopt(address: u64, length: u64) -> Result<()> {
    /// Dropping so many masks is quicker than reading them.
    const LEAST_DROPPED: u64 = 1 << 20;
    let (size, end) = (GRANULE as u64, address + length);
    let first_whole = address.next_multiple_of(size).min(end);
    let whole = first_whole..(end / size * size).max(first_whole);
    for edge in [address..whole.start, whole.end..end] {
        let mut bytes = [0; GRANULE];
        let bytes = &mut bytes[..(edge.end - edge.start) as usize];
        guarded(edge.start, bytes.len(), || {
            for (byte, at) in bytes.iter_mut().zip(edge.clone()) {
                // SAFETY: this is guarded.
                *byte = unsafe { (at as *const u8).read_volatile() };
            }
        })?;
        write_bytes(edge.start, bytes)?;
    }
    let pages = whole.start.next_multiple_of(PAGE)..whole.end / PAGE * PAGE;
    // SAFETY: the masks of these pages are to be zero.
    let drop_masks = || unsafe {
        syscall!(__NR_madvise, pages.start + SHADOW_BASE, pages.end - pages.start, MADV_DONTNEED)
            .is_ok()
    };
    let dropped =
        if length >= LEAST_DROPPED && drop_masks() { pages } else { whole.end..whole.end };
    [whole.start..dropped.start, dropped.end..whole.end].into_iter().try_for_each(|part| {
        guarded(part.start, (part.end - part.start) as usize, || {
            for at in part.clone().step_by(GRANULE) {
                // SAFETY: this is guarded. Masks that are zero are left alone, and their pages clean.
                unsafe {
                    if mask_at::<u64>(at) != 0 {
                        ((at + SHADOW_BASE) as *mut u64).write_volatile(0);
                    }
                }
            }
        })
    })
}

/// Tags these bytes, and gives their granules fresh masks.
pub fn make_secret(range: &Range<u64>) -> Result<()> {
    guarded(range.start, (range.end - range.start) as usize, || {
        let mut at = range.start;
        while at < range.end {
            let (granule, offsets, bits) = part_of_granule(at, range.end);
            // SAFETY: this is guarded, and no byte is replaced.
            unsafe {
                bulk::rewrite_granule(
                    granule,
                    TAG_BITS & (mask_at::<u64>(granule) | bits),
                    0,
                    core::ptr::null(),
                )
            };
            at = granule + offsets.end;
        }
    })
}

/// Lets the thread read and then write a masked word with no other thread in between.
fn claim_masked(address: u64) {
    // SAFETY: this is guarded, and the mask keeps its value.
    let _ = guarded(address, 1, || unsafe {
        asm!("or byte ptr [{}], 0", in(reg) address + SHADOW_BASE, options(nostack));
    });
}

/// Takes the mask off an aligned word that the kernel is to use in place. A secret beside it keeps its half
/// of the mask and is not stored again.
pub fn make_public<T: Plain + PartialEq>(address: u64) {
    if mask::<T>(address).is_ok_and(|mask| mask != T::zeroed())
        && let () = claim_masked(address)
        && let Ok(word) = read::<T>(address)
        && write(address, &word).is_ok()
    {
        // SAFETY: this is guarded.
        let _ = guarded(address, size_of::<T>(), || unsafe {
            bulk::write_raw(address + SHADOW_BASE, T::zeroed().as_bytes());
            bulk::write_raw(address, word.as_bytes());
        });
    }
}

/// Replaces the value of a 32-bit word, if `update` gives a new one. Returns the old value, and whether it did.
pub fn update_word(address: u64, update: impl Fn(u32) -> Option<u32>) -> Result<(u32, bool)> {
    if !address.is_multiple_of(4) {
        return Err(Errno(EINVAL));
    }
    if mask::<u32>(address)? != 0 {
        claim_masked(address);
        let old = read(address)?;
        return Ok((old, update(old).map(|new| write(address, &new)).transpose()?.is_some()));
    }
    // The kernel may change it meanwhile, for an owner that was killed.
    let mut outcome = (0, false);
    guarded(address, 4, || {
        // SAFETY: this is guarded, and the word is aligned.
        let word = unsafe { AtomicU32::from_ptr(address as *mut u32) };
        let swapped = word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, &update);
        outcome = (swapped.unwrap_or_else(|old| old), swapped.is_ok());
    })?;
    Ok(outcome)
}
