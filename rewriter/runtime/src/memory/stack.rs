//! The first thread's stack, which is as large as `RLIMIT_STACK` says at any time.

use cfx_abi::layout::PAGE;
use linux_raw_sys::general::{MADV_NOHUGEPAGE, MAP_NORESERVE, RLIMIT_STACK};

use super::shadow;
use crate::limits;
use crate::linux::Result;
use crate::process::Process;

/// Stands in for `ulimit -s unlimited`.
const LARGEST_STACK: u64 = 4 << 30;
const GUARD: u64 = 1 << 20;

impl Process {
    /// Returns the stack's top.
    pub fn map_stack(&mut self) -> Result {
        let bottom = self.memory.find_room(GUARD + LARGEST_STACK, PAGE)?;
        let top = bottom + GUARD + LARGEST_STACK;
        self.memory.free.remove(&(bottom..top));
        self.memory.stack = top..top;
        self.grow_stack_to_limit().map(|()| top)
    }

    pub fn grow_stack_to_limit(&mut self) -> Result<()> {
        let limits = limits::in_force(RLIMIT_STACK)?;
        let stack = self.memory.stack.clone();
        let bottom = stack.end - limits[0].min(LARGEST_STACK).next_multiple_of(PAGE);
        if bottom < stack.start {
            self.map_own(&(bottom..stack.start), MAP_NORESERVE)?;
            self.memory.stack.start = bottom;
            // The kernel's own stacks grow by pages. A huge page and its masks would be 4 MiB, mostly unused.
            // SAFETY: the advice changes no contents.
            let _ =
                unsafe { syscall!(__NR_madvise, bottom, stack.start - bottom, MADV_NOHUGEPAGE) };
            shadow::hint(&(bottom..stack.start), MADV_NOHUGEPAGE);
        }
        Ok(())
    }
}
