//! Requests that get the answer of a kernel without the feature, from which callers fall back.

#![expect(non_upper_case_globals, reason = "the numbers of system calls keep the kernel's names")]

use cfx_abi::syscalls::is_absent;
use linux_raw_sys::errno::{EINVAL, ENOPROTOOPT, ENOSYS, EPERM};
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_SET_MM, PR_SET_SHADOW_STACK_STATUS, PR_SET_SYSCALL_USER_DISPATCH};

use crate::gate;
use crate::linux::Errno;
use crate::thread::Register::{Rdi, Rdx, Rsi};
use crate::thread::Thread;

// Levels and options of sockets.
const SO_ZEROCOPY: (u32, u32) = (1, 60);
const TCP_ZEROCOPY_RECEIVE: (u32, u32) = (6, 35);
const XDP_UMEM_REG: (u32, u32) = (283, 4);

pub fn answer(thread: &Thread, number: u32) -> Option<Errno> {
    let argument = |register| gate::arguments(thread, [register])[0] as u32;
    let option = || (argument(Rsi), argument(Rdx));
    Some(Errno(match number {
        _ if is_absent(number) => ENOSYS,
        __NR_setsockopt if matches!(option(), SO_ZEROCOPY | XDP_UMEM_REG) => ENOPROTOOPT,
        __NR_getsockopt if option() == TCP_ZEROCOPY_RECEIVE => ENOPROTOOPT,
        __NR_prctl => match argument(Rdi) {
            PR_SET_MM => EPERM,
            PR_SET_SYSCALL_USER_DISPATCH | PR_SET_SHADOW_STACK_STATUS => EINVAL,
            _ => return None,
        },
        _ => return None,
    }))
}
