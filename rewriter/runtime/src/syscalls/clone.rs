//! New threads and processes. Each gets a mask generator of its own.

use core::arch::asm;
use core::sync::atomic::Ordering;

use linux_raw_sys::general::{
    __NR_clone, __NR_exit, CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_PARENT_SETTID,
    CLONE_PIDFD, CLONE_SETTLS, CLONE_SIGHAND, CLONE_VFORK, CLONE_VM, SIGCHLD,
};

use crate::gate;
use crate::linux::{self, Arguments, Result};
use crate::memory::access;
use crate::process::PROCESS;
use crate::signals::{self, Actions, RESTART, SignalSet};
use crate::thread::{REUSABLE, Register, Thread};

pub const FORK: Arguments = [SIGCHLD as u64, 0, 0, 0, 0, 0];
pub const VFORK: Arguments = [(CLONE_VM | CLONE_VFORK | SIGCHLD) as u64, 0, 0, 0, 0, 0];

struct Request {
    flags: u32,
    stack: u64,
    parent_word: u64,
    child_word: u64,
    thread_pointer: u64,
}

impl Request {
    fn has(&self, flags: u32) -> bool {
        self.flags & flags != 0
    }

    /// Sets what the child's registers have that the parent's do not.
    fn apply_to(&self, child: &mut Thread) {
        child.set_register(Register::Rax, 0);
        if self.stack != 0 {
            child.set_register(Register::Rsp, self.stack);
        }
        let thread_id = if self.has(CLONE_CHILD_CLEARTID) { self.child_word } else { 0 };
        child.exit_words = super::ExitWords { thread_id, robust_list: 0 };
        if self.has(CLONE_SETTLS) {
            child.pages.block.thread_pointer = self.thread_pointer;
        }
    }
}

pub fn clone(
    thread: &mut Thread,
    [flags, stack, parent_word, child_word, thread_pointer, _]: Arguments,
) -> Result {
    let request = Request { flags: flags as u32, stack, parent_word, child_word, thread_pointer };
    let mask = signals::block_all();
    if thread.signals.is_waiting() {
        return Err(RESTART);
    }
    if request.has(CLONE_PARENT_SETTID | CLONE_PIDFD) {
        access::unmask_word(thread, parent_word);
    }
    if request.has(CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID) {
        access::unmask_word(thread, child_word);
    }
    let result = if request.has(CLONE_VM) {
        start_thread(thread, &request, mask)
    } else {
        fork(thread, &request)
    };
    signals::restore_mask(mask);
    result
}

fn fork(thread: &mut Thread, request: &Request) -> Result {
    let unchanging = PROCESS.lock();
    // SAFETY: the child has its own copy of all memory, with no other thread half-way through changing it.
    let child = unsafe {
        syscall!(
            __NR_clone,
            request.flags & !CLONE_SETTLS,
            0,
            request.parent_word,
            request.child_word
        )
    }?;
    drop(unchanging);
    if child == 0 {
        thread.reseed();
        thread.release_others();
        request.apply_to(thread);
    }
    Ok(child)
}

fn start_thread(parent: &mut Thread, request: &Request, mask: SignalSet) -> Result {
    let child = Thread::allocate()?;
    // A `vfork` child runs only while its parent waits.
    if !request.has(CLONE_VFORK) {
        parent.pages.block.alone = 0;
    }
    child.pages.block.alone = parent.pages.block.alone;
    let (from, to) = (&parent.pages.block, &mut child.pages.block);
    (to.thread_pointer, to.gate, to.unmask_lock, to.mxcsr_mask) =
        (from.thread_pointer, from.gate, from.unmask_lock, from.mxcsr_mask);
    to.saved = from.saved.clone();
    child.continuation = parent.continuation;
    request.apply_to(child);
    child.is_vfork_child = request.has(CLONE_VFORK);
    child.signals.initial_mask = mask;
    child.signals.blocks_faults = parent.signals.blocks_faults;
    if !request.has(CLONE_SIGHAND) || parent.signals.has_private_actions {
        child.signals.has_private_actions = true;
        child.signals.private_actions = Actions::with_those_of(parent, |actions| actions.clone());
    }

    let (area, area_state) = (child.address, child.area_state());
    let answer: u64;
    // SAFETY: the child runs on its own stack with its own area, which the parent does not touch again.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "call {run}",
            "2:",
            run = sym run_new_thread,
            inlateout("rax") u64::from(__NR_clone) => answer,
            in("rdi") u64::from(request.flags | CLONE_SETTLS), in("rsi") child.stack_top,
            in("rdx") request.parent_word, in("r10") request.child_word, in("r8") child.address,
            lateout("rcx") _, lateout("r11") _,
        );
    }
    let result = linux::decode(answer);
    if result.is_err() || request.has(CLONE_VFORK) {
        Thread::forget_copies(area);
        area_state.store(REUSABLE, Ordering::Release);
    }
    result
}

extern "C" fn run_new_thread() -> ! {
    // SAFETY: `clone` set the FS base.
    let thread = unsafe { Thread::current() };
    signals::use_own_stack(thread);
    signals::restore_mask(thread.signals.initial_mask);
    gate::leave(thread)
}

/// `exit`, which ends one thread.
pub fn exit_thread(thread: &mut Thread, status: u64) -> Result {
    signals::block_all();
    if thread.signals.is_waiting() {
        return Err(RESTART);
    }
    let mut unused = 0;
    let state = if thread.is_vfork_child { &raw mut unused } else { thread.area_state().as_ptr() };
    // SAFETY: once the area is given back, nothing here touches it, and signals are blocked.
    unsafe {
        asm!(
            "mov byte ptr [{state}], {REUSABLE}",
            "syscall",
            state = in(reg) state,
            REUSABLE = const REUSABLE,
            in("rax") u64::from(__NR_exit), in("rdi") status,
            options(noreturn, nostack),
        )
    }
}
