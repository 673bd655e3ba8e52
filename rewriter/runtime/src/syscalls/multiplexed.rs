//! Calls whose arguments depend on an operation number. An operation that is not listed stops the program.

use linux_raw_sys::{general, ioctl, prctl};

use super::marshal::Argument::{In, InOut, Out, Shared, Text, Value};
use super::marshal::Signature;
use super::marshal::Size::{self, Bytes};
use super::table::{INT, LONG, TIME};
use crate::gate;
use crate::thread::Register::{Rdi, Rdx, Rsi};
use crate::thread::Thread;

const TERMINAL_SETTINGS: Size = Bytes(36);
const TERMINAL_SETTINGS_2: Size = Bytes(44);
const INTERFACE_REQUEST: Size = Bytes(40);
const FILE_LOCK: Size = Bytes(32);

/// `None` for a call that is not one of these.
pub fn signature(thread: &Thread, number: u32) -> Option<Signature> {
    let argument = |register| gate::arguments(thread, [register])[0] as u32;
    let by = |name, operation, of: fn(u32) -> Option<Signature>| (name, operation, of(operation));
    let (name, operation, signature) = match number {
        general::__NR_ioctl => by("ioctl", argument(Rsi), of_ioctl),
        general::__NR_fcntl => by("fcntl", argument(Rsi), of_fcntl),
        general::__NR_futex => {
            by("futex", argument(Rsi) & general::FUTEX_CMD_MASK as u32, of_futex)
        }
        general::__NR_prctl => by("prctl", argument(Rdi), of_prctl),
        general::__NR_setsockopt if holds_pointer(argument(Rsi), argument(Rdx)) => {
            ("setsockopt", argument(Rdx), None)
        }
        _ => return None,
    };
    signature.or_else(|| {
        gate::stop_here(thread, format_args!("{name} {operation:#x}, which cfx does not support"))
    })
}

/// `SO_ATTACH_FILTER` and `SO_ATTACH_REUSEPORT_CBPF`.
fn holds_pointer(level: u32, option: u32) -> bool {
    level == 1 && matches!(option, 26 | 51)
}

fn of_ioctl(request: u32) -> Option<Signature> {
    use ioctl::*;
    Some(match request {
        FIOCLEX | FIONCLEX | TIOCNOTTY | TIOCEXCL | TIOCNXCL => &[Value; 2],
        TCSBRK | TCSBRKP | TCXONC | TCFLSH | TIOCSCTTY | TIOCGPTPEER | FICLONE => &[Value; 3],
        FIONBIO | FIOASYNC | TIOCSPGRP | TIOCSPTLCK | TIOCPKT | FS_IOC_SETFLAGS => {
            &[Value, Value, In(INT)]
        }
        FIONREAD | TIOCOUTQ | TIOCGPGRP | TIOCGSID | TIOCGPTN | TIOCMGET | SIOCATMARK
        | BLKSSZGET | FS_IOC_GETFLAGS | RNDGETENTCNT => &[Value, Value, Out(INT)],
        TIOCGWINSZ | BLKGETSIZE64 => &[Value, Value, Out(LONG)],
        TIOCSWINSZ => &[Value, Value, In(LONG)],
        TCGETS => &[Value, Value, Out(TERMINAL_SETTINGS)],
        TCSETS | TCSETSW | TCSETSF => &[Value, Value, In(TERMINAL_SETTINGS)],
        TCGETS2 => &[Value, Value, Out(TERMINAL_SETTINGS_2)],
        TCSETS2 | TCSETSW2 | TCSETSF2 => &[Value, Value, In(TERMINAL_SETTINGS_2)],
        SIOCGIFNAME | SIOCGIFINDEX | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFNETMASK | SIOCGIFMTU
        | SIOCGIFHWADDR => &[Value, Value, InOut(INTERFACE_REQUEST)],
        _ => return None,
    })
}

fn of_fcntl(command: u32) -> Option<Signature> {
    use general::*;
    Some(match command {
        F_GETFD | F_GETFL | F_GETOWN | F_GETSIG | F_GETLEASE | F_GETPIPE_SZ | F_GET_SEALS => {
            &[Value; 2]
        }
        F_DUPFD | F_DUPFD_CLOEXEC | F_SETFD | F_SETFL | F_SETOWN | F_SETSIG | F_SETLEASE
        | F_NOTIFY | F_SETPIPE_SZ | F_ADD_SEALS => &[Value; 3],
        F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => &[Value, Value, In(FILE_LOCK)],
        F_GETLK | F_OFD_GETLK => &[Value, Value, InOut(FILE_LOCK)],
        F_SETOWN_EX => &[Value, Value, In(LONG)],
        F_GETOWN_EX => &[Value, Value, Out(LONG)],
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
        FUTEX_WAIT | FUTEX_LOCK_PI | FUTEX_LOCK_PI2 => &[Shared, Value, Value, In(TIME)],
        FUTEX_WAIT_BITSET => &[Shared, Value, Value, In(TIME), Value, Value],
        FUTEX_UNLOCK_PI | FUTEX_TRYLOCK_PI => &[Shared, Value],
        FUTEX_CMP_REQUEUE | FUTEX_CMP_REQUEUE_PI | FUTEX_WAKE_OP => {
            &[Shared, Value, Value, Value, Shared, Value]
        }
        FUTEX_WAIT_REQUEUE_PI => &[Shared, Value, Value, In(TIME), Shared],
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
        | PR_SET_PTRACER => &[Value; 5],
        PR_GET_PDEATHSIG | PR_GET_CHILD_SUBREAPER => &[Value, Out(INT)],
        PR_GET_AUXV => &[Value; 3],
        PR_SET_NAME => &[Value, Text],
        PR_GET_NAME => &[Value, Out(Bytes(16))],
        PR_SET_VMA => &[Value, Value, Value, Value, Text],
        _ => return None,
    })
}
