//! The memory that system calls fill. It is public unless it came from a source of secrets.

use linux_raw_sys::errno::EINTR;
use linux_raw_sys::general::*;
use linux_raw_sys::{ioctl, net, prctl};

use self::Output::*;
use super::{SystemCall, sources};
use crate::memory::shadow;
use crate::platform::{read_u32, read_u64};

/// The first number of each is the position of the argument that points at the output.
#[derive(Clone, Copy)]
enum Output {
    /// This many bytes.
    Fixed(usize, usize),
    /// As many items of this size as the call returns.
    Returned(usize, usize),
    /// As many bytes as the argument at this position says.
    Counted(usize, usize),
    /// As many bytes as the 32-bit number says that the next argument points at.
    Measured(usize),
}

const fn one<T>(position: usize) -> Output {
    Fixed(position, size_of::<T>())
}

/// The outputs that are never secret and need no code of their own.
fn table(call: &SystemCall) -> &'static [Output] {
    macro_rules! outputs {
        ($($($number:ident)|+ $(if $guard:expr)? => [$($output:expr),+],)*) => {
            match call.number {
                $($($number)|+ $(if $guard)? => const { &[$($output),+] },)*
                _ => &[],
            }
        };
    }
    let [first, second, ..] = call.arguments.map(|argument| argument as u32);
    outputs! {
        __NR_stat | __NR_fstat | __NR_lstat => [one::<stat>(1)],
        __NR_newfstatat => [one::<stat>(2)],
        __NR_statx => [one::<statx>(4)],
        __NR_statfs | __NR_fstatfs => [one::<statfs>(1)],
        __NR_getcwd => [Returned(0, 1)],
        __NR_getdents | __NR_getdents64 | __NR_readlink | __NR_listxattr | __NR_llistxattr
            | __NR_flistxattr | __NR_mq_timedreceive => [Returned(1, 1)],
        __NR_readlinkat | __NR_getxattr | __NR_lgetxattr | __NR_fgetxattr
            | __NR_sched_getaffinity => [Returned(2, 1)],
        __NR_pipe | __NR_pipe2 | __NR_time => [Fixed(0, 8)],
        __NR_socketpair => [Fixed(3, 8)],
        __NR_sendfile => [Fixed(2, 8)],
        __NR_splice | __NR_copy_file_range => [Fixed(1, 8), Fixed(3, 8)],
        __NR_accept | __NR_accept4 | __NR_getsockname | __NR_getpeername => [Measured(1)],
        __NR_getsockopt => [Measured(3)],
        __NR_recvfrom => [Measured(4)],
        __NR_epoll_wait | __NR_epoll_pwait | __NR_epoll_pwait2
            => [Returned(1, size_of::<epoll_event>())],
        __NR_io_getevents => [Returned(3, 32)],
        __NR_select | __NR_pselect6 => [one::<timespec>(4)],
        __NR_ppoll => [one::<timespec>(2)],
        __NR_gettimeofday => [one::<timeval>(0), one::<timezone>(1)],
        __NR_clock_gettime | __NR_clock_getres | __NR_sched_rr_get_interval => [one::<timespec>(1)],
        __NR_nanosleep => [one::<timespec>(1)],
        __NR_clock_nanosleep => [one::<timespec>(3)],
        __NR_getitimer | __NR_timer_gettime | __NR_timerfd_gettime => [one::<itimerspec>(1)],
        __NR_setitimer => [one::<itimerval>(2)],
        __NR_timer_settime | __NR_timerfd_settime => [one::<itimerspec>(3)],
        __NR_timer_create => [Fixed(2, 4)],
        __NR_times => [Fixed(0, 32)],
        __NR_rt_sigaction => [one::<kernel_sigaction>(2)],
        __NR_rt_sigprocmask => [Counted(2, 3)],
        __NR_rt_sigpending => [Counted(0, 1)],
        __NR_rt_sigtimedwait => [one::<siginfo>(1)],
        __NR_sigaltstack => [one::<sigaltstack>(1)],
        __NR_wait4 => [Fixed(1, 4), one::<rusage>(3)],
        __NR_waitid => [one::<siginfo>(2), one::<rusage>(4)],
        __NR_getrusage => [one::<rusage>(1)],
        __NR_getrlimit => [one::<rlimit>(1)],
        __NR_prlimit64 => [one::<rlimit64>(3)],
        __NR_uname => [Fixed(0, 6 * 65)],
        __NR_sysinfo => [Fixed(0, 112)],
        __NR_getresuid | __NR_getresgid => [Fixed(0, 4), Fixed(1, 4), Fixed(2, 4)],
        __NR_getgroups if first != 0 => [Returned(1, 4)],
        __NR_capget => [Fixed(1, 24)],
        __NR_getcpu => [Fixed(0, 4), Fixed(1, 4)],
        __NR_sched_getparam => [Fixed(1, 4)],
        __NR_sched_getattr => [Counted(1, 2)],
        __NR_get_robust_list => [Fixed(1, 8), Fixed(2, 8)],
        __NR_clone if first & CLONE_PARENT_SETTID != 0 => [Fixed(2, 4)],
        __NR_arch_prctl if matches!(first, ARCH_GET_FS | ARCH_GET_GS) => [Fixed(1, 8)],
        __NR_prctl if first == prctl::PR_GET_NAME => [Fixed(1, 16)],
        __NR_prctl if first == prctl::PR_GET_PDEATHSIG => [Fixed(1, 4)],
        __NR_fcntl if matches!(second, F_GETLK | F_OFD_GETLK) => [one::<flock>(2)],
        __NR_fcntl if second == F_GETOWN_EX => [one::<f_owner_ex>(2)],
        __NR_ioctl if second == ioctl::TCGETS => [one::<termios>(2)],
        __NR_ioctl if second == ioctl::TIOCGWINSZ => [one::<winsize>(2)],
        __NR_ioctl if matches!(second, ioctl::FIONREAD | ioctl::TIOCOUTQ | ioctl::TIOCGPGRP)
            => [Fixed(2, 4)],
    }
}

const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;

/// Before the call: the room given for its [`Measured`] output, or for the sender of its message.
pub fn room(call: &SystemCall) -> u64 {
    let measure = table(call).iter().find_map(|output| match output {
        Measured(position) => Some(call.arguments[position + 1]),
        _ => None,
    });
    let name_len = matches!(call.number, __NR_recvmsg | __NR_recvmmsg)
        .then(|| field!(call.arguments[1], net::msghdr, msg_namelen));
    measure.or(name_len).filter(|&at| at != 0).and_then(read_u32).unwrap_or(0).into()
}

pub fn account(call: &SystemCall, result: i64) {
    // A sleep reports the time that is left when it is interrupted, and only then.
    let is_sleep = matches!(call.number, __NR_nanosleep | __NR_clock_nanosleep);
    let has_outputs = if is_sleep { result == -i64::from(EINTR) } else { result >= 0 };
    if !has_outputs {
        return;
    }
    let (arguments, result) = (call.arguments, result as u64);
    for &output in table(call) {
        match output {
            Fixed(at, len) => publish(arguments[at], len as u64),
            Returned(at, size) => publish(arguments[at], result.saturating_mul(size as u64)),
            Counted(at, count) => publish(arguments[at], arguments[count]),
            Measured(at) => publish_measured(arguments[at], arguments[at + 1], call.room),
        }
    }
    let [first, second, third, ..] = arguments;
    let is_secret = |len| len > 0 && sources::yields_secrets(first as u32, len);
    match call.number {
        __NR_read | __NR_pread64 | __NR_recvfrom => {
            shadow::fill(second, result.min(third), is_secret(result));
        }
        __NR_readv | __NR_preadv | __NR_preadv2 => {
            scatter(second, third, result, is_secret(result))
        }
        __NR_process_vm_readv => scatter(second, third, result, false),
        __NR_recvmsg => receive(second, result, call.room, is_secret(result)),
        __NR_recvmmsg | __NR_sendmmsg => {
            for message in items::<net::mmsghdr>(second, result) {
                let len_field = field!(message, net::mmsghdr, msg_len);
                publish(len_field, 4);
                if call.number == __NR_recvmmsg {
                    let len = read_u32(len_field).unwrap_or(0).into();
                    receive(message, len, call.room, is_secret(len));
                }
            }
        }
        __NR_getrandom => {
            shadow::fill(first, result, sources::is_secret_randomness(first, second, third));
        }
        __NR_poll | __NR_ppoll => items::<pollfd>(first, (second as u32).into())
            .for_each(|entry| publish(field!(entry, pollfd, revents), 2)),
        __NR_select | __NR_pselect6 => {
            let len = u64::from(first as u32).div_ceil(64) * 8;
            arguments[1..4].iter().for_each(|&set| publish(set, len));
        }
        __NR_msgrcv => publish(second, result + 8),
        __NR_mincore => publish(third, second.div_ceil(cfx_abi::layout::PAGE)),
        // A request may carry the direction and the size of its argument.
        __NR_ioctl if second as u32 >> _IOC_DIRSHIFT & _IOC_READ != 0 => {
            publish(third, (second as u32 >> _IOC_SIZESHIFT & _IOC_SIZEMASK).into());
        }
        _ => {}
    }
}

/// A null pointer asks for no output.
fn publish(address: u64, len: u64) {
    if address != 0 {
        shadow::fill(address, len, false);
    }
}

fn publish_measured(address: u64, len_field: u64, room: u64) {
    if address != 0 {
        publish(address, room.min(read_u32(len_field).unwrap_or(0).into()));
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
    publish_measured(value!(msg_name), field!(message, net::msghdr, msg_namelen), name_room);
    publish(value!(msg_control), value!(msg_controllen));
    publish(field!(message, net::msghdr, msg_controllen), 8);
    publish(field!(message, net::msghdr, msg_flags), 4);
}
