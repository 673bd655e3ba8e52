//! Secret stores that share a mask, which lies in the thread's block and so takes no register between them.

use cfx_formats::settings::MaskGenerator;
use iced_x86::Code;

use super::address::Address;
use super::hints::RunStore;
use super::{Translator, codes};
use crate::code::registers::{Gpr, Vector};

impl RunStore {
    /// Narrow masks take the high bytes.
    fn mask(self, size: usize) -> Address {
        thread!(block.generators.runs).plus(8 * self.slot + 8usize.saturating_sub(size))
    }
}

impl Translator {
    pub(super) fn run_for(&self, size: usize) -> Option<RunStore> {
        self.hints?.run.filter(|_| size >= self.granule)
    }

    /// Draws the mask if this store has to, and returns a store that need not.
    pub(super) fn drawn(&mut self, run: RunStore) -> RunStore {
        if run.draws {
            self.scoped(|this| {
                if this.has_scalar_scratch() || this.generator != MaskGenerator::Weyl {
                    let mask = this.borrow_gpr();
                    this.draw_into_gpr(run, mask);
                } else {
                    let (mask, step) =
                        (this.borrow_vector().xmm(), thread!(block.generators.run_step));
                    emit!(this, Code::VEX_Vmovq_xmm_xmmm64, mask, run.mask(8).data());
                    emit!(this, Code::VEX_Vpaddq_xmm_xmm_xmmm128, mask, mask, step.data());
                    emit!(this, Code::VEX_Vmovq_xmmm64_xmm, run.mask(8).data(), mask);
                }
            });
        }
        RunStore { draws: false, ..run }
    }

    fn has_scalar_scratch(&self) -> bool {
        !self.pool.flags_live && self.pool.dead_gpr().is_some()
    }

    fn draw_into_gpr(&mut self, run: RunStore, mask: Gpr) {
        if self.generator == MaskGenerator::Weyl {
            emit!(self, Code::Mov_r64_rm64, mask.full(), run.mask(8).data());
            emit!(self, Code::Add_r64_rm64, mask.full(), thread!(block.generators.run_step).data());
        } else {
            self.fresh_mask(mask, 8);
        }
        emit!(self, Code::Mov_rm64_r64, run.mask(8).data(), mask.full());
    }

    /// Fills `size` bytes of `mask`.
    pub(super) fn load_run_mask(&mut self, run: RunStore, mask: Vector, size: usize) {
        let load = match size {
            32 => Code::VEX_Vpbroadcastq_ymm_xmmm64,
            16 => Code::VEX_Vpbroadcastq_xmm_xmmm64,
            _ => codes::vector_scalar_load(size),
        };
        emit!(self, load, mask.sized(size), run.mask(size).data());
    }

    /// For an address that is aligned to a granule. Leaves `value` as it is.
    pub(super) fn store_gpr_in_run(
        &mut self,
        run: RunStore,
        address: Address,
        value: Gpr,
        size: usize,
    ) {
        if !self.has_scalar_scratch() && size >= 4 && self.pool.has_two_dead_vectors() {
            let run = self.drawn(run);
            let (mask, masked) = (self.borrow_vector(), self.borrow_vector().xmm());
            self.load_run_mask(run, mask, size);
            emit!(self, codes::vector_scalar_store(size), address.mask(), mask.xmm());
            emit!(self, codes::vector_scalar_load(size), masked, value.sized(size));
            emit!(self, Code::VEX_Vpxor_xmm_xmm_xmmm128, masked, masked, mask.xmm());
            emit!(self, codes::vector_scalar_store(size), address.data(), masked);
            return;
        }
        self.borrow_flags();
        let mask = self.borrow_gpr();
        if !run.draws {
            emit!(self, codes::mov_zero_extended(size), mask.widened(size), run.mask(size).data());
        } else {
            self.draw_into_gpr(run, mask);
            if size < 8 {
                emit!(self, Code::Shr_rm64_imm8, mask.full(), 64 - 8 * size as i32);
            }
        }
        self.store_under(address, value, size, mask);
    }
}
