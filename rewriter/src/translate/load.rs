//! Loads that unmask.

use iced_x86::Code;

use super::address::Address;
use super::{Translator, codes};
use crate::code::registers::{Gpr, Vector};

impl Translator {
    /// Whether [`Self::load_gpr`] needs no vector register.
    pub(super) fn loads_cheaply(&self, destination: Gpr, address: Address) -> bool {
        self.scanning.is_none()
            && !self.pool.flags_live
            && (!address.uses(destination) || self.pool.dead_gpr().is_some())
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
        if let Some(scanning) = self.scanning {
            return self.scan_load(scanning, destination, address, size);
        }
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
}
