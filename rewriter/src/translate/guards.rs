//! Tests that choose between two translations at run time.

use iced_x86::{Code, ConditionCode, MemoryOperand, Register};

use super::address::Address;
use super::{Translator, codes};
use crate::assembler::{JRCXZ, Section, Target};
use crate::code::registers::Gpr;

impl Translator {
    /// Emits two alternatives. `test` jumps to the target that it is given to choose the rare one, and
    /// must borrow nothing.
    pub(super) fn fork(
        &mut self,
        test: impl FnOnce(&mut Self, Target),
        usual: impl FnOnce(&mut Self),
        rare: impl FnOnce(&mut Self),
    ) {
        let (rare_start, done) = (self.assembler.label(), self.assembler.label());
        let section = self.assembler.section;
        test(self, Target::Label(rare_start));
        self.scoped(usual);
        if section == Section::Cold {
            self.assembler.jump(Target::Label(done));
        }
        self.assembler.section = Section::Cold;
        self.assembler.bind(rare_start);
        self.scoped(rare);
        if section == Section::Hot {
            self.assembler.jump(Target::Label(done));
        }
        self.assembler.section = section;
        self.assembler.bind(done);
    }

    /// Keeps live flags, for which it may borrow a register until the scope ends.
    pub(super) fn fork_on_mask(
        &mut self,
        address: Address,
        size: usize,
        clear: impl FnOnce(&mut Self),
        masked: impl FnOnce(&mut Self),
    ) {
        let spare = self.spare_if_flags_live();
        let test = |this: &mut Self, masked| this.jump_if_masked_with(spare, address, size, masked);
        self.fork(test, clear, masked);
    }

    /// Chooses by whether another thread or process can reach this one's memory. Keeps live flags, as
    /// [`Self::fork_on_mask`] does.
    pub(super) fn fork_on_sharing(
        &mut self,
        alone: impl FnOnce(&mut Self),
        shared: impl FnOnce(&mut Self),
    ) {
        let is_alone = thread!(block.alone).data();
        if let Some(spare) = self.spare_if_flags_live() {
            let test = |this: &mut Self, alone| this.jump_unless_zero(is_alone, 1, spare, alone);
            self.fork(test, shared, alone);
        } else {
            let test = |this: &mut Self, shared| {
                emit!(this, Code::Cmp_rm8_imm8, is_alone, 0);
                this.assembler.jump_if(ConditionCode::e, shared);
            };
            self.fork(test, alone, shared);
        }
    }

    /// Chooses by whether the address is in the nearest frames of this thread's stack. For an instruction
    /// that overwrites the flags.
    pub(super) fn fork_on_stack(
        &mut self,
        address: Address,
        elsewhere: impl FnOnce(&mut Self),
        on_stack: impl FnOnce(&mut Self),
    ) {
        const NEAREST_FRAMES: i32 = 4096;
        let distance = self.hold_address(address);
        self.pool.give_back(distance);
        let test = |this: &mut Self, on_stack| {
            emit!(this, Code::Sub_r64_rm64, distance.full(), Register::RSP);
            emit!(this, Code::Cmp_rm64_imm32, distance.full(), NEAREST_FRAMES);
            this.assembler.jump_if(ConditionCode::b, on_stack);
        };
        self.fork(test, elsewhere, on_stack);
    }

    fn spare_if_flags_live(&mut self) -> Option<Gpr> {
        self.pool.flags_live.then(|| {
            let spare = self.borrow_gpr();
            self.pool.give_back(spare);
            spare
        })
    }

    /// Destroys the flags.
    pub(super) fn jump_if_masked(&mut self, address: Address, size: usize, target: Target) {
        self.jump_if_masked_with(None, address, size, target);
    }

    /// Destroys `spare`, which the address must not use, or without one the flags.
    pub(super) fn jump_if_masked_with(
        &mut self,
        spare: Option<Gpr>,
        address: Address,
        size: usize,
        target: Target,
    ) {
        for (offset, piece) in codes::pieces(size) {
            let mask = address.plus(offset).mask();
            if let Some(spare) = spare {
                self.jump_unless_zero(mask, piece, spare, target);
            } else {
                emit!(self, codes::cmp_immediate(piece), mask, 0);
                self.assembler.jump_if(ConditionCode::ne, target);
            }
        }
    }

    /// Keeps the flags, and destroys `spare`.
    fn jump_unless_zero(&mut self, word: MemoryOperand, size: usize, spare: Gpr, target: Target) {
        const JUMP_LENGTH: u8 = 5;
        const MOVE_LENGTH: u8 = 3;
        let restore_rcx = |this: &mut Self| {
            if spare != Gpr::RCX {
                emit!(this, Code::Mov_r64_rm64, Register::RCX, spare.full());
            }
        };
        if spare != Gpr::RCX {
            emit!(self, Code::Mov_r64_rm64, spare.full(), Register::RCX);
        }
        emit!(self, codes::mov_zero_extended(size), Gpr::RCX.widened(size), word);
        self.assembler
            .bytes(&[JRCXZ, JUMP_LENGTH + if spare == Gpr::RCX { 0 } else { MOVE_LENGTH }]);
        restore_rcx(self);
        self.assembler.jump(target);
        restore_rcx(self);
    }
}
