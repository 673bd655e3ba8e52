//! The first thread's stack, which is as large as `RLIMIT_STACK` says at any time.

use cfx_abi::layout::PAGE;
use linux_raw_sys::general::{MAP_NORESERVE, PROT_NONE, PROT_READ, PROT_WRITE, RLIMIT_STACK};

use super::Request;
use crate::linux::Result;
use crate::process::Process;

/// Stands in for `ulimit -s unlimited`.
const LARGEST_STACK: u64 = 4 << 30;
const GUARD: u64 = 1 << 20;

impl Process {
    /// Returns the stack's top.
    pub fn map_stack(&mut self) -> Result {
        let room = Request::anonymous(0, GUARD + LARGEST_STACK, PROT_NONE, MAP_NORESERVE);
        let top = self.map(&room, 0)? + room.length;
        self.memory.stack = top..top;
        self.grow_stack_to_limit().map(|()| top)
    }

    pub fn grow_stack_to_limit(&mut self) -> Result<()> {
        let mut limits = [0_u64; 2];
        // SAFETY: the kernel writes only `limits`.
        unsafe { syscall!(__NR_getrlimit, RLIMIT_STACK, &raw mut limits) }?;
        let stack = self.memory.stack.clone();
        let bottom = stack.end - limits[0].min(LARGEST_STACK).next_multiple_of(PAGE);
        if bottom < stack.start {
            self.protect(bottom, stack.start - bottom, PROT_READ | PROT_WRITE)?;
            self.memory.stack.start = bottom;
        }
        Ok(())
    }
}
