//! What each system call does with its arguments. The runtime copies by this, and the analyzer follows it.

mod absent;
pub mod ioctls;
mod multiplexed;
mod signature;
mod subsystems;
mod table;

pub use absent::is_absent;
pub use signature::{Argument, Pointer, Signature, Size};
pub use subsystems::{IPC_STAT, SET_MODE_FILTER, SET_MODE_STRICT};

/// The thread that makes a call. Only what decides the call's meaning is asked for.
pub trait Caller {
    /// Positions count from zero.
    fn argument(&self, position: usize) -> u64;

    /// The number of `width` bytes, two or four, at `address`. An error is an `errno`.
    fn read(&self, address: u64, width: u8) -> Result<u32, u32>;

    fn semaphore_count(&self, set: u64) -> Result<u64, u32>;
}

/// Why a call has no [`Signature`].
#[derive(Clone, Copy, Debug)]
pub enum Unknown {
    Call,
    Operation { call: &'static str, operation: u32 },
}

pub fn signature(number: u32, caller: &impl Caller) -> Result<Signature, Unknown> {
    table::signature(number).map_or_else(|| multiplexed::signature(number, caller), Ok)
}
