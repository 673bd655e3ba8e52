//! Loads that unmask, and tests for a mask.

use iced_x86::{Code, ConditionCode, Register};

use super::address::Address;
use super::{Translator, codes};
use crate::assembler::{JRCXZ, Target};
use crate::code::registers::{Gpr, Vector};

impl Translator {
    /// Whether [`Self::load_gpr`] needs no vector register.
    pub(super) fn loads_cheaply(&self, destination: Gpr, address: Address) -> bool {
        !self.pool.flags_live && (!address.uses(destination) || self.pool.dead_gpr().is_some())
    }

    /// Zero-extends the value at `address` into `destination`, which the address may use.
    pub(super) fn load_gpr(&mut self, destination: Gpr, address: Address, size: usize) {
        let (load, whole, part) =
            (codes::mov_zero_extended(size), destination.widened(size), destination.sized(size));
        self.scoped(|this| {
            if !this.loads_cheaply(destination, address) {
                let value = this.borrow_vector();
                this.load_vector(value, address, size);
                match size {
                    8 => emit!(this, Code::VEX_Vmovq_rm64_xmm, whole, value.xmm()),
                    4 => emit!(this, Code::VEX_Vmovd_rm32_xmm, whole, value.xmm()),
                    _ => emit!(this, codes::extract(size), whole, value.xmm(), 0),
                }
            } else if address.uses(destination) {
                let mask = this.borrow_gpr();
                emit!(this, load, mask.widened(size), address.mask());
                emit!(this, load, whole, address.data());
                emit!(this, codes::xor(size.max(4)), whole, mask.widened(size));
            } else {
                emit!(this, load, whole, address.data());
                emit!(this, codes::xor(size), part, address.mask());
            }
        });
    }

    /// With a size below 16, the rest of the register's low half is arbitrary.
    pub(super) fn load_vector(&mut self, destination: Vector, address: Address, size: usize) {
        let register = destination.sized(size);
        emit!(self, codes::vector_load(size), register, address.data());
        match self.pool.dead_vector().filter(|_| size < 16) {
            Some(mask) => {
                emit!(self, codes::vector_load(size), mask.xmm(), address.mask());
                emit!(self, codes::vector_xor(size), register, register, mask.xmm());
            }
            // All of the shadow is readable, so reading past a short operand is only slower.
            None => emit!(self, codes::vector_xor(size), register, register, address.mask()),
        }
    }

    /// Destroys the flags.
    pub(super) fn jump_if_masked(&mut self, address: Address, size: usize, target: Target) {
        for (offset, piece) in codes::pieces(size) {
            emit!(self, codes::cmp_immediate(piece), address.plus(offset).mask(), 0);
            self.assembler.jump_if(ConditionCode::ne, target);
        }
    }

    /// For at most eight bytes. Keeps the flags, and destroys `spare`, which the address must not use.
    pub(super) fn jump_if_masked_keeping_flags(
        &mut self,
        address: Address,
        size: usize,
        spare: Gpr,
        target: Target,
    ) {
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
        emit!(self, codes::mov_zero_extended(size), Gpr::RCX.widened(size), address.mask());
        self.assembler
            .bytes(&[JRCXZ, JUMP_LENGTH + if spare == Gpr::RCX { 0 } else { MOVE_LENGTH }]);
        restore_rcx(self);
        self.assembler.jump(target);
        restore_rcx(self);
    }
}
