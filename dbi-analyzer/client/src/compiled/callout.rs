//! The way from compiled code into the client and back.

use cfx_taint::compile::{Assembler, Errand};
use iced_x86::Register::{RAX, RCX};

use super::frame::SAVED_BYTES;
use super::handover::STATE_OFFSET;
use crate::execution::callout;

pub fn send(code: &mut Assembler, position: usize, errand: Errand) {
    code.constant(RCX, (position as u64) << 8 | errand as u64);
    call(code, callout::run_errand as *const ());
}

pub fn end_branch(code: &mut Assembler) {
    call(code, callout::end_branch as *const ());
}

pub fn follow_transfer(code: &mut Assembler) {
    call(code, callout::follow_transfer as *const ());
}

/// Changes only `rax`, `rcx` and the arithmetic flags. Nothing may have been pushed since the segment's start.
fn call(code: &mut Assembler, function: *const ()) {
    code.constant(RAX, function as u64);
    code.call(preserving as *const () as u64);
}

/// Calls `rax`, with the errand in `cl` and the position above it.
#[unsafe(naked)]
extern "C" fn preserving() {
    core::arch::naked_asm!(
        "pushfq",
        ".irp register, rdx,rsi,rdi,r8,r9,r10,r11,r12",
        "push \\register",
        ".endr",
        "mov r12, rsp",
        "and rsp, -16",
        "sub rsp, 256",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps [rsp + 16 * \\n], xmm\\n",
        ".endr",
        "cld",
        "lea rsi, [rbp - {state}]",
        "movzx r9d, cl",
        "mov rdx, rcx",
        "shr rdx, 8",
        "mov ecx, ebx",
        // The program's flags are the first that the segment saved, above these ten words.
        "movzx r8d, word ptr [r12 + 10 * 8 + {saved} - 8]",
        "call rax",
        ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "movaps xmm\\n, [rsp + 16 * \\n]",
        ".endr",
        "mov rsp, r12",
        ".irp register, r12,r11,r10,r9,r8,rdi,rsi,rdx,rax",
        "pop \\register",
        ".endr",
        "test eax, {direction}",
        "jz 2f",
        "std",
        "2: ret",
        state = const STATE_OFFSET,
        saved = const SAVED_BYTES,
        direction = const crate::code::trampoline::DIRECTION_FLAG,
    );
}
