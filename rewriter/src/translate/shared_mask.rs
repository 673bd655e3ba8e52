//! Secret stores that share a mask, which lies in the thread's block and so takes no register between them.

use cfx_formats::settings::MaskGenerator;
use iced_x86::Code;

use super::address::Address;
use super::hints::MaskShare;
use super::{Translator, codes};
use crate::code::registers::{Gpr, Vector};

impl MaskShare {
    /// Narrow masks take the high bytes.
    fn mask(self, size: usize) -> Address {
        thread!(block.generators.shared).plus(8 * self.slot + 8usize.saturating_sub(size))
    }
}

impl Translator {
    pub(super) fn share_for(&self, size: usize) -> Option<MaskShare> {
        self.hints?.share.filter(|_| size >= self.granule)
    }

    /// For a store that takes another mask than its group's: the rest of the group still counts on its draw.
    pub(super) fn draw_for_others(&mut self, share: Option<MaskShare>) {
        let Some(share) = share.filter(|share| share.draws) else { return };
        self.scoped(|this| {
            this.borrow_flags();
            let mask = this.borrow_gpr();
            this.draw_into_gpr(share, mask, 8);
        });
    }

    fn has_scalar_scratch(&self) -> bool {
        !self.pool.flags_live && self.pool.dead_gpr().is_some()
    }

    /// Leaves the new mask in the low `size` bytes of `mask`. Destroys the flags.
    pub(super) fn draw_into_gpr(&mut self, share: MaskShare, mask: Gpr, size: usize) {
        if self.generator == MaskGenerator::Weyl {
            self.weyl(mask, share.mask(8), thread!(block.generators.shared_step));
        } else {
            self.fresh_mask(mask, 8);
            emit!(self, Code::Mov_rm64_r64, share.mask(8).data(), mask.full());
        }
        self.narrow(mask, size);
    }

    /// Fills `size` bytes of `mask`, drawing if this store has to. A new mask is not loaded back, since
    /// the load would wait for the store.
    pub(super) fn shared_mask_into(&mut self, share: MaskShare, mask: Vector, size: usize) {
        let spread = match size {
            32 => Code::VEX_Vpbroadcastq_ymm_xmmm64,
            16 => Code::VEX_Vpbroadcastq_xmm_xmmm64,
            _ => codes::vector_scalar_load(size),
        };
        if !share.draws {
            return emit!(self, spread, mask.sized(size), share.mask(size).data());
        }
        let low = mask.xmm();
        if self.has_scalar_scratch() || self.generator != MaskGenerator::Weyl {
            self.scoped(|this| {
                let drawn = this.borrow_gpr();
                this.draw_into_gpr(share, drawn, 8);
                emit!(this, Code::VEX_Vmovq_xmm_rm64, low, drawn.full());
            });
        } else {
            let step = thread!(block.generators.shared_step).data();
            emit!(self, Code::VEX_Vmovq_xmm_xmmm64, low, share.mask(8).data());
            emit!(self, Code::VEX_Vpaddq_xmm_xmm_xmmm128, low, low, step);
            emit!(self, Code::VEX_Vmovq_xmmm64_xmm, share.mask(8).data(), low);
        }
        match size {
            4 => emit!(self, Code::VEX_Vpsrlq_xmm_xmm_imm8, low, low, 32),
            8 => {}
            _ => emit!(self, spread, mask.sized(size), low),
        }
    }

    /// For an address that is aligned to a granule. Leaves `value` as it is.
    pub(super) fn store_gpr_sharing(
        &mut self,
        share: MaskShare,
        address: Address,
        value: Gpr,
        size: usize,
    ) {
        if !self.has_scalar_scratch() && size >= 4 && self.pool.has_two_dead_vectors() {
            let (mask, masked) = (self.borrow_vector(), self.borrow_vector().xmm());
            self.shared_mask_into(share, mask, size);
            emit!(self, codes::vector_scalar_store(size), address.mask(), mask.xmm());
            emit!(self, codes::vector_scalar_load(size), masked, value.sized(size));
            emit!(self, Code::VEX_Vpxor_xmm_xmm_xmmm128, masked, masked, mask.xmm());
            emit!(self, codes::vector_scalar_store(size), address.data(), masked);
            return;
        }
        self.borrow_flags();
        let mask = self.borrow_gpr();
        if share.draws {
            self.draw_into_gpr(share, mask, size);
        } else {
            emit!(
                self,
                codes::mov_zero_extended(size),
                mask.widened(size),
                share.mask(size).data()
            );
        }
        self.store_under(address, value, size, mask);
    }
}
