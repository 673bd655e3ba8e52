//! Signal frames on the program's stack. They have the kernel's layout, but are masked.

use core::arch::asm;
use core::mem::offset_of;

use cfx_abi::thread::{Spills, Staging};
use cfx_abi::xsave::MXCSR;
use linux_raw_sys::errno::{EINVAL, ENOMEM, EPERM};
use linux_raw_sys::general::{
    MINSIGSTKSZ, SA_NODEFER, SA_ONSTACK, SA_RESETHAND, SIGSEGV, SIGTRAP, SS_AUTODISARM, SS_DISABLE,
    SS_ONSTACK,
};

use super::actions::{Action, Actions, IGNORING_HANDLER};
use super::arrival::{RESTART, return_from_signal};
use super::context::{
    Context, DIRECTION_FLAG, Info, SIZE_WORDS, Stack, TRAP_FLAG, vector_state_size,
};
use super::masks::{SignalSet, block_all};
use super::own_stack;
use crate::gate;
use crate::linux::{Arguments, Errno, Plain, Result};
use crate::memory::access;
use crate::modules::translation_of;
use crate::process::PROCESS;
use crate::syscalls::Bounce;
use crate::thread::{Register, Thread};

const RED_ZONE: u64 = 128;

/// More than the runtime's handler uses below the kernel's frame.
const HANDLER_STACK: u64 = 8 << 10;

/// How much larger a frame is than the kernel's.
pub const FRAME_GROWTH: u64 = (size_of::<Frame>() - offset_of!(Frame, interrupted)) as u64;

plain!(Spills, Staging, Interrupted);

#[derive(Clone, Copy)]
pub enum Cause {
    /// The instruction at the context's address raised the signal.
    Fault,
    Sent {
        wait_mask: Option<SignalSet>,
    },
}

/// The handler sees the original address. Unless it changes that, the program goes on at the translated
/// one, which may be within the translation of an instruction.
#[derive(Clone, Copy)]
#[repr(C)]
struct Interrupted {
    original: u64,
    translated: u64,
}

#[repr(C)]
struct Frame {
    return_address: u64,
    context: Context,
    info: Info,
    interrupted: Interrupted,
    /// What the interrupted translation, or the system call that it is about to restart, has put aside.
    spills: [u8; size_of::<Spills>()],
    staging: [u8; size_of::<Staging>()],
}

impl Stack {
    fn holds(&self, address: u64) -> bool {
        address > self.start && address - self.start <= self.size
    }

    /// As the kernel reports it to a thread whose stack pointer is `address`.
    fn seen_from(self, address: u64) -> Self {
        let state = match self.size {
            0 => SS_DISABLE,
            _ if self.holds(address) => SS_ONSTACK,
            _ => 0,
        };
        Self { flags: self.flags | u64::from(state), ..self }
    }
}

/// Has the kernel's frame, which holds the registers unmasked, wiped at the thread's next call.
pub fn note_stale(thread: &mut Thread, context: &Context) {
    let own = own_stack(thread);
    let depth = (own.start + own.size).wrapping_sub(&raw const *context as u64);
    thread.signals.stale_frame = depth.saturating_add(HANDLER_STACK).min(own.size);
}

/// Changes `context` so that the kernel returns into the program's handler.
pub fn deliver(thread: &mut Thread, info: &Info, context: &mut Context, cause: Cause) {
    let (signal, is_fault) = (info.signal, matches!(cause, Cause::Fault));
    note_stale(thread, context);
    let action = Actions::with_those_of(thread, |actions| {
        let action = actions.get(signal);
        if action.runs_code() && action.has(SA_RESETHAND) {
            let _ = actions.replace(signal, Some(Action { handler: 0, ..action }));
        }
        action
    });
    let believed_mask = context.mask.with(SIGSEGV, thread.signals.blocks_faults);
    if !action.runs_code() || is_fault && believed_mask.contains(signal) {
        if is_fault && signal != SIGTRAP {
            // The instruction faults again, so that the kernel's log and the core dump name it.
            let _ = Action::DEFAULT.install(signal);
        } else if is_fault || action.handler != IGNORING_HANDLER {
            take_default_action(signal, context);
        }
        return;
    }
    let Ok(frame) = push_frame(thread, &action, info, context, believed_mask) else {
        return take_default_action(SIGSEGV, context);
    };
    context.rip = translation_of(action.handler);
    context.rsp = frame;
    (context.rdi, context.rax) = (signal.into(), 0);
    context.rsi = frame + offset_of!(Frame, info) as u64;
    context.rdx = frame + offset_of!(Frame, context) as u64;
    context.rflags &= !(TRAP_FLAG | DIRECTION_FLAG);
    let in_force = match cause {
        Cause::Sent { wait_mask: Some(mask) } => mask,
        _ => believed_mask,
    };
    let mask = SignalSet(in_force.0 | action.mask.0);
    let mask = if action.has(SA_NODEFER) { mask } else { mask.with(signal, true) };
    thread.signals.blocks_faults = mask.contains(SIGSEGV);
    context.mask = mask.for_kernel();
    // SAFETY: the kernel made the context.
    reset_floating_point(unsafe { context.vector_state() });
}

/// The signal is sent again, and arrives as the runtime's handler returns.
fn take_default_action(signal: u32, context: &mut Context) {
    let everything = SignalSet::ALL;
    context.mask = context.mask.with(signal, false);
    // SAFETY: the kernel only reads `everything`.
    let _ = unsafe {
        syscall!(
            __NR_rt_sigprocmask,
            linux_raw_sys::general::SIG_SETMASK,
            &raw const everything,
            0,
            8
        )
        .and(Action::DEFAULT.install(signal))
        .and(syscall!(__NR_gettid))
        .and_then(|thread| syscall!(__NR_tkill, thread, signal))
    };
}

/// A handler starts with an empty x87 stack and the default control words.
fn reset_floating_point(state: &mut [u8]) {
    const CONTROL_STATUS_AND_TAGS: [u8; 5] = [0x7f, 0x03, 0, 0, 0];
    const DEFAULT_MXCSR: u32 = 0x1f80;
    state[..5].copy_from_slice(&CONTROL_STATUS_AND_TAGS);
    state[MXCSR..][..4].copy_from_slice(&DEFAULT_MXCSR.to_le_bytes());
}

fn push_frame(
    thread: &mut Thread,
    action: &Action,
    info: &Info,
    context: &mut Context,
    mask: SignalSet,
) -> Result {
    let alternate = thread.signals.alternate_stack;
    let switches = action.has(SA_ONSTACK) && alternate.size != 0 && !alternate.holds(context.rsp);
    let top = if switches {
        alternate.start.wrapping_add(alternate.size)
    } else {
        context.rsp.wrapping_sub(RED_ZONE)
    };
    let original = PROCESS.lock().modules.original_of(context.rip);
    let interrupted = Interrupted { original, translated: context.rip };
    let (mut saved, mut info) = (*context, *info);
    saved.rip = original;
    if info.is_from_seccomp() {
        (info.address, saved.rax) = (original, info.system_call.into());
    } else if info.code > 0 && info.address == context.rip {
        info.address = original;
    }
    // SAFETY: the kernel made the context.
    let vector_state = unsafe { context.vector_state() };
    saved.vector_state = top.wrapping_sub(vector_state.len() as u64) / 64 * 64;
    (saved.stack, saved.mask) = (alternate.seen_from(saved.rsp), mask);
    // As if just called: the stack pointer is eight short of aligned.
    let frame =
        (saved.vector_state.wrapping_sub(size_of::<Frame>() as u64) / 16 * 16).wrapping_sub(8);
    let field = |offset: usize| frame.wrapping_add(offset as u64);
    if (switches || alternate.holds(saved.rsp)) && !alternate.holds(frame) {
        stop!(
            "stopped: the alternate signal stack is too small; hardened frames take {FRAME_GROWTH} bytes more"
        );
    }

    access::write_masked(thread, saved.vector_state, vector_state)?;
    access::write(frame, &translation_of(action.restorer))?;
    access::write_masked(thread, field(offset_of!(Frame, context)), saved.as_bytes())?;
    // These are public, and let a debugger unwind through the handler in a core dump.
    access::write(field(offset_of!(Frame, context.rsp)), &[saved.rsp, saved.rip])?;
    access::write(field(offset_of!(Frame, info)), &info)?;
    access::write(field(offset_of!(Frame, interrupted)), &interrupted)?;
    let (mut spills, mut staging) = ([0; size_of::<Spills>()], [0; size_of::<Staging>()]);
    spills.copy_from_slice(thread.pages.block.spills.as_bytes());
    staging.copy_from_slice(thread.pages.staging.as_bytes());
    thread.pages.staging.on_fault = 0;
    access::write_masked(thread, field(offset_of!(Frame, spills)), &spills)?;
    access::write_masked(thread, field(offset_of!(Frame, staging)), &staging)?;
    if alternate.flags & u64::from(SS_AUTODISARM) != 0 {
        thread.signals.alternate_stack = Stack::default();
    }
    Ok(frame)
}

/// `rt_sigreturn`: hands the kernel an unmasked copy of the frame.
pub fn return_from_handler(thread: &mut Thread) -> Result {
    block_all();
    if thread.signals.is_waiting() {
        return Err(RESTART);
    }
    let [stack_pointer] = gate::arguments(thread, [Register::Rsp]);
    match unmasked_frame(thread, stack_pointer.wrapping_sub(8)) {
        // SAFETY: the kernel reads a frame below the stack pointer, and the runtime's stack is done with.
        Ok(context) => unsafe {
            asm!("mov rsp, {}", "jmp {}", in(reg) context, sym return_from_signal, options(noreturn))
        },
        Err(_) => stop!("stopped: a signal handler returned to a damaged frame"),
    }
}

fn unmasked_frame(thread: &mut Thread, frame: u64) -> Result {
    let field = |offset: usize| frame.wrapping_add(offset as u64);
    // The registers go nowhere but into the bounce buffer, which is wiped.
    let mut bounce = Bounce::of(thread);
    let copy = bounce.allocate(size_of::<Frame>() as u64)?;
    // SAFETY: the buffer is an aligned `Frame` of this call's own, and any bytes are a `Context`.
    let context = unsafe { &mut (*(copy.address as *mut Frame)).context };
    access::read_bytes(field(offset_of!(Frame, context)), context.as_bytes_mut())?;
    if context.vector_state != 0 {
        let size = vector_state_size(access::read(context.vector_state.wrapping_add(SIZE_WORDS))?);
        context.vector_state = bounce.copy_in(context.vector_state, size as u64)?.address;
    }
    let _ = change_alternate_stack(thread, context.stack, context.rsp);
    thread.signals.blocks_faults = context.mask.contains(SIGSEGV);
    context.mask = context.mask.for_kernel();
    context.stack = own_stack(thread);
    let Interrupted { original, translated } = access::read(field(offset_of!(Frame, interrupted)))?;
    context.rip = if context.rip == original { translated } else { translation_of(context.rip) };

    // The slots get new masks: the same bytes must not be stored there twice.
    let mut spills = Spills::zeroed();
    access::read_bytes(field(offset_of!(Frame, spills)), spills.as_bytes_mut())?;
    for (index, slot) in spills.slots.iter().enumerate() {
        let change: [u64; 4] = core::array::from_fn(|_| thread.fresh_mask());
        let kept = &mut thread.pages.block.spills.slots[index];
        kept.masked = core::array::from_fn(|lane| slot.masked[lane] ^ change[lane]);
        kept.mask = core::array::from_fn(|lane| slot.mask[lane] ^ change[lane]);
    }
    thread.pages.block.spills.assembled_mask = spills.assembled_mask;
    // The handler may have stored to any table.
    thread.pages.block.unmasked_tables.fill(cfx_abi::thread::NO_TABLE.into());
    // An interrupted run of stores must not go on with a mask that the handler has used.
    let generators = &mut thread.pages.block.generators;
    generators.shared = generators.shared.map(|mask| mask.wrapping_add(generators.shared_step));
    access::read_bytes(field(offset_of!(Frame, staging)), thread.pages.staging.as_bytes_mut())?;

    // The kernel has yet to read the copies, so they are wiped at the next call.
    thread.signals.stale_copy = bounce.leave_unwiped();
    Ok(copy.address + offset_of!(Frame, context) as u64)
}

/// `sigaltstack`
pub fn set_alternate_stack(thread: &mut Thread, [new, old, ..]: Arguments) -> Result {
    let [stack_pointer] = gate::arguments(thread, [Register::Rsp]);
    let earlier = thread.signals.alternate_stack.seen_from(stack_pointer);
    if new != 0 {
        change_alternate_stack(thread, access::read(new)?, stack_pointer)?;
    }
    if old != 0 {
        access::write(old, &earlier)?;
    }
    Ok(0)
}

fn change_alternate_stack(thread: &mut Thread, new: Stack, stack_pointer: u64) -> Result<()> {
    let current = &mut thread.signals.alternate_stack;
    let flags = new.flags as u32;
    *current = match flags & !SS_AUTODISARM {
        _ if current.holds(stack_pointer) => return Err(Errno(EPERM)),
        SS_DISABLE => Stack::default(),
        0 | SS_ONSTACK if new.size < MINSIGSTKSZ.into() => return Err(Errno(ENOMEM)),
        0 | SS_ONSTACK => Stack { flags: (flags & SS_AUTODISARM).into(), ..new },
        _ => return Err(Errno(EINVAL)),
    };
    Ok(())
}
