//! New threads and processes. Each gets a mask generator of its own.

use core::arch::asm;
use core::sync::atomic::{AtomicU32, Ordering};

use linux_raw_sys::general::{
    __NR_clone, __NR_exit, CLONE_CHILD_CLEARTID, CLONE_CHILD_SETTID, CLONE_FILES,
    CLONE_PARENT_SETTID, CLONE_PIDFD, CLONE_SETTLS, CLONE_SIGHAND, CLONE_VFORK, CLONE_VM, SIGCHLD,
};

use super::futex;
use crate::linux::{self, Arguments, Result};
use crate::memory::{access, owners, shadow};
use crate::process::PROCESS;
use crate::signals::{self, Actions, RESTART, SignalSet};
use crate::thread::{REUSABLE, Register, Thread};
use crate::{gate, sources};

pub const FORK: Arguments = [SIGCHLD as u64, 0, 0, 0, 0, 0];
pub const VFORK: Arguments = [(CLONE_VM | CLONE_VFORK | SIGCHLD) as u64, 0, 0, 0, 0, 0];

/// Takes what the kernel would write to a child's ID word, which may have a mask.
static UNUSED_WORD: AtomicU32 = AtomicU32::new(0);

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

    /// Writes what the kernel has put in the runtime's word, if the parent asked for it.
    fn tell_parent(&self, word: u32) {
        if self.has(CLONE_PARENT_SETTID | CLONE_PIDFD) {
            let _ = access::write(self.parent_word, &word);
        }
    }

    /// Where the child is to write its ID, or zero.
    fn own_id_word(&self) -> u64 {
        if self.has(CLONE_CHILD_SETTID) { self.child_word } else { 0 }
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
    let result = if request.has(CLONE_VM) {
        start_thread(thread, &request, mask)
    } else {
        fork(thread, &request)
    };
    signals::restore_mask(mask);
    result
}

fn write_own_id(address: u64) {
    if address != 0 {
        // SAFETY: touches no memory.
        let _ =
            unsafe { syscall!(__NR_gettid) }.and_then(|id| access::write(address, &(id as u32)));
    }
}

fn expect_company(thread: &mut Thread) -> Result<()> {
    thread.turn.expect_company()?;
    if PROCESS.lock().modules.need_turns() {
        thread.turn.take_turns_for_good();
    }
    Ok(())
}

fn fork(thread: &mut Thread, request: &Request) -> Result {
    let shares_masks = shadow::is_any_shared();
    if shares_masks {
        expect_company(thread)?;
    }
    thread.turn.stop_own_threads();
    if request.has(CLONE_FILES) {
        sources::stop_caching_descriptors();
    }
    // The parent then waits for a child that needs the turn.
    let waits = shares_masks && request.has(CLONE_VFORK);
    if waits {
        thread.turn.lend(true);
    }
    let (flags, mut word) = (request.flags & !CLONE_SETTLS, 0_u32);
    // SAFETY: the child has its own copy of all memory, which no other thread is changing.
    let result = unsafe { syscall!(__NR_clone, flags, 0, &raw mut word, UNUSED_WORD.as_ptr()) };
    if result == Ok(0) {
        thread.reseed();
        thread.release_others();
        thread.has_creator = false;
        request.apply_to(thread);
        thread.turn.after_fork(shares_masks);
        write_own_id(request.own_id_word());
        return result;
    }
    if waits {
        thread.turn.take();
    }
    result.inspect(|_| request.tell_parent(word))
}

fn start_thread(parent: &mut Thread, request: &Request, mask: SignalSet) -> Result {
    // A `vfork` child runs only while its parent waits.
    if !request.has(CLONE_VFORK) {
        expect_company(parent)?;
        owners::expect_threads()?;
        parent.pages.block.alone = 0;
    }
    let child = Thread::allocate()?;
    let (from, to) = (&parent.pages.block, &mut child.pages.block);
    (to.gate, to.avx512_gate) = (from.gate, from.avx512_gate);
    (to.thread_pointer, to.alone, to.mxcsr_mask) =
        (from.thread_pointer, from.alone, from.mxcsr_mask);
    child.inherit_registers(parent);
    child.own_id_word = request.own_id_word();
    child.has_private_descriptors = parent.has_private_descriptors || !request.has(CLONE_FILES);
    child.continuation = parent.continuation;
    request.apply_to(child);
    child.is_vfork_child = request.has(CLONE_VFORK);
    child.has_creator = true;
    child.turn = parent.turn.of_child(child.is_vfork_child);
    child.signals.initial_mask = mask;
    child.signals.blocks_faults = parent.signals.blocks_faults;
    if !request.has(CLONE_SIGHAND) || parent.signals.has_private_actions {
        child.signals.has_private_actions = true;
        child.signals.private_actions = Actions::with_those_of(parent, |actions| actions.clone());
    }

    let (area, area_state) = (child.address, child.area_state());
    let answer: u64;
    let mut word = 0_u32;
    if request.has(CLONE_VFORK) {
        parent.turn.lend(true);
    }
    // SAFETY: the child runs on its own stack with its own area, which the parent does not touch meanwhile.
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
            in("rdx") &raw mut word, in("r10") UNUSED_WORD.as_ptr(), in("r8") child.address,
            lateout("rcx") _, lateout("r11") _,
        );
    }
    if request.has(CLONE_VFORK) {
        parent.turn.take();
    }
    let result = linux::decode(answer).inspect(|_| request.tell_parent(word));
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
    thread.turn.take();
    write_own_id(thread.own_id_word);
    gate::leave(thread)
}

/// `exit`, which ends one thread.
pub fn exit_thread(thread: &mut Thread, status: u64) -> Result {
    signals::block_all();
    if thread.signals.is_waiting() {
        return Err(RESTART);
    }
    futex::end_thread(thread);
    thread.turn.leave();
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
