//! Signals.
//!
//! The kernel delivers each handled signal to the runtime, on a stack of the runtime's. The runtime
//! waits until the program is between two instructions, and then builds a masked frame on the
//! program's stack. SIGSEGV, SIGBUS, SIGTRAP and [`TICK`] always come to the runtime, which needs them itself.

mod actions;
mod arrival;
mod claims;
mod context;
mod frame;
mod masks;
mod shared_files;
mod ticks;

use core::mem::take;

use cfx_abi::layout::SIGNAL_STACK;
use cfx_abi::tick::TICK;
use linux_raw_sys::general::{SIGBUS, SIGSEGV, SIGTRAP};

pub use actions::{Actions, set_action};
pub use arrival::{RESTART, interruptible_call};
pub use frame::{FRAME_GROWTH, PLAIN_FLAGS, return_from_handler, set_alternate_stack};
pub use masks::{SignalSet, block_all, change_mask, restore_mask};
pub use ticks::{drop_pending_ticks, send_tick};

use crate::syscalls::Buffer;
use crate::thread::Thread;
use context::{Info, Stack};

const OWNED: [u32; 4] = [SIGSEGV, SIGBUS, SIGTRAP, TICK];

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
    /// What the current call blocks while it waits, in place of the thread's mask.
    pub wait_mask: Option<SignalSet>,
    /// How many bytes of unmasked registers the latest signals left on the runtime's signal stack.
    stale_frame: u64,
    /// What the latest return from a handler left in the bounce buffer.
    stale_copy: Buffer,
    /// The mask that a new thread starts with.
    pub initial_mask: SignalSet,
}

#[derive(Clone, Copy, Default)]
struct Waiting {
    info: Info,
    /// The mask that was in force when it arrived.
    mask: SignalSet,
    /// That of the call which it interrupted. The handler runs under it, and returns to `mask`.
    wait_mask: Option<SignalSet>,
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

/// Forgets what earlier calls and signals left.
pub fn prepare_for_call(thread: &mut Thread) {
    let signals = &mut thread.signals;
    signals.wait_mask = None;
    if signals.stale_frame | signals.stale_copy.length != 0 {
        let (frame, copy) = (take(&mut signals.stale_frame), take(&mut signals.stale_copy));
        // A signal that comes meanwhile is done with its frame before this goes on.
        Buffer { address: thread.address + SIGNAL_STACK.end - frame, length: frame }.wipe();
        copy.wipe();
    }
}

fn own_stack(thread: &Thread) -> Stack {
    Stack {
        start: thread.address + SIGNAL_STACK.start,
        flags: 0,
        size: SIGNAL_STACK.end - SIGNAL_STACK.start,
    }
}

pub fn use_own_stack(thread: &Thread) {
    let stack = own_stack(thread);
    // SAFETY: that part of the thread's area has no other use.
    if let Err(error) = unsafe { syscall!(__NR_sigaltstack, &raw const stack, 0) } {
        stop!("cannot set a stack for signals: {error}");
    }
}
