//! Makes a system call from a description of its arguments.

use linux_raw_sys::errno::{EINTR, EINVAL};

use super::bounce::{Bounce, Buffer, LARGEST_TRANSFER, sendable};
use crate::linux::{Arguments, Errno, Plain, Result};
use crate::memory::access;
use crate::signals::{RESTART, interruptible_call};
use crate::thread::Thread;

/// Every argument that the call takes. No other register is read.
pub type Signature = &'static [Argument];

#[derive(Clone, Copy)]
pub enum Argument {
    Value,
    /// A C string.
    Text,
    In(Size),
    /// Written if the call succeeds.
    Out(Size),
    /// Written if the call returns more than zero.
    OutIfAny(Size),
    /// Written if a signal interrupts the call.
    OutIfInterrupted(Size),
    InOut(Size),
    /// An array of elements of this size. The argument at this position is its capacity, and the call
    /// returns how many it filled.
    Filled(u16, u8),
    /// Bytes to send to the descriptor in the first argument, their count in the next argument.
    Sent,
    /// Bytes that may be secret, their capacity in the next argument. They are masked as they enter.
    Received,
    /// The same two, as arrays of `iovec`.
    Gathered,
    Scattered,
    /// A buffer whose capacity and filled length are in an `int` that the next argument points to.
    Measured,
    /// A 32-bit word that the kernel uses in place, perhaps later.
    Shared,
    /// The pointer and size of a signal set, as `pselect6` takes them.
    SignalSetPair,
}

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(u16),
    /// Elements of this size, as many as the argument at this position says.
    Elements(u16, u8),
    /// A bit for each descriptor below the first argument.
    DescriptorSet,
    /// A byte for each page of the second argument.
    Pages,
}

impl Size {
    fn of(self, arguments: &Arguments) -> Result {
        let count = |position: u8| match arguments[usize::from(position)] as u32 {
            count if i32::try_from(count).is_ok() => Ok(u64::from(count)),
            _ => Err(Errno(EINVAL)),
        };
        Ok(match self {
            Self::Bytes(size) => size.into(),
            Self::Elements(size, position) => u64::from(size) * count(position)?,
            Self::DescriptorSet => count(0)?.div_ceil(64) * 8,
            Self::Pages => arguments[1].div_ceil(cfx_abi::layout::PAGE),
        })
    }
}

pub fn call(thread: &mut Thread, number: u32, original: Arguments, signature: Signature) -> Result {
    let mut bounce = Bounce::of(thread);
    let mut given = original;
    let mut buffers = [Buffer::NULL; 6];
    for (position, argument) in signature.iter().enumerate() {
        if original[position] != 0 {
            buffers[position] = prepare(thread, &mut bounce, *argument, position, &mut given)?;
        }
    }
    // SAFETY: every pointer is null, to a copy of the size that the kernel expects, or into the arena.
    let mut result = unsafe { interruptible_call(number, &given) };
    for (position, argument) in
        signature.iter().enumerate().filter(|(position, _)| original[*position] != 0)
    {
        let finished = finish(
            thread,
            *argument,
            buffers[position],
            &original[position..],
            &given[position..],
            result,
        );
        result = result.and_then(|answer| finished.map(|()| answer));
    }
    result
}

/// Points the argument at a copy, and returns the copy.
fn prepare(
    thread: &Thread,
    bounce: &mut Bounce,
    argument: Argument,
    position: usize,
    given: &mut Arguments,
) -> Result<Buffer> {
    let (pointer, next) = (given[position], given.get(position + 1).copied().unwrap_or(0));
    let buffer = match argument {
        Argument::Value => return Ok(Buffer::NULL),
        Argument::Shared => {
            access::unmask_word(thread, pointer);
            return Ok(Buffer::NULL);
        }
        Argument::Text => bounce.copy_in_string(pointer)?,
        Argument::In(size) | Argument::InOut(size) => bounce.copy_in(pointer, size.of(given)?)?,
        Argument::Out(size) | Argument::OutIfAny(size) | Argument::OutIfInterrupted(size) => {
            bounce.zeroed(size.of(given)?)?
        }
        Argument::Filled(size, capacity) => {
            bounce.allocate(Size::Elements(size, capacity).of(given)?)?
        }
        Argument::Sent => bounce.copy_in(pointer, sendable(given[0], next))?,
        Argument::Received => bounce.allocate(next.min(LARGEST_TRANSFER))?,
        Argument::Gathered => bounce.gather(given[0], pointer, next)?,
        Argument::Scattered => bounce.room_for_parts(pointer, next)?,
        Argument::Measured => {
            bounce.zeroed(u64::from(access::read::<u32>(next)?).min(LARGEST_TRANSFER))?
        }
        Argument::SignalSetPair => {
            let set: Buffer = access::read(pointer)?;
            let address = bounce.copy_in(set.address, 8)?.address;
            bounce.holding(Buffer { address, ..set }.as_bytes())?
        }
    };
    given[position] = buffer.address;
    match argument {
        Argument::Sent | Argument::Received => given[position + 1] = buffer.length,
        Argument::Gathered | Argument::Scattered => {
            given[position] = bounce.holding(buffer.as_bytes())?.address;
            given[position + 1] = 1;
        }
        _ => {}
    }
    Ok(buffer)
}

/// Copies back what the kernel wrote. The slices start at this argument.
fn finish(
    thread: &mut Thread,
    argument: Argument,
    buffer: Buffer,
    original: &[u64],
    given: &[u64],
    result: Result,
) -> Result<()> {
    let pointer = original[0];
    let mut written = match (argument, result) {
        (Argument::Sent | Argument::Gathered, _) => {
            buffer.wipe();
            return Ok(());
        }
        (Argument::Received, Ok(count)) => {
            return buffer.first(count).move_out_masked(thread, pointer);
        }
        (Argument::Scattered, Ok(count)) => {
            return buffer.first(count).scatter(thread, pointer, original[1]);
        }
        (Argument::Out(_), Ok(_)) | (Argument::OutIfAny(_), Ok(1..)) => buffer,
        (Argument::OutIfInterrupted(_), Err(Errno(EINTR))) => buffer,
        (Argument::InOut(_), _) if result != Err(RESTART) => {
            return access::write_changes(pointer, { buffer }.bytes());
        }
        (Argument::Filled(size, _), Ok(count)) => buffer.first(count.saturating_mul(size.into())),
        (Argument::Measured, Ok(_)) => {
            let mut length = 0_u32;
            length.as_bytes_mut().copy_from_slice(Buffer { address: given[1], length: 4 }.bytes());
            buffer.first(length.into())
        }
        _ => return Ok(()),
    };
    access::write_bytes(pointer, written.bytes())
}
