//! Room in the thread's area for the unmasked copies of one system call.
//!
//! Public copies go from the bottom up and secret ones from the top down. At one address, an attacker's
//! input would show the host whether it equals a secret that was there before.

use core::ffi::CStr;
use core::ops::Range;

use cfx_abi::layout::{BOUNCE, PAGE};
use linux_raw_sys::errno::{EINVAL, ENOMEM};
use linux_raw_sys::general::{
    F_GETFL, MAP_FIXED, MAP_PRIVATE, O_NONBLOCK, PROT_READ, PROT_WRITE, SEEK_CUR, UIO_MAXIOV,
};

use super::seccomp::is_filtered;
use crate::linux::{Errno, Result};
use crate::memory::{access, bulk, shadow};
use crate::sources::{self, Input};
use crate::thread::{FIRST_MAPPING_END, Thread};

/// The most that the kernel reads or writes in one call.
const LARGEST_TRANSFER: u64 = 0x7fff_f000;

const TOP: u64 = BOUNCE.end;

/// What is mapped further than this from either end goes back to the kernel after the call.
const KEPT: u64 = 2 * FIRST_MAPPING_END;

const _: () = assert!(LARGEST_TRANSFER + 2 * KEPT < TOP);

/// How much of the area is mapped, from its start and from [`TOP`] down.
#[derive(Clone, Copy)]
pub struct Mapped {
    low: u64,
    high: u64,
}

/// Hands out buffers until the call ends, and then wipes them: no secret stays unmasked for longer.
pub struct Bounce {
    area: u64,
    /// The offsets between the public buffers and the secret ones.
    free: Range<u64>,
    /// The offsets of the latest [`Self::room`].
    room: Range<u64>,
    mapped: *mut Mapped,
}

#[derive(Clone, Copy, Default)]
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

    /// Writes the bytes to the program's `address`, and wipes them here.
    pub fn move_out(mut self, address: u64, input: Input) -> Result<()> {
        let written = input
            .settle(self)
            .and_then(|is_secret| access::write_as(address, self.bytes(), is_secret));
        self.wipe();
        written
    }

    /// The same, into the buffers of an array of `iovec`.
    pub fn scatter(mut self, vector: u64, count: u64, input: Input) -> Result<()> {
        let written = input.settle(self).and_then(|is_secret| {
            let mut rest = &*self.bytes();
            parts(vector, count).try_for_each(|part| {
                let part = part?;
                let piece;
                (piece, rest) = rest.split_at(rest.len().min(part.length as usize));
                access::write_as(part.address, piece, is_secret)
            })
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
fn parts(vector: u64, count: u64) -> impl Iterator<Item = Result<Buffer>> + Clone {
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
    /// Longer than the kernel accepts for any path or argument.
    pub const LONGEST_STRING: usize = 33 * PAGE as usize;

    pub fn of(thread: &mut Thread) -> Self {
        thread.bounce.low = thread.bounce.low.max(FIRST_MAPPING_END);
        Self {
            area: thread.address,
            free: BOUNCE.start..TOP,
            room: 0..0,
            mapped: &raw mut thread.bounce,
        }
    }

    /// Aligned for `xrstor` and, if it is large enough for that, for direct I/O.
    fn allocate_as(&mut self, length: u64, is_secret: bool) -> Result<Buffer> {
        if length > TOP {
            return Err(Errno(ENOMEM));
        }
        let alignment = if length >= 512 { PAGE } else { 64 };
        let (start, free) = if is_secret {
            let start = self.free.end.saturating_sub(length) / alignment * alignment;
            (start, self.free.start..start)
        } else {
            let start = self.free.start.next_multiple_of(alignment);
            (start, start + length..self.free.end)
        };
        // SAFETY: the field belongs to this thread, and only its bounce buffer uses it.
        let mapped = unsafe { &mut *self.mapped };
        let low = mapped.low.max(free.start.next_multiple_of(FIRST_MAPPING_END));
        let high = mapped.high.max((TOP - free.end).next_multiple_of(FIRST_MAPPING_END));
        if low + high >= TOP {
            return Err(Errno(ENOMEM));
        }
        let more = if is_secret { TOP - high..TOP - mapped.high } else { mapped.low..low };
        if !more.is_empty() {
            let more = self.area + more.start..self.area + more.end;
            shadow::map_zeros(&more, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED)?;
            *mapped = Mapped { low, high };
        }
        self.free = free;
        Ok(Buffer { address: self.area + start, length })
    }

    pub fn allocate(&mut self, length: u64) -> Result<Buffer> {
        self.allocate_as(length, false)
    }

    pub fn for_secrets(&mut self, length: u64) -> Result<Buffer> {
        self.allocate_as(length, true)
    }

    /// For the kernel to fill a part of. The caller wipes that part, which is cheaper than wiping it all.
    pub fn room(&mut self, length: u64, input: Input) -> Result<Buffer> {
        const LANE: u64 = 68 << 10;
        let before = self.free.clone();
        let (is_high, skipped) = (input.lane().is_some(), input.lane().unwrap_or(0) * LANE);
        let buffer = self.allocate_as(length.saturating_add(skipped), is_high)?.first(length);
        self.room = if is_high { self.free.end..before.end } else { before.start..self.free.start };
        Ok(buffer)
    }

    /// `length` bytes if the kernel would move as many and memory allows it. Callers loop.
    fn for_transfer(
        &mut self,
        length: u64,
        allocate: impl Fn(&mut Self, u64) -> Result<Buffer>,
    ) -> Result<Buffer> {
        allocate(self, length.min(LARGEST_TRANSFER))
            .or_else(|_| allocate(self, length.min(FIRST_MAPPING_END / 2)))
    }

    pub fn room_for_transfer(&mut self, length: u64, input: Input) -> Result<Buffer> {
        self.for_transfer(length, |bounce, length| bounce.room(length, input))
    }

    /// The call's only buffer, of at most 16 KiB, with nothing mapped after it. The caller wipes it.
    pub fn before_a_gap(&mut self, length: u64) -> Buffer {
        // SAFETY: as in `allocate_as`.
        Buffer { address: self.area + unsafe { (*self.mapped).low } - length, length }
    }

    /// Returns what the caller has to wipe. There must be no other buffers.
    pub fn leave_secrets_unwiped(self) -> Buffer {
        let this = core::mem::ManuallyDrop::new(self);
        Buffer { address: this.area + this.free.end, length: TOP - this.free.end }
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
        let mut buffer = self.allocate_as(length, access::has_secret(address, length))?;
        access::read_bytes(address, buffer.bytes())?;
        Ok(buffer)
    }

    pub fn copy_in_string(&mut self, address: u64) -> Result<Buffer> {
        let length =
            if address == 0 { 0 } else { access::string_length(address, Self::LONGEST_STRING)? };
        self.copy_in(address, length as u64 + 1)
    }

    /// For a path that the runtime looks at, and that the kernel is about to follow.
    pub fn copy_in_path(&mut self, address: u64) -> Result<Buffer> {
        let mut path = self.copy_in_string(address)?;
        crate::gate::declassify(path.bytes());
        Ok(path)
    }

    /// One buffer as long as all those of an array of `iovec`.
    pub fn room_for_parts(&mut self, vector: u64, count: u64, input: Input) -> Result<Buffer> {
        self.room_for_transfer(total_length(vector, count)?, input)
    }

    /// What is to be written to `target` from an array of `iovec`.
    pub fn gather(&mut self, target: Target, vector: u64, count: u64) -> Result<Buffer> {
        self.outgoing(target, total_length(vector, count)?, parts(vector, count))
    }

    /// The first `length` bytes of the program's `parts`, or as many as `target` may take.
    pub fn outgoing(
        &mut self,
        target: Target,
        length: u64,
        parts: impl Iterator<Item = Result<Buffer>> + Clone,
    ) -> Result<Buffer> {
        let length = sendable(target.descriptor, length).min(LARGEST_TRANSFER);
        let mut left = length;
        let is_secret = parts.clone().flatten().any(|part| {
            let part = part.first(left);
            left -= part.length;
            access::has_secret(part.address, part.length)
        });
        let mut whole =
            self.for_transfer(length, |bounce, length| bounce.allocate_as(length, is_secret))?;
        let mut rest = whole.bytes();
        for part in parts {
            let part = part?;
            let (piece, after) = rest.split_at_mut(rest.len().min(part.length as usize));
            access::read_bytes(part.address, piece)?;
            rest = after;
        }
        sources::before_writing(target.descriptor, target.position, whole.length, is_secret)?;
        Ok(whole)
    }
}

/// Where a call writes.
#[derive(Clone, Copy)]
pub struct Target {
    pub descriptor: u64,
    /// `None` for the descriptor's own.
    pub position: Option<u64>,
}

impl Drop for Bounce {
    fn drop(&mut self) {
        for Range { start, end } in [BOUNCE.start..self.free.start, self.free.end..TOP] {
            let room = [self.room.start, self.room.end].map(|bound| bound.clamp(start, end));
            for (start, end) in [(start, room[0]), (room[1], end)] {
                Buffer { address: self.area + start, length: end - start }.wipe();
            }
        }
        // SAFETY: the field is as in `allocate_as`. The call is over, so nothing refers to its buffers.
        unsafe {
            let Mapped { low, high } = *self.mapped;
            for excess in
                [KEPT..low, TOP - high..TOP - KEPT].into_iter().filter(|excess| !excess.is_empty())
            {
                let _ = syscall!(__NR_munmap, self.area + excess.start, excess.end - excess.start);
            }
            *self.mapped = Mapped { low: low.min(KEPT), high: high.min(KEPT) };
        }
    }
}
