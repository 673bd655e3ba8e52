//! Room in the thread's area for the unmasked copies of one system call.

use core::ffi::CStr;
use core::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_abi::linear;
use linux_raw_sys::errno::{EINVAL, ENOMEM};
use linux_raw_sys::general::{
    F_GETFL, MAP_FIXED, MAP_PRIVATE, O_NONBLOCK, PROT_READ, PROT_WRITE, SEEK_CUR, UIO_MAXIOV,
};

use super::seccomp::is_filtered;
use crate::linux::{Errno, Result};
use crate::memory::{access, bulk, shadow};
use crate::thread::{BOUNCE_START, FIRST_MAPPING_END, Thread};

/// The most that the kernel reads or writes in one call.
const LARGEST_TRANSFER: u64 = 0x7fff_f000;

const _: () = assert!(LARGEST_TRANSFER + KEPT_END < linear::SPACE.start);

/// What is mapped beyond this goes back to the kernel after the call.
const KEPT_END: u64 = 2 * FIRST_MAPPING_END;

/// Longer than the kernel accepts for any path or argument.
const LONGEST_STRING: usize = 33 * PAGE as usize;

/// Hands out buffers until the call ends, and then wipes them: no secret stays unmasked for longer.
pub struct Bounce {
    area: u64,
    used: u64,
    /// The offsets of the latest [`Self::room`].
    room: Range<u64>,
    mapped_end: *mut u64,
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub address: u64,
    pub length: u64,
}

plain!(Buffer);

impl Buffer {
    pub const NULL: Self = Self { address: 0, length: 0 };

    /// Must be one that [`Bounce`] gave out for the current call.
    pub fn bytes(&mut self) -> &mut [u8] {
        if self.length == 0 {
            return &mut [];
        }
        // SAFETY: the buffer is mapped, and no other buffer of this call overlaps it.
        unsafe { core::slice::from_raw_parts_mut(self.address as *mut u8, self.length as usize) }
    }

    pub fn first(self, length: u64) -> Self {
        Self { length: self.length.min(length), ..self }
    }

    pub fn text(&mut self) -> &CStr {
        CStr::from_bytes_until_nul(self.bytes()).unwrap_or_default()
    }

    pub fn put(&mut self, offset: usize, word: u64) {
        self.bytes()[offset..][..8].copy_from_slice(&word.to_le_bytes());
    }

    pub fn wipe(mut self) {
        bulk::wipe(self.bytes());
    }

    /// Writes public bytes to the program's `address`, and wipes them here.
    pub fn move_out(mut self, address: u64) -> Result<()> {
        let written = access::write_bytes(address, self.bytes());
        self.wipe();
        written
    }

    /// The same, under fresh masks.
    pub fn move_out_masked(mut self, thread: &mut Thread, address: u64) -> Result<()> {
        let written = access::write_masked(thread, address, self.bytes());
        self.wipe();
        written
    }

    /// The same, into the buffers of an array of `iovec`.
    pub fn scatter(mut self, thread: &mut Thread, vector: u64, count: u64) -> Result<()> {
        let written = parts(vector, count).try_for_each(|part| {
            let part = part?;
            let piece = self.first(part.length);
            self =
                Self { address: self.address + piece.length, length: self.length - piece.length };
            piece.move_out_masked(thread, part.address)
        });
        self.wipe();
        written
    }
}

/// How many of `length` bytes to copy for one write. A pipe or socket that does not block takes only a
/// little at a time, and copying all the rest for each call would take quadratic time.
pub fn sendable(descriptor: u64, length: u64) -> u64 {
    const PORTION: u64 = 256 << 10;
    const SO_TYPE: u32 = 3;
    const SOCK_STREAM: u32 = 1;
    let (mut kind, mut size) = (SOCK_STREAM, 4_u32);
    // SAFETY: none of the calls changes the descriptor, and the kernel writes only `kind` and `size`.
    let mut takes_little = || unsafe {
        syscall!(__NR_fcntl, descriptor, F_GETFL).is_ok_and(|flags| flags as u32 & O_NONBLOCK != 0)
            && syscall!(__NR_lseek, descriptor, 0, SEEK_CUR).is_err()
            && (syscall!(__NR_getsockopt, descriptor, 1, SO_TYPE, &raw mut kind, &raw mut size)
                .is_err()
                || kind == SOCK_STREAM)
    };
    if length > PORTION && !is_filtered() && takes_little() { PORTION } else { length }
}

/// The program's buffers in an array of `iovec`.
fn parts(vector: u64, count: u64) -> impl Iterator<Item = Result<Buffer>> {
    (0..count).map(move |index| access::read(vector.wrapping_add(16 * index)))
}

fn total_length(vector: u64, count: u64) -> Result {
    if count > UIO_MAXIOV.into() {
        return Err(Errno(EINVAL));
    }
    parts(vector, count).try_fold(0, |total: u64, part| match part?.length {
        length if i64::try_from(length).is_ok() => Ok(total.saturating_add(length)),
        _ => Err(Errno(EINVAL)),
    })
}

impl Bounce {
    pub fn of(thread: &mut Thread) -> Self {
        Self {
            area: thread.address,
            used: BOUNCE_START,
            room: BOUNCE_START..BOUNCE_START,
            mapped_end: &raw mut thread.mapped_end,
        }
    }

    /// Aligned for `xrstor` and, if it is large enough for that, for direct I/O.
    pub fn allocate(&mut self, length: u64) -> Result<Buffer> {
        let start = self.used.next_multiple_of(if length >= 512 { PAGE } else { 64 });
        let end = start
            .checked_add(length)
            .filter(|end| *end < linear::SPACE.start - FIRST_MAPPING_END)
            .ok_or(Errno(ENOMEM))?;
        // SAFETY: the field belongs to this thread, and only its bounce buffer uses it.
        let mapped_end = unsafe { &mut *self.mapped_end };
        if end > *mapped_end {
            let more = self.area + *mapped_end..self.area + end.next_multiple_of(FIRST_MAPPING_END);
            shadow::map_zeros(&more, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED)?;
            *mapped_end = more.end - self.area;
        }
        self.used = end;
        Ok(Buffer { address: self.area + start, length })
    }

    /// For the kernel to fill a part of. The caller wipes that part, which is cheaper than wiping it all.
    pub fn room(&mut self, length: u64) -> Result<Buffer> {
        self.allocate(length).inspect(|_| self.room = self.used - length..self.used)
    }

    /// `length` bytes if the kernel would move as many and memory allows it. Callers loop.
    pub fn for_transfer(
        &mut self,
        length: u64,
        allocate: fn(&mut Self, u64) -> Result<Buffer>,
    ) -> Result<Buffer> {
        allocate(self, length.min(LARGEST_TRANSFER))
            .or_else(|_| allocate(self, length.min(FIRST_MAPPING_END / 2)))
    }

    /// The call's only buffer, of at most 16 KiB, with nothing mapped after it. The caller wipes it.
    pub fn before_a_gap(&mut self, length: u64) -> Buffer {
        // SAFETY: as in `allocate`.
        Buffer { address: self.area + unsafe { *self.mapped_end } - length, length }
    }

    /// Returns how many bytes from the buffer's start the caller has to wipe.
    pub fn leave_unwiped(self) -> u64 {
        core::mem::ManuallyDrop::new(self).used - BOUNCE_START
    }

    pub fn zeroed(&mut self, length: u64) -> Result<Buffer> {
        self.allocate(length).inspect(|buffer| buffer.wipe())
    }

    pub fn holding(&mut self, bytes: &[u8]) -> Result<Buffer> {
        self.joining(&[bytes])
    }

    pub fn joining(&mut self, parts: &[&[u8]]) -> Result<Buffer> {
        let mut buffer = self.allocate(parts.iter().map(|part| part.len() as u64).sum())?;
        let bytes = parts.iter().flat_map(|part| part.iter());
        buffer.bytes().iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
        Ok(buffer)
    }

    /// A null pointer stays null, as in all that follows.
    pub fn copy_in(&mut self, address: u64, length: u64) -> Result<Buffer> {
        if address == 0 {
            return Ok(Buffer::NULL);
        }
        let mut buffer = self.allocate(length)?;
        access::read_bytes(address, buffer.bytes())?;
        Ok(buffer)
    }

    pub fn copy_in_string(&mut self, address: u64) -> Result<Buffer> {
        let length = if address == 0 { 0 } else { access::string_length(address, LONGEST_STRING)? };
        self.copy_in(address, length as u64 + 1)
    }

    /// One buffer as long as all those of an array of `iovec`.
    pub fn room_for_parts(&mut self, vector: u64, count: u64) -> Result<Buffer> {
        self.for_transfer(total_length(vector, count)?, Self::room)
    }

    /// What is to be sent to `descriptor` from an array of `iovec`.
    pub fn gather(&mut self, descriptor: u64, vector: u64, count: u64) -> Result<Buffer> {
        let length = sendable(descriptor, total_length(vector, count)?);
        let mut whole = self.for_transfer(length, Self::allocate)?;
        let mut rest = whole.bytes();
        for part in parts(vector, count) {
            let part = part?;
            let (piece, after) = rest.split_at_mut(rest.len().min(part.length as usize));
            access::read_bytes(part.address, piece)?;
            rest = after;
        }
        Ok(whole)
    }
}

impl Drop for Bounce {
    fn drop(&mut self) {
        for Range { start, end } in [BOUNCE_START..self.room.start, self.room.end..self.used] {
            Buffer { address: self.area + start, length: end - start }.wipe();
        }
        // SAFETY: the field is as in `allocate`. The call is over, so nothing refers to its buffers.
        unsafe {
            if let Some(excess @ 1..) = (*self.mapped_end).checked_sub(KEPT_END) {
                let _ = syscall!(__NR_munmap, self.area + KEPT_END, excess);
                *self.mapped_end = KEPT_END;
            }
        }
    }
}
