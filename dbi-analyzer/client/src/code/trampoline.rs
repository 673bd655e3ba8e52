//! The call from the code cache into the client.
//!
//! It saves only what compiled Rust can change, which makes it several times cheaper than one of
//! DynamoRIO's clean calls, and it leaves the program's stack alone.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cfx_taint::{Cell, holds};
use dynamorio_sys as dr;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};

use super::ir::{Block, Instruction};
use crate::execution;
use crate::platform;
use crate::process::give_up;
use crate::thread::{Slots, Thread, slot};

unsafe extern "C" {
    fn proc_avx_enabled() -> dr::bool_;
}

pub const DIRECTION_FLAG: u64 = 1 << 10;

/// Code that restarts the thread through DynamoRIO's dispatcher.
static DISPATCH: AtomicU64 = AtomicU64::new(0);

/// The client's stack during the call. What is changed here is changed in the program.
#[repr(C)]
pub struct Frame {
    xmm: [[u8; 16]; 16],
    _alignment: u64,
    /// The client keeps these, and they are not restored.
    r15_to_r12_and_rbp: [u64; 5],
    r11_to_r8_rdi_and_rsi: [u64; 6],
    pub rbx: u64,
    pub rdx: u64,
    pub rcx: u64,
    pub rax: u64,
    pub flags: u64,
    return_address: u64,
    thread: *mut Thread,
}

impl Frame {
    pub fn direction_flag(&self) -> bool {
        self.flags & DIRECTION_FLAG != 0
    }

    /// `None` for `rsp`.
    pub fn general(&self, number: usize) -> Option<u64> {
        let [r15, r14, r13, r12, rbp] = self.r15_to_r12_and_rbp;
        let [r11, r10, r9, r8, rdi, rsi] = self.r11_to_r8_rdi_and_rsi;
        let Self { rax, rcx, rdx, rbx, .. } = *self;
        let all = [rax, rcx, rdx, rbx, 0, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
        all.get(number).copied().filter(|_| number != Cell::RSP.index())
    }

    pub fn vector(&self, number: usize) -> [u8; 32] {
        let mut upper = [[0u8; 16]; 16];
        // SAFETY: this only reads what DynamoRIO found at its start.
        if unsafe { proc_avx_enabled() } != 0 {
            // SAFETY: the stores fill `upper`. The client uses only SSE, which keeps the upper halves.
            unsafe {
                core::arch::asm!(
                    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
                    "vextractf128 [{} + 16 * \\n], ymm\\n, 1",
                    ".endr",
                    in(reg) upper.as_mut_ptr(),
                    options(nostack, preserves_flags),
                );
            }
        }
        let halves = [self.xmm[number % 16], upper[number % 16]];
        core::array::from_fn(|byte| halves[byte / 16][byte % 16])
    }

    /// Makes the thread go on at the last segment's final instruction, by way of the dispatcher.
    pub fn return_to_dispatcher(&mut self) {
        self.return_address = DISPATCH.load(Relaxed);
    }
}

#[unsafe(naked)]
extern "C" fn trampoline() {
    core::arch::naked_asm!(
        "pushfq",
        ".irp register, rax,rcx,rdx,rbx,rsi,rdi,r8,r9,r10,r11,rbp,r12,r13,r14,r15",
        "push \\register",
        ".endr",
        "sub rsp, 264",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "cld",
        "mov rdi, rsp",
        "call {enter}",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "add rsp, 264 + 5 * 8",
        ".irp register, r11,r10,r9,r8,rdi,rsi,rbx,rdx,rcx",
        "pop \\register",
        ".endr",
        // `popfq` is slow. The addition overflows if OF was set, and `sahf` restores the other flags.
        "movzx eax, word ptr [rsp + 8]",
        "test eax, {direction}",
        "jz 2f",
        "std",
        "2: rol ax, 8",
        "and al, 8",
        "add al, 0x78",
        "sahf",
        "mov rax, [rsp]",
        "lea rsp, [rsp + 16]",
        "ret",
        enter = sym enter,
        direction = const DIRECTION_FLAG,
    );
}

extern "C" fn enter(frame: &mut Frame) {
    // SAFETY: the stack belongs to this thread, and no event of its own interrupts the call.
    execution::finish_segment(unsafe { &mut *frame.thread }, frame);
}

pub fn address() -> u64 {
    trampoline as *const () as u64
}

/// Calls what `entry` holds. Without one the code is as long, and must never run.
pub fn insert_call(block: &Block, before: Instruction, entry: Option<&'static AtomicU64>) {
    let rsp = Cell::RSP.index();
    block.store(before, slot(offset_of!(Slots, program_stack)), rsp);
    block.load(Some(before), rsp, slot(offset_of!(Slots, client_stack)));
    // DynamoRIO loads the client within reach of its code cache.
    block.call(before, entry.unwrap_or(&DISPATCH));
    restore_stack(block, before);
}

fn restore_stack(block: &Block, before: Instruction) {
    block.load(Some(before), Cell::RSP.index(), slot(offset_of!(Slots, program_stack)));
}

pub fn start() {
    let access = dr::DR_MEMPROT_READ | dr::DR_MEMPROT_WRITE | dr::DR_MEMPROT_EXEC;
    Block::scratch(|block, end| {
        restore_stack(block, end);
        // SAFETY: a clean call takes well under a page, and `dispatch` takes no arguments.
        unsafe {
            dr::dr_insert_clean_call(
                block.context,
                block.list,
                end.raw(),
                dispatch as *mut _,
                0,
                0,
            );
            let code = dr::dr_nonheap_alloc(4096, access);
            dr::instrlist_encode(block.context, block.list, code.cast(), 1);
            DISPATCH.store(code as u64, Relaxed);
        }
    });
}

extern "C" fn dispatch() {
    // SAFETY: this is the one use of the thread in this clean call.
    let thread = unsafe { Thread::of(dr::dr_get_current_drcontext()) };
    if let Some(jump) = thread.last_segment.and_then(|segment| segment.operations.last())
        && let Some(mut context) = platform::registers(dr::dr_mcontext_flags_t::DR_MC_ALL)
    {
        let destination = thread.is_stepped.then(|| destination(jump.address, &context)).flatten();
        if destination.is_some() {
            thread.is_stepped = false;
            platform::linux::send_own_tick();
        } else if thread.is_stepped {
            // Enough to get past this jump, which compiled rules and the interpreter may each charge for.
            thread.handover.until_dispatch = 2;
        }
        context.__bindgen_anon_10.pc = destination.unwrap_or(jump.address) as _;
        // SAFETY: the context is the program's whole state before the jump and after it, and no lock is held.
        unsafe { dr::dr_redirect_execution(&mut context) };
    }
    give_up("DynamoRIO did not resume a thread");
}

/// Where the direct jump at `address` leads.
fn destination(address: u64, context: &dr::dr_mcontext_t) -> Option<u64> {
    let mut bytes = [0; 6];
    let jump = platform::read_bytes(address, &mut bytes)
        .then(|| Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode())
        .filter(|it| it.is_jcc_short_or_near() || it.is_jmp_short_or_near() || it.is_jcx_short())?;
    // SAFETY: the members of each union are two names for one integer.
    let (flags, rcx) = unsafe { (context.__bindgen_anon_9.rflags, context.__bindgen_anon_7.rcx) };
    let is_taken = match jump.mnemonic() {
        Mnemonic::Jrcxz => rcx == 0,
        Mnemonic::Jecxz => rcx as u32 == 0,
        _ => holds(jump.condition_code(), flags),
    };
    Some(if is_taken { jump.near_branch_target() } else { jump.next_ip() })
}
