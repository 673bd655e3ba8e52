//! Masked vector moves and gathers. The same instruction, run on the shadow, touches the same elements.
//!
//! Secret stores here mask just the selected elements, and are not widened to granules.

use cfx_abi::layout::MASK_DISPLACEMENT;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::address::Address;
use super::{Translator, codes};
use crate::code::registers::{Gpr, Vector};
use crate::treatment::Store;

impl Translator {
    pub(super) fn partial(&mut self, instruction: &Instruction, store: Store) {
        let (on_data, on_shadow) =
            if matches!(instruction.mnemonic(), Mnemonic::Maskmovdqu | Mnemonic::Vmaskmovdqu) {
                if instruction.segment_prefix() == Register::FS {
                    return self.refuse();
                }
                let mut on_shadow = *instruction;
                on_shadow.set_segment_prefix(Register::GS);
                (*instruction, on_shadow)
            } else {
                let address = self.address_of(instruction);
                (address.put_into(instruction), address.shadow().put_into(instruction))
            };
        if instruction.op0_kind() == OpKind::Register {
            self.partial_load(on_data, on_shadow);
        } else {
            self.partial_store(on_data, on_shadow, store);
        }
    }

    fn partial_load(&mut self, on_data: Instruction, mut on_shadow: Instruction) {
        let destination = on_data.op0_register();
        let size = destination.size();
        let mask = self.borrow_vector();
        on_shadow.set_op0_register(mask.sized(size));
        if on_data.is_vsib() {
            // A gather keeps the elements that it skips, and clears its selector.
            let selector = self.borrow_vector().sized(size);
            emit!(self, codes::vector_load(size.max(16)), selector, on_data.op2_register());
            on_shadow.set_op2_register(selector);
            self.zero(mask);
        }
        self.assembler.emit(Ok(on_shadow));
        self.execute(on_data);
        emit!(self, codes::vector_xor(size), destination, destination, mask.sized(size));
    }

    fn partial_store(
        &mut self,
        mut on_data: Instruction,
        mut on_shadow: Instruction,
        store: Store,
    ) {
        let operand = if on_data.op0_kind() == OpKind::Memory { 2 } else { 1 };
        let value = on_data.op_register(operand);
        let size = value.size();
        let mask = self.borrow_vector();
        on_shadow.set_op_register(operand, mask.sized(size));
        if store == Store::Secret {
            self.outcome.masks_a_store = true;
            self.fresh_vector_mask(mask, size);
        } else {
            self.zero(mask);
        }
        if on_data.op0_kind() == OpKind::Memory {
            self.assembler.emit(Ok(on_shadow));
        } else {
            // This operand has no displacement.
            let (rdi, displacement) = (Address::at(Gpr::RDI), MASK_DISPLACEMENT as usize);
            emit!(self, Code::Lea_r64_m, Register::RDI, rdi.plus(displacement).data());
            self.assembler.emit(Ok(on_shadow));
            emit!(self, Code::Lea_r64_m, Register::RDI, rdi.minus(displacement).data());
        }
        emit!(self, codes::vector_xor(size), mask.sized(size), mask.sized(size), value);
        on_data.set_op_register(operand, mask.sized(size));
        self.execute(on_data);
    }

    pub(super) fn zero(&mut self, register: Vector) {
        emit!(self, codes::vector_xor(16), register.xmm(), register.xmm(), register.xmm());
    }
}
