//! Atomic instructions.
//!
//! Data and mask cannot change in one step. A process that is alone unmasks the word first. In any other,
//! a thread may be reading it, so the mask stays and the instruction works on the masked data.

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, Register};

use super::address::Address;
use super::general::{high_byte_operand, put_register};
use super::substitute::{RegisterForm, register_form};
use super::{Translator, codes};
use crate::assembler::Target;
use crate::code::registers::{Gpr, RegisterSet};
use crate::statistics::OpenReason;

impl Translator {
    pub(super) fn atomic(&mut self, instruction: &Instruction) {
        if self.is_fence(instruction) {
            return emit!(self, Code::Mfence);
        }
        self.outcome.open = Some(OpenReason::AtomicWord);
        let written = self.address_of(instruction);
        let word = self.accessed_address(instruction, written);
        let size = instruction.memory_size().size();
        let as_written = |this: &mut Self| this.execute(written.put_into(instruction));
        let unmasking = |this: &mut Self| {
            this.unmask_in_place(word, size);
            as_written(this);
        };
        let under_mask = |this: &mut Self| match register_form(instruction) {
            // These registers cannot share an instruction with a borrowed one, and no compiler uses them here.
            _ if high_byte_operand(instruction).is_some() => unmasking(this),
            RegisterForm::General(form, _) => this.update_masked(instruction, form, word, size),
            _ => this.exchange_masked_pair(instruction, word, size / 2),
        };
        self.fork_on_mask(word, size, as_written, |this| {
            this.fork_on_sharing(unmasking, under_mask)
        });
    }

    /// Compilers write a fence as `lock or [rsp], 0`, whatever lies there.
    fn is_fence(&self, instruction: &Instruction) -> bool {
        matches!(instruction.mnemonic(), Mnemonic::Or | Mnemonic::Add)
            && instruction.try_immediate(1).is_ok_and(|operand| operand == 0)
            && !self.live_after.overlaps(RegisterSet::FLAGS)
    }

    /// Computes the new value in a register until it can be swapped in for the data that it came from.
    /// Then `form` runs once more on the old value, for its effect on registers and flags.
    fn update_masked(
        &mut self,
        instruction: &Instruction,
        mut form: Instruction,
        word: Address,
        size: usize,
    ) {
        form.set_has_lock_prefix(false);
        form.set_has_xacquire_prefix(false);
        form.set_has_xrelease_prefix(false);
        let on = |value: Gpr| {
            let mut form = form;
            put_register(&mut form, instruction, value.sized(size));
            form
        };
        let changed = match instruction.mnemonic() {
            Mnemonic::Cmpxchg => Some(Gpr::RAX),
            Mnemonic::Xadd | Mnemonic::Xchg => Gpr::containing(instruction.op1_register()),
            _ => None,
        };
        let old = self.borrow_gpr();
        self.scoped(|this| {
            let pointer = this.hold_address(word);
            let (mask, new, kept) = (this.borrow_gpr(), this.borrow_gpr(), this.borrow_gpr());
            let takes_carry = matches!(instruction.mnemonic(), Mnemonic::Adc | Mnemonic::Sbb);
            if let Some(changed) = changed {
                emit!(this, Code::Mov_r64_rm64, kept.full(), changed.full());
            } else if takes_carry {
                emit!(this, Code::Setb_rm8, kept.sized(1));
            }
            this.borrow_flags();

            let retry = this.assembler.here();
            let load = codes::mov_zero_extended(size);
            emit!(this, load, old.widened(size), Address::at(pointer).data());
            emit!(this, load, mask.widened(size), Address::at(pointer).mask());
            emit!(this, Code::Mov_r64_rm64, new.full(), old.full());
            emit!(this, Code::Xor_r64_rm64, new.full(), mask.full());
            if takes_carry {
                emit!(this, Code::Bt_rm32_imm8, kept.sized(4), 0);
            }
            this.assembler.emit(Ok(on(new)));
            if let Some(changed) = changed {
                emit!(this, Code::Mov_r64_rm64, changed.full(), kept.full());
            }
            emit!(this, Code::Xor_r64_rm64, new.full(), mask.full());
            this.swapped(old, Gpr::RAX, |this, now| {
                let (word, new) = (Address::at(now(pointer)).data(), now(new).sized(size));
                this.assembler
                    .emit(Instruction::with2(codes::cmpxchg(size), word, new).map(locked));
            });
            this.assembler.jump_if(ConditionCode::ne, Target::Label(retry));
            emit!(this, Code::Xor_r64_rm64, old.full(), mask.full());
        });
        self.execute(on(old));
    }

    /// `cmpxchg8b` and `cmpxchg16b` only compare for equality, which masking both sides preserves.
    fn exchange_masked_pair(&mut self, instruction: &Instruction, pair: Address, half: usize) {
        let pair = Address::at(self.hold_address(pair));
        let (low, high) = (self.borrow_gpr(), self.borrow_gpr());
        emit!(self, codes::mov(half), low.sized(half), pair.mask());
        emit!(self, codes::mov(half), high.sized(half), pair.plus(half).mask());
        let toggle_masks = |this: &mut Self| {
            use Register::{RAX, RBX, RCX, RDX};
            this.borrow_flags();
            for (register, mask) in [(RAX, low), (RBX, low), (RDX, high), (RCX, high)] {
                emit!(this, Code::Xor_r64_rm64, register, mask.full());
            }
        };
        self.scoped(toggle_masks);
        self.execute(pair.put_into(instruction));
        self.scoped(toggle_masks);
    }

    /// For a word on the stack, which no other thread reads.
    pub(super) fn unmask_if_masked(&mut self, address: Address, size: usize) {
        self.scoped(|this| {
            this.fork_on_mask(address, size, |_| {}, |this| this.unmask_in_place(address, size));
        });
    }

    pub(super) fn unmask_in_place(&mut self, address: Address, size: usize) {
        self.scoped(|this| {
            this.borrow_flags();
            let mask = this.borrow_gpr();
            for (offset, piece) in codes::pieces(size) {
                let (word, mask) = (address.plus(offset), mask.sized(piece));
                emit!(this, codes::mov(piece), mask, word.mask());
                let unmask = Instruction::with2(codes::xor_into_memory(piece), word.data(), mask);
                this.assembler.emit(unmask.map(locked));
                this.clear_mask(word, piece);
            }
        });
    }
}

fn locked(mut instruction: Instruction) -> Instruction {
    instruction.set_has_lock_prefix(true);
    instruction
}
