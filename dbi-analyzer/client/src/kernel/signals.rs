//! Signal frames hold the taint of the registers that they hold.
//!
//! The taint lives in the frame's memory, so it is right for a frame that the program edits or builds.

use alloc::vec::Vec;
use core::ffi::c_void;
use core::mem::take;

use cfx_taint::{Cell, Memory, Registers, Store, ones, xsave};
use dynamorio_sys as dr;
use linux_raw_sys::general::{_NSIG, SEGV_ACCERR, SI_KERNEL, SIGKILL, SIGSEGV};

use crate::code::mappings;
use crate::execution;
use crate::memory::shadow;
use crate::platform::{read_bytes, read_u32, read_u64, set_stack_pointer, stack_pointer};
use crate::process::process;
use crate::thread::Thread;

/// The general registers in the order of a `sigcontext`, by number.
const SAVED_ORDER: [usize; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 3, 2, 0, 1, 4];

// Offsets in a `ucontext`, which follows the handler's return address and precedes the `siginfo`.
const GENERAL_REGISTERS: u64 = 40;
const STACK_POINTER: u64 = GENERAL_REGISTERS + 15 * 8;
const INSTRUCTION_POINTER: u64 = GENERAL_REGISTERS + 16 * 8;
const FLAGS: u64 = GENERAL_REGISTERS + 17 * 8;
const STATE_POINTER: u64 = GENERAL_REGISTERS + 23 * 8;
const CONTEXT_SIZE: u64 = 304;
const FRAME_SIZE: u64 = 8 + CONTEXT_SIZE + 128;

// Offsets in a `siginfo`.
const INFO_CODE: u64 = 8;
const INFO_ADDRESS: u64 = 16;

/// Where the kernel marks a saved state as one that is larger than `fxsave`'s, and gives its size.
const EXTENDED_MARK: u64 = 464;
const EXTENDED_MAGIC: u32 = 0x4650_5853;

pub fn start() {
    // SAFETY: both callbacks have the type that is asked for.
    unsafe {
        dr::dr_register_signal_event(Some(on_signal));
        dr::dr_register_kernel_xfer_event(Some(on_transfer));
    }
}

extern "C" fn on_signal(
    context: *mut c_void,
    info: *mut dr::dr_siginfo_t,
) -> dr::dr_signal_action_t {
    // SAFETY: these are the event's own. A machine context has the general registers in a row, from `rdi`.
    unsafe {
        let (thread, registers) = (Thread::of(context), (*info).mcontext);
        // Other signals are delivered between blocks, where no rule is outstanding.
        let is_fault = (*info).raw_mcontext_valid != 0;
        if is_fault
            && let Some(operation) =
                execution::stop_at_fault(thread, (*registers).__bindgen_anon_10.pc as u64)
        {
            let row = (&raw mut (*registers).__bindgen_anon_1).cast::<u64>();
            for number in (0..16).filter(|number| operation.clobbered >> number & 1 != 0) {
                let position = if number < 8 { 7 - number } else { number };
                row.add(position)
                    .write(thread.view.slots.captures[operation.slot_of(number)].get());
            }
        }
        // The signal may be the end of the process.
        thread.judge.conclude();
        thread.settle();
    }
    dr::dr_signal_action_t_DR_SIGNAL_DELIVER
}

extern "C" fn on_transfer(context: *mut c_void, info: *const dr::dr_kernel_xfer_info_t) {
    // SAFETY: both are the event's own.
    let info = unsafe { &*info };
    if info.type_ == dr::dr_kernel_xfer_type_t_DR_XFER_SIGNAL_DELIVERY {
        // SAFETY: as above.
        let thread = unsafe { Thread::of(context) };
        thread.judge.conclude();
        thread.calls.interrupt(info.target_xsp);
        thread.judge.signal_frame = info.target_xsp;
        enter_handler(&mut thread.registers, info.target_xsp);
        // As with the processor's flag, a handler is not stepped, and its frame tells that the thread was.
        if take(&mut thread.is_stepped) {
            replace_trap_flag(info.target_xsp + 8, true);
        }
        if info.sig == SIGSEGV as i32 {
            describe_refused_fetch(info.target_xsp + 8);
        }
    }
}

/// Makes the fault of a block that [`mappings::must_fault`] look like the processor's refusal to fetch.
fn describe_refused_fetch(context: u64) {
    let info = context + CONTEXT_SIZE;
    if read_u32(info + INFO_CODE) == Some(SI_KERNEL)
        && let Some(address) = read_u64(context + INSTRUCTION_POINTER)
        && mappings::must_fault(address)
    {
        // SAFETY: DynamoRIO has just written this frame, and the handler has not started.
        unsafe {
            ((info + INFO_CODE) as *mut u32).write(SEGV_ACCERR);
            ((info + INFO_ADDRESS) as *mut u64).write(address);
        }
    }
}

fn enter_handler(registers: &mut Registers, frame: u64) {
    let context = frame + 8;
    shadow::fill(frame, FRAME_SIZE, false);
    for (address, number) in (context + GENERAL_REGISTERS..).step_by(8).zip(SAVED_ORDER) {
        shadow::write(address, 8, registers.get(Cell::general(number)) & ones(8));
    }
    let flags = registers.get(Cell::STATUS) & 1 | (registers.get(Cell::OVERFLOW) & 1) << 1;
    shadow::write(context + FLAGS, 2, flags);
    let mut has_secret = shadow::has_secret(frame, FRAME_SIZE);
    if let Some((area, size)) = state_area(context) {
        shadow::fill(area.address, size, false);
        xsave::save(&area, registers, &mut KernelAccess);
        has_secret |= shadow::has_secret(area.address, size);
    }
    if has_secret && process().is_hardened {
        process().journal.header.secret_frames.add(1);
    }
    registers.forget_origins(u16::MAX);
    for argument in [Cell::RDI, Cell::RSI, Cell::RDX] {
        registers.set(argument, 0);
    }
}

/// Just before `rt_sigreturn`, when the stack pointer is at the `ucontext`.
pub fn leave_handler(thread: &mut Thread) {
    let Some(context) = stack_pointer() else { return };
    // A handler need not have returned, and may have changed where the thread goes on.
    thread.calls.leave_interruption(context.wrapping_sub(8));
    if let Some(stack_pointer) = read_u64(context.wrapping_add(STACK_POINTER)) {
        thread.calls.jump(stack_pointer);
    }
    if process().is_hardened && replace_trap_flag(context, false) {
        (thread.is_stepped, thread.handover.until_dispatch) = (true, -1);
    }
    let registers = &mut thread.registers;
    *registers = Registers::default();
    for (address, number) in (context + GENERAL_REGISTERS..).step_by(8).zip(SAVED_ORDER) {
        registers.set(Cell::general(number), shadow::read(address, 8));
    }
    let flags = shadow::read(context + FLAGS, 2);
    registers.set_flags(flags & 1 != 0, flags & 2 != 0);
    if let Some((area, _)) = state_area(context) {
        xsave::restore(&area, registers, &mut KernelAccess);
    }
}

fn replace_trap_flag(context: u64, is_set: bool) -> bool {
    const TRAP_FLAG: u64 = 0x100;
    let place = context.wrapping_add(FLAGS);
    let Some(flags) = read_u64(place) else { return false };
    let was_set = flags & TRAP_FLAG != 0;
    if was_set != is_set {
        // SAFETY: a hardened process has frames only in the runtime's own area, and this one was just written.
        unsafe { (place as *mut u64).write(flags ^ TRAP_FLAG) };
    }
    was_set
}

/// DynamoRIO indexes a table by the signal number after the `ucontext`. The kernel does not look there,
/// and a frame that the program built may have anything. Such a frame is replaced by a copy in `buffer`.
pub fn complete_frame(buffer: &mut Vec<u64>) {
    let Some(context) = stack_pointer() else { return };
    if read_u32(context.wrapping_add(CONTEXT_SIZE)).is_some_and(|it| (1..=_NSIG).contains(&it)) {
        return;
    }
    let words = (0..CONTEXT_SIZE).step_by(8).map(|offset| read_u64(context.wrapping_add(offset)));
    // No handler belongs to this signal, so none is reset.
    let frame = [Some(0)].into_iter().chain(words).chain([Some(SIGKILL.into())]);
    if let Some(frame) = frame.collect() {
        *buffer = frame;
        buffer.resize(FRAME_SIZE as usize / 8, 0);
        set_stack_pointer(buffer[1..].as_ptr() as u64);
    }
}

/// The frame's x87 and vector registers, and their size.
fn state_area(context: u64) -> Option<(xsave::Area, u64)> {
    let address = read_u64(context + STATE_POINTER).filter(|&address| address != 0)?;
    let mark = address.wrapping_add(EXTENDED_MARK);
    let (requested, size) = match read_u32(mark)? {
        EXTENDED_MAGIC => (Some(read_u64(mark + 8)?), read_u32(mark + 4)?.into()),
        _ => (None, 512),
    };
    Some((xsave::Area { address, requested, secret_address: false }, size))
}

/// Accesses that are no instruction's, and so are neither counted nor judged.
struct KernelAccess;

impl Memory for KernelAccess {
    fn load(&mut self, address: u64, len: u32, _: bool) -> u64 {
        shadow::read(address, len)
    }

    fn store(&mut self, store: Store) {
        shadow::write(store.address, store.len, store.taint);
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        read_bytes(address, bytes)
    }
}
