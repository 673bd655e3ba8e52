//! Logs the words that a path is about to overwrite, and gives them back.

use super::before;
use super::workshop::{Work, load_pair};
use crate::channels::runs::{abandon, take_unless_zero};
use cfx_abi::linear::{Entry, LOG, RED_ZONE};
use cfx_emit::memory::store_under;
use cfx_emit::memory::{load, masks};
use cfx_emit::scratch::unused_mask;
use cfx_emit::{Address, Emitter, address, emit, thread};
use iced_x86::{Code, ConditionCode, Instruction, Register, RepPrefixKind};

use cfx_x86::assembler::Target;
use cfx_x86::registers::{Gpr, RegisterSet};

/// Where another thread or process could see a decoy's store, only the stack is stored to, and only this
/// far above where the run started.
const OWN_STACK: i32 = 16 << 10;

const ENTRY_SIZE: i32 = size_of::<Entry>() as i32;

/// Comes before an instruction that stores.
pub fn log_store(e: &mut Emitter, instruction: &Instruction, live: RegisterSet) {
    before(e, instruction, live);
    let size = instruction.memory_size().size();
    e.scoped(|e| {
        e.borrow_flags();
        let (start, end) = if instruction.is_stack_instruction() {
            let top = Address::at(Gpr::RSP);
            (top.minus(instruction.stack_pointer_increment().unsigned_abs() as usize), top)
        } else if !instruction.is_string_instruction() {
            let start = address::of_operand(e, instruction);
            (start, start.plus(size))
        } else if instruction.has_rep_prefix() || instruction.has_repne_prefix() {
            abandon_if_backward(e);
            emit!(e, Code::Cmp_rm64_imm32, Register::RCX, i32::MAX);
            e.assembler.jump_if(ConditionCode::a, abandon(e));
            (Address::at(Gpr::RDI), Address::new(Register::RDI, Register::RCX, size as u32, 0))
        } else {
            (Address::at(Gpr::RDI), Address::at(Gpr::RDI).plus(size))
        };
        log(e, start, end);
    });
}

/// Destroys the flags.
pub fn log(e: &mut Emitter, start: Address, end: Address) {
    let is_in_frame = start.stack_offset().is_some_and(|offset| offset >= -(RED_ZONE as i64));
    let log_words = |e: &mut Emitter| log_words(e, start, end);
    if let Some(offset) = end.stack_offset().filter(|_| is_in_frame) {
        let test = |e: &mut Emitter, is_above| {
            compare_with_floor(e, offset);
            e.assembler.jump_if(ConditionCode::a, is_above);
        };
        return e.fork(test, |_| {}, log_words);
    }
    e.scoped(|e| {
        let probe = end.hold(e);
        e.pool.give_back(probe);
        let test = |e: &mut Emitter, is_outside| {
            emit!(e, Code::Cmp_r64_rm64, probe.full(), state!(floor).data());
            e.assembler.jump_if(ConditionCode::a, is_outside);
            emit!(e, Code::Lea_r64_m, probe.full(), start.plus(RED_ZONE as usize).data());
            emit!(e, Code::Cmp_r64_rm64, probe.full(), Register::RSP);
            e.assembler.jump_if(ConditionCode::b, is_outside);
        };
        e.fork(test, |_| {}, log_words);
    });
}

/// Finds the direction flag by a `scas` whose result is dropped. Destroys the flags.
fn abandon_if_backward(e: &mut Emitter) {
    e.scoped(|e| {
        let start = Address::at(Gpr::RDI).hold(e).full();
        e.assembler.emit(Instruction::with_scasb(64, RepPrefixKind::None));
        emit!(e, Code::Cmp_r64_rm64, Register::RDI, start);
        emit!(e, Code::Mov_r64_rm64, Register::RDI, start);
        e.assembler.jump_if(ConditionCode::b, abandon(e));
    });
}

/// No signal uses the stack during a run, so its pointer can serve as scratch.
fn compare_with_floor(e: &mut Emitter, stack_offset: i64) {
    let (scratch, top) = (e.pool.dead_gpr().filter(|_| stack_offset != 0), Address::at(Gpr::RSP));
    let probe = scratch.unwrap_or(Gpr::RSP).full();
    if stack_offset != 0 {
        emit!(e, Code::Lea_r64_m, probe, top.plus(stack_offset as usize).data());
    }
    emit!(e, Code::Cmp_r64_rm64, probe, state!(floor).data());
    if stack_offset != 0 && scratch.is_none() {
        emit!(e, Code::Lea_r64_m, probe, top.minus(stack_offset as usize).data());
    }
}

fn log_words(e: &mut Emitter, start: Address, end: Address) {
    let [word, entry, value, mask] = [(); 4].map(|()| e.borrow_gpr());
    emit!(e, Code::Lea_r64_m, value.full(), end.data());
    emit!(e, Code::Mov_rm64_r64, state!(end).data(), value.full());
    emit!(e, Code::Lea_r64_m, word.full(), start.data());
    abandon_if_shared(e, word, value);
    emit!(e, Code::And_rm64_imm8, word.full(), -8);
    emit!(e, Code::Mov_r64_rm64, entry.full(), state!(log).data());

    let again = e.assembler.here();
    emit!(e, Code::Cmp_rm32_imm32, entry.sized(4), LOG.end as u32);
    e.assembler.jump_if(ConditionCode::ae, abandon(e));
    // Only a word that can be written gets an entry, so that giving it back never faults.
    emit!(e, Code::Mov_r64_rm64, value.full(), Address::at(word).mask());
    emit!(e, Code::Mov_rm64_r64, Address::at(word).mask(), value.full());
    emit!(e, Code::Xor_r64_rm64, value.full(), Address::at(word).data());
    let store_masked = |e: &mut Emitter, place: Address| {
        emit!(e, Code::Xor_r64_rm64, value.full(), unused_mask().data());
        emit!(e, Code::Mov_rm64_r64, place.data(), value.full());
    };
    emit!(e, Code::Mov_rm64_r64, field!(entry, Entry, address).data(), word.full());
    store_masked(e, field!(entry, Entry, before));
    // `previous` goes in with `real`: on its own it would often leave the block as it was.
    load_pair(e, mask, state!(real));
    emit!(e, Code::Mov_r32_rm32, mask.sized(4), mask.sized(4));
    emit!(e, Code::Mov_r64_rm64, value.full(), state!(unsettled).data());
    emit!(e, Code::Shl_rm64_imm8, value.full(), 32);
    emit!(e, Code::Or_r64_rm64, value.full(), mask.full());
    store_masked(e, field!(entry, Entry, real));
    emit!(e, Code::Mov_r64_rm64, mask.full(), unused_mask().data());
    emit!(e, Code::Mov_rm64_r64, field!(entry, Entry, mask).data(), mask.full());
    emit!(e, Code::Add_r64_rm64, mask.full(), thread!(block.generators.wide_step).data());
    emit!(e, Code::Or_r64_rm64, mask.full(), thread!(block.tag_bits).data());
    emit!(e, Code::Mov_rm64_r64, unused_mask().data(), mask.full());
    emit!(e, Code::Mov_rm64_r64, state!(unsettled).data(), entry.full());
    emit!(e, Code::Add_rm64_imm8, entry.full(), ENTRY_SIZE);
    emit!(e, Code::Mov_rm64_r64, state!(log).data(), entry.full());
    emit!(e, Code::Add_rm64_imm8, word.full(), 8);
    emit!(e, Code::Cmp_r64_rm64, word.full(), state!(end).data());
    e.assembler.jump_if(ConditionCode::b, Target::Label(again));
}

/// Destroys `end`.
fn abandon_if_shared(e: &mut Emitter, start: Gpr, end: Gpr) {
    let private = e.assembler.label();
    emit!(e, Code::Cmp_rm8_imm8, thread!(block.alone).data(), 0);
    e.assembler.jump_if(ConditionCode::ne, Target::Label(private));
    emit!(e, Code::Sub_r64_rm64, end.full(), state!(stack).data());
    emit!(e, Code::Cmp_rm64_imm32, end.full(), OWN_STACK);
    e.assembler.jump_if(ConditionCode::g, abandon(e));
    emit!(e, Code::Lea_r64_m, end.full(), Address::at(start).plus(RED_ZONE as usize).data());
    emit!(e, Code::Cmp_r64_rm64, end.full(), Register::RSP);
    e.assembler.jump_if(ConditionCode::b, abandon(e));
    e.assembler.bind(private);
}

/// Undoes what decoys have stored since the log ended at `mark`. Loads [`Work::frame`] again, and
/// destroys the other registers.
pub fn settle(e: &mut Emitter, mark: Address, work: Work) {
    let Work { frame: entry, real: word, mask, temp: value, .. } = work;
    let done = e.assembler.label();
    emit!(e, Code::Mov_r64_rm64, value.full(), mark.data());
    emit!(e, Code::Cmp_r64_rm64, value.full(), state!(unsettled).data());
    e.assembler.jump_if(ConditionCode::a, Target::Label(done));
    emit!(e, Code::Mov_rm64_r64, state!(end).data(), value.full());
    emit!(e, Code::Mov_r64_rm64, entry.full(), state!(unsettled).data());

    let again = e.assembler.here();
    load_entry(e, entry, word, value);
    load::gpr(e, mask, Address::at(word), 8);
    emit!(e, Code::Mov_r32_rm32, word.sized(4), field!(entry, Entry, real).data());
    emit!(e, Code::Xor_r32_rm32, word.sized(4), field!(entry, Entry, mask).data());
    take_unless_zero(e, value, mask);
    emit!(e, Code::Mov_r64_rm64, word.full(), field!(entry, Entry, address).data());
    masks::fresh(e, mask);
    store_under(e, Address::at(word), value, mask);
    emit!(e, Code::Mov_r32_rm32, word.sized(4), field!(entry, Entry, mask).plus(4).data());
    emit!(e, Code::Mov_r32_rm32, entry.sized(4), field!(entry, Entry, previous).data());
    emit!(e, Code::Xor_r32_rm32, entry.sized(4), word.sized(4));
    emit!(e, Code::Cmp_r64_rm64, entry.full(), state!(end).data());
    e.assembler.jump_if(ConditionCode::ae, Target::Label(again));

    emit!(e, Code::Mov_rm64_r64, state!(unsettled).data(), entry.full());
    emit!(e, Code::Mov_r64_rm64, work.frame.full(), state!(frame).data());
    e.assembler.bind(done);
}

/// Destroys all of `work`.
pub fn undo_everything(e: &mut Emitter, work: Work) {
    let Work { frame: entry, real: word, mask, temp: value, .. } = work;
    let done = e.assembler.label();
    emit!(e, Code::Mov_r64_rm64, entry.full(), state!(log).data());
    let again = e.assembler.here();
    emit!(e, Code::Sub_rm64_imm8, entry.full(), ENTRY_SIZE);
    emit!(e, Code::Cmp_rm32_imm32, entry.sized(4), LOG.start as u32);
    e.assembler.jump_if(ConditionCode::b, Target::Label(done));
    load_entry(e, entry, word, value);
    masks::fresh(e, mask);
    store_under(e, Address::at(word), value, mask);
    e.assembler.jump(Target::Label(again));
    e.assembler.bind(done);
}

fn load_entry(e: &mut Emitter, entry: Gpr, word: Gpr, before: Gpr) {
    emit!(e, Code::Mov_r64_rm64, word.full(), field!(entry, Entry, address).data());
    emit!(e, Code::Mov_r64_rm64, before.full(), field!(entry, Entry, before).data());
    emit!(e, Code::Xor_r64_rm64, before.full(), field!(entry, Entry, mask).data());
}
