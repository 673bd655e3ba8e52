//! Words that the kernel reads in place: futexes, robust lists and thread IDs.
//!
//! Other threads may be reading such a word, so its mask stays wherever the kernel only compares it. Where
//! the kernel changes the word, its owner unmasks it. Any other thread that reads it in that instant fails
//! its compare-and-swap or its wait, and tries again.

use linux_raw_sys::errno::{EDEADLK, ETIMEDOUT};
use linux_raw_sys::general::{
    __NR_execve, __NR_execveat, __NR_exit, __NR_exit_group, __NR_futex, __NR_set_robust_list,
    __NR_set_tid_address, CLOCK_MONOTONIC, CLOCK_REALTIME, FUTEX_CMD_MASK, FUTEX_CMP_REQUEUE,
    FUTEX_CMP_REQUEUE_PI, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_PRIVATE_FLAG, FUTEX_TID_MASK,
    FUTEX_WAIT, FUTEX_WAIT_BITSET, FUTEX_WAIT_PRIVATE, FUTEX_WAIT_REQUEUE_PI, ROBUST_LIST_LIMIT,
};

use crate::linux::{Arguments, Errno, Result};
use crate::memory::access;
use crate::signals::RESTART;
use crate::thread::Thread;

/// What the kernel will use when the thread ends. Zero stands for none.
#[derive(Clone, Copy, Default)]
pub struct ExitWords {
    pub thread_id: u64,
    pub robust_list: u64,
}

/// Gives the arguments with which a call means to the kernel what it meant to the program.
pub fn prepare(thread: &mut Thread, number: u32, mut arguments: Arguments) -> Arguments {
    let [address, operation, ..] = arguments;
    #[expect(non_upper_case_globals, reason = "the kernel's names")]
    match number {
        __NR_futex => {
            let expected = match operation as u32 & FUTEX_CMD_MASK as u32 {
                FUTEX_WAIT | FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI => 2,
                FUTEX_CMP_REQUEUE | FUTEX_CMP_REQUEUE_PI => 5,
                _ => return arguments,
            };
            arguments[expected] ^= u64::from(access::mask_of_word(address));
        }
        __NR_set_tid_address => thread.exit_words.thread_id = address,
        __NR_set_robust_list => {
            thread.exit_words.robust_list = address;
            // Now, because a thread that is killed makes no last call.
            unmask_robust_list(thread);
        }
        __NR_exit | __NR_exit_group | __NR_execve | __NR_execveat => {
            access::unmask_word(thread, thread.exit_words.thread_id);
            unmask_robust_list(thread);
        }
        _ => {}
    }
    arguments
}

/// Whether the call waits for a priority-inheriting lock that the kernel cannot read.
pub fn locks_masked_word([address, operation, ..]: Arguments) -> bool {
    matches!(operation as u32 & FUTEX_CMD_MASK as u32, FUTEX_LOCK_PI | FUTEX_LOCK_PI2)
        && access::mask_of_word(address) != 0
}

/// Polls for such a lock, and unmasks it once it is this thread's. An owner checks the word with a plain
/// load and takes a wrong value for an error, so no waiter may unmask it.
pub fn lock_masked_word(
    thread: &Thread,
    [address, operation, _, deadline, ..]: Arguments,
) -> Result {
    const PAUSE: [u64; 2] = [0, 100_000];
    // SAFETY: touches no memory.
    let own_id = unsafe { syscall!(__NR_gettid) }? as u32;
    let take = |word: u32| (word & FUTEX_TID_MASK == 0).then_some(word | own_id);
    let (word, is_taken) = access::update_word(address, take)?;
    if is_taken {
        access::unmask_word(thread, address);
        return Ok(0);
    }
    if word & FUTEX_TID_MASK == own_id {
        return Err(Errno(EDEADLK));
    }
    if deadline != 0 {
        let is_monotonic = operation as u32 & !FUTEX_PRIVATE_FLAG == FUTEX_LOCK_PI2;
        let (clock, mut now) =
            (if is_monotonic { CLOCK_MONOTONIC } else { CLOCK_REALTIME }, [0_u64; 2]);
        // SAFETY: the kernel writes only `now`.
        unsafe { syscall!(__NR_clock_gettime, clock, &raw mut now) }?;
        if now >= access::read(deadline)? {
            return Err(Errno(ETIMEDOUT));
        }
    }
    let (never_woken, pause) = (0_u32, PAUSE);
    // SAFETY: the kernel only reads the two.
    let _ = unsafe {
        syscall!(__NR_futex, &raw const never_woken, FUTEX_WAIT_PRIVATE, 0, &raw const pause)
    };
    Err(RESTART)
}

/// The list's entries are locks that this thread holds, so no other changes their links.
fn unmask_robust_list(thread: &Thread) {
    /// The lowest bit of a link marks a priority-inheriting lock.
    const LINK: u64 = !1;
    let head = thread.exit_words.robust_list;
    if head == 0 {
        return;
    }
    let unmasked = |address: u64| {
        access::unmask_word(thread, address);
        access::unmask_word(thread, address.wrapping_add(4));
        access::read::<u64>(address).ok()
    };
    let [Some(first), Some(lock_offset), Some(pending)] =
        [0, 8, 16].map(|offset| unmasked(head.wrapping_add(offset)))
    else {
        return;
    };
    let links = core::iter::successors(Some(first), |entry| unmasked(entry & LINK));
    let held = links.take_while(|entry| entry & LINK != head).take(ROBUST_LIST_LIMIT as usize);
    for entry in held.chain([pending]).filter(|entry| *entry != 0) {
        access::unmask_word(thread, (entry & LINK).wrapping_add(lock_offset));
    }
}
