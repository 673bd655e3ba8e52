//! Limits on memory, which the masks count against too.
//!
//! A limit that the program sets on itself is widened by what the masks take, and narrowed again when
//! it is read or handed to an unhardened program. The kernel's value alone tells whether it was widened,
//! so this survives `execve`. A limit from outside is left alone, and named when it bites.

use core::fmt::{self, Display};
use core::sync::atomic::{AtomicBool, Ordering};

use linux_raw_sys::general::{self, RLIMIT_AS, RLIMIT_DATA};

use crate::linux::{self, Arguments, File, Result};
use crate::memory::{access, shadow, writable};
use crate::message::say;
use crate::process::PROCESS;
use crate::syscalls::is_filtered;

const UNLIMITED: u64 = u64::MAX;

/// The reservations, and room for translated code and the runtime.
const SPACE_OVERHEAD: u64 =
    shadow::RESERVED.end - shadow::RESERVED.start + writable::SIZE + (256 << 20);

/// The first thread's stack with its masks, and the runtime. Odd, as `ulimit -d` never is.
const DATA_OVERHEAD: u64 = (64 << 20) + 1;

/// A soft limit and a hard one.
type Limits = [u64; 2];

fn widened(resource: u32, limit: u64) -> u64 {
    match resource {
        RLIMIT_AS => limit.saturating_add(SPACE_OVERHEAD),
        RLIMIT_DATA => limit.saturating_mul(2).saturating_add(DATA_OVERHEAD),
        _ => limit,
    }
}

fn narrowed(resource: u32, limit: u64) -> u64 {
    match (resource, limit) {
        (_, UNLIMITED) => limit,
        (RLIMIT_AS, SPACE_OVERHEAD..) => limit - SPACE_OVERHEAD,
        (RLIMIT_DATA, DATA_OVERHEAD..) if limit % 2 == 1 => (limit - DATA_OVERHEAD) / 2,
        _ => limit,
    }
}

pub fn in_force(resource: u32) -> Result<Limits> {
    let mut limits = [0; 2];
    // SAFETY: the kernel writes only `limits`.
    unsafe { syscall!(__NR_getrlimit, resource, &raw mut limits) }.map(|_| limits)
}

/// `getrlimit`, `setrlimit` and `prlimit64`
pub fn exchange(number: u32, mut arguments: Arguments) -> Result {
    let (resource, new, old) = match number {
        general::__NR_getrlimit => (0, None, Some(1)),
        general::__NR_setrlimit => (0, Some(1), None),
        _ => (1, Some(2), Some(3)),
    };
    // SAFETY: touches no memory.
    let is_own = resource == 0
        || arguments[0] as u32 == 0
        || Ok(arguments[0]) == unsafe { syscall!(__NR_getpid) };
    // Nothing is known of another process, so its limits pass as they are.
    let resource = if is_own { arguments[resource] as u32 } else { u32::MAX };
    let mut given: Limits;
    let mut earlier: Limits = [0; 2];
    let present = |position: Option<usize>| position.filter(|position| arguments[*position] != 0);
    let (new, old) = (present(new), present(old).map(|position| (position, arguments[position])));
    if let Some(position) = new {
        given = access::read(arguments[position])?;
        if matches!(resource, RLIMIT_AS | RLIMIT_DATA) && given[0] <= given[1] {
            let hard = in_force(resource)?[1];
            // Widening must not turn a permitted change into a raising of the hard limit.
            let most = if given[1] <= narrowed(resource, hard) { hard } else { UNLIMITED };
            given = given.map(|limit| widened(resource, limit).min(most));
        }
        arguments[position] = &raw const given as u64;
    }
    if let Some((position, _)) = old {
        arguments[position] = &raw mut earlier as u64;
    }
    // SAFETY: the kernel reads `given` and writes `earlier`.
    unsafe { linux::call(number, &arguments) }?;
    if let Some((_, address)) = old {
        access::write(address, &earlier.map(|limit| narrowed(resource, limit)))?;
    }
    if new.is_some() {
        // If there is no room, the stack overflows at its old size.
        let _ = PROCESS.lock().grow_stack_to_limit();
    }
    Ok(0)
}

/// The widened limits of this process.
pub struct Widened([Option<(u32, Limits)>; 2]);

impl Widened {
    pub fn find() -> Option<Self> {
        let found = [RLIMIT_AS, RLIMIT_DATA].map(|resource| {
            let limits = in_force(resource).ok()?;
            (limits.map(|limit| narrowed(resource, limit)) != limits).then_some((resource, limits))
        });
        found.iter().any(Option::is_some).then_some(Self(found))
    }

    /// Runs `execute` under the limits that the program set. Should it fail, a hard limit may stay low.
    pub fn narrowed_for(&self, execute: impl FnOnce() -> Result) -> Result {
        let set_all = |change: fn(u32, u64) -> u64| {
            for (resource, limits) in self.0.iter().flatten() {
                let limits = limits.map(|limit| change(*resource, limit));
                // SAFETY: the kernel only reads `limits`.
                let _ = unsafe { syscall!(__NR_prlimit64, 0, *resource, &raw const limits, 0) };
            }
        };
        set_all(narrowed);
        let result = execute();
        set_all(|_, limit| limit);
        result
    }
}

/// A limit that was not set with the masks in mind.
pub enum Shortage {
    AddressSpace,
    Data(u64),
    Overcommit,
}

impl Shortage {
    pub fn find() -> Option<Self> {
        let from_outside = |resource| {
            let [soft, _] = in_force(resource).ok()?;
            (soft != UNLIMITED && narrowed(resource, soft) == soft).then_some(soft)
        };
        let is_strict = || {
            let file = File::open(c"/proc/sys/vm/overcommit_memory");
            file.and_then(|file| linux::read_at(file.0, 0)) == Ok(b'2')
        };
        from_outside(RLIMIT_AS)
            .map(|_| Self::AddressSpace)
            .or_else(|| from_outside(RLIMIT_DATA).map(Self::Data))
            .or_else(|| (!is_filtered() && is_strict()).then_some(Self::Overcommit))
    }

    /// The program is about to hear that there is no memory, which the original might not have.
    pub fn explain_once() {
        static EXPLAINED: AtomicBool = AtomicBool::new(false);
        if let Some(shortage) = Self::find()
            && !EXPLAINED.swap(true, Ordering::Relaxed)
        {
            say(format_args!("{shortage}"));
        }
    }

    /// Stops the program if a limit explains why the runtime got no memory.
    pub fn stop_if_any() {
        if let Some(shortage) = Self::find() {
            stop!("{shortage}");
        }
    }
}

impl Display for Shortage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("no room for the masks: ")?;
        match self {
            Self::AddressSpace => formatter.write_str(
                "they reserve 4 TiB of address space, so raise `ulimit -v` (LimitAS=) to unlimited",
            ),
            Self::Data(limit) => write!(
                formatter,
                "they double a program's data, so raise `ulimit -d` (LimitDATA=) from {} to {}",
                limit >> 10,
                widened(RLIMIT_DATA, *limit) >> 10
            ),
            Self::Overcommit => formatter.write_str(
                "they double the memory that a program commits, so raise vm.overcommit_ratio or set \
                 vm.overcommit_memory to 0",
            ),
        }
    }
}
