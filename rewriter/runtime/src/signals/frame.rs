//! Signal frames on the program's stack. They have the kernel's layout, but are masked.
//!
//! Optimized code keeps no tags, so every register in a frame counts as secret. Their values pass only
//! through the kernel's frame and the bounce buffer, never through compiled code.

use core::arch::asm;
use core::mem::offset_of;
use core::ops::Range;

use cfx_abi::tags::{TAG_BITS, Tags};
use cfx_abi::thread::{
    FIRST_RESERVED, NO_TABLE, RESERVED_COUNT, SPILL_SLOTS, Spill, Staging, VectorWords,
};
use cfx_abi::xsave::{AVX, AVX512, HEADER, HIGH_HALVES, LOW_HALVES, MXCSR, SSE};
use linux_raw_sys::errno::{EINVAL, ENOMEM, EPERM};
use linux_raw_sys::general::{
    MINSIGSTKSZ, SA_NODEFER, SA_ONSTACK, SA_RESETHAND, SIGSEGV, SIGTRAP, SS_AUTODISARM, SS_DISABLE,
    SS_ONSTACK,
};

use super::actions::{Action, Actions, IGNORING_HANDLER};
use super::arrival::{RESTART, return_from_signal};
use super::context::{Context, Info, SIZE_WORDS, Stack, vector_state_size};
use super::masks::{SignalSet, block_all};
use super::own_stack;
use crate::gate;
use crate::linux::{Arguments, Errno, Plain, Result};
use crate::memory::{access, bulk};
use crate::modules::translation_of;
use crate::process::PROCESS;
use crate::syscalls::{Bounce, Buffer};
use crate::thread::{Register, Thread};

const RED_ZONE: u64 = 128;

/// The interrupt flag, and the bit that is always set.
pub const PLAIN_FLAGS: u64 = 0x202;

/// More than the runtime's handler uses below the kernel's frame.
const HANDLER_STACK: u64 = 8 << 10;

/// How much larger a frame is than the kernel's.
pub const FRAME_GROWTH: u64 = (size_of::<Frame>() - offset_of!(Frame, interrupted)) as u64;

/// In a frame's vector state, from the kernel's own words to the end of the header, nothing is secret.
const STATE_DESCRIPTION: Range<usize> = SIZE_WORDS as usize..HIGH_HALVES;

/// The part of a context that holds general registers, without the stack pointer.
const GENERAL: Range<usize> = offset_of!(Context, r8_to_r15)..offset_of!(Context, rsp);

const VECTOR: usize = size_of::<VectorWords>();

/// The bytes of a `zmm` register that a `ymm` register lacks.
const BEYOND_AVX: Range<usize> = 32..VECTOR;

plain!(Spill, Staging, Interrupted, Tags);

#[derive(Clone, Copy)]
pub enum Cause {
    /// The instruction at the context's address raised the signal.
    Fault,
    Sent {
        wait_mask: Option<SignalSet>,
        is_from_gate: bool,
    },
}

/// The handler sees the original address. Unless it changes that, the program goes on at the translated
/// one, which may be within the translation of an instruction.
#[derive(Clone, Copy)]
#[repr(C)]
struct Interrupted {
    original: u64,
    translated: u64,
    /// Not zero if the translation of an instruction is under way, and may have put something aside.
    is_within: u32,
    resident: u32,
    /// Of the masks of the registers in the frame. Any store to them changes it.
    checksum: u64,
    tags: [u8; size_of::<Tags>()],
}

#[repr(C)]
struct Frame {
    return_address: u64,
    context: Context,
    info: Info,
    interrupted: Interrupted,
    /// What translated code had in the reserved registers: all the low halves, then all the high ones.
    scratch: [[u8; 16 * RESERVED_COUNT]; 2],
    /// What their homes held beyond AVX.
    rest_of_homes: [[u8; VECTOR - BEYOND_AVX.start]; RESERVED_COUNT],
    /// What the interrupted translation, or the system call that it is about to restart, has put aside.
    spills: [[u8; VECTOR]; SPILL_SLOTS],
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
    let Ok(frame) = push_frame(thread, &action, info, context, believed_mask, cause) else {
        return take_default_action(SIGSEGV, context);
    };
    thread.clear_registers();
    bulk::wipe(&mut context.as_bytes_mut()[GENERAL]);
    context.rip = translation_of(action.handler);
    context.rsp = frame;
    context.rdi = signal.into();
    context.rsi = frame + offset_of!(Frame, info) as u64;
    context.rdx = frame + offset_of!(Frame, context) as u64;
    context.rflags = PLAIN_FLAGS;
    let in_force = match cause {
        Cause::Sent { wait_mask: Some(mask), .. } => mask,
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

/// A handler starts with zeros in all registers, an empty x87 stack and the default control words.
fn reset_floating_point(state: &mut [u8]) {
    const CONTROL_STATUS_AND_TAGS: [u8; 5] = [0x7f, 0x03, 0, 0, 0];
    const DEFAULT_MXCSR: u32 = 0x1f80;
    bulk::wipe(&mut state[..MXCSR]);
    bulk::wipe(&mut state[cfx_abi::xsave::X87_REGISTERS..STATE_DESCRIPTION.start]);
    if let Some(high_halves) = state.get_mut(HIGH_HALVES..HIGH_HALVES + 256) {
        bulk::wipe(high_halves);
        state[HEADER] &= !(AVX | AVX512);
    }
    state[..5].copy_from_slice(&CONTROL_STATUS_AND_TAGS);
    state[MXCSR..][..4].copy_from_slice(&DEFAULT_MXCSR.to_le_bytes());
}

fn push_frame(
    thread: &mut Thread,
    action: &Action,
    info: &Info,
    context: &mut Context,
    mask: SignalSet,
    cause: Cause,
) -> Result {
    let alternate = thread.signals.alternate_stack;
    let switches = action.has(SA_ONSTACK) && alternate.size != 0 && !alternate.holds(context.rsp);
    let top = if switches {
        alternate.start.wrapping_add(alternate.size)
    } else {
        context.rsp.wrapping_sub(RED_ZONE)
    };
    let (translated, stack_pointer) = (context.rip, context.rsp);
    // A trap is reported behind its one byte, where its translation may not have ended yet.
    let trap = u64::from(matches!(cause, Cause::Fault) && info.signal == SIGTRAP);
    let (original, is_boundary) = {
        let modules = &PROCESS.lock().modules;
        (
            modules.original_of(translated - trap, thread.pages.staging.link) + trap,
            modules.is_between_instructions(translated),
        )
    };
    let is_within = !is_boundary && !matches!(cause, Cause::Sent { is_from_gate: true, .. });
    let mut info = *info;
    if info.is_from_seccomp() {
        (info.address, context.rax) = (original, info.system_call.into());
    } else if info.code > 0 && info.address == translated {
        info.address = original;
    }
    // SAFETY: the kernel made the context.
    let state = unsafe { context.vector_state() };
    let state_address = top.wrapping_sub(state.len() as u64) / 64 * 64;
    // As if just called: the stack pointer is eight short of aligned.
    let frame = (state_address.wrapping_sub(size_of::<Frame>() as u64) / 16 * 16).wrapping_sub(8);
    let field = |offset: usize| frame.wrapping_add(offset as u64);
    if (switches || alternate.holds(stack_pointer)) && !alternate.holds(frame) {
        stop!(
            "stopped: the alternate signal stack is too small; hardened frames take {FRAME_GROWTH} bytes more"
        );
    }

    let block = &thread.pages.block;
    mark_vectors_in_use(state);
    for (half, start) in RESERVED_HALVES.into_iter().enumerate() {
        let Some(registers) = state.get_mut(start..start + 16 * RESERVED_COUNT) else { continue };
        access::write_secret(
            field(offset_of!(Frame, scratch) + half * registers.len()),
            registers,
        )?;
        for (number, (register, home)) in registers.chunks_mut(16).zip(&block.homes).enumerate() {
            if block.resident >> number & 1 == 0 {
                unmask(register, home, 16 * half);
            }
        }
    }
    access::write_secret(state_address, state)?;
    let description = STATE_DESCRIPTION.start..STATE_DESCRIPTION.end.min(state.len());
    access::write_bytes(state_address + description.start as u64, &state[description])?;
    let buffer = &mut state[LOW_HALVES..];
    write_values(field(offset_of!(Frame, rest_of_homes)), &block.homes, BEYOND_AVX, buffer)?;
    if is_within {
        write_values(field(offset_of!(Frame, spills)), &block.spills, 0..VECTOR, buffer)?;
    }

    access::write(frame, &action.restorer)?;
    let (saved, bytes) = (offset_of!(Frame, context), context.as_bytes());
    let flags = offset_of!(Context, rflags)..offset_of!(Context, rflags) + 8;
    access::write_bytes(field(saved), &bytes[..GENERAL.start])?;
    access::write_secret(field(saved + GENERAL.start), &bytes[GENERAL])?;
    // These are public, and let a debugger unwind through the handler in a core dump.
    access::write(field(saved + GENERAL.end), &[stack_pointer, original])?;
    access::write_secret(field(saved + flags.start), &bytes[flags.clone()])?;
    access::write_bytes(field(saved + flags.end), &bytes[flags.end..])?;
    access::write(field(offset_of!(Frame, context.stack)), &alternate.seen_from(stack_pointer))?;
    access::write(field(offset_of!(Frame, context.vector_state)), &state_address)?;
    access::write(field(offset_of!(Frame, context.mask)), &mask)?;
    access::write(field(offset_of!(Frame, info)), &info)?;

    let mut interrupted = Interrupted {
        original,
        translated,
        is_within: is_within.into(),
        resident: block.resident,
        checksum: checksum(field(saved), state_address)?,
        tags: Plain::zeroed(),
    };
    interrupted.tags.copy_from_slice(block.tags.as_bytes());
    access::write(field(offset_of!(Frame, interrupted)), &interrupted)?;
    let staged = staged_part(is_within);
    access::write_secret(
        field(offset_of!(Frame, staging) + staged),
        &thread.pages.staging.as_bytes()[staged..],
    )?;
    thread.pages.staging.on_fault = 0;
    if alternate.flags & u64::from(SS_AUTODISARM) != 0 {
        thread.signals.alternate_stack = Stack::default();
    }
    Ok(frame)
}

/// Fills `value` with a spilled register's bytes from `offset` on.
fn unmask(value: &mut [u8], spill: &Spill, offset: usize) {
    bulk::copy(value, &spill.masked.as_bytes()[offset..]);
    bulk::xor(value, &spill.mask.as_bytes()[offset..]);
}

/// Writes these bytes of each spilled register, one after the other. They pass through `buffer`, a part of the
/// kernel's frame that is done with.
fn write_values(
    address: u64,
    spills: &[Spill],
    bytes: Range<usize>,
    buffer: &mut [u8],
) -> Result<()> {
    let value = &mut buffer[..bytes.len()];
    spills.iter().zip((address..).step_by(bytes.len())).try_for_each(|(spill, address)| {
        unmask(value, spill, bytes.start);
        access::write_secret(address, value)
    })
}

/// Where the low halves of the reserved registers are in a vector state, and the high ones.
const RESERVED_HALVES: [usize; 2] =
    [LOW_HALVES + 16 * FIRST_RESERVED, HIGH_HALVES + 16 * FIRST_RESERVED];

/// From where on the staging page is live.
fn staged_part(is_within: bool) -> usize {
    if is_within { 0 } else { offset_of!(Staging, link) }
}

/// Makes a vector state hold the zeros that its header may only imply.
fn mark_vectors_in_use(state: &mut [u8]) {
    for (component, start) in [(SSE, LOW_HALVES), (AVX, HIGH_HALVES)] {
        if state.len() >= HIGH_HALVES + 256 && state[HEADER] & component == 0 {
            bulk::wipe(&mut state[start..start + 256]);
            state[HEADER] |= component;
        }
    }
}

/// Sums up the masks of the registers in a frame.
fn checksum(context: u64, state: u64) -> Result {
    let general: [u64; 18] = access::mask(context.wrapping_add(GENERAL.start as u64))?;
    let legacy: [u64; 52] = access::mask(state)?;
    let high: [u64; 32] = access::mask(state.wrapping_add(HIGH_HALVES as u64))?;
    let masks = general.iter().chain(&legacy).chain(&high);
    Ok(masks.fold(0, |sum: u64, mask| sum.rotate_left(1).wrapping_add(*mask)))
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
    let copy = bounce.for_secrets(size_of::<Frame>() as u64)?;
    // SAFETY: the buffer is an aligned `Frame` of this call's own, and any bytes are a `Frame`.
    let Frame { context, scratch, rest_of_homes, spills, .. } =
        unsafe { &mut *(copy.address as *mut Frame) };
    access::read_bytes(field(offset_of!(Frame, context)), context.as_bytes_mut())?;
    // A handler may have computed these from a secret. They are addresses, or for the kernel.
    gate::declassify(&mut context.as_bytes_mut()[..GENERAL.start]);
    gate::declassify(&mut context.as_bytes_mut()[GENERAL.end..offset_of!(Context, rflags)]);
    gate::declassify(&mut context.as_bytes_mut()[offset_of!(Context, vector_state)..]);
    let _ = change_alternate_stack(thread, context.stack, context.rsp);
    thread.signals.blocks_faults = context.mask.contains(SIGSEGV);
    context.mask = context.mask.for_kernel();
    context.stack = own_stack(thread);

    // A frame that the program has built itself has nothing of the runtime's after it.
    let interrupted =
        access::read(field(offset_of!(Frame, interrupted))).unwrap_or(Interrupted::zeroed());
    let is_unchanged = checksum(field(offset_of!(Frame, context)), context.vector_state)
        == Ok(interrupted.checksum);
    // Optimized code relies on what it knows of the registers. The branch table's entry is right for any.
    let entry = translation_of(context.rip);
    let resumes = context.rip == interrupted.original
        && (is_unchanged
            || entry == context.rip
            || !PROCESS.lock().modules.is_between_instructions(interrupted.translated));
    context.rip = if resumes { interrupted.translated } else { entry };
    thread.clear_registers();
    let block = &mut thread.pages.block;
    block.resident = if resumes { interrupted.resident } else { 0 };
    block.tags = Tags::ALL_SECRET;
    if is_unchanged {
        block.tags.as_bytes_mut().copy_from_slice(&interrupted.tags);
    }
    // The code that it goes to instead may read any register, as Go's does when it preempts.
    if is_unchanged && !resumes {
        let correction = PROCESS.lock().modules.correction_at(interrupted.translated);
        correction.apply(block.tags.as_bytes_mut());
    }
    if resumes {
        access::read_bytes(field(offset_of!(Frame, scratch)), scratch.as_bytes_mut())?;
    }

    let _ =
        access::read_bytes(field(offset_of!(Frame, rest_of_homes)), rest_of_homes.as_bytes_mut());
    let mut value = bounce.for_secrets(size_of::<Spill>() as u64)?;
    let store = |value: Buffer, into: &mut Spill| {
        // SAFETY: the buffer is an aligned `Spill`, whose mask is zero.
        bulk::copy_spill(unsafe { &*(value.address as *const Spill) }, into);
    };
    let mut vector_state = None;
    if context.vector_state != 0 {
        let size = vector_state_size(access::read(context.vector_state.wrapping_add(SIZE_WORDS))?);
        let mut state = bounce.for_secrets(size as u64)?;
        access::read_bytes(
            core::mem::replace(&mut context.vector_state, state.address),
            state.bytes(),
        )?;
        vector_state = Some(state);
        let state = state.bytes();
        mark_vectors_in_use(state);
        for number in (0..RESERVED_COUNT).filter(|number| block.resident >> number & 1 == 0) {
            value.wipe();
            for (half, start) in RESERVED_HALVES.into_iter().enumerate() {
                let Some(register) = state.get_mut(start + 16 * number..start + 16 * (number + 1))
                else {
                    continue;
                };
                bulk::copy(&mut value.bytes()[16 * half..][..16], register);
                if resumes {
                    bulk::copy(register, &scratch[half][16 * number..]);
                }
            }
            bulk::copy(&mut value.bytes()[BEYOND_AVX], &rest_of_homes[number]);
            store(value, &mut block.homes[number]);
        }
    }

    let is_within = resumes && interrupted.is_within != 0;
    if is_within {
        access::read_bytes(field(offset_of!(Frame, spills)), spills.as_bytes_mut())?;
        for (from, into) in spills.iter().zip(&mut block.spills) {
            value.wipe();
            bulk::copy(&mut value.bytes()[..VECTOR], from);
            store(value, into);
        }
    }
    // The handler may have stored to any table.
    block.unmasked_tables.fill(NO_TABLE.into());
    // An interrupted run of stores must not go on with a mask that the handler has used.
    let generators = &mut block.generators;
    let step = generators.shared_step;
    generators.shared.iter_mut().for_each(|mask| *mask = mask.wrapping_add(step) | TAG_BITS);
    if resumes {
        let staged = staged_part(is_within);
        access::read_bytes(
            field(offset_of!(Frame, staging) + staged),
            &mut thread.pages.staging.as_bytes_mut()[staged..],
        )?;
    }

    thread.turn.resume_others();
    thread.catch_up();
    if let Some((rights, mut state)) = thread.turn.rights().zip(vector_state) {
        rights.put_into(state.bytes());
    }
    // The kernel has yet to read the copies, so they are wiped at the next call.
    thread.signals.stale_copy = bounce.leave_secrets_unwiped();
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
