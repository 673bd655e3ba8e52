//! The operations of the smaller kernel interfaces: sandboxes, keys, IPC, the log, mounts and quotas.

use linux_raw_sys::general;

use super::Caller;
use super::signature::Argument::*;
use super::signature::Size::*;
use super::signature::{Pointer, Signature};
use super::table::INT;

pub const SET_MODE_STRICT: u32 = 0;
pub const SET_MODE_FILTER: u32 = 1;

pub fn of_seccomp(operation: u32) -> Option<Signature> {
    const GET_ACTION_AVAIL: u32 = 2;
    const GET_NOTIF_SIZES: u32 = 3;
    Some(match operation {
        SET_MODE_STRICT | SET_MODE_FILTER => &[Value; 3],
        GET_ACTION_AVAIL => &[Value, Value, In(INT)],
        GET_NOTIF_SIZES => &[Value, Value, Out(Bytes(6))],
        _ => return None,
    })
}

pub fn of_landlock_rule(kind: u32) -> Option<Signature> {
    const PATH_BENEATH: u32 = 1;
    const NET_PORT: u32 = 2;
    Some(match kind {
        PATH_BENEATH => &[Value, Value, In(Bytes(12)), Value],
        NET_PORT => &[Value, Value, In(Bytes(16)), Value],
        _ => return None,
    })
}

pub fn of_keyctl(operation: u32) -> Option<Signature> {
    Some(match operation {
        // SESSION_TO_PARENT
        18 => &[Value],
        // REVOKE, CLEAR, SET_REQKEY_KEYRING, ASSUME_AUTHORITY, INVALIDATE
        3 | 7 | 14 | 16 | 21 => &[Value; 2],
        // GET_KEYRING_ID, SETPERM, LINK, UNLINK, SET_TIMEOUT, GET_PERSISTENT
        0 | 5 | 8 | 9 | 15 | 22 => &[Value; 3],
        // CHOWN, NEGATE, WATCH_KEY
        4 | 13 | 32 => &[Value; 4],
        // REJECT, MOVE
        19 | 30 => &[Value; 5],
        // JOIN_SESSION_KEYRING
        1 => &[Value, Text],
        // UPDATE
        2 => &[Value, Value, In(Elements(1, 3)), Value],
        // INSTANTIATE
        12 => &[Value, Value, In(Elements(1, 3)), Value, Value],
        // DESCRIBE, GET_SECURITY
        6 | 17 => &[Value, Value, InOut(Elements(1, 3)), Value],
        // READ
        11 => &[Value, Value, Received, Value],
        // SEARCH
        10 => &[Value, Value, Text, Text, Value],
        // RESTRICT_KEYRING
        29 => &[Value, Value, Text, Text],
        // CAPABILITIES
        31 => &[Value, Out(Elements(1, 2)), Value],
        _ => return None,
    })
}

const IPC_RMID: u32 = 0;
const IPC_SET: u32 = 1;
pub const IPC_STAT: u32 = 2;
const IPC_INFO: u32 = 3;

pub fn of_shmctl(command: u32) -> Option<Signature> {
    Some(match command {
        // And SHM_LOCK, SHM_UNLOCK
        IPC_RMID | 11 | 12 => &[Value; 2],
        IPC_SET => &[Value, Value, In(Bytes(112))],
        // And SHM_STAT, SHM_STAT_ANY
        IPC_STAT | 13 | 15 => &[Value, Value, Out(Bytes(112))],
        IPC_INFO => &[Value, Value, Out(Bytes(72))],
        // SHM_INFO
        14 => &[Value, Value, Out(Bytes(48))],
        _ => return None,
    })
}

pub fn of_msgctl(command: u32) -> Option<Signature> {
    Some(match command {
        IPC_RMID => &[Value; 2],
        IPC_SET => &[Value, Value, In(Bytes(120))],
        // And MSG_STAT, MSG_STAT_ANY
        IPC_STAT | 11 | 13 => &[Value, Value, Out(Bytes(120))],
        // And MSG_INFO
        IPC_INFO | 12 => &[Value, Value, Out(Bytes(32))],
        _ => return None,
    })
}

pub fn of_semctl(command: u32) -> Option<Signature> {
    Some(match command {
        // And GETPID, GETVAL, GETNCNT, GETZCNT
        IPC_RMID | 11 | 12 | 14 | 15 => &[Value; 3],
        // SETVAL
        16 => &[Value; 4],
        // GETALL
        13 => &[Value, Value, Value, Out(Semaphores)],
        // SETALL
        17 => &[Value, Value, Value, In(Semaphores)],
        IPC_SET => &[Value, Value, Value, In(Bytes(104))],
        // And SEM_STAT, SEM_STAT_ANY
        IPC_STAT | 18 | 20 => &[Value, Value, Value, Out(Bytes(104))],
        // And SEM_INFO
        IPC_INFO | 19 => &[Value, Value, Value, Out(Bytes(40))],
        _ => return None,
    })
}

/// `sigev_notify`
pub fn notification_kind(caller: &impl Caller, event: u64) -> u32 {
    caller.read(event.wrapping_add(12), 4).unwrap_or(general::SIGEV_NONE)
}

pub fn of_notification(kind: u32) -> Option<Signature> {
    const COOKIE: Pointer = Pointer { holder_size: 64, offset: 0, size: Bytes(32) };
    Some(match kind {
        general::SIGEV_THREAD => &[Value, Pointing(&COOKIE)],
        _ => &[Value, In(Bytes(64))],
    })
}

pub fn of_syslog(action: u32) -> Option<Signature> {
    Some(match action {
        // READ, READ_ALL, READ_CLEAR
        2..=4 => &[Value, Filled(1, 2), Value],
        _ => &[Value; 3],
    })
}

pub fn of_fsconfig(command: u32) -> Option<Signature> {
    Some(match command {
        // SET_BINARY
        2 => &[Value, Value, Text, In(Elements(1, 4)), Value],
        0..=8 => &[Value, Value, Text, Text, Value],
        _ => return None,
    })
}

/// Option 2 writes a name of no stated length.
pub fn of_sysfs(option: u32) -> Option<Signature> {
    Some(match option {
        1 => &[Value, Text],
        3 => &[Value],
        _ => return None,
    })
}

/// The two calls differ in whether a path or a descriptor names the file system.
macro_rules! quota_commands {
    ($($function:ident: $first:expr, $second:expr;)*) => {$(
        pub fn $function(command: u32) -> Option<Signature> {
            Some(match command.wrapping_sub(0x80_0000) {
                // Q_SYNC, Q_QUOTAOFF
                1 | 3 => &[$first, $second],
                // Q_QUOTAON
                2 => &[$first, $second, Value, Text],
                // Q_GETFMT
                4 => &[$first, $second, Value, Out(INT)],
                // Q_GETINFO, Q_SETINFO
                5 | 6 => &[$first, $second, Value, InOut(Bytes(24))],
                // Q_GETQUOTA, Q_SETQUOTA, Q_GETNEXTQUOTA
                7..=9 => &[$first, $second, Value, InOut(Bytes(72))],
                _ => return None,
            })
        }
    )*};
}

quota_commands! {
    of_quotactl: Value, Text;
    of_quotactl_fd: Value, Value;
}
