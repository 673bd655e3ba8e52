//! Makes a system call from a description of its arguments.

use cfx_abi::syscalls::{Argument, Signature, Size};
use linux_raw_sys::errno::EINTR;
use linux_raw_sys::general as numbers;

use super::Program;
use super::bounce::{Bounce, Buffer, Target};
use crate::gate;
use crate::linux::{Arguments, Errno, Plain, Result};
use crate::memory::access;
use crate::signals::{RESTART, interruptible_call};
use crate::sources::Input;
use crate::thread::{Register, Thread};

/// The size of `fd_set`.
const USUAL_BITS: u64 = 128;

/// What the kernel gets in place of one argument.
#[derive(Clone, Copy)]
struct Copies {
    own: Buffer,
    /// Of what the argument points to in turn, which the program has at `inner_address`.
    inner: Buffer,
    inner_address: u64,
    input: Input,
}

impl Copies {
    const NONE: Self =
        Self { own: Buffer::NULL, inner: Buffer::NULL, inner_address: 0, input: Input::Public };
}

pub fn call(thread: &mut Thread, number: u32, original: Arguments, signature: Signature) -> Result {
    // A bit for each argument that is a pointer, and not null.
    let pointers = signature.iter().zip(original).rev().fold(0_u32, |later, (argument, word)| {
        later << 1 | u32::from(word != 0 && !matches!(argument, Argument::Value))
    });
    if pointers == 0 {
        // SAFETY: the call follows no pointer.
        return unsafe { interruptible_call(number, &original) };
    }
    let mut bounce = Bounce::of(thread);
    let mut given = original;
    let mut copies = [Copies::NONE; 6];
    let present =
        || signature.iter().enumerate().filter(|(position, _)| pointers >> position & 1 != 0);
    for (position, argument) in present() {
        copies[position] = prepare(thread, &mut bounce, number, *argument, position, &mut given)?;
    }
    // SAFETY: every pointer is null, to a copy of the size that the kernel expects, or into the arena.
    let mut result = unsafe { interruptible_call(number, &given) };
    for (position, argument) in present() {
        let (original, given) = (&original[position..], &given[position..]);
        let finished = finish(*argument, copies[position], original, given, result);
        result = result.and_then(|answer| finished.map(|()| answer));
    }
    result
}

/// Where in its file a call reads or writes, unless that is the descriptor's own position.
pub fn file_position(number: u32, arguments: &Arguments) -> Option<u64> {
    use numbers::{
        __NR_pread64, __NR_preadv, __NR_preadv2, __NR_pwrite64, __NR_pwritev, __NR_pwritev2,
    };
    let calls =
        [__NR_pread64, __NR_preadv, __NR_preadv2, __NR_pwrite64, __NR_pwritev, __NR_pwritev2];
    Some(arguments[3]).filter(|position| calls.contains(&number) && *position != u64::MAX)
}

fn input_of(thread: &Thread, number: u32, arguments: &Arguments) -> Input {
    let [a, b, c, ..] = *arguments;
    match number {
        numbers::__NR_getrandom => {
            Input::from_randomness(a, b, c, gate::arguments(thread, [Register::Rsp])[0])
        }
        // Nothing is known of who wrote these.
        numbers::__NR_msgrcv | numbers::__NR_mq_timedreceive | numbers::__NR_keyctl => {
            Input::Secret
        }
        _ => Input::from_descriptor(a, file_position(number, arguments)),
    }
}

/// Points the argument at a copy.
fn prepare(
    thread: &mut Thread,
    bounce: &mut Bounce,
    number: u32,
    argument: Argument,
    position: usize,
    given: &mut Arguments,
) -> Result<Copies> {
    let (pointer, next) = (given[position], given.get(position + 1).copied().unwrap_or(0));
    let mut copies = Copies::NONE;
    if matches!(argument, Argument::Received | Argument::ReceivedAfter(_) | Argument::Scattered) {
        copies.input = input_of(thread, number, given);
    }
    let target = Target { descriptor: given[0], position: file_position(number, given) };
    let measure =
        |size: Size, given: &Arguments| size.of(pointer, given, &Program(thread)).map_err(Errno);
    copies.own = match argument {
        Argument::Value | Argument::Shared => return Ok(copies),
        Argument::Text => bounce.copy_in_string(pointer)?,
        Argument::InOut(size @ Size::Bits(count)) => {
            // `select` may be given any count, since the kernel stops after the last open descriptor.
            let mut length = measure(size, given)?;
            if length > USUAL_BITS {
                length = (access::readable_length(pointer, length) / 8 * 8).max(USUAL_BITS);
                given[usize::from(count)] = given[usize::from(count)].min(8 * length);
            }
            bounce.copy_in(pointer, length)?
        }
        Argument::In(size) | Argument::InOut(size) => {
            bounce.copy_in(pointer, measure(size, given)?)?
        }
        Argument::Out(size) | Argument::OutIfAny(size) | Argument::OutIfInterrupted(size) => {
            bounce.zeroed(measure(size, given)?)?
        }
        Argument::Filled(size, capacity) => {
            bounce.room(measure(Size::Elements(size, capacity), given)?, Input::Public)?
        }
        Argument::Sent => bounce.outgoing(
            target,
            next,
            core::iter::once(Ok(Buffer { address: pointer, length: next })),
        )?,
        Argument::Received => bounce.room_for_transfer(next, copies.input)?,
        Argument::ReceivedAfter(header) => {
            bounce.room(measure(Size::Headed(header, position as u8 + 1), given)?, copies.input)?
        }
        Argument::Gathered => bounce.gather(target, pointer, next)?,
        Argument::Scattered => bounce.room_for_parts(pointer, next, copies.input)?,
        Argument::Measured(element) => {
            let capacity = u64::try_from(access::read::<u32>(next)?.cast_signed()).unwrap_or(0);
            let length = capacity * u64::from(element);
            let is_secret = access::has_secret(pointer, length);
            let mut buffer =
                if is_secret { bounce.for_secrets(length) } else { bounce.allocate(length) }?;
            buffer.wipe();
            // Some socket options read the buffer first. The capacity may overstate it.
            let _ = access::read_bytes(pointer, buffer.bytes());
            buffer
        }
        Argument::WaitMask => wait_mask(thread, bounce, pointer)?,
        Argument::WaitMaskPair => {
            let set: Buffer = access::read(pointer)?;
            let address = wait_mask(thread, bounce, set.address)?.address;
            bounce.holding(Buffer { address, ..set }.as_bytes())?
        }
        Argument::Pointing(inner) => {
            let mut holder = bounce.copy_in(pointer, inner.holder_size.into())?;
            copies.inner_address = access::read(pointer + u64::from(inner.offset))?;
            copies.inner = bounce.copy_in(copies.inner_address, measure(inner.size, given)?)?;
            holder.put(inner.offset.into(), copies.inner.address);
            holder
        }
    };
    given[position] = copies.own.address;
    match argument {
        Argument::Sent | Argument::Received => given[position + 1] = copies.own.length,
        Argument::Gathered | Argument::Scattered => {
            given[position] = bounce.holding(copies.own.as_bytes())?.address;
            given[position + 1] = 1;
        }
        _ => {}
    }
    Ok(copies)
}

fn wait_mask(thread: &mut Thread, bounce: &mut Bounce, pointer: u64) -> Result<Buffer> {
    if pointer != 0 {
        thread.signals.wait_mask = Some(access::read(pointer)?);
    }
    bounce.copy_in(pointer, 8)
}

/// Copies back what the kernel wrote. The slices start at this argument.
fn finish(
    argument: Argument,
    Copies { own: mut buffer, mut inner, inner_address, input }: Copies,
    original: &[u64],
    given: &[u64],
    result: Result,
) -> Result<()> {
    let pointer = original[0];
    let mut written = match (argument, result) {
        (Argument::Received, Ok(count)) => {
            return buffer.first(count).move_out(pointer, input);
        }
        (Argument::ReceivedAfter(header), Ok(count)) => {
            return buffer.first(count + u64::from(header)).move_out(pointer, input);
        }
        (Argument::Scattered, Ok(count)) => {
            return buffer.first(count).scatter(pointer, original[1], input);
        }
        (Argument::Filled(size, _), Ok(count)) => {
            return buffer.first(count.saturating_mul(size.into())).move_out(pointer, input);
        }
        (Argument::Out(_), Ok(_)) | (Argument::OutIfAny(_), Ok(1..)) => buffer,
        (Argument::OutIfInterrupted(_), Err(Errno(EINTR))) => buffer,
        (Argument::InOut(_), _) if result != Err(RESTART) => {
            return access::write_changes(pointer, buffer.bytes());
        }
        (Argument::Pointing(description), Ok(_)) => {
            buffer.put(description.offset.into(), inner_address);
            access::write_changes(inner_address, inner.bytes())?;
            return access::write_changes(pointer, buffer.bytes());
        }
        (Argument::Measured(element), Ok(_)) => {
            let mut length = 0_u32;
            length.as_bytes_mut().copy_from_slice(Buffer { address: given[1], length: 4 }.bytes());
            buffer.first(u64::from(length) * u64::from(element))
        }
        _ => return Ok(()),
    };
    access::write_bytes(pointer, written.bytes())
}
