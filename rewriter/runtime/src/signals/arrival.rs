//! The handler that the kernel runs. It decides whether the program can take the signal now.

use core::arch::{global_asm, naked_asm};
use core::mem::offset_of;

use cfx_abi::layout::{PAGE, SHADOW, SHADOW_BASE};
use cfx_abi::tick::TICK;
use linux_raw_sys::errno::{EINTR, ENOSYS};
use linux_raw_sys::general::{
    __NR_execve, __NR_execveat, __NR_rt_sigreturn, SEGV_ACCERR, SEGV_MAPERR, SIGBUS, SIGFPE,
    SIGILL, SIGSEGV, SIGTRAP,
};

use super::context::{Context, Info};
use super::frame::Cause;
use super::masks::SignalSet;
use super::{Waiting, claims, frame, shared_files};
use crate::gate::gate_trap;
use crate::linux::{self, Arguments, Errno, OWN_CALL_MARK, Result};
use crate::memory::owners::Need;
use crate::memory::{self, access};
use crate::message::say;
use crate::process::{PROCESS, settings};
use crate::startup::debugger::call_showing_program;
use crate::syscalls::{pace_of, prepare_for_being_killed};
use crate::thread::Thread;
use crate::turns::Turn;

/// The answer to a call that a signal came before: deliver the signal, then make the call again.
pub const RESTART: Errno = Errno(512);

/// More than any translation takes, unless it waits for a lock.
const MOST_STEPS: u32 = 16384;

unsafe extern "C" {
    static __ehdr_start: u8;
    static etext: u8;
    fn interruptible_start(number: u64, arguments: &Arguments) -> u64;
    fn interruptible_end();
    fn interruptible_cancel();
}

// From `interruptible_start` up to `interruptible_end` the call has not been made, or the kernel has set
// it up to be restarted. A signal that arrives there sends control to `interruptible_cancel`.
global_asm!(
    ".globl interruptible_start, interruptible_end, interruptible_cancel",
    "interruptible_start:",
    // To a debugger the caller is the program: see `call_showing_program`.
    "    .cfi_startproc; .cfi_def_cfa r12, 0; .cfi_register rip, r13; .cfi_register rbp, r14",
    "    mov rax, rdi",
    "    mov rdi, [rsi]; mov rdx, [rsi + 16]; mov r10, [rsi + 24]; mov r8, [rsi + 32]; mov r9, [rsi + 40]",
    "    mov rsi, [rsi + 8]",
    "    cmp byte ptr fs:[{has_waiting}], 0",
    "    jne interruptible_cancel",
    "    syscall",
    "interruptible_end:",
    // At a `ret`, gdb would ignore the directives above.
    "    nop",
    "    ret",
    "interruptible_cancel:",
    "    mov rax, -{restart}",
    "    ret",
    "    .cfi_endproc",
    has_waiting = const offset_of!(Thread, signals.has_waiting),
    restart = const RESTART.0,
);

/// Makes a call for the program, or answers [`RESTART`]. It never blocks while a signal waits, and other
/// threads may run meanwhile.
///
/// # Safety
/// As for [`linux::call`].
pub unsafe fn interruptible_call(number: u32, arguments: &Arguments) -> Result {
    // SAFETY: the FS base is set, and the caller holds no reference to the turn.
    let thread = unsafe { Thread::current() };
    prepare_for_being_killed(thread);
    let call = |turn: &Turn| {
        if number == __NR_execve || number == __NR_execveat {
            turn.drop_ticks();
        }
        // SAFETY: the caller vouches for the call.
        unsafe { call_showing_program(interruptible_start, number.into(), arguments) }
    };
    let answer = thread.turn.lending(|| pace_of(number, arguments), call);
    linux::decode(answer)
}

/// # Safety
///
/// Only to be returned to from a handler, with RSP at the kernel's signal frame.
#[unsafe(naked)]
pub unsafe extern "C" fn return_from_signal() -> ! {
    naked_asm!(
        "mov eax, {}",
        "mov r9, {}",
        "syscall",
        const __NR_rt_sigreturn,
        const (OWN_CALL_MARK as u64) << 32,
    )
}

fn address_of(label: unsafe extern "C" fn()) -> u64 {
    label as *const () as u64
}

/// Clears what the kernel has left of the program's registers, since compiled code would push them.
///
/// # Safety
///
/// Only the kernel may call this.
#[unsafe(naked)]
pub unsafe extern "C" fn enter_handler() {
    naked_asm!(
        r".irp r, eax,ecx,ebx,ebp,r8d,r9d,r10d,r11d,r12d,r13d,r14d,r15d; xor \r, \r; .endr",
        "vzeroall",
        "jmp {}",
        sym on_signal,
    )
}

/// # Safety
/// Only [`enter_handler`] may call this.
unsafe extern "C" fn on_signal(signal: u32, info: &mut Info, context: &mut Context) {
    // SAFETY: every thread has its FS base before it unblocks a signal. In the runtime, only `defer` and
    // `recovery` touch the thread.
    let thread = unsafe { Thread::current() };
    let in_runtime = (&raw const __ehdr_start as u64..&raw const etext as u64)
        .contains(&context.rip)
        || settings().vdso.code.contains(&context.rip);
    let interrupts_runtime = in_runtime && context.rip != address_of(gate_trap);
    // A handler starts with the kernel's default rights, and returns to those in its frame.
    if let Some(rights) = thread.turn.rights() {
        rights.install();
    }
    sort_out(thread, signal, info, context, in_runtime);
    if !interrupts_runtime && thread.signals.steps_left == 0 {
        thread.turn.resume_others();
        thread.catch_up();
    }
    if let Some(rights) = thread.turn.rights() {
        // SAFETY: the kernel made the context.
        rights.put_into(unsafe { context.vector_state() });
    }
}

fn sort_out(
    thread: &mut Thread,
    signal: u32,
    info: &mut Info,
    context: &mut Context,
    in_runtime: bool,
) {
    let is_fault = info.code > 0 && matches!(signal, SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP);
    let (is_stepping, denied) = (thread.signals.steps_left > 0, claims::of_fault(info, context));
    let is_step = is_fault && signal == SIGTRAP || settings().is_emulated && info.is_tick();

    if is_fault && context.rip == address_of(gate_trap) {
        context.rip = thread.continuation;
        deliver_waiting(thread, context, true);
    } else if is_stepping && is_step {
        thread.signals.steps_left -= 1;
        thread.turn.note_step();
        step_or_deliver(thread, context, in_runtime);
    } else if info.is_tick()
        && (in_runtime || thread.signals.is_waiting() || !thread.turn.is_asked_for())
    {
        // The gate passes the turn on by itself. A tick that was blocked may end a later wait.
        if ends_a_wait(context) && !thread.signals.is_waiting() {
            context.rip = address_of(interruptible_cancel);
        }
        frame::note_stale(thread, context);
    } else if is_fault && in_runtime {
        if thread.recovery == 0 {
            stop!(
                "internal error: signal {signal} in the runtime, at {:#x}",
                context.rip - &raw const __ehdr_start as u64
            );
        }
        (context.rip, context.rax, thread.denied) = (address_of(access::recover), 0, denied);
        frame::note_stale(thread, context);
    } else if let Some((page, need)) = denied {
        claim(thread, context, page, need);
    } else if is_fault && thread.pages.staging.on_fault != 0 {
        frame::note_stale(thread, context);
        context.rip = core::mem::take(&mut thread.pages.staging.on_fault);
    } else if is_fault {
        on_fault(thread, info, context);
    } else if !thread.signals.is_waiting() {
        let wait_mask = thread.signals.wait_mask.filter(|_| ends_a_wait(context));
        if in_runtime && info.is_from_seccomp() {
            // The call was not made, so nothing must be copied back.
            context.rax = linux::encode(Err(Errno(ENOSYS)));
        }
        make_wait(thread, context, info, wait_mask);
        if in_runtime {
            defer(thread, context);
        } else {
            thread.turn.regain_if_lost();
            thread.signals.steps_left = MOST_STEPS;
            step_or_deliver(thread, context, false);
        }
    }
}

fn make_wait(
    thread: &mut Thread,
    context: &mut Context,
    info: &Info,
    wait_mask: Option<SignalSet>,
) {
    thread.signals.waiting = Waiting { info: *info, mask: context.mask, wait_mask };
    thread.signals.has_waiting = true;
    context.mask = SignalSet::ALL.for_kernel().with(SIGTRAP, false).with(SIGBUS, false);
    // The C library's own uses of the signal wait their turn, unless the verifier steps by it.
    context.mask = context.mask.with(TICK, !settings().is_emulated);
}

/// Gets translated code a page. It relies on those that it has claimed before, so unless it still has them all,
/// it is stepped to the next boundary with the other threads stopped.
fn claim(thread: &mut Thread, context: &mut Context, page: u64, need: Need) {
    frame::note_stale(thread, context);
    if thread.turn.claim(page..page + PAGE, need) && thread.turn.try_resuming_others() {
        return;
    }
    if !thread.signals.is_waiting() {
        make_wait(thread, context, &Info::tick(), None);
    }
    thread.signals.steps_left = MOST_STEPS;
    context.set_trap_flag(true);
}

/// Whether the signal has made a call of the program's fail with `EINTR`.
fn ends_a_wait(context: &Context) -> bool {
    // SAFETY: the field is valid. Anywhere else RAX may be a secret, so the read must not be made early.
    let answer = || unsafe { (&raw const context.rax).read_volatile() };
    context.rip == address_of(interruptible_end) && linux::decode(answer()) == Err(Errno(EINTR))
}

/// Has the signal delivered as the runtime leaves.
fn defer(thread: &mut Thread, context: &mut Context) {
    // SAFETY: the field is valid; the write is volatile because the interrupted code writes it too.
    unsafe { (&raw mut thread.exit_jump).write_volatile(address_of(gate_trap)) };
    if (interruptible_start as *const () as u64..address_of(interruptible_end))
        .contains(&context.rip)
    {
        context.rip = address_of(interruptible_cancel);
    }
}

/// A handler must not see half of a store, so the translation of the current instruction is finished first.
fn step_or_deliver(thread: &mut Thread, context: &mut Context, in_runtime: bool) {
    if thread.pages.block.linear.awaited != 0 {
        // Nor may it see what a decoy has stored. The run asks for the signal as it ends.
        thread.pages.block.linear.signal_waits = 1;
        thread.signals.steps_left = 0;
        context.set_trap_flag(false);
        return;
    }
    if thread.signals.steps_left > 0
        && !in_runtime
        && !PROCESS.lock().modules.is_between_instructions(context.rip)
        && !moves_flags(context.rip)
    {
        context.set_trap_flag(true);
        return;
    }
    thread.signals.steps_left = 0;
    context.set_trap_flag(false);
    if !in_runtime {
        deliver_waiting(thread, context, false);
    }
}

/// `pushf` would show the program the trap flag, and `popf` would clear it. Before either, no store is
/// half done.
fn moves_flags(translated: u64) -> bool {
    // SAFETY: translated code is readable, and no instruction ends with a prefix.
    let byte = |offset: u64| unsafe { ((translated + offset) as *const u8).read() };
    matches!(byte(u64::from(byte(0) == 0x66)), 0x9c | 0x9d)
}

fn deliver_waiting(thread: &mut Thread, context: &mut Context, is_from_gate: bool) {
    let Waiting { info, mask, wait_mask } = thread.signals.waiting;
    thread.signals.has_waiting = false;
    context.mask = mask;
    if !info.is_tick() {
        return frame::deliver(thread, &info, context, Cause::Sent { wait_mask, is_from_gate });
    }
    // If the tick has found no boundary, another will come.
    frame::note_stale(thread, context);
    if PROCESS.lock().modules.is_between_instructions(context.rip) {
        thread.turn.pass_if_asked();
    }
}

fn on_fault(thread: &mut Thread, info: &mut Info, context: &mut Context) {
    frame::note_stale(thread, context);
    if info.signal == SIGSEGV && info.address == context.rip {
        if let Some(place) = PROCESS.lock().modules.place_of_original(context.rip) {
            stop!("stopped at {place}: a jump to an address that has no translation");
        }
        if info.code == SEGV_ACCERR as i32 {
            say(format_args!("the program jumped into its data or stack, which cfx cannot run"));
        }
    }
    if info.signal == SIGSEGV && SHADOW.contains(&info.address) {
        info.address -= SHADOW_BASE;
        if PROCESS.lock().memory.shared_files.contains(info.address) {
            if !shared_files::skip_mask_store(context) {
                stop!("stopped: this kind of store to a shared file is not supported");
            }
            return;
        }
        // The shadow is mapped throughout.
        if !memory::is_mapped(info.address) {
            info.code = SEGV_MAPERR as i32;
        }
    }
    if thread.signals.is_waiting() {
        // The instruction will fault again once the earlier signal's handler has returned.
        thread.signals.steps_left = 0;
        step_or_deliver(thread, context, false);
    } else {
        frame::deliver(thread, info, context, Cause::Fault);
    }
}
