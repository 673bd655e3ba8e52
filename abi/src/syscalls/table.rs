//! What each system call of Linux 6.12 does with its arguments.
//!
//! Where that depends on an operation, [`super::multiplexed`] says. [`super::absent`] has the calls
//! that are answered as if the kernel lacked them.

use linux_raw_sys::general as numbers;

use super::absent::is_absent;
use super::signature::Argument::{self, *};
use super::signature::Size::{self, *};
use super::signature::{Pointer, Signature};

pub const INT: Size = Bytes(4);
pub const LONG: Size = Bytes(8);
pub const TIME: Size = Bytes(16);
const TWO_TIMES: Size = Bytes(32);
const STAT: Size = Bytes(144);
const STATFS: Size = Bytes(120);
const USAGE: Size = Bytes(144);
const CAPABILITIES: Size = Bytes(24);
const SIGNAL_SET: Size = Bytes(8);
const CLOCK_STATE: Size = Bytes(208);
const QUEUE_ATTRIBUTES: Size = Bytes(64);
const FILE_HANDLE: Size = Counted { header: 8, at: 0, width: 4, element: 1 };
/// A structure that starts with its own size.
const SELF_SIZED: Size = Counted { header: 0, at: 0, width: 4, element: 1 };
const SIGNAL_INFO: Size = Bytes(128);
const EPOLL_EVENT: u16 = 12;
const DESCRIPTORS: Argument = InOut(Bits(0));
/// `sock_fprog`
pub const FILTER: Argument = Pointing(&Pointer {
    holder_size: 16,
    offset: 8,
    size: Counted { header: 0, at: 0, width: 2, element: 8 },
});

/// Their arguments hold pointers of many kinds, or reach into another process's masked memory. They stop
/// the program.
const fn is_unsupported(number: u32) -> bool {
    matches!(number, numbers::__NR_ptrace | numbers::__NR_bpf | numbers::__NR_kexec_load)
}

// Every call is accounted for, once.
const _: () = {
    let mut number = 0;
    while number <= numbers::__NR_mseal {
        let ways = signature(number).is_some() as u8
            + super::multiplexed::has_operations(number) as u8
            + is_absent(number) as u8
            + is_unsupported(number) as u8;
        assert!(ways == 1);
        number += 1;
    }
};

macro_rules! signatures {
    ($($($number:ident)+ => $arguments:expr;)*) => {
        pub const fn signature(number: u32) -> Option<Signature> {
            match number {
                $($(numbers::$number)|+ => Some(&$arguments),)*
                _ => None,
            }
        }
    };
}

signatures! {
    // Calls that the runtime carries out itself, and whose pointers it follows itself.
    __NR_fork __NR_vfork __NR_rt_sigreturn => [];
    __NR_brk __NR_exit __NR_shmdt => [Value];
    __NR_munmap __NR_sigaltstack __NR_arch_prctl __NR_getrlimit __NR_setrlimit => [Value, Value];
    __NR_mprotect __NR_madvise __NR_execve __NR_sendmsg __NR_recvmsg __NR_shmat => [Value; 3];
    __NR_rt_sigaction __NR_rt_sigprocmask __NR_sendmmsg __NR_prlimit64 => [Value; 4];
    __NR_mremap __NR_clone __NR_execveat __NR_recvmmsg => [Value; 5];
    __NR_mmap => [Value; 6];

    // Calls that take no pointer, or whose pointers the kernel only compares or remembers.
    __NR_pause __NR_sched_yield __NR_getpid __NR_getppid __NR_gettid __NR_getuid __NR_geteuid
    __NR_getgid __NR_getegid __NR_getpgrp __NR_setsid __NR_sync __NR_munlockall
    __NR_inotify_init __NR_vhangup __NR_restart_syscall => [];
    __NR_close __NR_dup __NR_getpgid __NR_getsid __NR_setuid __NR_setgid __NR_setfsuid
    __NR_setfsgid __NR_alarm __NR_exit_group __NR_fsync __NR_fdatasync __NR_syncfs __NR_fchdir
    __NR_umask __NR_sched_getscheduler __NR_sched_get_priority_max __NR_sched_get_priority_min
    __NR_personality __NR_mlockall __NR_epoll_create __NR_epoll_create1 __NR_eventfd
    __NR_timer_getoverrun __NR_timer_delete __NR_inotify_init1 __NR_unshare __NR_iopl
    __NR_memfd_secret => [Value];
    __NR_dup2 __NR_setpgid __NR_setreuid __NR_setregid __NR_shutdown __NR_listen __NR_kill
    __NR_tkill __NR_flock __NR_ftruncate __NR_fchmod __NR_getpriority __NR_ioprio_get __NR_mlock
    __NR_munlock __NR_eventfd2 __NR_timerfd_create __NR_inotify_rm_watch __NR_setns
    __NR_pidfd_open __NR_set_robust_list __NR_msgget __NR_landlock_restrict_self => [Value, Value];
    __NR_lseek __NR_dup3 __NR_setresuid __NR_setresgid __NR_socket __NR_tgkill __NR_readahead
    __NR_fchown __NR_setpriority __NR_ioprio_set __NR_mlock2 __NR_msync __NR_membarrier
    __NR_close_range __NR_pidfd_getfd __NR_semget => [Value; 3];
    __NR_fanotify_init __NR_process_mrelease => [Value, Value];
    __NR_shmget __NR_ioperm __NR_fsmount __NR_mseal => [Value; 3];
    __NR_sync_file_range __NR_fallocate __NR_fadvise64 __NR_tee __NR_set_mempolicy_home_node
        => [Value; 4];
    __NR_kcmp __NR_remap_file_pages => [Value; 5];

    // Data.
    __NR_read => [Value, Received, Value];
    __NR_pread64 => [Value, Received, Value, Value];
    __NR_getrandom => [Received, Value, Value];
    __NR_write => [Value, Sent, Value];
    __NR_pwrite64 => [Value, Sent, Value, Value];
    __NR_readv => [Value, Scattered, Value];
    __NR_preadv => [Value, Scattered, Value, Value, Value];
    __NR_preadv2 => [Value, Scattered, Value, Value, Value, Value];
    __NR_writev => [Value, Gathered, Value];
    __NR_pwritev => [Value, Gathered, Value, Value, Value];
    __NR_pwritev2 => [Value, Gathered, Value, Value, Value, Value];
    __NR_recvfrom => [Value, Received, Value, Value, Measured(1), InOut(INT)];
    __NR_sendto => [Value, Sent, Value, Value, In(Elements(1, 5)), Value];
    __NR_sendfile => [Value, Value, InOut(LONG), Value];
    __NR_splice __NR_copy_file_range => [Value, InOut(LONG), Value, InOut(LONG), Value, Value];

    // Files.
    __NR_open __NR_chown __NR_lchown __NR_mknod => [Text, Value, Value];
    __NR_creat __NR_access __NR_mkdir __NR_chmod __NR_truncate __NR_memfd_create __NR_umount2
        => [Text, Value];
    __NR_chdir __NR_chroot __NR_rmdir __NR_unlink => [Text];
    __NR_openat __NR_faccessat2 __NR_fchmodat2 __NR_mknodat => [Value, Text, Value, Value];
    __NR_faccessat __NR_mkdirat __NR_unlinkat __NR_fchmodat __NR_inotify_add_watch
        => [Value, Text, Value];
    __NR_fchownat => [Value, Text, Value, Value, Value];
    __NR_fremovexattr => [Value, Text];
    __NR_rename __NR_link __NR_symlink __NR_removexattr __NR_lremovexattr __NR_pivot_root
        => [Text, Text];
    __NR_renameat => [Value, Text, Value, Text];
    __NR_renameat2 __NR_linkat => [Value, Text, Value, Text, Value];
    __NR_symlinkat => [Text, Value, Text];
    __NR_openat2 => [Value, Text, In(Elements(1, 3)), Value];
    __NR_stat __NR_lstat => [Text, Out(STAT)];
    __NR_fstat => [Value, Out(STAT)];
    __NR_newfstatat => [Value, Text, Out(STAT), Value];
    __NR_statx => [Value, Text, Value, Value, Out(Bytes(256))];
    __NR_statfs => [Text, Out(STATFS)];
    __NR_fstatfs => [Value, Out(STATFS)];
    __NR_getdents __NR_getdents64 __NR_flistxattr => [Value, Filled(1, 2), Value];
    __NR_getcwd => [Filled(1, 1), Value];
    __NR_readlink __NR_listxattr __NR_llistxattr => [Text, Filled(1, 2), Value];
    __NR_readlinkat __NR_fgetxattr => [Value, Text, Filled(1, 3), Value];
    __NR_getxattr __NR_lgetxattr => [Text, Text, Filled(1, 3), Value];
    __NR_setxattr __NR_lsetxattr => [Text, Text, In(Elements(1, 3)), Value, Value];
    __NR_fsetxattr => [Value, Text, In(Elements(1, 3)), Value, Value];
    __NR_utime => [Text, In(TIME)];
    __NR_utimes => [Text, In(TWO_TIMES)];
    __NR_utimensat => [Value, Text, In(TWO_TIMES), Value];
    __NR_futimesat => [Value, Text, In(TWO_TIMES)];
    __NR_pipe => [Out(LONG)];
    __NR_pipe2 => [Out(LONG), Value];
    __NR_name_to_handle_at => [Value, Text, InOut(FILE_HANDLE), InOut(LONG), Value];
    __NR_open_by_handle_at => [Value, In(FILE_HANDLE), Value];
    __NR_fanotify_mark => [Value, Value, Value, Value, Text];
    __NR_cachestat => [Value, In(Bytes(16)), Out(Bytes(40)), Value];

    // File systems.
    __NR_mount => [Text, Text, Text, Value, Text];
    __NR_fsopen __NR_swapon => [Text, Value];
    __NR_swapoff __NR_acct => [Text];
    __NR_open_tree __NR_fspick => [Value, Text, Value];
    __NR_move_mount => [Value, Text, Value, Text, Value];
    __NR_mount_setattr => [Value, Text, Value, In(Elements(1, 4)), Value];
    __NR_statmount => [In(SELF_SIZED), InOut(Elements(1, 2)), Value, Value];
    __NR_listmount => [In(SELF_SIZED), Filled(8, 2), Value, Value];
    __NR_ustat => [Value, Out(Bytes(32))];

    // Placing memory. The masks stay where the kernel puts them.
    __NR_mincore => [Value, Value, Out(Pages)];
    __NR_mbind => [Value, Value, Value, In(Nodes(4)), Value, Value];
    __NR_set_mempolicy => [Value, In(Nodes(2)), Value];
    __NR_get_mempolicy => [Out(INT), Out(Nodes(2)), Value, Value, Value];
    __NR_migrate_pages => [Value, Value, In(Nodes(1)), In(Nodes(1))];
    __NR_move_pages
        => [Value, Value, In(Elements(8, 1)), In(Elements(4, 1)), InOut(Elements(4, 1)), Value];

    // Messages.
    __NR_msgsnd => [Value, In(Headed(8, 2)), Value, Value];
    __NR_msgrcv => [Value, ReceivedAfter(8), Value, Value, Value];
    __NR_mq_open => [Text, Value, Value, In(QUEUE_ATTRIBUTES)];
    __NR_mq_unlink => [Text];
    __NR_mq_timedsend => [Value, In(Elements(1, 2)), Value, Value, In(TIME)];
    __NR_mq_timedreceive => [Value, Received, Value, Out(INT), In(TIME)];
    __NR_mq_getsetattr => [Value, In(QUEUE_ATTRIBUTES), Out(QUEUE_ATTRIBUTES)];

    // Keys and sandboxes.
    __NR_add_key => [Text, Text, In(Elements(1, 3)), Value, Value];
    __NR_request_key => [Text, Text, Text, Value];
    __NR_landlock_create_ruleset => [In(Elements(1, 1)), Value, Value];
    __NR_lsm_get_self_attr => [Value, Measured(1), InOut(INT), Value];
    __NR_lsm_set_self_attr => [Value, In(Elements(1, 2)), Value, Value];
    __NR_lsm_list_modules => [Measured(1), InOut(INT), Value];

    // Sockets.
    __NR_bind __NR_connect => [Value, In(Elements(1, 2)), Value];
    __NR_accept __NR_getsockname __NR_getpeername => [Value, Measured(1), InOut(INT)];
    __NR_accept4 => [Value, Measured(1), InOut(INT), Value];
    __NR_socketpair => [Value, Value, Value, Out(LONG)];

    // Waiting.
    __NR_poll => [InOut(Elements(8, 1)), Value, Value];
    __NR_ppoll => [InOut(Elements(8, 1)), Value, InOut(TIME), WaitMask, Value];
    __NR_select => [Value, DESCRIPTORS, DESCRIPTORS, DESCRIPTORS, InOut(TIME)];
    __NR_pselect6 => [Value, DESCRIPTORS, DESCRIPTORS, DESCRIPTORS, InOut(TIME), WaitMaskPair];
    __NR_epoll_ctl => [Value, Value, Value, In(Bytes(EPOLL_EVENT))];
    __NR_epoll_wait => [Value, Filled(EPOLL_EVENT, 2), Value, Value];
    __NR_epoll_pwait => [Value, Filled(EPOLL_EVENT, 2), Value, Value, WaitMask, Value];
    __NR_epoll_pwait2 => [Value, Filled(EPOLL_EVENT, 2), Value, In(TIME), WaitMask, Value];
    __NR_nanosleep => [In(TIME), OutIfInterrupted(TIME)];
    __NR_clock_nanosleep => [Value, Value, In(TIME), OutIfInterrupted(TIME)];
    __NR_wait4 => [Value, OutIfAny(INT), Value, OutIfAny(USAGE)];
    __NR_waitid => [Value, Value, Out(SIGNAL_INFO), Value, Out(USAGE)];
    __NR_semop => [Value, In(Elements(6, 2)), Value];
    __NR_semtimedop => [Value, In(Elements(6, 2)), Value, In(TIME)];

    // Signals and timers.
    __NR_rt_sigpending => [Out(SIGNAL_SET), Value];
    __NR_rt_sigsuspend => [WaitMask, Value];
    __NR_rt_sigtimedwait => [In(SIGNAL_SET), Out(SIGNAL_INFO), In(TIME), Value];
    __NR_rt_sigqueueinfo => [Value, Value, In(SIGNAL_INFO)];
    __NR_pidfd_send_signal => [Value, Value, In(SIGNAL_INFO), Value];
    __NR_rt_tgsigqueueinfo => [Value, Value, Value, In(SIGNAL_INFO)];
    __NR_signalfd => [Value, In(SIGNAL_SET), Value];
    __NR_signalfd4 => [Value, In(SIGNAL_SET), Value, Value];
    __NR_time => [Out(LONG)];
    __NR_gettimeofday => [Out(TIME), Out(LONG)];
    __NR_clock_gettime __NR_clock_getres __NR_sched_rr_get_interval => [Value, Out(TIME)];
    __NR_clock_settime => [Value, In(TIME)];
    __NR_settimeofday => [In(TIME), In(LONG)];
    __NR_adjtimex => [InOut(CLOCK_STATE)];
    __NR_clock_adjtime => [Value, InOut(CLOCK_STATE)];
    __NR_getitimer __NR_timer_gettime __NR_timerfd_gettime => [Value, Out(TWO_TIMES)];
    __NR_setitimer => [Value, In(TWO_TIMES), Out(TWO_TIMES)];
    __NR_timer_settime __NR_timerfd_settime => [Value, Value, In(TWO_TIMES), Out(TWO_TIMES)];
    __NR_timer_create => [Value, In(Bytes(64)), Out(INT)];
    __NR_times => [Out(TWO_TIMES)];

    // The process and the system.
    __NR_set_tid_address => [Shared];
    __NR_get_robust_list => [Value, Out(LONG), Out(LONG)];
    __NR_uname => [Out(Bytes(390))];
    __NR_sysinfo => [Out(Bytes(112))];
    __NR_sethostname __NR_setdomainname => [In(Elements(1, 1)), Value];
    __NR_getrusage => [Value, Out(USAGE)];
    __NR_getgroups => [Value, Filled(4, 0)];
    __NR_setgroups => [Value, In(Elements(4, 0))];
    __NR_getresuid __NR_getresgid => [Out(INT), Out(INT), Out(INT)];
    __NR_getcpu => [Out(INT), Out(INT), Value];
    __NR_capget => [InOut(LONG), InOut(CAPABILITIES)];
    __NR_capset => [InOut(LONG), In(CAPABILITIES)];
    __NR_sched_getaffinity => [Value, Value, Filled(1, 1)];
    __NR_sched_setaffinity => [Value, Value, In(Elements(1, 1))];
    __NR_sched_getparam => [Value, Out(INT)];
    __NR_sched_setparam => [Value, In(INT)];
    __NR_sched_setscheduler => [Value, Value, In(INT)];
    __NR_sched_setattr => [Value, InOut(Bytes(56)), Value];
    __NR_sched_getattr => [Value, InOut(Elements(1, 2)), Value, Value];
    __NR_perf_event_open
        => [InOut(Counted { header: 0, at: 4, width: 4, element: 1 }), Value, Value, Value, Value];
    __NR_reboot => [Value; 3];
    __NR_init_module => [In(Elements(1, 1)), Value, Text];
    __NR_finit_module => [Value, Text, Value];
    __NR_delete_module => [Text, Value];
    __NR_kexec_file_load => [Value, Value, Value, In(Elements(1, 2)), Value];
}
