//! Calls whose arguments depend on an operation number. An operation that is not listed stops the program.

use linux_raw_sys::{general, prctl};

use super::ioctls;
use super::signature::Argument::*;
use super::signature::Signature;
use super::signature::Size::{self, *};
use super::subsystems::*;
use super::table::{FILTER, INT, LONG, TIME};
use super::{Caller, Unknown};

const FILE_LOCK: Size = Bytes(32);

/// Each row: a call, its name, how its operation is read, and what that operation takes.
macro_rules! operations {
    ($argument:ident, $caller:ident; $($number:ident $name:literal $operation:expr => $of:expr;)*) => {
        pub const fn has_operations(number: u32) -> bool {
            matches!(number, $(general::$number)|*)
        }

        pub fn signature(number: u32, $caller: &impl Caller) -> Result<Signature, Unknown> {
            let $argument = |position| $caller.argument(position) as u32;
            let by = |call, operation, of: &dyn Fn(u32) -> Option<Signature>| {
                of(operation).ok_or(Unknown::Operation { call, operation })
            };
            match number {
                $(general::$number => by($name, $operation, &$of),)*
                _ => Err(Unknown::Call),
            }
        }
    };
}

operations! {
    argument, caller;
    __NR_ioctl "ioctl" argument(1) => of_ioctl;
    __NR_fcntl "fcntl" argument(1) => of_fcntl;
    __NR_futex "futex" argument(1) & general::FUTEX_CMD_MASK as u32 => of_futex;
    __NR_prctl "prctl" argument(0) => of_prctl;
    __NR_setsockopt "setsockopt" argument(2) => |option| of_setsockopt(argument(1), option);
    __NR_getsockopt "getsockopt" argument(2) => |option| of_getsockopt(argument(1), option);
    __NR_seccomp "seccomp" argument(0) => of_seccomp;
    __NR_landlock_add_rule "landlock_add_rule" argument(1) => of_landlock_rule;
    __NR_keyctl "keyctl" argument(0) => of_keyctl;
    __NR_shmctl "shmctl" argument(1) => of_shmctl;
    __NR_msgctl "msgctl" argument(1) => of_msgctl;
    __NR_semctl "semctl" argument(2) => of_semctl;
    __NR_mq_notify "mq_notify" notification_kind(caller, caller.argument(1)) => of_notification;
    __NR_syslog "syslog" argument(0) => of_syslog;
    __NR_fsconfig "fsconfig" argument(1) => of_fsconfig;
    __NR_sysfs "sysfs" argument(0) => of_sysfs;
    __NR_quotactl "quotactl" argument(0) >> 8 => of_quotactl;
    __NR_quotactl_fd "quotactl_fd" argument(1) >> 8 => of_quotactl_fd;
}

fn of_ioctl(request: u32) -> Option<Signature> {
    ioctls::signature(request).or(ioctls::encoded_size(request).map(|_| &[Value; 3][..]))
}

// Levels and options of sockets whose values are more than their stated length in plain bytes.
const SO_ATTACH_FILTER: (u32, u32) = (1, 26);
const SO_GET_FILTER: (u32, u32) = (1, 26);
const SO_ATTACH_REUSEPORT_CBPF: (u32, u32) = (1, 51);
const PACKET_FANOUT_DATA: (u32, u32) = (263, 22);
const IPT_SO_SET_REPLACE: (u32, u32) = (0, 64);
const IP6T_SO_SET_REPLACE: (u32, u32) = (41, 64);
const SCTP_SOCKOPT_CONNECTX3: (u32, u32) = (132, 111);

fn of_setsockopt(level: u32, option: u32) -> Option<Signature> {
    Some(match (level, option) {
        SO_ATTACH_FILTER | SO_ATTACH_REUSEPORT_CBPF => &[Value, Value, Value, FILTER, Value],
        PACKET_FANOUT_DATA | IPT_SO_SET_REPLACE | IP6T_SO_SET_REPLACE => return None,
        _ => &[Value, Value, Value, In(Elements(1, 4)), Value],
    })
}

fn of_getsockopt(level: u32, option: u32) -> Option<Signature> {
    Some(match (level, option) {
        SO_GET_FILTER => &[Value, Value, Value, Measured(8), InOut(INT)],
        SCTP_SOCKOPT_CONNECTX3 => return None,
        _ => &[Value, Value, Value, Measured(1), InOut(INT)],
    })
}

fn of_fcntl(command: u32) -> Option<Signature> {
    use general::*;
    Some(match command {
        F_GETFD | F_GETFL | F_GETOWN | F_GETSIG | F_GETLEASE | F_GETPIPE_SZ | F_GET_SEALS
        | F_CREATED_QUERY => &[Value; 2],
        F_DUPFD | F_DUPFD_CLOEXEC | F_SETFD | F_SETFL | F_SETOWN | F_SETSIG | F_SETLEASE
        | F_NOTIFY | F_SETPIPE_SZ | F_ADD_SEALS | F_DUPFD_QUERY => &[Value; 3],
        F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => &[Value, Value, In(FILE_LOCK)],
        F_GETLK | F_OFD_GETLK => &[Value, Value, InOut(FILE_LOCK)],
        F_SETOWN_EX | F_SET_RW_HINT | F_SET_FILE_RW_HINT => &[Value, Value, In(LONG)],
        F_GETOWN_EX | F_GETOWNER_UIDS | F_GET_RW_HINT | F_GET_FILE_RW_HINT => {
            &[Value, Value, Out(LONG)]
        }
        _ => return None,
    })
}

fn of_futex(operation: u32) -> Option<Signature> {
    use general::*;
    Some(match operation {
        // The word may be freed and reused by now, and the kernel does not read it.
        FUTEX_WAKE => &[Value; 3],
        FUTEX_REQUEUE => &[Value; 5],
        FUTEX_WAKE_BITSET => &[Value; 6],
        // The value to compare with gets the word's mask.
        FUTEX_WAIT => &[Value, Value, Value, In(TIME)],
        FUTEX_CMP_REQUEUE => &[Value; 6],
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => &[Shared, Value, Value, In(TIME)],
        FUTEX_WAIT_BITSET => &[Value, Value, Value, In(TIME), Value, Value],
        FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => &[Shared, Value],
        FUTEX_CMP_REQUEUE_PI | FUTEX_WAKE_OP => &[Value, Value, Value, Value, Shared, Value],
        FUTEX_WAIT_REQUEUE_PI => &[Value, Value, Value, In(TIME), Shared],
        _ => return None,
    })
}

fn of_prctl(option: u32) -> Option<Signature> {
    use prctl::*;
    Some(match option {
        PR_SET_PDEATHSIG
        | PR_GET_DUMPABLE
        | PR_SET_DUMPABLE
        | PR_GET_KEEPCAPS
        | PR_SET_KEEPCAPS
        | PR_GET_SECCOMP
        | PR_CAPBSET_READ
        | PR_CAPBSET_DROP
        | PR_GET_SECUREBITS
        | PR_SET_SECUREBITS
        | PR_GET_TIMERSLACK
        | PR_SET_TIMERSLACK
        | PR_SET_CHILD_SUBREAPER
        | PR_GET_NO_NEW_PRIVS
        | PR_SET_NO_NEW_PRIVS
        | PR_GET_THP_DISABLE
        | PR_SET_THP_DISABLE
        | PR_CAP_AMBIENT
        | PR_GET_SPECULATION_CTRL
        | PR_SET_SPECULATION_CTRL
        | PR_GET_TIMING
        | PR_SET_TIMING
        | PR_SET_TSC
        | PR_TASK_PERF_EVENTS_DISABLE
        | PR_TASK_PERF_EVENTS_ENABLE
        | PR_MCE_KILL
        | PR_MCE_KILL_GET
        | PR_GET_IO_FLUSHER
        | PR_SET_IO_FLUSHER
        | PR_GET_MDWE
        | PR_SET_MDWE
        | PR_GET_MEMORY_MERGE
        | PR_SET_MEMORY_MERGE
        | PR_SET_PTRACER => &[Value; 5],
        // For other processors: the kernel refuses them here.
        PR_GET_UNALIGN
        | PR_SET_UNALIGN
        | PR_GET_FPEMU
        | PR_SET_FPEMU
        | PR_GET_FPEXC
        | PR_SET_FPEXC
        | PR_GET_ENDIAN
        | PR_SET_ENDIAN
        | PR_GET_FP_MODE
        | PR_SET_FP_MODE
        | PR_GET_TAGGED_ADDR_CTRL
        | PR_SET_TAGGED_ADDR_CTRL
        | PR_GET_SHADOW_STACK_STATUS => &[Value],
        PR_GET_PDEATHSIG | PR_GET_CHILD_SUBREAPER | PR_GET_TSC => &[Value, Out(INT)],
        PR_GET_TID_ADDRESS => &[Value, Out(LONG)],
        PR_SCHED_CORE => &[Value, Value, Value, Value, Out(LONG)],
        PR_GET_AUXV | PR_SET_SECCOMP => &[Value; 3],
        PR_SET_NAME => &[Value, Text],
        PR_GET_NAME => &[Value, Out(Bytes(16))],
        PR_SET_VMA => &[Value, Value, Value, Value, Text],
        _ => return None,
    })
}
