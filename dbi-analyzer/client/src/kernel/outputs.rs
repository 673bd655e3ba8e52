//! The memory that system calls fill. It is public unless it came from a source of secrets.

use cfx_abi::syscalls::Argument::{self, *};
use cfx_abi::syscalls::{self, Caller, Signature, Size};
use linux_raw_sys::errno::{EFAULT, EINTR, EINVAL};
use linux_raw_sys::general::*;
use linux_raw_sys::net;

use super::{SystemCall, sources};
use crate::memory::shadow;
use crate::platform::{linux, read_bytes, read_u32, read_u64};
use crate::process::process;

const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;

impl Caller for SystemCall {
    fn argument(&self, position: usize) -> u64 {
        self.arguments[position]
    }

    fn read(&self, address: u64, width: u8) -> Result<u32, u32> {
        let mut bytes = [0; 4];
        let is_read = read_bytes(address, &mut bytes[..width.into()]);
        if is_read { Ok(u32::from_le_bytes(bytes)) } else { Err(EFAULT) }
    }

    fn semaphore_count(&self, set: u64) -> Result<u64, u32> {
        linux::semaphore_count(set).ok_or(EINVAL)
    }
}

const fn out<T>() -> Argument {
    Out(Size::Bytes(size_of::<T>() as u16))
}

/// The table leaves out the pointers of calls that the runtime carries out itself, or refuses.
fn signature(call: &SystemCall) -> Signature {
    let first = call.arguments[0] as u32;
    match call.number {
        __NR_rt_sigaction => const { &[Value, Value, out::<kernel_sigaction>()] },
        __NR_rt_sigprocmask => &[Value, Value, Out(Size::Elements(1, 3))],
        __NR_sigaltstack => const { &[Value, out::<sigaltstack>()] },
        __NR_getrlimit => const { &[Value, out::<rlimit>()] },
        __NR_prlimit64 => const { &[Value, Value, Value, out::<rlimit64>()] },
        __NR_clone if first & CLONE_PARENT_SETTID != 0 => const { &[Value, Value, out::<u32>()] },
        __NR_arch_prctl if matches!(first, ARCH_GET_FS | ARCH_GET_GS) => {
            const { &[Value, out::<u64>()] }
        }
        __NR_io_getevents => &[Value, Value, Value, Filled(32, 2)],
        __NR_process_vm_readv => &[Value, Scattered],
        number => syscalls::signature(number, call).unwrap_or_default(),
    }
}

/// Before the call: the room given for its [`Measured`] output, or for the sender of its message.
pub fn room(call: &SystemCall) -> u64 {
    let measured = signature(call).iter().position(|argument| matches!(argument, Measured(_)));
    let measure = measured.map(|position| call.arguments[position + 1]);
    let name_len = matches!(call.number, __NR_recvmsg | __NR_recvmmsg)
        .then(|| field!(call.arguments[1], net::msghdr, msg_namelen));
    measure.or(name_len).filter(|&at| at != 0).and_then(read_u32).unwrap_or(0).into()
}

pub fn account(call: &SystemCall, result: i64) {
    let (arguments, count) = (call.arguments, result.max(0) as u64);
    for (position, &argument) in signature(call).iter().enumerate() {
        let (address, next) = (arguments[position], *arguments.get(position + 1).unwrap_or(&0));
        let whole = |size: Size| publish(address, size.of(address, &arguments, call).unwrap_or(0));
        match argument {
            OutIfInterrupted(size) if result == -i64::from(EINTR) => whole(size),
            _ if result < 0 => {}
            Out(size) | InOut(size) => whole(size),
            OutIfAny(size) if count > 0 => whole(size),
            Filled(size, capacity) => {
                let filled = count.min(arguments[usize::from(capacity)]);
                publish(address, filled.saturating_mul(size.into()));
            }
            Measured(size) => publish_measured(address, next, call.room, size),
            Received => shadow::fill(address, count.min(next), is_secret(call, count)),
            ReceivedAfter(header) => publish(address, count + u64::from(header)),
            Scattered => scatter(address, next, count, is_secret(call, count)),
            _ => {}
        }
    }
    let [_, second, third, ..] = arguments;
    match call.number {
        _ if result < 0 => {}
        __NR_recvmsg => receive(second, count, call.room, is_secret(call, count)),
        __NR_recvmmsg | __NR_sendmmsg => {
            for message in items::<net::mmsghdr>(second, count) {
                let len_field = field!(message, net::mmsghdr, msg_len);
                publish(len_field, 4);
                if call.number == __NR_recvmmsg {
                    let len = read_u32(len_field).unwrap_or(0).into();
                    receive(message, len, call.room, is_secret(call, len));
                }
            }
        }
        // A request may carry the direction and the size of its argument.
        __NR_ioctl if second as u32 >> _IOC_DIRSHIFT & _IOC_READ != 0 => {
            publish(third, (second as u32 >> _IOC_SIZESHIFT & _IOC_SIZEMASK).into());
        }
        _ => {}
    }
}

/// Whether the `len` bytes that the call received are secret.
fn is_secret(call: &SystemCall, len: u64) -> bool {
    let [first, second, third, ..] = call.arguments;
    let is_secret = match call.number {
        __NR_getrandom => sources::is_secret_randomness(first, second, third),
        __NR_keyctl | __NR_process_vm_readv => false,
        _ => len > 0 && sources::yields_secrets(first as u32, len),
    };
    // The kernel knows no masks, so a hardened program gets them plain.
    if is_secret && process().is_hardened {
        process().journal.header.secret_buffers.add(1);
    }
    is_secret
}

/// A null pointer asks for no output.
fn publish(address: u64, len: u64) {
    if address != 0 {
        shadow::fill(address, len, false);
    }
}

fn publish_measured(address: u64, len_field: u64, room: u64, size: u8) {
    if address != 0 {
        publish(address, room.min(read_u32(len_field).unwrap_or(0).into()) * u64::from(size));
        publish(len_field, 4);
    }
}

pub fn items<T>(array: u64, count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |position| array.wrapping_add(position * size_of::<T>() as u64))
}

/// Marks the first `len` bytes of a list of buffers.
fn scatter(buffers: u64, count: u64, mut len: u64, secret: bool) {
    for buffer in items::<iovec>(buffers, count.min(UIO_MAXIOV.into())) {
        let room = read_u64(field!(buffer, iovec, iov_len));
        let (Some(address), Some(room)) = (read_u64(buffer), room) else { return };
        shadow::fill(address, room.min(len), secret);
        len -= room.min(len);
    }
}

fn receive(message: u64, len: u64, name_room: u64, secret: bool) {
    macro_rules! value {
        ($name:ident) => {
            read_u64(field!(message, net::msghdr, $name)).unwrap_or(0)
        };
    }
    scatter(value!(msg_iov), value!(msg_iovlen), len, secret);
    publish_measured(value!(msg_name), field!(message, net::msghdr, msg_namelen), name_room, 1);
    publish(value!(msg_control), value!(msg_controllen));
    publish(field!(message, net::msghdr, msg_controllen), 8);
    publish(field!(message, net::msghdr, msg_flags), 4);
}
