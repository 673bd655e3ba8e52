//! Notices secrets on their way into a descriptor that another analysed process may read.

use linux_raw_sys::general::*;
use linux_raw_sys::net;

use super::outputs::items;
use super::{SystemCall, sources};
use crate::memory::shadow;
use crate::platform::{read_u32, read_u64};
use crate::process::process;

pub fn prepare(call: &SystemCall) {
    let [first, second, third, ..] = call.arguments;
    let from = |descriptor: u64| sources::yields_secrets(descriptor as u32, 0);
    let (to, is_secret) = match call.number {
        __NR_write | __NR_pwrite64 | __NR_sendto => (first, shadow::has_secret(second, third)),
        __NR_writev | __NR_pwritev | __NR_pwritev2 | __NR_vmsplice => {
            (first, buffers_have_secret(second, third))
        }
        __NR_sendmsg => (first, message_has_secret(second)),
        __NR_sendmmsg => (
            first,
            items::<net::mmsghdr>(second, third.min(UIO_MAXIOV.into())).any(message_has_secret),
        ),
        __NR_sendfile => (first, from(second)),
        __NR_tee => (second, from(first)),
        __NR_splice | __NR_copy_file_range => (third, from(first)),
        _ => return,
    };
    if is_secret {
        process().commons.channels.send_secret(to as u32);
    }
}

/// For a call that succeeded.
pub fn account(call: &SystemCall, result: u64) {
    let [first, second, _, sockets, ..] = call.arguments;
    match call.number {
        __NR_socketpair => {
            if let [Some(one), Some(other)] = [sockets, sockets + 4].map(read_u32) {
                process().commons.channels.pair([one, other]);
            }
        }
        // A named source counts the bytes that it gave.
        __NR_sendfile => _ = sources::yields_secrets(second as u32, result),
        __NR_splice | __NR_copy_file_range => _ = sources::yields_secrets(first as u32, result),
        _ => {}
    }
}

fn buffers_have_secret(buffers: u64, count: u64) -> bool {
    items::<iovec>(buffers, count.min(UIO_MAXIOV.into())).any(|buffer| {
        let extent = read_u64(buffer).zip(read_u64(field!(buffer, iovec, iov_len)));
        extent.is_some_and(|(address, len)| shadow::has_secret(address, len))
    })
}

fn message_has_secret(message: u64) -> bool {
    let buffers = read_u64(field!(message, net::msghdr, msg_iov));
    let count = read_u64(field!(message, net::msghdr, msg_iovlen));
    buffers.zip(count).is_some_and(|(buffers, count)| buffers_have_secret(buffers, count))
}
