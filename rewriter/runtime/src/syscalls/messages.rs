//! `sendmsg` and `recvmsg`, whose argument holds pointers.

use core::mem::offset_of;

use linux_raw_sys::general::{__NR_recvmsg, __NR_sendmsg, UIO_MAXIOV};

use super::bounce::{Bounce, Buffer, Target};
use crate::linux::{Arguments, Plain, Result};
use crate::memory::access;
use crate::signals::interruptible_call;
use crate::sources::Input;
use crate::thread::Thread;

const MSG_DONTWAIT: u64 = 0x40;
const MSG_WAITFORONE: u64 = 0x10000;

/// The size of `sockaddr_storage`, beyond which the kernel reads and writes no name.
const LONGEST_NAME: u32 = 128;

/// `struct msghdr`
#[derive(Clone, Copy)]
#[repr(C)]
struct Message {
    name: u64,
    name_length: u32,
    name_padding: u32,
    vector: u64,
    count: u64,
    control: Buffer,
    flags: u32,
    flags_padding: u32,
}

plain!(Message);

/// `struct mmsghdr` is a message and then its length.
const ENTRY_SIZE: u64 = size_of::<Message>() as u64 + 8;

/// The program's message with its buffers replaced, as the kernel leaves it after the call.
fn exchange(
    number: u32,
    socket: u64,
    flags: u64,
    original: Message,
    [name, data, control]: [Buffer; 3],
) -> Result<(u64, Message)> {
    let mut message = Message {
        name: name.address,
        vector: &raw const data as u64,
        count: 1,
        control: Buffer { address: control.address, ..original.control },
        ..original
    };
    // SAFETY: the message points only to copies of the lengths that it states.
    let count =
        unsafe { interruptible_call(number, &[socket, &raw mut message as u64, flags, 0, 0, 0]) }?;
    Ok((count, message))
}

pub fn send(thread: &mut Thread, socket: u64, address: u64, flags: u64) -> Result {
    let message: Message = access::read(address)?;
    let mut bounce = Bounce::of(thread);
    let name = bounce.copy_in(message.name, message.name_length.min(LONGEST_NAME).into())?;
    let control = bounce.copy_in(message.control.address, message.control.length)?;
    let data = bounce.gather(
        Target { descriptor: socket, position: None },
        message.vector,
        message.count,
    )?;
    exchange(__NR_sendmsg, socket, flags, message, [name, data, control]).map(|(count, _)| count)
}

pub fn receive(thread: &mut Thread, socket: u64, address: u64, flags: u64) -> Result {
    let message: Message = access::read(address)?;
    let mut bounce = Bounce::of(thread);
    let mut room = |pointer: u64, length: u64| {
        if pointer == 0 { Ok(Buffer::NULL) } else { bounce.zeroed(length) }
    };
    let name = room(message.name, message.name_length.min(LONGEST_NAME).into())?;
    let control = room(message.control.address, message.control.length)?;
    let input = Input::from_descriptor(socket, None);
    let data = bounce.room_for_parts(message.vector, message.count, input)?;
    let (count, filled) = exchange(__NR_recvmsg, socket, flags, message, [name, data, control])?;

    data.first(count).scatter(message.vector, message.count, input)?;
    access::write_bytes(message.name, name.first(filled.name_length.into()).bytes())?;
    access::write_bytes(message.control.address, control.first(filled.control.length).bytes())?;
    let field = |offset: usize| address + offset as u64;
    access::write(field(offset_of!(Message, name_length)), &filled.name_length)?;
    access::write(field(offset_of!(Message, control.length)), &filled.control.length)?;
    access::write(field(offset_of!(Message, flags)), &filled.flags)?;
    Ok(count)
}

pub fn send_many(thread: &mut Thread, [socket, entries, count, flags, ..]: Arguments) -> Result {
    each_entry(entries, count, |entry, _| send(thread, socket, entry, flags))
}

/// With a timeout, which the kernel too checks only between messages, this waits for one message alone.
pub fn receive_many(
    thread: &mut Thread,
    [socket, entries, count, flags, timeout, _]: Arguments,
) -> Result {
    let waits_once = flags & MSG_WAITFORONE != 0 || timeout != 0;
    each_entry(entries, count, |entry, is_first| {
        let hurry = if waits_once && !is_first { MSG_DONTWAIT } else { 0 };
        receive(thread, socket, entry, flags & !MSG_WAITFORONE | hurry)
    })
}

/// Returns how many entries were transferred. An error counts only if it is the first entry's.
fn each_entry(entries: u64, count: u64, mut transfer: impl FnMut(u64, bool) -> Result) -> Result {
    let count = u64::from((count as u32).min(UIO_MAXIOV));
    for index in 0..count {
        let entry = entries.wrapping_add(index * ENTRY_SIZE);
        let length = transfer(entry, index == 0);
        match length.and_then(|length| {
            access::write_bytes(entry + size_of::<Message>() as u64, (length as u32).as_bytes())
        }) {
            Ok(()) => {}
            Err(error) if index == 0 => return Err(error),
            Err(_) => return Ok(index),
        }
    }
    Ok(count)
}
