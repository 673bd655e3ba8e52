//! Stores that draw a mask, clear it or keep it.
//!
//! A secret store writes whole, aligned granules, each under a fresh mask: see [`super::widen`]. The mask
//! is written before the data.

use iced_x86::{Code, ConditionCode};

use super::address::Address;
use super::{Translator, codes};
use crate::code::registers::{Gpr, Vector};
use crate::treatment::Store;

impl Translator {
    pub(super) fn clear_mask(&mut self, address: Address, size: usize) {
        if let Some(zero) = self.pool.dead_vector().filter(|_| matches!(size, 16 | 32)) {
            self.zero(zero);
            emit!(self, codes::vector_store(size), address.mask(), zero.sized(size));
            return;
        }
        for (offset, piece) in codes::pieces(size) {
            emit!(self, codes::store_immediate(piece), address.plus(offset).mask(), 0);
        }
    }

    /// Stores the low `size` bytes of `value`, and leaves that register as it is unless it is spent.
    pub(super) fn store_gpr(&mut self, address: Address, value: Gpr, size: usize, store: Store) {
        if let Some(scanning) = self.scanning.filter(|scanning| scanning.stores) {
            return self.scan_store_gpr(scanning, address, value, size);
        }
        if store == Store::KeepMask {
            return self.scoped(|this| this.store_under_old_mask(address, value, size));
        }
        if store != Store::Secret {
            self.clear_mask(address, size);
            emit!(self, codes::store(size), address.data(), value.sized(size));
            return;
        }
        self.outcome.masks_a_store = true;
        let share = self.share_for(size);
        if let Some(share) = share.filter(|share| share.is_aligned) {
            return self.scoped(|this| this.store_gpr_sharing(share, address, value, size));
        }
        self.scoped(|this| {
            this.borrow_flags();
            if size < this.granule {
                let bytewise = |this: &mut Self| this.merge_bytewise(address, value, size);
                // A merge that straddles granules would be wrong, so nothing is assumed here.
                this.fork_on_alignment(
                    address.of_unknown_alignment(),
                    size,
                    |this| this.merge(address, value, size, this.pool.is_spent(value, address)),
                    bytewise,
                );
                return;
            }
            let unit = |this: &mut Self, into: Gpr, offset: usize| {
                emit!(this, Code::Mov_r64_rm64, into.full(), value.full());
                if offset > 0 {
                    emit!(this, Code::Shr_rm64_imm8, into.full(), 8 * offset as i32);
                }
            };
            let aligned = |this: &mut Self| match share {
                Some(share) => this.store_gpr_sharing(share, address, value, size),
                None => {
                    let mask = this.borrow_gpr();
                    this.store_masked(address, value, size, mask);
                }
            };
            this.fork_on_alignment(address, this.granule, aligned, |this| {
                this.draw_for_others(share);
                this.store_shifted(address, size, unit)
            });
        });
    }

    /// Stores the low `size` bytes of `value`, and leaves that register as it is.
    pub(super) fn store_vector(
        &mut self,
        address: Address,
        value: Vector,
        size: usize,
        store: Store,
    ) {
        self.scoped(|this| {
            if size < 16 {
                let scalar = this.borrow_gpr();
                emit!(this, codes::extract(size), scalar.widened(size), value.xmm(), 0);
                this.store_gpr(address, scalar, size, store);
            } else if let Some(scanning) = this.scanning {
                this.scan_store_vector(scanning, address, value, size);
            } else if store == Store::Secret {
                this.store_secret_vector(address, value, size);
            } else if store == Store::KeepMask {
                let masked = this.borrow_vector().sized(size);
                emit!(this, codes::vector_xor(size), masked, value.sized(size), address.mask());
                emit!(this, codes::vector_store(size), address.data(), masked);
            } else {
                this.clear_mask(address, size);
                emit!(this, codes::vector_store(size), address.data(), value.sized(size));
            }
        });
    }

    fn store_under_old_mask(&mut self, address: Address, value: Gpr, size: usize) {
        self.borrow_flags();
        let masked = self.borrow_gpr();
        emit!(self, codes::mov_zero_extended(size), masked.widened(size), address.mask());
        emit!(self, codes::xor(size), masked.sized(size), value.sized(size));
        emit!(self, codes::store(size), address.data(), masked.sized(size));
    }

    fn store_secret_vector(&mut self, address: Address, value: Vector, size: usize) {
        self.outcome.masks_a_store = true;
        let share = self.share_for(size);
        let aligned = |this: &mut Self| {
            let mask = this.borrow_vector();
            match share {
                Some(share) => this.shared_mask_into(share, mask, size),
                None => this.fresh_vector_mask(mask, size),
            }
            emit!(this, codes::vector_store(size), address.mask(), mask.sized(size));
            emit!(
                this,
                codes::vector_xor(size),
                mask.sized(size),
                mask.sized(size),
                value.sized(size)
            );
            emit!(this, codes::vector_store(size), address.data(), mask.sized(size));
        };
        let unaligned = |this: &mut Self| {
            this.draw_for_others(share);
            let mut halves = [value; 2];
            if size > 16 {
                halves[1] = this.borrow_vector();
                emit!(
                    this,
                    Code::VEX_Vextracti128_xmmm128_ymm_imm8,
                    halves[1].xmm(),
                    value.ymm(),
                    1
                );
            }
            this.store_shifted(address, size, |this, into, offset| {
                let (half, lane) = (halves[offset / 16].xmm(), offset % 16 / this.granule);
                emit!(
                    this,
                    codes::extract(this.granule),
                    into.sized(this.granule),
                    half,
                    lane as i32
                );
            });
        };
        if share.is_some_and(|share| share.is_aligned) {
            self.scoped(aligned);
        } else {
            self.fork_on_alignment(address, self.granule, aligned, unaligned);
        }
    }

    /// Chooses the form of a public store that is narrower than a granule: `plain` where no mask is
    /// near, `secret` where it would leave only part of one, and else `public`. Widening is safe only
    /// in a process that shares no memory with another thread, so others never take `secret`.
    /// Destroys the flags.
    pub(super) fn fork_on_split(
        &mut self,
        address: Address,
        plain: impl FnOnce(&mut Self),
        public: impl FnOnce(&mut Self),
        secret: impl FnOnce(&mut Self),
    ) {
        let granule = self.granule;
        let is_near = |this: &mut Self, near| {
            this.jump_if_masked(address.minus(granule - 1), 2 * granule, near)
        };
        self.fork(is_near, plain, |this| {
            let start = this.hold_address(address);
            emit!(this, Code::And_rm64_imm8, start.full(), -(granule as i32));
            emit!(this, codes::mov(granule), start.sized(granule), Address::at(start).mask());
            emit!(this, Code::And_r64_rm64, start.full(), thread!(block.alone).data());
            this.pool.give_back(start);
            let splits =
                |this: &mut Self, splits| this.assembler.jump_if(ConditionCode::ne, splits);
            this.fork(splits, public, secret);
        });
    }

    pub(super) fn fork_on_alignment(
        &mut self,
        address: Address,
        alignment: usize,
        aligned: impl FnOnce(&mut Self),
        unaligned: impl FnOnce(&mut Self),
    ) {
        if address.is_known_multiple_of(alignment) {
            return self.scoped(aligned);
        }
        self.borrow_flags();
        let tested = address.aligned_with(alignment).unwrap_or_else(|| {
            let held = self.hold_address(address);
            self.pool.give_back(held);
            held
        });
        let test = |this: &mut Self, unaligned| {
            emit!(this, Code::Test_rm8_imm8, tested.sized(1), alignment as i32 - 1);
            this.assembler.jump_if(ConditionCode::ne, unaligned);
        };
        self.fork(test, aligned, unaligned);
    }

    /// Destroys `mask` and the flags.
    pub(super) fn store_masked(&mut self, address: Address, value: Gpr, size: usize, mask: Gpr) {
        self.fresh_mask(mask, size);
        self.store_under(address, value, size, mask);
    }

    /// Destroys `mask` and the flags.
    pub(super) fn store_under(&mut self, address: Address, value: Gpr, size: usize, mask: Gpr) {
        emit!(self, codes::store(size), address.mask(), mask.sized(size));
        emit!(self, codes::xor(size), mask.sized(size), value.sized(size));
        emit!(self, codes::store(size), address.data(), mask.sized(size));
    }
}
