//! Requests that get the answer of a kernel without the feature, from which callers fall back.

#![expect(non_upper_case_globals, reason = "the numbers of system calls keep the kernel's names")]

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

const LAST_UNASSIGNED: u32 = __NR_pidfd_send_signal - 1;

pub const fn is_absent(number: u32) -> bool {
    matches!(
        number,
        // The kernel would use the program's memory behind the runtime's back.
        __NR_rseq | __NR_clone3 | __NR_userfaultfd | __NR_vmsplice | __NR_map_shadow_stack
        | __NR_io_setup | __NR_io_destroy | __NR_io_submit | __NR_io_cancel | __NR_io_getevents
        | __NR_io_pgetevents | __NR_io_uring_setup | __NR_io_uring_enter | __NR_io_uring_register
        | __NR_futex_waitv | __NR_futex_wake | __NR_futex_wait | __NR_futex_requeue
        // It would reach data without its masks.
        | __NR_process_vm_readv | __NR_process_vm_writev | __NR_process_madvise
        | __NR_pkey_alloc | __NR_pkey_free | __NR_pkey_mprotect
        // The segment registers are the runtime's.
        | __NR_modify_ldt | __NR_set_thread_area | __NR_get_thread_area
        // Linux 6.12 has none of these for a 64-bit program.
        | __NR_uselib | __NR__sysctl | __NR_create_module | __NR_get_kernel_syms | __NR_query_module
        | __NR_nfsservctl | __NR_getpmsg | __NR_putpmsg | __NR_afs_syscall | __NR_tuxcall
        | __NR_security | __NR_lookup_dcookie | __NR_epoll_ctl_old | __NR_epoll_wait_old
        | __NR_vserver | __NR_uretprobe..=LAST_UNASSIGNED | __NR_setxattrat..
    )
}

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
