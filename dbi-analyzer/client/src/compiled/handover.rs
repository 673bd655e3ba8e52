//! What compiled code and the interpreter tell each other.

use core::mem::offset_of;

use cfx_taint::compile::{Loan, STATE, at};
use iced_x86::MemoryOperand;

use crate::thread::Thread;

/// In [`Handover::refused`]: no compiled code may run until the interpreter has.
pub const REFUSE_ALL: u32 = 1 << 16;

/// In [`Handover::stop`], with a length: all is done but the store.
pub const STORE_IS_LEFT: u64 = 1 << 30;

/// In [`Handover::stop`], with a position: that rule's secret address has been reported.
pub const ADDRESS_IS_REPORTED: u64 = 1 << 29;

#[derive(Default)]
pub struct Handover {
    /// [`Loan::origins`].
    pub origins: u32,
    /// [`Loan::refused`], and [`REFUSE_ALL`].
    pub refused: u32,
    /// The number of the segment that compiled code ran last, or 0 if none has run since the interpreter.
    pub last_segment: u64,
    /// 0, or what compiled code left undone: 1 more than the position of a rule, or [`STORE_IS_LEFT`].
    pub stop: u64,
    pub store_address: u64,
    pub store_taint: u64,
    /// Falls with the work done. Below zero the thread is due to pass through DynamoRIO's dispatcher.
    pub until_dispatch: i64,
    /// [`super::cache::PageCache::address`].
    pub page_cache: u64,
}

/// How far [`STATE`] points into a [`Thread`].
pub const STATE_OFFSET: usize = offset_of!(Thread, registers) + Loan::BIAS;

/// The operand for a field of the thread.
macro_rules! thread_field {
    ($($name:tt)+) => {
        $crate::compiled::handover::at_offset(core::mem::offset_of!($crate::thread::Thread, $($name)+))
    };
}
pub(super) use thread_field;

pub fn at_offset(offset: usize) -> MemoryOperand {
    at(STATE, offset as i64 - STATE_OFFSET as i64)
}
