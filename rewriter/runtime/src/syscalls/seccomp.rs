//! Installs the program's seccomp filters so that the runtime can go on working under them.
//!
//! Each filter gets a preamble that allows a few calls when they carry the runtime's mark. None of them
//! opens, writes or starts anything, makes memory executable, or sends a signal but the tick. All else, the program's own
//! uses of the same calls included, is left to its filter.

use core::sync::atomic::{AtomicBool, Ordering};

use cfx_abi::syscalls::SET_MODE_STRICT;
use cfx_abi::tick::TICK;
use linux_raw_sys::errno::{EFAULT, EINVAL};
use linux_raw_sys::general::{self as numbers, PROT_EXEC};
use linux_raw_sys::prctl::{PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP};

use super::bounce::{Bounce, Buffer};
use crate::linux::{self, Arguments, Errno, OWN_CALL_MARK, Plain, Result};
use crate::memory::access;
use crate::thread::Thread;

/// `prctl` numbers the same modes from one.
const PRCTL_MODE_FILTER: u64 = 2;

const OWN_CALLS: [u32; 25] = [
    numbers::__NR_mmap,
    numbers::__NR_mprotect,
    numbers::__NR_pkey_alloc,
    numbers::__NR_pkey_mprotect,
    numbers::__NR_munmap,
    numbers::__NR_mremap,
    numbers::__NR_madvise,
    numbers::__NR_rt_sigaction,
    numbers::__NR_rt_sigprocmask,
    numbers::__NR_rt_sigreturn,
    numbers::__NR_sigaltstack,
    numbers::__NR_getrandom,
    numbers::__NR_getrlimit,
    numbers::__NR_sched_yield,
    numbers::__NR_pread64,
    numbers::__NR_statx,
    numbers::__NR_getsockname,
    numbers::__NR_futex,
    numbers::__NR_getpid,
    numbers::__NR_getppid,
    numbers::__NR_gettid,
    numbers::__NR_clock_gettime,
    numbers::__NR_set_robust_list,
    numbers::__NR_rt_sigtimedwait,
    numbers::__NR_rt_tgsigqueueinfo,
];

const STRICT_CALLS: [u32; 4] =
    [numbers::__NR_read, numbers::__NR_write, numbers::__NR_exit, numbers::__NR_rt_sigreturn];

// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const X86_64: u32 = 0xc000_003e;
const ALLOW: u32 = 0x7fff_0000;
const KILL_THREAD: u32 = 0;

static IS_FILTERED: AtomicBool = AtomicBool::new(false);

/// Whether the program has installed a filter. The runtime then makes no call that it can do without.
pub fn is_filtered() -> bool {
    IS_FILTERED.load(Ordering::Relaxed)
}

/// `sock_filter`
#[derive(Clone, Copy)]
#[repr(C)]
struct Step {
    code: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

plain!(Step);

impl Step {
    fn new(code: u16, operand: u32) -> Self {
        Self { code, skip_if_true: 0, skip_if_false: 0, operand }
    }

    fn constant(value: u32) -> Self {
        Self::new(0x00, value)
    }

    fn load(offset: u32) -> Self {
        Self::new(0x20, offset)
    }

    fn answer(verdict: u32) -> Self {
        Self::new(0x06, verdict)
    }

    fn skip_unless_equal(value: u32, steps: u8) -> Self {
        Self { skip_if_false: steps, ..Self::new(0x15, value) }
    }

    fn skip_if_any(bits: u32, steps: u8) -> Self {
        Self { skip_if_true: steps, ..Self::new(0x45, bits) }
    }
}

fn allow_if_marked(number: u32) -> [Step; 9] {
    let forbidden = match number {
        numbers::__NR_mmap | numbers::__NR_mprotect | numbers::__NR_pkey_mprotect => PROT_EXEC,
        _ => 0,
    };
    let check = match number {
        numbers::__NR_rt_tgsigqueueinfo => Step::skip_unless_equal(TICK, 1),
        _ => Step::skip_if_any(forbidden, 1),
    };
    [
        Step::load(ARCHITECTURE),
        Step::skip_unless_equal(X86_64, 7),
        Step::load(NUMBER),
        Step::skip_unless_equal(number, 5),
        Step::load(ARGUMENTS + 8 * linux::marked_argument(number) as u32 + 4),
        Step::skip_unless_equal(OWN_CALL_MARK, 3),
        Step::load(ARGUMENTS + 8 * 2),
        check,
        Step::answer(ALLOW),
    ]
}

/// `seccomp` and `prctl(PR_SET_SECCOMP)`, which both have the filter as their third argument.
pub fn install(thread: &mut Thread, number: u32, arguments: Arguments) -> Result {
    let [operation, option, filter, ..] = arguments;
    let is_strict = match number {
        numbers::__NR_seccomp => operation as u32 == SET_MODE_STRICT && (option, filter) == (0, 0),
        _ => option == PRCTL_MODE_FILTER - 1,
    };
    let mut bounce = Bounce::of(thread);
    if is_strict {
        let allow = |call| [Step::skip_unless_equal(call, 1), Step::answer(ALLOW)];
        let start =
            [Step::load(ARCHITECTURE), Step::skip_unless_equal(X86_64, 9), Step::load(NUMBER)];
        let (calls, end) = (STRICT_CALLS.map(allow), Step::answer(KILL_THREAD));
        let steps = bounce.joining(&[start.as_bytes(), calls.as_bytes(), end.as_bytes()])?;
        // SAFETY: touches no memory. Strict mode allows no `execve`, so the program cannot tell.
        unsafe { syscall!(__NR_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }?;
        let as_filter = [PR_SET_SECCOMP.into(), PRCTL_MODE_FILTER];
        return with_preamble(&mut bounce, numbers::__NR_prctl, as_filter, steps);
    }
    if filter == 0 {
        // SAFETY: there is no pointer. libseccomp probes for flags by the error that this gives.
        return unsafe { linux::call(number, &arguments) };
    }
    let [length, steps]: [u64; 2] = access::read(filter)?;
    let length = u64::from(length as u16) * size_of::<Step>() as u64;
    match bounce.copy_in(steps, length)? {
        Buffer { length: 0, .. } => {
            Err(Errno(if length == 0 || steps == 0 { EINVAL } else { EFAULT }))
        }
        steps => with_preamble(&mut bounce, number, [operation, option], steps),
    }
}

fn with_preamble(bounce: &mut Bounce, number: u32, [a, b]: [u64; 2], mut steps: Buffer) -> Result {
    // A filter starts with zero in its accumulator.
    let (preamble, reset) = (OWN_CALLS.map(allow_if_marked), Step::constant(0));
    let whole = bounce.joining(&[preamble.as_bytes(), reset.as_bytes(), steps.bytes()])?;
    let count =
        u16::try_from(whole.length / size_of::<Step>() as u64).map_err(|_| Errno(EINVAL))?;
    let program = [count.into(), whole.address];
    // Set first, since the filter may take hold of the other threads too.
    IS_FILTERED.store(true, Ordering::Relaxed);
    // SAFETY: the kernel only reads the program.
    unsafe { linux::call(number, &[a, b, &raw const program as u64]) }
}
