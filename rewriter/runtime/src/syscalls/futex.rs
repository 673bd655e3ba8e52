//! Words that the kernel uses in place: futexes, robust lists and thread IDs.
//!
//! Any store beside such a word may change its mask. So the kernel only compares it, under the mask that it
//! has at the time, and the runtime does all that changes it. In a shared file there are no masks, and
//! other programs may take part, so there the kernel does everything.

use linux_raw_sys::errno::{EAGAIN, EDEADLK, EINTR, ENOSYS, EPERM, ETIMEDOUT};
use linux_raw_sys::general::{
    __NR_futex, FUTEX_BITSET_MATCH_ANY, FUTEX_CLOCK_REALTIME, FUTEX_CMD_MASK, FUTEX_CMP_REQUEUE,
    FUTEX_CMP_REQUEUE_PI, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_OWNER_DIED, FUTEX_PRIVATE_FLAG,
    FUTEX_TID_MASK, FUTEX_TRYLOCK_PI, FUTEX_UNLOCK_PI, FUTEX_WAIT, FUTEX_WAIT_BITSET,
    FUTEX_WAIT_REQUEUE_PI, FUTEX_WAITERS, FUTEX_WAKE, FUTEX_WAKE_OP, ROBUST_LIST_LIMIT,
};

use cfx_abi::syscalls::Signature;

use super::marshal;
use crate::linux::{Arguments, Errno, Result};
use crate::memory::{access, has_shared_files, has_shared_masks};
use crate::process::PROCESS;
use crate::signals::{RESTART, interruptible_call};
use crate::thread::Thread;

const EVERYONE: u64 = i32::MAX as u64;

/// What is to be done when the thread ends. Zero stands for none.
#[derive(Clone, Copy, Default)]
pub struct ExitWords {
    pub thread_id: u64,
    pub robust_list: u64,
}

pub fn call(thread: &mut Thread, mut arguments: Arguments, signature: Signature) -> Result {
    let [address, operation, count, other_count, other, encoded] = arguments;
    let (command, private) =
        (operation as u32 & FUTEX_CMD_MASK as u32, operation as u32 & FUTEX_PRIVATE_FLAG);
    let has_masks = |address| !PROCESS.lock().memory.shared_files.contains(address);
    match command {
        FUTEX_LOCK_PI | FUTEX_LOCK_PI2 | FUTEX_TRYLOCK_PI if has_masks(address) => {
            return lock(address, command, operation as u32, other_count);
        }
        FUTEX_UNLOCK_PI if has_masks(address) => {
            let own = own_id()?;
            let (_, was_own) =
                access::update_word(address, |word| (word & FUTEX_TID_MASK == own).then_some(0))?;
            return if was_own {
                wake(address, private, EVERYONE).and(Ok(0))
            } else {
                Err(Errno(EPERM))
            };
        }
        FUTEX_WAKE_OP if has_masks(other) => {
            let also = operate(other, encoded as u32)?;
            let woken = wake(address, private, count)?;
            return Ok(woken + if also { wake(other, private, other_count)? } else { 0 });
        }
        FUTEX_WAIT_REQUEUE_PI | FUTEX_CMP_REQUEUE_PI if has_masks(other) => {
            return Err(Errno(ENOSYS));
        }
        _ => {}
    }
    let position = match command {
        FUTEX_WAIT | FUTEX_WAIT_BITSET | FUTEX_WAIT_REQUEUE_PI => 2,
        FUTEX_CMP_REQUEUE | FUTEX_CMP_REQUEUE_PI => 5,
        _ => return marshal::call(thread, __NR_futex, arguments, signature),
    };
    let (expected, mask) = (arguments[position] as u32, access::mask::<u32>(address).unwrap_or(0));
    arguments[position] ^= u64::from(mask);
    match marshal::call(thread, __NR_futex, arguments, signature) {
        // Only the mask has changed.
        Err(Errno(EAGAIN))
            if access::mask(address) != Ok(mask) && access::read(address) == Ok(expected) =>
        {
            Err(RESTART)
        }
        result => result,
    }
}

fn own_id() -> Result<u32> {
    // SAFETY: touches no memory.
    unsafe { syscall!(__NR_gettid) }.map(|id| id as u32)
}

fn wake(address: u64, private: u32, count: u64) -> Result {
    // SAFETY: the kernel does not touch the word.
    unsafe { syscall!(__NR_futex, address, FUTEX_WAKE | private, count) }
}

/// Takes a priority-inheriting lock, or waits for a change and has the call made again. Turns go round in
/// order, so there is no priority to inherit.
fn lock(address: u64, command: u32, operation: u32, deadline: u64) -> Result {
    /// The kernel wakes nobody when the owner of such a lock is killed.
    const LONGEST_WAIT: [u64; 2] = [0, 100_000_000];
    let own = own_id()?;
    let take_or_announce = |word: u32| match word & FUTEX_TID_MASK {
        0 => Some(word | own),
        owner => (owner != own && command != FUTEX_TRYLOCK_PI).then_some(word | FUTEX_WAITERS),
    };
    let (word, _) = access::update_word(address, take_or_announce)?;
    match word & FUTEX_TID_MASK {
        0 => return Ok(0),
        owner if owner == own => return Err(Errno(EDEADLK)),
        _ if command == FUTEX_TRYLOCK_PI => return Err(Errno(EAGAIN)),
        _ => {}
    }
    let clock = if command == FUTEX_LOCK_PI {
        FUTEX_CLOCK_REALTIME
    } else {
        operation & FUTEX_CLOCK_REALTIME
    };
    let (wait, time) = match deadline {
        0 => (FUTEX_WAIT, LONGEST_WAIT),
        _ => (FUTEX_WAIT_BITSET | clock, access::read(deadline)?),
    };
    let (wait, expected) = (
        wait | operation & FUTEX_PRIVATE_FLAG,
        (word | FUTEX_WAITERS) ^ access::mask::<u32>(address)?,
    );
    let arguments = [
        address,
        wait.into(),
        expected.into(),
        &raw const time as u64,
        0,
        FUTEX_BITSET_MATCH_ANY.into(),
    ];
    // SAFETY: the kernel only reads the word and the time.
    match unsafe { interruptible_call(__NR_futex, &arguments) } {
        Ok(_) | Err(Errno(EAGAIN | EINTR)) => Err(RESTART),
        Err(Errno(ETIMEDOUT)) if deadline == 0 => Err(RESTART),
        error => error,
    }
}

/// Carries out the operation of `FUTEX_WAKE_OP`. Returns whether its comparison holds.
fn operate(address: u64, encoded: u32) -> Result<bool> {
    let field = |shift: u32| (encoded << shift).cast_signed() >> 20;
    let operand = if encoded >> 31 == 0 { field(8).cast_unsigned() } else { 1 << (field(8) & 31) };
    let (old, is_known) = access::update_word(address, |old| {
        let results =
            [operand, old.wrapping_add(operand), old | operand, old & !operand, old ^ operand];
        results.get(encoded as usize >> 28 & 7).copied()
    })?;
    let (old, bound) = (old.cast_signed(), field(20));
    let outcomes =
        [old == bound, old != bound, old < bound, old <= bound, old > bound, old >= bound];
    outcomes.get(encoded as usize >> 24 & 15).copied().filter(|_| is_known).ok_or(Errno(ENOSYS))
}

/// Does what the kernel does as a thread ends: gives up its robust locks, and tells who joins it.
pub fn end_thread(thread: &mut Thread) {
    const LIST_HEAD_SIZE: u64 = 24;
    let ExitWords { thread_id, robust_list } = core::mem::take(&mut thread.exit_words);
    let own = if robust_list == 0 { 0 } else { own_id().unwrap_or(0) };
    let mut is_left_to_kernel = false;
    for_each_robust_lock(
        robust_list,
        |_| {},
        |address| {
            let abandon = |word: u32| {
                (word & FUTEX_TID_MASK == own).then_some(word & FUTEX_WAITERS | FUTEX_OWNER_DIED)
            };
            if PROCESS.lock().memory.shared_files.contains(address) {
                is_left_to_kernel = true;
            } else if access::update_word(address, abandon).is_ok() {
                let _ = wake(address, 0, EVERYONE);
            }
        },
    );
    if is_left_to_kernel {
        // The list must outlast the kernel's walk, so the kernel tells who joins, too.
        show_robust_list(robust_list);
        access::make_public::<u32>(thread_id);
        // SAFETY: the word is the program's.
        let _ = unsafe { syscall!(__NR_set_tid_address, thread_id) };
        return;
    }
    if robust_list != 0 {
        // SAFETY: touches no memory.
        let _ = unsafe { syscall!(__NR_set_robust_list, 0, LIST_HEAD_SIZE) };
    }
    if thread_id != 0 && access::write(thread_id, &0_u32).is_ok() {
        let _ = wake(thread_id, 0, 1);
    }
}

/// The kernel releases the robust locks of a process that ends, and one that is killed makes no last call.
/// That matters only where other processes can see them.
pub fn prepare_for_being_killed(thread: &Thread) {
    if has_shared_files() || has_shared_masks() {
        show_robust_list(thread.exit_words.robust_list);
    }
}

/// Lets the kernel read a robust list.
fn show_robust_list(head: u64) {
    let is_empty = |[first, _, pending]: [u64; 3]| first == head && pending == 0;
    if head == 0 || access::read_if_unmasked(head).is_some_and(is_empty) {
        return;
    }
    for_each_robust_lock(head, access::make_public::<u64>, access::make_public::<u32>);
}

/// The list's entries are locks that this thread holds, so no other changes their links.
fn for_each_robust_lock(head: u64, at_link: impl Fn(u64), at_lock: impl FnMut(u64)) {
    /// The lowest bit of a link marks a priority-inheriting lock.
    const LINK: u64 = !1;
    let follow = |address: u64| {
        at_link(address);
        access::read::<u64>(address).ok()
    };
    if head != 0
        && let [Some(first), Some(lock_offset), Some(pending)] =
            [0, 8, 16].map(|offset| follow(head.wrapping_add(offset)))
    {
        let links = core::iter::successors(Some(first), |entry| follow(entry & LINK));
        let held = links.take_while(|entry| entry & LINK != head).take(ROBUST_LIST_LIMIT as usize);
        let entries = held.chain([pending]).filter(|entry| *entry != 0);
        entries.map(|entry| (entry & LINK).wrapping_add(lock_offset)).for_each(at_lock);
    }
}
