//! Calls, returns and indirect jumps within a run, which must all stay in linearized code.
//!
//! So its calls are real ones, and push addresses in that code. The branch table leads from those to themselves.

use super::log::log;
use super::{before, between_instructions};
use crate::channels::runs::abandon;
use cfx_abi::linear::{CALL, Frame};
use cfx_abi::marker::{HAS_LINEAR_COPY, LINEAR_RETURN};
use cfx_emit::instructions::{branch, stack};
use cfx_emit::memory::load;
use cfx_emit::tags::Tag;
use cfx_emit::{Address, Emitter, emit, thread};
use iced_x86::{Code, ConditionCode, Instruction, Register};

use cfx_x86::assembler::Target;
use cfx_x86::registers::{Gpr, RegisterSet};

/// A stack pointer that sinks further at once may be that of another stack.
const LARGEST_ALLOCATION: i32 = 16 << 10;

pub fn burn_fuel(e: &mut Emitter, live: RegisterSet) {
    between_instructions(e, live);
    e.scoped(|e| {
        e.borrow_flags();
        emit!(e, Code::Sub_rm32_imm8, state!(fuel).data(), 1);
        e.assembler.jump_if(ConditionCode::b, abandon(e));
    });
}

/// Comes before an instruction that moves the stack pointer by an unknown amount.
pub fn note_stack(e: &mut Emitter) {
    emit!(e, Code::Mov_rm64_r64, state!(end).data(), Register::RSP);
}

/// Comes after it, where `live` is live. Stores between the pointer and the floor go unlogged, so
/// that stretch must be one stack.
pub fn stay_on_stack(e: &mut Emitter, live: RegisterSet) {
    between_instructions(e, live);
    e.scoped(|e| {
        e.borrow_flags();
        emit!(e, Code::Sub_rm64_r64, state!(end).data(), Register::RSP);
        emit!(e, Code::Cmp_rm64_imm32, state!(end).data(), LARGEST_ALLOCATION);
        e.assembler.jump_if(ConditionCode::g, abandon(e));
    });
}

/// Comes after a call, where `live` is live. `longjmp` can come back there when the run is over.
pub fn leave_unless_running(e: &mut Emitter, outside: Target, live: RegisterSet) {
    between_instructions(e, live);
    e.scoped(|e| {
        e.borrow_flags();
        emit!(e, Code::Cmp_rm32_imm8, state!(awaited).data(), 0);
        e.leave_if(ConditionCode::e, outside);
    });
}

/// Jumps to `target` if paths wait in this call of the function.
pub fn jump_if_awaited(e: &mut Emitter, target: Target, live: RegisterSet) {
    between_instructions(e, live);
    e.scoped(|e| {
        e.borrow_flags();
        emit!(e, Code::Cmp_rm32_imm32, state!(awaited).data(), CALL);
        e.leave_if(ConditionCode::b, target);
    });
}

/// Without a `target`, the branch is indirect.
pub fn linear_jump(
    e: &mut Emitter,
    branch: &Instruction,
    target: Option<Target>,
    live: RegisterSet,
) {
    if let Some(target) = target {
        return e.assembler.jump(target);
    }
    resolve_linear_copy(e, branch, live);
    emit!(e, Code::Jmp_rm64, thread!(staging.branch_target).data());
}

/// The return address's word must have been logged.
pub fn linear_call(
    e: &mut Emitter,
    branch: &Instruction,
    callee: Option<Target>,
    live: RegisterSet,
) {
    if callee.is_none() {
        resolve_linear_copy(e, branch, live);
    }
    between_instructions(e, live);
    e.scoped(|e| {
        e.borrow_flags();
        emit!(e, Code::Add_rm32_imm32, state!(awaited).data(), CALL);
    });
    stack::unmask_slot(e, Address::at(Gpr::RSP).minus(8));
    match callee {
        Some(callee) => e.assembler.call(callee),
        None => emit!(e, Code::Call_rm64, thread!(staging.branch_target).data()),
    }
    e.assembler.bytes(&LINEAR_RETURN);
}

/// A tail call while paths wait. It comes back, with the stack as before a `ret`.
pub fn call_in_place(
    e: &mut Emitter,
    jump: &Instruction,
    callee: Option<Target>,
    [live, live_at_return]: [RegisterSet; 2],
) {
    let top = Address::at(Gpr::RSP);
    let with_frame = |e: &mut Emitter| {
        let [frame, address] = [(); 2].map(|()| e.borrow_gpr());
        emit!(e, Code::Mov_r64_rm64, frame.full(), state!(frame).data());
        (field!(frame, Frame, return_address).data(), address)
    };
    between_instructions(e, live);
    e.scoped(|e| {
        e.borrow_flags();
        log(e, top, top.plus(8));
        let (kept, address) = with_frame(e);
        load::gpr(e, address, top, 8);
        emit!(e, Code::Mov_rm64_r64, kept, address.full());
    });
    emit!(e, Code::Lea_r64_m, Register::RSP, top.plus(8).data());
    linear_call(e, jump, callee, live);
    between_instructions(e, live_at_return);
    e.scoped(|e| {
        let (kept, address) = with_frame(e);
        emit!(e, Code::Mov_r64_rm64, address.full(), kept);
        stack::push(e, address, Tag::Public);
    });
}

/// Comes before a `ret` from a call in which no path waits.
pub fn end_call(e: &mut Emitter, live: RegisterSet) {
    between_instructions(e, live);
    e.scoped(|e| {
        e.borrow_flags();
        let address = e.borrow_gpr();
        load::gpr(e, address, Address::at(Gpr::RSP), 8);
        expect_marker(e, Address::at(address), LINEAR_RETURN);
        emit!(e, Code::Sub_rm32_imm32, state!(awaited).data(), CALL);
    });
}

pub fn bare_return(e: &mut Emitter, live: RegisterSet) {
    between_instructions(e, live);
    branch::go_back(e, 8);
}

fn resolve_linear_copy(e: &mut Emitter, branch: &Instruction, live: RegisterSet) {
    before(e, branch, live);
    branch::resolve_target(e, branch);
    e.scoped(|e| {
        e.borrow_flags();
        let (target, entry) = (thread!(staging.branch_target).data(), e.borrow_gpr());
        emit!(e, Code::Mov_r64_rm64, entry.full(), target);
        expect_marker(e, Address::at(entry).minus(8), HAS_LINEAR_COPY);
        emit!(e, Code::Movsxd_r64_rm32, entry.full(), Address::at(entry).minus(4).data());
        emit!(e, Code::Add_rm64_r64, target, entry.full());
    });
}

fn expect_marker(e: &mut Emitter, code: Address, marker: [u8; 4]) {
    emit!(e, Code::Cmp_rm32_imm32, code.data(), u32::from_le_bytes(marker));
    e.assembler.jump_if(ConditionCode::ne, abandon(e));
}
