//! Draws fresh masks from the thread's generator.
//!
//! A mask is drawn into one of the thread's sequences, where it stays until the next draw. It has all its
//! tag bits set. One mask serves any number of granules, as long as no two have the same address, or the
//! same offset in two pages.

use cfx_abi::marker::MASK_RDRAND_PREFIX;
use cfx_abi::thread::SHARED_MASKS;
use cfx_x86::assembler::Target;
use cfx_x86::codes;
use cfx_x86::registers::{Gpr, Vector};
use iced_x86::{Code, ConditionCode};

use crate::{Address, Emitter, Generator};

/// A store that may share its mask with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MaskShare {
    pub sequence: usize,
    /// Whether it starts its group, and so draws that mask.
    pub draws: bool,
    /// Whether its address is known to be that of a granule.
    pub is_aligned: bool,
}

impl MaskShare {
    /// For a store that shares with none.
    pub fn alone(e: &Emitter) -> Self {
        Self { sequence: e.sequence, draws: true, is_aligned: false }
    }

    /// Where the mask is, once it has been drawn.
    pub fn address(self) -> Address {
        debug_assert!(self.sequence < SHARED_MASKS);
        thread!(block.generators.shared).plus(8 * self.sequence)
    }

    /// Leaves the mask in a register too. Destroys the flags if it draws.
    pub fn into_gpr(self, e: &mut Emitter, mask: Gpr) {
        let (state, whole) = (self.address().data(), mask.full());
        if !self.draws || e.generator == Generator::Weyl {
            emit!(e, Code::Mov_r64_rm64, whole, state);
        }
        if !self.draws {
            return;
        }
        e.scoped(|e| match e.generator {
            Generator::Weyl => {
                emit!(e, Code::Add_r64_rm64, whole, thread!(block.generators.shared_step).data())
            }
            Generator::Xorshift => xorshift(e, mask),
            Generator::Rdrand => rdrand(e, mask),
            Generator::Aes => aes(e, mask),
        });
        emit!(e, Code::Or_r64_rm64, whole, thread!(block.tag_bits).data());
        emit!(e, Code::Mov_rm64_r64, state, whole);
    }

    /// Fills `size` bytes of a register with the mask. A new one is not loaded back, since the load would
    /// wait for the store.
    pub fn into_vector(self, e: &mut Emitter, mask: Vector, size: usize) {
        let (state, low) = (self.address().data(), mask.xmm());
        if !self.draws {
            return emit!(e, codes::vector_broadcast(size), mask.sized(size), state);
        }
        if e.generator != Generator::Weyl || !e.pool.flags_live && e.pool.dead_gpr().is_some() {
            e.scoped(|e| {
                e.borrow_flags();
                let drawn = e.borrow_gpr();
                self.into_gpr(e, drawn);
                emit!(e, Code::VEX_Vmovq_xmm_rm64, low, drawn.full());
            });
        } else {
            self.draw_in_vector(e, mask);
        }
        if size > 8 {
            emit!(e, codes::vector_broadcast(size), mask.sized(size), low);
        }
    }

    /// For a Weyl sequence.
    pub(crate) fn draw_in_vector(self, e: &mut Emitter, mask: Vector) {
        let (state, low) = (self.address().data(), mask.xmm());
        emit!(e, Code::VEX_Vmovq_xmm_xmmm64, low, state);
        emit!(e, codes::vector_add(16), low, low, thread!(block.generators.shared_step).data());
        emit!(e, codes::vector_or(16), low, low, thread!(block.tag_bits).data());
        emit!(e, Code::VEX_Vmovq_xmmm64_xmm, state, low);
    }
}

/// Leaves a mask of its own in a register, and keeps live flags.
pub fn fresh(e: &mut Emitter, mask: Gpr) {
    e.scoped(|e| {
        e.borrow_flags();
        MaskShare::alone(e).into_gpr(e, mask);
    });
}

/// The same for `size` bytes of a vector register.
pub fn fresh_vector(e: &mut Emitter, mask: Vector, size: usize) {
    MaskShare::alone(e).into_vector(e, mask, size);
}

/// One round of AES.
fn aes(e: &mut Emitter, mask: Gpr) {
    let (state, key) =
        (thread!(block.generators.aes).data(), thread!(block.generators.aes_key).data());
    let block = e.borrow_vector().xmm();
    emit!(e, Code::VEX_Vmovdqa_xmm_xmmm128, block, state);
    emit!(e, Code::VEX_Vaesenc_xmm_xmm_xmmm128, block, block, key);
    emit!(e, Code::VEX_Vmovdqa_xmmm128_xmm, state, block);
    emit!(e, Code::VEX_Vmovq_rm64_xmm, mask.full(), block);
}

/// XorShift128+ with the shifts 23, 17 and 26.
fn xorshift(e: &mut Emitter, mask: Gpr) {
    let (older, newer) =
        (thread!(block.generators.xorshift), thread!(block.generators.xorshift).plus(8));
    let (next, shifted) = (mask.full(), e.borrow_gpr().full());
    emit!(e, Code::Mov_r64_rm64, next, older.data());
    for (shift, distance) in [(Code::Shl_rm64_imm8, 23), (Code::Shr_rm64_imm8, 17)] {
        emit!(e, Code::Mov_r64_rm64, shifted, next);
        emit!(e, shift, shifted, distance);
        emit!(e, Code::Xor_r64_rm64, next, shifted);
    }
    emit!(e, Code::Mov_r64_rm64, shifted, newer.data());
    emit!(e, Code::Mov_rm64_r64, older.data(), shifted);
    emit!(e, Code::Xor_r64_rm64, next, shifted);
    emit!(e, Code::Shr_rm64_imm8, shifted, 26);
    emit!(e, Code::Xor_r64_rm64, next, shifted);
    emit!(e, Code::Mov_rm64_r64, newer.data(), next);
    emit!(e, Code::Add_r64_rm64, next, older.data());
}

fn rdrand(e: &mut Emitter, mask: Gpr) {
    let retry = e.assembler.here();
    e.assembler.bytes(&[MASK_RDRAND_PREFIX]);
    emit!(e, Code::Rdrand_r64, mask.full());
    e.assembler.jump_if(ConditionCode::ae, Target::Label(retry));
}
