//! Calls that a hardened program finds missing, as on a kernel without them.

#![expect(non_upper_case_globals, reason = "the numbers of system calls keep the kernel's names")]

use linux_raw_sys::general::*;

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
