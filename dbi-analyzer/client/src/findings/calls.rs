//! Follows a thread's calls and returns.
//!
//! What a return restores is filed under the stack slot of its return address. So it needs no frame
//! pointers or unwind tables, and a thread may switch stacks.

use super::contexts::{self, Context, ROOT};
use crate::code::segment::{Segment, Transfer};
use crate::platform::ZeroedPages;

pub const RETURNS: usize = 1 << 14;
pub const CALLEES: usize = 1 << 12;

/// No function's frame is larger. A stack pointer that is further from a return address is on another stack.
pub const NEAR: u64 = 8 << 20;

/// Compiled code uses every field as well.
pub struct Calls {
    /// A [`Context`].
    pub context: u64,
    /// Where the innermost return address lies.
    pub slot: u64,
    pub tables: ZeroedPages<Tables>,
}

#[repr(C)]
pub struct Tables {
    /// By slot. A call replaces the entry of one that is a multiple of 128 KiB away.
    pub returns: [Return; RETURNS],
    /// Recent answers of [`contexts::enter`].
    pub callees: [Callee; CALLEES],
}

#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub struct Return {
    /// 0 once the call has returned.
    pub slot: u64,
    pub outer_context: u64,
    pub outer_slot: u64,
}

#[repr(C)]
pub struct Callee {
    /// The caller's context, and below it the number of the segment that calls.
    pub key: u64,
    pub context: u64,
}

impl Callee {
    /// Plus the caller's context: the entry's position.
    pub fn spread(segment: u32) -> usize {
        (segment.wrapping_mul(0x9e37_79b9) >> 16) as usize
    }
}

impl Calls {
    pub fn new() -> Self {
        // SAFETY: the tables are plain integers.
        Self { context: ROOT.into(), slot: 0, tables: unsafe { ZeroedPages::new() } }
    }

    #[inline]
    pub fn context(&self) -> Context {
        self.context as Context
    }

    /// Just before the segment's last instruction.
    #[inline]
    pub fn follow(&mut self, segment: &Segment, stack_pointer: u64) {
        match segment.transfer {
            None => {}
            Some(Transfer::Call { return_address, slot }) => {
                let key = self.context << 32 | u64::from(segment.number);
                let position = (self.context as usize + Callee::spread(segment.number)) % CALLEES;
                if self.tables.callees[position].key != key {
                    let context = contexts::enter(self.context(), segment.place(return_address));
                    self.tables.callees[position] = Callee { key, context: context.into() };
                }
                self.enter(
                    self.tables.callees[position].context,
                    stack_pointer.wrapping_add_signed(slot.into()),
                );
            }
            Some(Transfer::Return { slot }) => {
                self.leave(stack_pointer.wrapping_add_signed(slot.into()))
            }
            Some(Transfer::IndirectJump) => self.jump(stack_pointer),
        }
    }

    /// A signal handler starts, with its return address in `slot`. It is no part of what it interrupts.
    pub fn interrupt(&mut self, slot: u64) {
        self.enter(ROOT.into(), slot);
    }

    /// Its frame is used up.
    pub fn leave_interruption(&mut self, slot: u64) {
        self.pop(slot);
    }

    fn entry(&mut self, slot: u64) -> &mut Return {
        &mut self.tables.returns[(slot / 8) as usize % RETURNS]
    }

    fn enter(&mut self, context: u64, slot: u64) {
        *self.entry(slot) = Return { slot, outer_context: self.context, outer_slot: self.slot };
        (self.context, self.slot) = (context, slot);
    }

    /// Returns through `slot`, or takes back a call that faulted.
    pub fn leave(&mut self, slot: u64) {
        if !self.pop(slot) {
            self.jump(slot.wrapping_add(8));
        }
    }

    fn pop(&mut self, slot: u64) -> bool {
        let entry = *self.entry(slot);
        let is_known = entry.slot == slot && slot != 0;
        if is_known {
            self.entry(slot).slot = 0;
            (self.context, self.slot) = (entry.outer_context, entry.outer_slot);
        }
        is_known
    }

    /// Drops the calls that a jump has left, as `longjmp` does. Their entries stay, since a coroutine
    /// may come back to them. Where the thread has gone to an unknown stack, no call is left.
    pub fn jump(&mut self, stack_pointer: u64) {
        for _ in 0..RETURNS {
            if self.slot.wrapping_sub(stack_pointer) <= NEAR {
                return;
            }
            let (slot, entry) = (self.slot, *self.entry(self.slot));
            if entry.slot != slot || slot == 0 {
                break;
            }
            (self.context, self.slot) = (entry.outer_context, entry.outer_slot);
        }
        (self.context, self.slot) = (ROOT.into(), stack_pointer);
    }
}
