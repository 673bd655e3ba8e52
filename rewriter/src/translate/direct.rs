//! Loads in optimized code that need no test of the shadow, and no register that would have to be saved.

use iced_x86::{Mnemonic, OpKind};

use super::Translator;
use super::address::Address;
use super::classes::is_plain_move;
use super::general::{Access, high_byte_operand};
use super::substitute::{RegisterForm, register_form};
use crate::code::registers::{Gpr, RegisterSet, Vector};

impl Translator {
    /// Translates an instruction that only loads, or emits nothing and returns false.
    pub(super) fn load_directly(&mut self, access: Access<'_>, written: Address) -> bool {
        let instruction = access.instruction;
        let Some(hints) = self.hints else { return false };
        if self.effects.stores
            || self.drift_site.is_some()
            || high_byte_operand(instruction).is_some()
        {
            return false;
        }
        if hints.is_unmasked {
            self.execute(written.put_into(instruction));
        } else if self.xors_in_place(access) {
            let mut with_mask = written.shadow().put_into(instruction);
            if instruction.op_count() == 3 {
                with_mask.set_op1_register(instruction.op0_register());
            }
            self.assembler.emit(Ok(written.put_into(instruction)));
            self.execute(with_mask);
        } else if self.has_free_stand_in(access) {
            self.unmasked(access);
        } else {
            return false;
        }
        true
    }

    /// Whether applying the instruction to the data and then to the mask gives its result.
    fn xors_in_place(&self, Access { instruction, address, .. }: Access<'_>) -> bool {
        use Mnemonic as M;
        let is_in_address = Gpr::containing(instruction.op0_register())
            .is_some_and(|register| address.uses(register) || register == Gpr::RSP);
        let is_xor = matches!(
            instruction.mnemonic(),
            M::Xor | M::Pxor | M::Xorps | M::Xorpd | M::Vpxor | M::Vxorps | M::Vxorpd
        );
        is_xor && instruction.op0_kind() == OpKind::Register && !is_in_address
    }

    fn has_free_stand_in(&self, access: Access<'_>) -> bool {
        match register_form(access.instruction) {
            _ if is_plain_move(access.instruction) && access.size >= 4 => false,
            RegisterForm::General(..) => {
                !self.pool.flags_live
                    && self.overwritten_gpr(access).or(self.pool.dead_gpr()).is_some()
            }
            RegisterForm::Vector(..) => {
                self.overwritten_vector().or(self.pool.dead_vector()).is_some()
            }
            _ => false,
        }
    }

    /// The parts of registers that a loading instruction overwrites without reading them.
    fn overwritten(&self) -> RegisterSet {
        match self.hints {
            Some(_) if !self.effects.stores => self.effects.replaces - self.effects.reads,
            _ => RegisterSet::NONE,
        }
    }

    /// A result register that can hold the memory operand's value first.
    pub(super) fn overwritten_gpr(&self, access: Access<'_>) -> Option<Gpr> {
        let free = self.overwritten() - RegisterSet::gpr(Gpr::RSP);
        let register = (0..16).map(Gpr).find(|register| free.overlaps(RegisterSet::gpr(*register)));
        register.filter(|_| high_byte_operand(access.instruction).is_none())
    }

    pub(super) fn overwritten_vector(&self) -> Option<Vector> {
        let needed = self.effects.live_before(self.live_after);
        (0..16).map(Vector).find(|register| {
            self.overwritten().overlaps(RegisterSet::low_half(*register))
                && !needed.overlaps(RegisterSet::high_half(*register))
        })
    }
}
