//! How compiled code is entered and left. It is called like the trampoline, and saves far less.

use core::mem::offset_of;

use cfx_taint::compile::Condition::{Negative, NotZero, Zero};
use cfx_taint::compile::{ADDRESS, Assembler, ORIGINS, STATE, TAINT, at};
use iced_x86::Code;
use iced_x86::Register::{self, AL, EAX, RAX, RBX, RCX, RDX};

use super::handover::{REFUSE_ALL, thread_field};
use super::{Routines, transfers};
use crate::code::segment::{Ending, Segment};
use crate::code::trampoline;
use crate::process::process;
use crate::thread::{Slots, slot_operand};

/// `rax` is saved sooner, and holds the flags by then.
const SAVED: [Register; 7] = [RAX, RCX, RDX, RBX, STATE, ADDRESS, TAINT];

pub const SAVED_BYTES: usize = 8 * SAVED.len();

pub fn around(
    code: &mut Assembler,
    segment: &Segment,
    routines: &Routines,
    body: impl FnOnce(&mut Assembler),
) {
    let [refused, refuse, concluded, done] = [(); _].map(|()| code.label());
    save(code);
    code.mov(STATE, slot_operand(offset_of!(Slots, state)));
    code.mov(ORIGINS, thread_field!(handover.origins));
    if segment.ending == Ending::Jump {
        code.sub(thread_field!(handover.until_dispatch), 1 + segment.operations.len() as i32 / 8);
        code.jump_if(Negative, refuse);
    }
    let named = segment.operations.iter().fold(0, |set, it| set | it.rule.named_registers());
    let refusals = (u32::from(named) | REFUSE_ALL) as i32;
    code.two(Code::Test_rm32_imm32, thread_field!(handover.refused), refusals);
    code.jump_if(NotZero, refused);
    code.mov(RCX, thread_field!(judge.queue.unconcluded));
    code.cmp(RCX, thread_field!(judge.queue.next));
    code.jump_if(Zero, concluded);
    code.call(routines.conclude);
    code.bind(concluded);

    body(code);

    code.mov(thread_field!(handover.origins), ORIGINS);
    code.bind(done);
    transfers::follow(code, segment);
    if let Some(executions) = segment.executions {
        code.constant(RAX, core::ptr::from_ref(executions) as u64);
        code.add(at(RAX, 0), 1);
    }
    code.mov(thread_field!(handover.last_segment), segment.number as i32);
    code.mov(slot_operand(offset_of!(Slots, segment)), 0);
    restore(code);
    code.none(Code::Retnq);

    code.begin_rare_path(refused);
    if !segment.has_source {
        code.constant(RAX, process().may_hold_secrets_flag() as u64);
        code.two(Code::Cmp_rm8_imm8, at(RAX, 0), 0);
        code.jump_if(Zero, done);
    }
    code.bind(refuse);
    code.jump_to(routines.refuse);
    code.end_rare_path();
}

/// Leaves the whole segment to the interpreter.
pub fn refuse(code: &mut Assembler) {
    restore(code);
    code.jump_to(trampoline::address());
}

/// Leaves to the interpreter what `rcx` says, as [`super::handover::Handover::stop`].
pub fn give_up(code: &mut Assembler) {
    code.mov(thread_field!(handover.stop), RCX);
    code.mov(thread_field!(handover.origins), ORIGINS);
    code.mov(thread_field!(handover.store_address), ADDRESS);
    code.mov(thread_field!(handover.store_taint), TAINT);
    code.mov(EAX, slot_operand(offset_of!(Slots, segment)));
    code.mov(thread_field!(handover.last_segment), RAX);
    refuse(code);
}

fn save(code: &mut Assembler) {
    code.one(Code::Push_r64, RAX);
    code.none(Code::Lahf);
    code.one(Code::Seto_rm8, AL);
    code.push_all(&SAVED);
}

fn restore(code: &mut Assembler) {
    code.pop_all(&SAVED);
    // This overflows if OF was set.
    code.two(Code::Add_AL_imm8, AL, 0x7f);
    code.none(Code::Sahf);
    code.one(Code::Pop_r64, RAX);
}
