//! What compiled code notes of a segment's last instruction: ordinary calls and returns, as in
//! [`crate::findings::calls::Calls::follow`], and branches on the watchlist.

use core::mem::offset_of;
use core::sync::atomic::AtomicBool;

use cfx_taint::compile::Condition::{Above, NotZero};
use cfx_taint::compile::{Assembler, Label, at};
use iced_x86::Code;
use iced_x86::Register::{EAX, EDX, RAX, RCX, RDI, RDX, RSI};

use super::callout;
use super::handover::thread_field;
use crate::code::segment::{Segment, Transfer};
use crate::findings::calls::{CALLEES, Callee, NEAR, RETURNS, Return, Tables};
use crate::thread::{Slots, slot_operand};

macro_rules! field {
    ($register:expr, $table:ident, $structure:ty, $name:ident) => {
        at($register, (offset_of!(Tables, $table) + offset_of!($structure, $name)) as i64)
    };
}

/// After the segment's rules.
pub fn follow(code: &mut Assembler, segment: &Segment) {
    if let Some(flag) = segment.is_listed {
        end_branch(code, flag);
    }
    let Some(transfer) = segment.transfer else { return };
    let [unusual, done] = [(); _].map(|()| code.label());
    code.mov(RSI, slot_operand(offset_of!(Slots, program_stack)));
    if let Transfer::Call { slot, .. } | Transfer::Return { slot } = transfer {
        code.add(RSI, slot);
    }
    match transfer {
        Transfer::Call { .. } => call(code, segment.number, unusual),
        Transfer::Return { .. } => leave(code, unusual),
        Transfer::IndirectJump => {
            code.mov(RAX, thread_field!(calls.slot));
            code.sub(RAX, RSI);
            code.cmp(RAX, NEAR as i32);
            code.jump_if(Above, unusual);
        }
    }
    code.bind(done);
    code.begin_rare_path(unusual);
    callout::follow_transfer(code);
    code.jump(done);
    code.end_rare_path();
}

fn end_branch(code: &mut Assembler, is_listed: &'static AtomicBool) {
    let [listed, done] = [(); _].map(|()| code.label());
    code.constant(RAX, is_listed.as_ptr() as u64);
    code.two(Code::Cmp_rm8_imm8, at(RAX, 0), 0);
    code.jump_if(NotZero, listed);
    code.bind(done);

    code.begin_rare_path(listed);
    code.two(Code::Cmp_rm8_imm8, thread_field!(sightings.has_seen_branch), 0);
    code.two(Code::Mov_rm8_imm8, thread_field!(sightings.has_seen_branch), 0);
    code.jump_if(NotZero, done);
    callout::end_branch(code);
    code.jump(done);
    code.end_rare_path();
}

fn call(code: &mut Assembler, segment: u32, unusual: Label) {
    code.mov(RDI, thread_field!(calls.context));
    code.mov(RCX, RDI);
    code.shift_left(RCX, 32);
    code.or(RCX, segment as i32);
    code.two(Code::Lea_r64_m, RDX, at(RDI, Callee::spread(segment) as i64));
    code.and(EDX, CALLEES as i32 - 1);
    code.shift_left(RDX, size_of::<Callee>().ilog2() as i32);
    code.add(RDX, thread_field!(calls.tables));
    code.cmp(RCX, field!(RDX, callees, Callee, key));
    code.jump_if(NotZero, unusual);
    code.mov(RDX, field!(RDX, callees, Callee, context));
    code.mov(thread_field!(calls.context), RDX);

    point_at_return(code);
    code.mov(field!(RAX, returns, Return, slot), RSI);
    code.mov(field!(RAX, returns, Return, outer_context), RDI);
    code.mov(RCX, thread_field!(calls.slot));
    code.mov(field!(RAX, returns, Return, outer_slot), RCX);
    code.mov(thread_field!(calls.slot), RSI);
}

fn leave(code: &mut Assembler, unusual: Label) {
    point_at_return(code);
    code.cmp(RSI, field!(RAX, returns, Return, slot));
    code.jump_if(NotZero, unusual);
    code.mov(field!(RAX, returns, Return, slot), 0);
    code.mov(RCX, field!(RAX, returns, Return, outer_context));
    code.mov(thread_field!(calls.context), RCX);
    code.mov(RCX, field!(RAX, returns, Return, outer_slot));
    code.mov(thread_field!(calls.slot), RCX);
}

/// Points `rax` at the entry for the slot in `rsi`.
fn point_at_return(code: &mut Assembler) {
    code.mov(RAX, RSI);
    code.and(EAX, 8 * (RETURNS as i32 - 1));
    code.shift_left(RAX, size_of::<Return>().ilog2() as i32 - 3);
    code.add(RAX, thread_field!(calls.tables));
}
