//! Signals.
//!
//! The kernel delivers each handled signal to the runtime, on a stack of the runtime's. The runtime
//! waits until the program is between two instructions, and then builds a masked frame on the
//! program's stack. SIGSEGV and SIGTRAP always come to the runtime, which needs them itself.

mod actions;
mod arrival;
mod context;
mod frame;
mod masks;
mod shared_files;

use linux_raw_sys::general::{SIGSEGV, SIGTRAP};

pub use actions::{Actions, set_action};
pub use arrival::{RESTART, interruptible_call};
pub use frame::{FRAME_GROWTH, return_from_handler, set_alternate_stack};
pub use masks::{SignalSet, block_all, change_mask, restore_mask};

use crate::thread::{SIGNAL_STACK_END, SIGNAL_STACK_START, Thread};
use context::{Info, Stack};

const OWNED: [u32; 2] = [SIGSEGV, SIGTRAP];

#[derive(Default)]
#[repr(C)]
pub struct ThreadSignals {
    /// Whether `waiting` holds a signal. All others are blocked meanwhile.
    has_waiting: bool,
    waiting: Waiting,
    /// How many more instructions to single-step in search of a boundary.
    steps_left: u32,
    /// What the program set with `sigaltstack`.
    alternate_stack: Stack,
    /// Whether the program believes that SIGSEGV is blocked, which it never is.
    pub blocks_faults: bool,
    /// Whether `private_actions` apply: the thread shares memory with the process, but not handlers.
    pub has_private_actions: bool,
    pub private_actions: Actions,
    /// The mask that a new thread starts with.
    pub initial_mask: SignalSet,
}

#[derive(Clone, Copy, Default)]
struct Waiting {
    info: Info,
    /// The mask that was in force when it arrived.
    mask: SignalSet,
}

impl ThreadSignals {
    pub fn is_waiting(&self) -> bool {
        // SAFETY: the field is valid; the read is volatile because a signal handler sets it.
        unsafe { (&raw const self.has_waiting).read_volatile() }
    }
}

/// Prepares the first thread.
pub fn take_over(thread: &mut Thread) {
    use_own_stack(thread);
    actions::claim_owned_signals();
    let inherited = block_all();
    thread.signals.blocks_faults = inherited.contains(SIGSEGV);
    restore_mask(inherited);
}

fn own_stack(thread: &Thread) -> Stack {
    Stack {
        start: thread.address + SIGNAL_STACK_START,
        flags: 0,
        size: SIGNAL_STACK_END - SIGNAL_STACK_START,
    }
}

pub fn use_own_stack(thread: &Thread) {
    let stack = own_stack(thread);
    // SAFETY: that part of the thread's area has no other use.
    if let Err(error) = unsafe { syscall!(__NR_sigaltstack, &raw const stack, 0) } {
        stop!("cannot set a stack for signals: {error}");
    }
}
