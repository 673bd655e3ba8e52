//! Room in the thread's area for the unmasked copies of one system call.

use cfx_abi::layout::{PAGE, THREAD_AREA_SIZE};
use linux_raw_sys::errno::{EINVAL, ENOMEM};
use linux_raw_sys::general::{
    F_GETFL, MADV_DONTNEED, MAP_FIXED, MAP_PRIVATE, O_NONBLOCK, PROT_READ, PROT_WRITE, SEEK_CUR,
    UIO_MAXIOV,
};

use crate::linux::{Errno, Result};
use crate::memory::{access, shadow};
use crate::thread::{BOUNCE_START, FIRST_MAPPING_END, Thread};

/// The most that one call reads or writes. The kernel has such a limit too, and callers loop.
pub const LARGEST_TRANSFER: u64 = THREAD_AREA_SIZE / 2;

/// Longer than the kernel accepts for any path or argument.
const LONGEST_STRING: usize = 33 * PAGE as usize;

/// Hands out buffers until the call ends. They hold whatever an earlier call left.
pub struct Bounce {
    area: u64,
    used: u64,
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

    /// No secret stays unmasked for longer than the call.
    pub fn wipe(mut self) {
        self.bytes().fill(0);
        core::hint::black_box(self.address);
    }

    /// Writes the bytes to the program's `address` under fresh masks, and wipes them here.
    pub fn move_out_masked(mut self, thread: &mut Thread, address: u64) -> Result<()> {
        let written = access::write_masked(thread, address, self.bytes());
        self.wipe();
        written
    }

    /// The same, into the buffers of an array of `iovec`.
    pub fn scatter(mut self, thread: &mut Thread, vector: u64, count: u64) -> Result<()> {
        for part in parts(vector, count) {
            let part = part?;
            let piece = self.first(part.length);
            piece.move_out_masked(thread, part.address)?;
            self =
                Self { address: self.address + piece.length, length: self.length - piece.length };
        }
        Ok(())
    }
}

/// How many of `length` bytes to copy for one write. A pipe or socket that does not block takes only a
/// little at a time, and copying all the rest for each call would take quadratic time.
pub fn sendable(descriptor: u64, length: u64) -> u64 {
    const PORTION: u64 = 256 << 10;
    // SAFETY: neither call touches memory or changes the descriptor.
    let takes_little = || unsafe {
        syscall!(__NR_fcntl, descriptor, F_GETFL).is_ok_and(|flags| flags as u32 & O_NONBLOCK != 0)
            && syscall!(__NR_lseek, descriptor, 0, SEEK_CUR).is_err()
    };
    if length > PORTION && takes_little() { PORTION } else { length.min(LARGEST_TRANSFER) }
}

/// The program's buffers in an array of `iovec`.
fn parts(vector: u64, count: u64) -> impl Iterator<Item = Result<Buffer>> {
    (0..count).map(move |index| access::read(vector.wrapping_add(16 * index)))
}

impl Bounce {
    pub fn of(thread: &mut Thread) -> Self {
        Self { area: thread.address, used: BOUNCE_START, mapped_end: &raw mut thread.mapped_end }
    }

    /// Aligned for `xrstor` and, if it is large enough for that, for direct I/O.
    pub fn allocate(&mut self, length: u64) -> Result<Buffer> {
        let start = self.used.next_multiple_of(if length >= 512 { PAGE } else { 64 });
        let end = start
            .checked_add(length)
            .filter(|end| *end <= THREAD_AREA_SIZE)
            .ok_or(Errno(ENOMEM))?;
        // SAFETY: the field belongs to this thread, and only its bounce buffer uses it.
        let mapped_end = unsafe { &mut *self.mapped_end };
        if end > *mapped_end {
            let more = self.area + *mapped_end..self.area + end.next_power_of_two();
            shadow::map_zeros(&more, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED)?;
            *mapped_end = end.next_power_of_two();
        }
        self.used = end;
        Ok(Buffer { address: self.area + start, length })
    }

    pub fn zeroed(&mut self, length: u64) -> Result<Buffer> {
        self.allocate(length).inspect(|buffer| buffer.wipe())
    }

    pub fn holding(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.allocate(bytes.len() as u64)?;
        buffer.bytes().copy_from_slice(bytes);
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
        if count > UIO_MAXIOV.into() {
            return Err(Errno(EINVAL));
        }
        let add = |total: u64, part: Result<Buffer>| match part?.length {
            length if i64::try_from(length).is_ok() => Ok(total.saturating_add(length)),
            _ => Err(Errno(EINVAL)),
        };
        self.allocate(parts(vector, count).try_fold(0, add)?.min(LARGEST_TRANSFER))
    }

    /// What is to be sent to `descriptor` from an array of `iovec`.
    pub fn gather(&mut self, descriptor: u64, vector: u64, count: u64) -> Result<Buffer> {
        let room = self.room_for_parts(vector, count)?;
        let mut whole = room.first(sendable(descriptor, room.length));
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
        if let Some(excess) = self.used.checked_sub(2 * FIRST_MAPPING_END) {
            // SAFETY: the call is over, so nothing refers to its buffers.
            let _ = unsafe {
                syscall!(__NR_madvise, self.area + 2 * FIRST_MAPPING_END, excess, MADV_DONTNEED)
            };
        }
    }
}
