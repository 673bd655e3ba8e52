//! The signal by which a thread is asked to come to a boundary.

/// glibc and musl keep this signal for themselves, so programs cannot block it, and debuggers pass it on.
pub const TICK: u32 = 33;

/// The value by which a tick is told from the C library's uses of the signal.
pub const TICK_MARK: u64 = u64::from_le_bytes(*b"cfx turn");

/// Which word of a `siginfo` holds that value.
pub const MARK_WORD: usize = 3;

/// A `siginfo`.
pub const INFO: [u64; 16] = {
    const SI_QUEUE: i32 = -1;
    let mut words = [0; 16];
    (words[0], words[1], words[MARK_WORD]) = (TICK as u64, SI_QUEUE as u32 as u64, TICK_MARK);
    words
};
