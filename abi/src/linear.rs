//! The state of a linearized run, in which a thread takes both ways at secret branches.
//!
//! One *path* runs at a time, and the others wait, each where it is to go on. A secret predicate says which
//! is the real one; the rest are decoys. A path logs the words that it overwrites, and they are *settled*
//! before another path sees them: a decoy's get their old values back. A run that cannot go on is
//! *abandoned*, and all that it did is undone.

use core::ops::Range;

use crate::layout::THREAD_AREA_SIZE;

/// The offsets in a thread's area that hold what follows.
pub const SPACE: Range<u64> = THREAD_AREA_SIZE - (28 << 20)..THREAD_AREA_SIZE;

/// One [`Frame`] for each call in which paths wait, from the end down.
pub const FRAMES: Range<u64> = SPACE.start..SPACE.start + (4 << 20);

/// The [`Entry`]s, from the start up.
pub const LOG: Range<u64> = FRAMES.end..SPACE.end;

/// How many backward jumps and indirect branches one run may take. A decoy can be an endless loop.
pub const FUEL: u32 = 1 << 21;

/// What each call adds to [`State::awaited`].
pub const CALL: u32 = 256;

/// [`State::awaited`] before the run has a frame, and after.
pub const NO_FRAME: u32 = 1 << 30;

/// The most stations, and the most loop tests, that one frame has. Stations count from 1.
pub const MOST_STATIONS: usize = 63;

pub const REST_SLOTS: usize = 17;

pub const RED_ZONE: u64 = 128;

/// A secret. The mask is stored first.
#[repr(C, align(16))]
pub struct Pair {
    pub mask: u64,
    pub masked: u64,
}

#[repr(C)]
pub struct Registers {
    /// In the processor's numbering. That of the stack pointer holds the flags.
    pub general: [Pair; 16],
    pub vectors: [crate::thread::Spill; 16],
}

/// Signals wait while a run is under way, so a thread has only one.
#[repr(C)]
pub struct State {
    /// 1 on the real path, and 0 on a decoy.
    pub real: Pair,
    /// Not zero once the real path has left what the profile saw, and has gone on with a wrong value.
    pub failed: Pair,
    /// Zero outside a run. Within one: the first station of the innermost frame at which a path waits, plus
    /// [`CALL`] for each call that has been made since that frame's own.
    pub awaited: u32,
    pub fuel: u32,
    /// The offsets of the innermost frame, of the log's end, and of the last entry that is not settled.
    pub frame: u64,
    pub log: u64,
    pub unsettled: u64,
    /// The stack below this address holds nothing that a waiting path needs.
    pub floor: u64,
    /// Scratch, such as the end of the bytes that are being logged.
    pub end: u64,
    /// Set by the runtime when it has mapped [`SPACE`].
    pub has_space: u32,
    /// Set by the runtime when a signal has come during the run.
    pub signal_waits: u32,
    pub rests: [Rest; REST_SLOTS],
    /// What the run started with.
    pub stack: u64,
    pub registers: Registers,
}

/// A branch whose run was abandoned at some cost, and for how many executions it starts no other. That
/// keeps the time for a long loop linear.
#[repr(C)]
pub struct Rest {
    pub branch: u32,
    pub executions: u32,
}

/// Its [`Station`]s follow it.
#[repr(C, align(64))]
pub struct Frame {
    /// These three are as they were before the frame.
    pub real: Pair,
    pub floor: u64,
    pub awaited: u32,
    /// A bit for each station at which a path waits.
    pub occupied: u64,
    /// While a tail call is under way, where its function returns to.
    pub return_address: u64,
    /// How often each loop test has sent a path on.
    pub iterations: [u32; MOST_STATIONS],
}

/// The paths that wait at one place, merged into one.
#[repr(C, align(64))]
pub struct Station {
    pub real: Pair,
    pub stack: u64,
    /// The log's end when the first of them came. Earlier entries are common to all.
    pub mark: u64,
    pub registers: Registers,
}

/// One aligned word that a path has overwritten.
#[repr(C)]
pub struct Entry {
    pub address: u64,
    pub mask: u64,
    /// Under the mask: the word's old value, whether the path was the real one, and [`State::unsettled`]
    /// as it was.
    pub before: u64,
    pub real: u32,
    pub previous: u32,
}
