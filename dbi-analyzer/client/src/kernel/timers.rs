//! Slows down timers on processor time, which a server's watchdog uses to find a thread that is stuck.

use alloc::collections::BTreeSet;

use linux_raw_sys::general::{
    __NR_timer_create, __NR_timer_settime, CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID,
    TIMER_ABSTIME,
};

use super::{Decision, SystemCall};
use crate::platform::{Mutex, read_u32, read_u64, recover_after_fork};

/// About how much slower a hardened program runs under the analyzer than its original runs alone.
const SLOWDOWN: u64 = 500;

/// A shorter timer is a profiler's or a scheduler's, for which the program may be waiting.
const SHORTEST_WATCHDOG_NANOSECONDS: u64 = 100_000_000;

const NANOSECONDS: u64 = 1_000_000_000;

static ON_PROCESSOR_TIME: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

pub fn after_fork() {
    recover_after_fork(&ON_PROCESSOR_TIME);
}

/// For a call that succeeded.
pub fn account(call: &SystemCall) {
    let [clock, _, timer, ..] = call.arguments;
    if call.number == __NR_timer_create
        && let Some(timer) = read_u32(timer)
    {
        let mut timers = ON_PROCESSOR_TIME.lock();
        // The clocks of particular threads and processes have negative numbers.
        if matches!(clock as u32, CLOCK_PROCESS_CPUTIME_ID | CLOCK_THREAD_CPUTIME_ID)
            || (clock as i32) < 0
        {
            timers.insert(timer);
        } else {
            timers.remove(&timer);
        }
    }
}

/// For `timer_settime`.
pub fn prepare(call: &mut SystemCall) -> Decision {
    let mut arguments = call.arguments;
    let [timer, flags, setting, ..] = arguments;
    if flags as u32 & TIMER_ABSTIME == 0
        && ON_PROCESSOR_TIME.lock().contains(&(timer as u32))
        && let [Some(interval), Some(first)] = [setting, setting.wrapping_add(16)].map(stretched)
    {
        call.buffer = [interval, first].concat();
        arguments[2] = call.buffer.as_ptr() as u64;
        return Decision::Replace(__NR_timer_settime, arguments);
    }
    Decision::Make
}

/// `None` for a `timespec` that the kernel will refuse, or that is far off as it is.
fn stretched(address: u64) -> Option<[u64; 2]> {
    let fraction = read_u64(address.wrapping_add(8)).filter(|&it| it < NANOSECONDS)?;
    let time = read_u64(address)?.checked_mul(NANOSECONDS)?.checked_add(fraction)?;
    let time = time.checked_mul(if time < SHORTEST_WATCHDOG_NANOSECONDS { 1 } else { SLOWDOWN })?;
    Some([time / NANOSECONDS, time % NANOSECONDS])
}
