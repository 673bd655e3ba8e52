//! The conditional branches that a secret has decided. Their streaks count public executions too, since
//! a loop is as long as all its iterations.

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::commons::mix;

/// By a hash of the address, so a branch may be listed in vain.
static LISTED: [AtomicBool; 1 << 18] = [const { AtomicBool::new(false) }; _];

/// Compiled code reads it as well.
#[inline]
pub fn flag(address: u64) -> &'static AtomicBool {
    &LISTED[mix(address) as usize % LISTED.len()]
}

pub fn add(address: u64) {
    flag(address).store(true, Relaxed);
}
