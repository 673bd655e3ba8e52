//! The code of linearized runs: see `cfx_abi::linear` for their state, and [`super::timing`] for the plan.
//!
//! A run never enters the runtime, and no secret steers it. It keeps no tags: all that it stores is secret,
//! and so is each register that it has changed when it ends. Where it is abandoned, each live register is
//! either as it was when the run started, or among those that the start has saved.

/// The address of a field of `cfx_abi::linear::State`.
macro_rules! state {
    ($($field:ident).+) => {
        cfx_emit::thread!(block.linear.$($field).+)
    };
}

/// The address of a field of a structure whose offset in the thread's area is in a register.
macro_rules! field {
    ($base:expr, $structure:ty, $field:ident) => {
        cfx_emit::Address::in_thread_at($base).plus(std::mem::offset_of!($structure, $field))
    };
}

pub mod flow;
pub mod fork;
pub mod log;
pub mod run;
pub mod station;
mod workshop;

use cfx_abi::marker::{GUARD_PREFIX, MERGE_PREFIX};
use cfx_emit::tags::Knowledge;
use cfx_emit::{Emitter, emit, thread};
use cfx_x86::assembler::{Label, Target};
use cfx_x86::codes;
use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Code, ConditionCode, Instruction, InstructionInfoFactory};

/// Makes ready for code that stands before `instruction`, where `live` is live.
fn before(e: &mut Emitter, instruction: &Instruction, live: RegisterSet) {
    let effects = Effects::of(instruction, &mut InstructionInfoFactory::new());
    e.prepare_between(effects.reads & (RegisterSet::GPRS | RegisterSet::FLAGS), live);
}

fn between_instructions(e: &mut Emitter, live: RegisterSet) {
    e.prepare_between(RegisterSet::NONE, live);
}

/// Starts the linearized copy, with the one place that all its ways of abandoning a run lead to.
pub fn start_linear_copy(e: &mut Emitter) -> Label {
    let abandon = e.assembler.here();
    emit!(e, Code::Jmp_rm64, thread!(staging.on_fault).data());
    (e.give_up, e.known) = (Some(abandon), Knowledge::nothing(true));
    abandon
}

/// Whether the linearized copy is being written.
pub fn is_running(e: &Emitter) -> bool {
    e.give_up.is_some()
}

/// Only for an instruction's own code, whose parked registers the run's start has saved.
pub fn abandon(e: &Emitter) -> Target {
    Target::Label(e.give_up.expect("`start_linear_copy` comes first"))
}

fn abandon_if(e: &mut Emitter, condition: ConditionCode) {
    e.leave_if(condition, abandon(e));
}

/// A jump that is not taken as long as a secret stays within what the profile saw.
pub fn guard(e: &mut Emitter, condition: ConditionCode, target: Target) {
    e.assembler.bytes(&[GUARD_PREFIX]);
    e.assembler.jump_if(condition, target);
}

/// To 1 or 0. Keeps the flags.
pub fn set_if(e: &mut Emitter, condition: ConditionCode, register: Gpr) {
    emit!(e, Code::Mov_r32_imm32, register.sized(4), 0);
    emit!(e, codes::set_if(condition), register.sized(1));
}

/// Merges two paths' values of a register.
pub fn take_unless_zero(e: &mut Emitter, register: Gpr, other: Gpr) {
    e.assembler.bytes(&[MERGE_PREFIX]);
    emit!(e, Code::Cmovne_r64_rm64, register.full(), other.full());
}
