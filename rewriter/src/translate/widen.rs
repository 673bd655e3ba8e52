//! Secret stores that cover only part of a granule. Its other bytes are loaded and stored with them.

use iced_x86::{Code, Register};

use super::address::Address;
use super::{Translator, codes};
use crate::code::registers::Gpr;

impl Translator {
    fn start_of_granule(&mut self, holder: Gpr, address: Address) -> Address {
        emit!(self, Code::Lea_r64_m, holder.full(), address.data());
        emit!(self, Code::And_rm64_imm8, holder.full(), -(self.granule as i32));
        Address::at(holder)
    }

    /// As a number of bits, modulo the granule's width, which is how shifts and rotations take their count.
    fn position_in_granule(&mut self, holder: Gpr, address: Address) {
        let scaled = address.low_bits_times_eight().unwrap_or_else(|| {
            // Only a sum of 64 bits stays a pointer to `verify`. Another would taint the whole granule.
            emit!(self, Code::Lea_r64_m, holder.full(), address.data());
            Address::new(Register::None, holder.full(), 8, 0)
        });
        emit!(self, Code::Lea_r32_m, holder.sized(4), scaled.data());
    }

    /// Applies a shift or rotation, which takes its count in `cl`, to a granule in `register`.
    fn shift_by(&mut self, count: Gpr, code: fn(usize) -> Code, register: Gpr) {
        self.swapped(count, Gpr::RCX, |this, now| {
            emit!(this, code(this.granule), now(register).sized(this.granule), Register::CL);
        });
    }

    /// Shifts the granule in `high` left, filling it from the top of the granule in `low`.
    fn funnel_by(&mut self, count: Gpr, high: Gpr, low: Gpr) {
        self.swapped(count, Gpr::RCX, |this, now| {
            let size = this.granule;
            emit!(
                this,
                codes::shld_by_cl(size),
                now(high).sized(size),
                now(low).sized(size),
                Register::CL
            );
        });
    }

    /// Stores a value that lies within one granule. That takes three registers, of which `value` is one if
    /// it may be destroyed.
    pub(super) fn merge(&mut self, address: Address, value: Gpr, size: usize, may_destroy: bool) {
        let (shift, merged) = (self.borrow_gpr(), self.borrow_gpr());
        let has_third = !may_destroy || self.pool.dead_gpr().is_some();
        let holder = if has_third { self.borrow_gpr() } else { shift };
        let start = self.start_of_granule(holder, address);
        self.load_gpr(merged, start, self.granule);
        self.position_in_granule(shift, address);
        let extended = (size == 4).then(|| self.borrow_gpr());
        self.swapped(shift, Gpr::RCX, |this, now| {
            let (merged, value, granule) = (now(merged), now(value), this.granule);
            emit!(this, codes::ror_by_cl(granule), merged.sized(granule), Register::CL);
            if let Some(extended) = extended.map(now) {
                emit!(this, Code::Shr_rm64_imm8, merged.full(), 32);
                emit!(this, Code::Shl_rm64_imm8, merged.full(), 32);
                emit!(this, Code::Mov_r32_rm32, extended.sized(4), value.sized(4));
                emit!(this, Code::Xor_r64_rm64, merged.full(), extended.full());
            } else {
                emit!(this, codes::mov(size), merged.sized(size), value.sized(size));
            }
            emit!(this, codes::rol_by_cl(granule), merged.sized(granule), Register::CL);
        });
        if !has_third {
            self.start_of_granule(holder, address);
        }
        let mask = if has_third { shift } else { value };
        match self.hints.and_then(|hints| hints.share) {
            Some(run) => self.draw_into_gpr(run, mask, self.granule),
            None => self.fresh_mask(mask, self.granule),
        }
        self.store_under(start, merged, self.granule, mask);
    }

    pub(super) fn merge_bytewise(&mut self, address: Address, value: Gpr, size: usize) {
        let rest = self.borrow_gpr();
        emit!(self, Code::Mov_r64_rm64, rest.full(), value.full());
        for offset in 0..size {
            self.scoped(|this| this.merge(address.plus(offset), rest, 1, false));
            emit!(self, Code::Shr_rm64_imm8, rest.full(), 8);
        }
    }

    /// Stores a whole number of granules at an address that is not aligned to one. `unit` puts the
    /// granule at an offset of the value into a register.
    pub(super) fn store_shifted(
        &mut self,
        address: Address,
        size: usize,
        unit: impl Fn(&mut Self, Gpr, usize),
    ) {
        let (shift, holder) = (self.borrow_gpr(), self.borrow_gpr());
        self.position_in_granule(shift, address);
        let start = self.start_of_granule(holder, address);
        let (mut carried, mut next, merged) =
            (self.borrow_gpr(), self.borrow_gpr(), self.borrow_gpr());
        self.load_gpr(carried, start, self.granule);
        self.shift_by(shift, codes::ror_by_cl, carried);
        for offset in (0..size).step_by(self.granule) {
            unit(self, next, offset);
            emit!(self, Code::Mov_r64_rm64, merged.full(), next.full());
            self.funnel_by(shift, merged, carried);
            self.store_masked(start.plus(offset), merged, self.granule, carried);
            std::mem::swap(&mut carried, &mut next);
        }
        self.load_gpr(merged, start.plus(size), self.granule);
        self.shift_by(shift, codes::shr_by_cl, merged);
        self.funnel_by(shift, merged, carried);
        self.store_masked(start.plus(size), merged, self.granule, carried);
    }
}
