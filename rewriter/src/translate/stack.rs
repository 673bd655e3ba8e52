//! Instructions that push and pop.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::address::Address;
use super::{Translator, codes};
use crate::code::registers::Gpr;
use crate::statistics::OpenReason;
use crate::treatment::{Store, Treatment};

impl Translator {
    pub(super) fn stack(&mut self, instruction: &Instruction, treatment: Treatment) {
        let size = instruction.stack_pointer_increment().unsigned_abs() as usize;
        let top = Address::at(Gpr::RSP);
        let cleared = self.hints.unwrap_or_default().clears_below_stack;
        for slot in (8..=cleared).step_by(8) {
            emit!(self, Code::Mov_rm64_imm32, top.minus(slot).mask(), 0);
        }
        match instruction.mnemonic() {
            Mnemonic::Push => self.push(instruction, size, treatment.store),
            Mnemonic::Pop => self.pop(instruction, size, treatment),
            Mnemonic::Pushf | Mnemonic::Pushfq => {
                self.outcome.open = Some(OpenReason::SavedFlags);
                self.clear_mask(top.minus(size), size);
                self.execute(*instruction);
            }
            Mnemonic::Popf | Mnemonic::Popfq => {
                self.outcome.open = Some(OpenReason::SavedFlags);
                self.unmask_if_masked(top, size);
                self.execute(*instruction);
            }
            _ if instruction.code() == Code::Leaveq => {
                emit!(self, Code::Mov_r64_rm64, Register::RSP, Register::RBP);
                self.pop_gpr(Gpr::RBP, treatment);
            }
            _ if instruction.code() == Code::Enterq_imm16_imm8
                && instruction.immediate8_2nd() == 0 =>
            {
                self.push_gpr(Gpr::RBP, 8, treatment.store);
                emit!(self, Code::Mov_r64_rm64, Register::RBP, Register::RSP);
                self.set_stack_pointer(top.minus(instruction.immediate16().into()));
            }
            _ => self.refuse(),
        }
    }

    fn push(&mut self, instruction: &Instruction, size: usize, store: Store) {
        if instruction.op0_kind() == OpKind::Memory {
            let source = self.address_of(instruction);
            self.watch_for_drift(source, size, self.pool.dead_gpr());
            let value = self.borrow_gpr();
            self.load_gpr(value, source, size);
            // Only that load is from the table.
            self.scanning = None;
            self.push_gpr(value, size, store);
        } else if store != Store::Secret || instruction.op0_register().is_segment_register() {
            if !self.hints.is_some_and(|hints| hints.is_unmasked) {
                self.clear_mask(Address::at(Gpr::RSP).minus(size), size);
            }
            self.execute(*instruction);
        } else if let Some(value) = Gpr::containing(instruction.op0_register()) {
            self.push_gpr(value, size, store);
        } else {
            let value = self.borrow_gpr();
            emit!(self, Code::Mov_r64_imm64, value.full(), instruction.immediate(0));
            self.push_gpr(value, size, store);
        }
    }

    pub(super) fn push_gpr(&mut self, value: Gpr, size: usize, store: Store) {
        let slot = Address::at(Gpr::RSP).minus(size);
        self.store_gpr(slot, value, size, store);
        self.set_stack_pointer(slot);
    }

    fn pop(&mut self, instruction: &Instruction, size: usize, treatment: Treatment) {
        let register = Gpr::containing(instruction.op0_register());
        if let Some(destination) = register.filter(|register| size == 8 && *register != Gpr::RSP) {
            return self.pop_gpr(destination, treatment);
        }
        let value = self.borrow_gpr();
        self.load_gpr(value, Address::at(Gpr::RSP), size);
        // A destination that uses RSP sees it after the increment.
        self.set_stack_pointer(Address::at(Gpr::RSP).plus(size));
        if let Some(destination) = register {
            emit!(self, codes::mov(size), destination.sized(size), value.sized(size));
        } else {
            let destination = self.address_of(instruction);
            self.store_gpr(destination, value, size, treatment.store);
        }
    }

    fn pop_gpr(&mut self, destination: Gpr, treatment: Treatment) {
        let top = Address::at(Gpr::RSP);
        let unmasked = |this: &mut Self| {
            this.load_gpr(destination, top, 8);
            this.set_stack_pointer(top.plus(8));
        };
        if self.pool.flags_live && !treatment.expects_masks {
            let test = |this: &mut Self, masked| {
                this.jump_if_masked_with(Some(destination), top, 8, masked)
            };
            self.fork(test, |this| emit!(this, Code::Pop_r64, destination.full()), unmasked);
        } else if self.hints.is_some() && !self.pool.flags_live {
            emit!(self, Code::Pop_r64, destination.full());
            emit!(self, Code::Xor_r64_rm64, destination.full(), top.minus(8).mask());
        } else {
            unmasked(self);
        }
    }

    fn set_stack_pointer(&mut self, address: Address) {
        emit!(self, Code::Lea_r64_m, Register::RSP, address.data());
    }
}
