//! Logs the words that a path is about to overwrite, and gives them back.

use cfx_abi::linear::{Entry, LOG, Pair, RED_ZONE};
use iced_x86::{Code, ConditionCode, Instruction, Register, RepPrefixKind};

use super::workshop::Work;
use crate::assembler::Target;
use crate::code::registers::{Gpr, RegisterSet};
use crate::translate::Translator;
use crate::translate::address::Address;

/// Where another thread or process could see a decoy's store, only the stack is stored to, and only this
/// far above where the run started.
const OWN_STACK: i32 = 16 << 10;

const ENTRY_SIZE: i32 = size_of::<Entry>() as i32;

impl Translator {
    /// Comes before an instruction that stores.
    pub fn log_store(&mut self, instruction: &Instruction, live: RegisterSet) {
        self.before(instruction, live);
        let size = instruction.memory_size().size();
        self.scoped(|this| {
            this.borrow_flags();
            let (start, end) = if instruction.is_stack_instruction() {
                let top = Address::at(Gpr::RSP);
                (top.minus(instruction.stack_pointer_increment().unsigned_abs() as usize), top)
            } else if !instruction.is_string_instruction() {
                let start = this.address_of(instruction);
                (start, start.plus(size))
            } else if instruction.has_rep_prefix() || instruction.has_repne_prefix() {
                this.abandon_if_backward();
                emit!(this, Code::Cmp_rm64_imm32, Register::RCX, i32::MAX);
                this.assembler.jump_if(ConditionCode::a, this.abandon());
                (Address::at(Gpr::RDI), Address::new(Register::RDI, Register::RCX, size as u32, 0))
            } else {
                (Address::at(Gpr::RDI), Address::at(Gpr::RDI).plus(size))
            };
            this.log(start, end);
        });
    }

    /// Destroys the flags.
    pub(in crate::translate) fn log(&mut self, start: Address, end: Address) {
        let is_in_frame = start.stack_offset().is_some_and(|offset| offset >= -(RED_ZONE as i64));
        let log_words = |this: &mut Self| this.log_words(start, end);
        if let Some(offset) = end.stack_offset().filter(|_| is_in_frame) {
            let test = |this: &mut Self, is_above| {
                this.compare_with_floor(offset);
                this.assembler.jump_if(ConditionCode::a, is_above);
            };
            return self.fork(test, |_| {}, log_words);
        }
        self.scoped(|this| {
            let probe = this.hold_address(end);
            this.pool.give_back(probe);
            let test = |this: &mut Self, is_outside| {
                emit!(this, Code::Cmp_r64_rm64, probe.full(), state!(floor).data());
                this.assembler.jump_if(ConditionCode::a, is_outside);
                emit!(this, Code::Lea_r64_m, probe.full(), start.plus(RED_ZONE as usize).data());
                emit!(this, Code::Cmp_r64_rm64, probe.full(), Register::RSP);
                this.assembler.jump_if(ConditionCode::b, is_outside);
            };
            this.fork(test, |_| {}, log_words);
        });
    }

    /// Finds the direction flag by a `scas` whose result is dropped. Destroys the flags.
    fn abandon_if_backward(&mut self) {
        self.scoped(|this| {
            let start = this.hold_address(Address::at(Gpr::RDI)).full();
            this.assembler.emit(Instruction::with_scasb(64, RepPrefixKind::None));
            emit!(this, Code::Cmp_r64_rm64, Register::RDI, start);
            emit!(this, Code::Mov_r64_rm64, Register::RDI, start);
            this.assembler.jump_if(ConditionCode::b, this.abandon());
        });
    }

    /// No signal uses the stack during a run, so its pointer can serve as scratch.
    fn compare_with_floor(&mut self, stack_offset: i64) {
        let (scratch, top) =
            (self.pool.dead_gpr().filter(|_| stack_offset != 0), Address::at(Gpr::RSP));
        let probe = scratch.unwrap_or(Gpr::RSP).full();
        if stack_offset != 0 {
            emit!(self, Code::Lea_r64_m, probe, top.plus(stack_offset as usize).data());
        }
        emit!(self, Code::Cmp_r64_rm64, probe, state!(floor).data());
        if stack_offset != 0 && scratch.is_none() {
            emit!(self, Code::Lea_r64_m, probe, top.minus(stack_offset as usize).data());
        }
    }

    fn log_words(&mut self, start: Address, end: Address) {
        let [word, entry, value, mask] = [(); 4].map(|()| self.borrow_gpr());
        emit!(self, Code::Lea_r64_m, value.full(), end.data());
        emit!(self, Code::Mov_rm64_r64, state!(end).data(), value.full());
        emit!(self, Code::Lea_r64_m, word.full(), start.data());
        self.abandon_if_shared(word, value);
        emit!(self, Code::And_rm64_imm8, word.full(), -8);
        emit!(self, Code::Mov_r64_rm64, entry.full(), state!(log).data());

        let again = self.assembler.here();
        emit!(self, Code::Cmp_rm32_imm32, entry.sized(4), LOG.end as u32);
        self.assembler.jump_if(ConditionCode::ae, self.abandon());
        // Only a word that can be written gets an entry, so that giving it back never faults.
        emit!(self, Code::Mov_r64_rm64, value.full(), Address::at(word).mask());
        emit!(self, Code::Mov_rm64_r64, Address::at(word).mask(), value.full());
        emit!(self, Code::Xor_r64_rm64, value.full(), Address::at(word).data());
        self.fresh_mask(mask, 8);
        emit!(self, Code::Mov_rm64_r64, field!(entry, Entry, address).data(), word.full());
        emit!(self, Code::Mov_rm64_r64, field!(entry, Entry, mask).data(), mask.full());
        emit!(self, Code::Xor_r64_rm64, value.full(), mask.full());
        emit!(self, Code::Mov_rm64_r64, field!(entry, Entry, before).data(), value.full());
        for half in [std::mem::offset_of!(Pair, mask), std::mem::offset_of!(Pair, masked)] {
            emit!(self, Code::Xor_r32_rm32, mask.sized(4), state!(real).plus(half).data());
        }
        // `previous` goes in with `real`: on its own it would often leave the block as it was.
        emit!(self, Code::Mov_r64_rm64, value.full(), state!(unsettled).data());
        emit!(self, Code::Shl_rm64_imm8, value.full(), 32);
        emit!(self, Code::Or_r64_rm64, value.full(), mask.full());
        emit!(self, Code::Mov_rm64_r64, field!(entry, Entry, real).data(), value.full());
        emit!(self, Code::Mov_rm64_r64, state!(unsettled).data(), entry.full());
        emit!(self, Code::Add_rm64_imm8, entry.full(), ENTRY_SIZE);
        emit!(self, Code::Mov_rm64_r64, state!(log).data(), entry.full());
        emit!(self, Code::Add_rm64_imm8, word.full(), 8);
        emit!(self, Code::Cmp_r64_rm64, word.full(), state!(end).data());
        self.assembler.jump_if(ConditionCode::b, Target::Label(again));
    }

    /// Destroys `end`.
    fn abandon_if_shared(&mut self, start: Gpr, end: Gpr) {
        let private = self.assembler.label();
        emit!(self, Code::Cmp_rm8_imm8, thread!(block.alone).data(), 0);
        self.assembler.jump_if(ConditionCode::ne, Target::Label(private));
        emit!(self, Code::Sub_r64_rm64, end.full(), state!(stack).data());
        emit!(self, Code::Cmp_rm64_imm32, end.full(), OWN_STACK);
        self.assembler.jump_if(ConditionCode::g, self.abandon());
        emit!(self, Code::Lea_r64_m, end.full(), Address::at(start).plus(RED_ZONE as usize).data());
        emit!(self, Code::Cmp_r64_rm64, end.full(), Register::RSP);
        self.assembler.jump_if(ConditionCode::b, self.abandon());
        self.assembler.bind(private);
    }

    /// Undoes what decoys have stored since the log ended at `mark`. Loads [`Work::frame`] again, and
    /// destroys the other registers.
    pub(super) fn settle(&mut self, mark: Address, work: Work) {
        let Work { frame: entry, real: word, mask, temp: value, .. } = work;
        let done = self.assembler.label();
        emit!(self, Code::Mov_r64_rm64, value.full(), mark.data());
        emit!(self, Code::Cmp_r64_rm64, value.full(), state!(unsettled).data());
        self.assembler.jump_if(ConditionCode::a, Target::Label(done));
        emit!(self, Code::Mov_rm64_r64, state!(end).data(), value.full());
        emit!(self, Code::Mov_r64_rm64, entry.full(), state!(unsettled).data());

        let again = self.assembler.here();
        self.load_entry(entry, word, value);
        self.load_gpr(mask, Address::at(word), 8);
        emit!(self, Code::Mov_r32_rm32, word.sized(4), field!(entry, Entry, real).data());
        emit!(self, Code::Xor_r32_rm32, word.sized(4), field!(entry, Entry, mask).data());
        self.take_unless_zero(value, mask);
        emit!(self, Code::Mov_r64_rm64, word.full(), field!(entry, Entry, address).data());
        self.store_masked(Address::at(word), value, 8, mask);
        emit!(self, Code::Mov_r32_rm32, entry.sized(4), field!(entry, Entry, previous).data());
        emit!(self, Code::Cmp_r64_rm64, entry.full(), state!(end).data());
        self.assembler.jump_if(ConditionCode::ae, Target::Label(again));

        emit!(self, Code::Mov_rm64_r64, state!(unsettled).data(), entry.full());
        emit!(self, Code::Mov_r64_rm64, work.frame.full(), state!(frame).data());
        self.assembler.bind(done);
    }

    /// Destroys all of `work`.
    pub(super) fn undo_everything(&mut self, work: Work) {
        let Work { frame: entry, real: word, mask, temp: value, .. } = work;
        let done = self.assembler.label();
        emit!(self, Code::Mov_r64_rm64, entry.full(), state!(log).data());
        let again = self.assembler.here();
        emit!(self, Code::Sub_rm64_imm8, entry.full(), ENTRY_SIZE);
        emit!(self, Code::Cmp_rm32_imm32, entry.sized(4), LOG.start as u32);
        self.assembler.jump_if(ConditionCode::b, Target::Label(done));
        self.load_entry(entry, word, value);
        self.store_masked(Address::at(word), value, 8, mask);
        self.assembler.jump(Target::Label(again));
        self.assembler.bind(done);
    }

    fn load_entry(&mut self, entry: Gpr, word: Gpr, before: Gpr) {
        emit!(self, Code::Mov_r64_rm64, word.full(), field!(entry, Entry, address).data());
        emit!(self, Code::Mov_r64_rm64, before.full(), field!(entry, Entry, before).data());
        emit!(self, Code::Xor_r64_rm64, before.full(), field!(entry, Entry, mask).data());
    }
}
