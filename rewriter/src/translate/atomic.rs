//! Atomic instructions. Data and mask cannot change in one step, so the word is unmasked first.

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic};

use super::address::Address;
use super::{Translator, codes};
use crate::assembler::Target;
use crate::code::registers::RegisterSet;
use crate::statistics::OpenReason;

impl Translator {
    pub(super) fn atomic(&mut self, instruction: &Instruction) {
        if self.is_fence(instruction) {
            return emit!(self, Code::Mfence);
        }
        self.outcome.open = Some(OpenReason::AtomicWord);
        let written = self.address_of(instruction);
        self.scoped(|this| {
            let accessed = this.accessed_address(instruction, written);
            this.unmask_if_masked(accessed, instruction.memory_size().size());
        });
        self.execute(written.put_into(instruction));
    }

    /// Compilers write a fence as `lock or [rsp], 0`, whatever lies there.
    fn is_fence(&self, instruction: &Instruction) -> bool {
        matches!(instruction.mnemonic(), Mnemonic::Or | Mnemonic::Add)
            && instruction.try_immediate(1).is_ok_and(|operand| operand == 0)
            && !self.live_after.overlaps(RegisterSet::FLAGS)
    }

    pub(super) fn unmask_if_masked(&mut self, address: Address, size: usize) {
        self.scoped(|this| {
            this.borrow_flags();
            let test = |this: &mut Self, masked| this.jump_if_masked(address, size, masked);
            this.fork(test, |_| {}, |this| this.unmask_in_place(address, size));
        });
    }

    /// The mask is cleared last, so a thread that finds none finds the data unmasked. One that finds a
    /// mask waits for the lock, and then reads the mask again. Destroys the flags.
    pub(super) fn unmask_in_place(&mut self, address: Address, size: usize) {
        let locked = |mut instruction: Instruction| {
            instruction.set_has_lock_prefix(true);
            instruction
        };
        let (pointer, mask) = (self.borrow_gpr(), self.borrow_gpr());
        let lock = Address::at(pointer).data();
        emit!(self, Code::Mov_r64_rm64, pointer.full(), thread!(block.unmask_lock).data());
        let retry = self.assembler.here();
        emit!(self, Code::Pause);
        self.assembler.emit(Instruction::with2(Code::Bts_rm32_imm8, lock, 0).map(locked));
        self.assembler.jump_if(ConditionCode::b, Target::Label(retry));
        for (offset, piece) in codes::pieces(size) {
            let (word, mask) = (address.plus(offset), mask.sized(piece));
            emit!(self, codes::mov(piece), mask, word.mask());
            self.assembler.emit(
                Instruction::with2(codes::xor_into_memory(piece), word.data(), mask).map(locked),
            );
            self.clear_mask(word, piece);
        }
        emit!(self, Code::Mov_rm32_imm32, lock, 0);
    }
}
