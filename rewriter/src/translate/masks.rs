//! Draws fresh masks from the thread's generator.

use cfx_abi::marker::MASK_RDRAND_PREFIX;

use cfx_abi::thread::SHARED_MASKS;
use cfx_formats::settings::MaskGenerator;
use iced_x86::{Code, ConditionCode};

use super::address::Address;
use super::{Translator, codes};
use crate::assembler::Target;
use crate::code::registers::{Gpr, Vector};

impl Translator {
    /// Leaves a mask in the low `size` bytes of `mask`.
    pub(super) fn fresh_mask(&mut self, mask: Gpr, size: usize) {
        self.scoped(|this| {
            this.borrow_flags();
            match this.generator {
                // No draw then waits for the one before. Optimized code has no stores under way here.
                MaskGenerator::Weyl if this.is_linear() => {
                    this.last_sequence = (this.last_sequence + 1) % SHARED_MASKS;
                    let state = thread!(block.generators.shared).plus(8 * this.last_sequence);
                    this.weyl(mask, state, thread!(block.generators.shared_step));
                }
                MaskGenerator::Weyl => this.weyl(
                    mask,
                    thread!(block.generators.weyl),
                    thread!(block.generators.weyl_step),
                ),
                MaskGenerator::Xorshift => this.xorshift(mask),
                MaskGenerator::Rdrand => this.rdrand(mask),
                MaskGenerator::Aes => {
                    let block = this.borrow_vector();
                    this.aes(block, 16);
                    emit!(this, Code::VEX_Vmovq_rm64_xmm, mask.full(), block.xmm());
                }
            }
            this.narrow(mask, size);
        });
    }

    /// Keeps the high bytes: the low bits of Weyl and XorShift sequences are not pairwise independent.
    pub(super) fn narrow(&mut self, mask: Gpr, size: usize) {
        if size < 8 {
            emit!(self, Code::Shr_rm64_imm8, mask.full(), 64 - 8 * size as i32);
        }
    }

    /// Leaves a mask of 16 or 32 bytes in `mask`.
    pub(super) fn fresh_vector_mask(&mut self, mask: Vector, size: usize) {
        match self.generator {
            MaskGenerator::Weyl => {
                let (state, step) = (mask.sized(size), thread!(block.generators.wide_step).data());
                emit!(self, codes::vector_load(size), state, thread!(block.generators.wide).data());
                self.step_wide_generator(mask, size);
                emit!(self, codes::vector_subtract(size), state, state, step);
            }
            MaskGenerator::Aes => self.aes(mask, size),
            MaskGenerator::Xorshift | MaskGenerator::Rdrand => self.scoped(|this| {
                this.borrow_flags();
                let (word, assembled) = (this.borrow_gpr(), thread!(block.spills.assembled_mask));
                for (offset, _) in codes::pieces(size) {
                    this.fresh_mask(word, 8);
                    emit!(this, Code::Mov_rm64_r64, assembled.plus(offset).data(), word.full());
                }
                emit!(this, codes::vector_load(size), mask.sized(size), assembled.data());
            }),
        }
    }

    /// `state` holds `size` bytes of the wide generator's state, and is left holding the next.
    pub(super) fn step_wide_generator(&mut self, state: Vector, size: usize) {
        let (state, step) = (state.sized(size), thread!(block.generators.wide_step).data());
        emit!(self, codes::vector_add(size), state, state, step);
        emit!(self, codes::vector_store(size), thread!(block.generators.wide).data(), state);
    }

    pub(super) fn weyl(&mut self, mask: Gpr, state: Address, step: Address) {
        emit!(self, Code::Mov_r64_rm64, mask.full(), state.data());
        emit!(self, Code::Add_r64_rm64, mask.full(), step.data());
        emit!(self, Code::Mov_rm64_r64, state.data(), mask.full());
    }

    /// One AES round for each 16 bytes.
    fn aes(&mut self, mask: Vector, size: usize) {
        let (state, key) =
            (thread!(block.generators.aes).data(), thread!(block.generators.aes_key).data());
        emit!(self, Code::VEX_Vmovdqa_xmm_xmmm128, mask.xmm(), state);
        emit!(self, Code::VEX_Vaesenc_xmm_xmm_xmmm128, mask.xmm(), mask.xmm(), key);
        if size > 16 {
            emit!(self, Code::VEX_Vmovdqa_xmmm128_xmm, state, mask.xmm());
            emit!(self, Code::VEX_Vaesenc_xmm_xmm_xmmm128, mask.xmm(), mask.xmm(), key);
            emit!(
                self,
                Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8,
                mask.ymm(),
                mask.ymm(),
                state,
                1
            );
        }
        emit!(self, Code::VEX_Vmovdqa_xmmm128_xmm, state, mask.xmm());
    }

    /// XorShift128+ with the shifts 23, 17 and 26.
    fn xorshift(&mut self, mask: Gpr) {
        let (older, newer) =
            (thread!(block.generators.xorshift), thread!(block.generators.xorshift).plus(8));
        let (next, shifted) = (mask.full(), self.borrow_gpr().full());
        emit!(self, Code::Mov_r64_rm64, next, older.data());
        for (shift, distance) in [(Code::Shl_rm64_imm8, 23), (Code::Shr_rm64_imm8, 17)] {
            emit!(self, Code::Mov_r64_rm64, shifted, next);
            emit!(self, shift, shifted, distance);
            emit!(self, Code::Xor_r64_rm64, next, shifted);
        }
        emit!(self, Code::Mov_r64_rm64, shifted, newer.data());
        emit!(self, Code::Mov_rm64_r64, older.data(), shifted);
        emit!(self, Code::Xor_r64_rm64, next, shifted);
        emit!(self, Code::Shr_rm64_imm8, shifted, 26);
        emit!(self, Code::Xor_r64_rm64, next, shifted);
        emit!(self, Code::Mov_rm64_r64, newer.data(), next);
        emit!(self, Code::Add_r64_rm64, next, older.data());
    }

    fn rdrand(&mut self, mask: Gpr) {
        let retry = self.assembler.here();
        self.assembler.bytes(&[MASK_RDRAND_PREFIX]);
        emit!(self, Code::Rdrand_r64, mask.full());
        self.assembler.jump_if(ConditionCode::ae, Target::Label(retry));
    }
}
