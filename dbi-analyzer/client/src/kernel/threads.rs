//! Carries register taint from a thread to one that it starts in the same memory.

use alloc::collections::BTreeMap;

use cfx_taint::Registers;
use linux_raw_sys::general::{
    __NR_clone, __NR_clone3, __NR_vfork, CLONE_VFORK, CLONE_VM, clone_args,
};

use super::SystemCall;
use crate::counts;
use crate::platform::{Mutex, read_u64, recover_after_fork, stack_pointer};
use crate::thread::Thread;

/// By the stack pointer that the new thread starts with.
static BEQUESTS: Mutex<BTreeMap<u64, Registers>> = Mutex::new(BTreeMap::new());

/// Before a call that starts a thread or a process.
pub fn prepare(call: &mut SystemCall, thread: &mut Thread) {
    let [first, second, ..] = call.arguments;
    let read = |address| read_u64(address).unwrap_or(0);
    let (flags, stack) = match call.number {
        __NR_clone => (first, second),
        __NR_clone3 => {
            let size = read(field!(first, clone_args, stack_size));
            (read(first), read(field!(first, clone_args, stack)).wrapping_add(size))
        }
        __NR_vfork => ((CLONE_VM | CLONE_VFORK).into(), 0),
        _ => (0, 0),
    };
    call.copies_process = flags & u64::from(CLONE_VM) == 0;
    if call.copies_process {
        counts::expect_company();
    }
    if flags & u64::from(CLONE_VM) != 0
        && let Some(stack) = if stack == 0 { stack_pointer() } else { Some(stack) }
    {
        BEQUESTS.lock().insert(stack, thread.registers.clone());
    }
}

/// For a thread that is starting.
pub fn inherited_registers() -> Registers {
    stack_pointer().and_then(|stack| BEQUESTS.lock().remove(&stack)).unwrap_or_default()
}

pub fn after_fork() {
    recover_after_fork(&BEQUESTS);
}
