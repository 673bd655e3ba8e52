//! Lets the kernel read or fill a large public buffer in place.
//!
//! That takes a process with one thread and no shared masks, since nothing may mask the buffer meanwhile.

use cfx_abi::layout::ARENA;
use cfx_abi::tags::GRANULE;
use linux_raw_sys::general::{__NR_pread64, __NR_pwrite64, __NR_read, __NR_write};

use super::bounce::{Buffer, sendable};
use super::marshal::file_position;
use crate::linux::{Arguments, Result};
use crate::memory::access;
use crate::signals::interruptible_call;
use crate::sources::{self, Input};
use crate::thread::Thread;

/// A smaller one is copied in less time than its call takes.
const LEAST_LENGTH: u64 = 16 << 10;

/// `None` if the call has not been made.
pub fn transfer(thread: &Thread, number: u32, arguments: Arguments) -> Option<Result> {
    let [_, address, length, ..] = arguments;
    let is_in_arena = address.checked_add(length).is_some_and(|end| end <= ARENA.end);
    #[expect(non_upper_case_globals, reason = "the kernel's names")]
    match number {
        _ if length < LEAST_LENGTH || !is_in_arena || thread.pages.block.alone == 0 => None,
        __NR_read | __NR_pread64 => receive(number, arguments),
        __NR_write | __NR_pwrite64 => send(number, arguments),
        _ => None,
    }
}

fn receive(number: u32, arguments: Arguments) -> Option<Result> {
    let [descriptor, address, ..] = arguments;
    let input = Input::from_descriptor(descriptor, file_position(number, &arguments));
    let adopt = |length| {
        access::adopt(address, length)?;
        // Another process may have written a secret to the file during the call.
        if input.settle(Buffer { address, length })? {
            let _ = access::make_secret(&(address..address + length));
        }
        Ok(length)
    };
    // SAFETY: the buffer is in the arena, where the runtime keeps nothing.
    input
        .lane()
        .is_none()
        .then(|| unsafe { interruptible_call(number, &arguments) }.and_then(adopt))
}

fn send(number: u32, mut arguments: Arguments) -> Option<Result> {
    let [descriptor, address, length, ..] = arguments;
    arguments[2] = sendable(descriptor, length);
    // Public bytes beside secret ones have masks.
    let start = address / GRANULE as u64 * GRANULE as u64;
    let end = (address + arguments[2]).next_multiple_of(GRANULE as u64);
    (!access::has_secret(start, end - start)).then(|| {
        sources::before_writing(
            descriptor,
            file_position(number, &arguments),
            arguments[2],
            false,
        )?;
        // SAFETY: the kernel only reads the buffer.
        unsafe { interruptible_call(number, &arguments) }
    })
}
