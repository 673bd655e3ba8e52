//! Tests that choose between two translations at run time. All keep the flags if those are live.

use alloc::vec::Vec;

use cfx_abi::layout::{PAGE, WRITABLE_PAGES};
use cfx_x86::assembler::{JRCXZ, Target};
use cfx_x86::codes;
use cfx_x86::registers::Gpr;
use iced_x86::{Code, ConditionCode, Register};

use crate::memory::claims;
use crate::scratch::zero;
use crate::{Address, Emitter};

/// Some bytes of memory, to be tested for being zero.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub address: Address,
    pub size: usize,
    /// The bits that matter, if not all do. Then there are at most four bytes. A test may find the others too.
    pub bits: Option<u32>,
}

impl Probe {
    pub fn whole(address: Address, size: usize) -> Self {
        Self { address, size, bits: None }
    }

    /// For the mask of an operand. Of several pieces the last also comes first, to claim its page.
    pub fn of_mask(address: Address, size: usize) -> Vec<Self> {
        if claims::is_one_access(size) {
            return [Self::whole(address.shadow(), size)].into();
        }
        let piece = |(offset, size)| Self::whole(address.plus(offset).shadow(), size);
        codes::pieces(size).last().into_iter().chain(codes::pieces(size)).map(piece).collect()
    }

    /// Sets the zero flag just if the bits are zero.
    pub(crate) fn test(self, e: &mut Emitter) {
        let (word, size) = (self.address.data(), self.size);
        match (self.bits, e.pool.dead_gpr()) {
            (Some(bits), _) => emit!(e, codes::test_immediate(size), word, bits),
            _ if size > 8 => e.scoped(|e| {
                let value = e.borrow_vector().sized(size);
                let wide = Code::VEX_Vptest_ymm_ymmm256;
                emit!(e, codes::vector_load(size), value, word);
                emit!(e, if size > 16 { wide } else { Code::VEX_Vptest_xmm_xmmm128 }, value, value);
            }),
            // This pair is fused with the jump, and a comparison with a constant is not.
            (_, Some(spare)) if size >= 4 => {
                emit!(e, codes::mov(size), spare.sized(size), word);
                emit!(e, Code::Test_rm64_r64, spare.full(), spare.full());
            }
            _ => emit!(e, codes::cmp_immediate(size), word, 0),
        }
    }

    /// Leaves RCX zero just if the bytes are. Keeps the flags.
    fn load_into_rcx(self, e: &mut Emitter) {
        let (word, size) = (self.address.data(), self.size);
        if size <= 8 {
            return emit!(e, codes::mov_zero_extended(size), Gpr::RCX.widened(size), word);
        }
        e.scoped(|e| {
            let register = e.borrow_vector();
            let bytes = register.sized(size);
            if size > 16 {
                zero(e, register);
                emit!(e, Code::VEX_Vpcmpeqb_ymm_ymm_ymmm256, bytes, bytes, word);
                emit!(e, Code::VEX_Vpmovmskb_r32_ymm, Register::ECX, bytes);
                emit!(e, Code::Not_rm32, Register::ECX);
            } else {
                // Saturation makes no word zero.
                emit!(e, codes::vector_load(size), bytes, word);
                emit!(e, Code::VEX_Vpacksswb_xmm_xmm_xmmm128, bytes, bytes, bytes);
                emit!(e, Code::VEX_Vmovq_rm64_xmm, Register::RCX, bytes);
            }
        });
    }
}

/// Jumps unless all the probes find zeros. Either way it leaves nothing more borrowed.
pub fn jump_if_any(e: &mut Emitter, probes: &[Probe], target: Target) {
    if !e.pool.flags_live {
        let is_word = |probe: &Probe| probe.size == 8 && probe.bits.is_none();
        if let ([first, others @ ..], Some(sum)) = (probes, e.pool.dead_gpr())
            && !others.is_empty()
            && probes.iter().all(is_word)
        {
            emit!(e, Code::Mov_r64_rm64, sum.full(), first.address.data());
            others.iter().for_each(|it| emit!(e, Code::Or_r64_rm64, sum.full(), it.address.data()));
            return e.assembler.jump_if(ConditionCode::ne, target);
        }
        for probe in probes {
            probe.test(e);
            e.assembler.jump_if(ConditionCode::ne, target);
        }
        return;
    }
    // Only `jrcxz` branches without the flags.
    for group in probes.chunk_by(|_, next| !next.address.uses(Gpr::RCX)) {
        let depth = e.loans.len();
        e.scoped(|e| {
            e.borrow_exactly(Gpr::RCX);
            for probe in group {
                probe.load_into_rcx(e);
                let is_zero = e.assembler.skip_by(JRCXZ);
                e.give_back_since(depth);
                e.assembler.jump(target);
                e.assembler.land(is_zero);
            }
        });
    }
}

/// Jumps unless `address` is a multiple of `alignment`, which is at most 8. Leaves nothing more borrowed.
pub fn jump_unless_aligned(e: &mut Emitter, address: Address, alignment: usize, target: Target) {
    if address.is_known_multiple_of(alignment) {
        return;
    }
    let depth = e.loans.len();
    e.scoped(|e| {
        if !e.pool.flags_live {
            let tested = address.aligned_with(alignment).unwrap_or_else(|| address.hold(e));
            return emit!(e, Code::Test_rm8_imm8, tested.sized(1), alignment as i32 - 1);
        }
        e.borrow_exactly(Gpr::RCX);
        let mut tested = address.aligned_with(alignment).unwrap_or_else(|| {
            emit!(e, Code::Lea_r64_m, Register::RCX, address.data());
            Gpr::RCX
        });
        if tested == Gpr::RSP {
            emit!(e, Code::Mov_r32_rm32, Register::ECX, Register::ESP);
            tested = Gpr::RCX;
        }
        for scale in [8, 32 / alignment.max(4) as u32, 4 / alignment.min(4) as u32] {
            if scale > 1 {
                let scaled = Address::new(Register::None, tested.full(), scale, 0);
                emit!(e, Code::Lea_r32_m, Register::ECX, scaled.data());
                tested = Gpr::RCX;
            }
        }
        emit!(e, Code::Movzx_r32_rm8, Register::ECX, Register::CL);
        let is_aligned = e.assembler.skip_by(JRCXZ);
        e.give_back_since(depth);
        e.assembler.jump(target);
        e.assembler.land(is_aligned);
    });
    if !e.pool.flags_live {
        e.assembler.jump_if(ConditionCode::ne, target);
    }
}

pub fn fork_on_alignment(
    e: &mut Emitter,
    address: Address,
    alignment: usize,
    aligned: impl FnOnce(&mut Emitter),
    unaligned: impl FnOnce(&mut Emitter),
) {
    if address.is_known_multiple_of(alignment) {
        return e.scoped(aligned);
    }
    e.fork(|e, target| jump_unless_aligned(e, address, alignment, target), aligned, unaligned);
}

/// Chooses by whether another thread or process can reach this one's memory.
pub fn fork_on_sharing(
    e: &mut Emitter,
    alone: impl FnOnce(&mut Emitter),
    shared: impl FnOnce(&mut Emitter),
) {
    let is_alone = thread!(block.alone);
    if e.pool.flags_live {
        e.fork(|e, alone| jump_if_any(e, &[Probe::whole(is_alone, 1)], alone), shared, alone);
    } else {
        let test = |e: &mut Emitter, shared| {
            emit!(e, Code::Cmp_rm8_imm8, is_alone.data(), 0);
            e.assembler.jump_if(ConditionCode::e, shared);
        };
        e.fork(test, alone, shared);
    }
}

/// Jumps unless the program is known to be able to write at `address`. Destroys that, and the flags.
pub fn jump_unless_writable(e: &mut Emitter, address: Gpr, target: Target) {
    let pages = WRITABLE_PAGES.end - WRITABLE_PAGES.start;
    emit!(e, Code::Shr_rm64_imm8, address.full(), PAGE.ilog2());
    emit!(e, Code::Cmp_rm64_imm32, address.full(), pages as i32);
    e.assembler.jump_if(ConditionCode::ae, target);
    emit!(e, Code::Bts_rm64_imm8, address.full(), WRITABLE_PAGES.start.ilog2());
    emit!(e, Code::Cmp_rm8_imm8, Address::at(address).data(), 0);
    e.assembler.jump_if(ConditionCode::e, target);
}

/// Jumps if the process may store to a shared file.
pub fn jump_if_sharing_files(e: &mut Emitter, target: Target) {
    jump_if_any(e, &[Probe::whole(thread!(block.has_shared_files), 1)], target);
}

/// Chooses `maskless` where the mask of `address` cannot be written, as in a shared file. Other programs use
/// that without taking turns, so a store there must be the original one, neither wider nor in several steps.
pub fn fork_on_masks(
    e: &mut Emitter,
    address: Address,
    usual: impl FnOnce(&mut Emitter),
    maskless: impl FnOnce(&mut Emitter),
) {
    let test = |e: &mut Emitter, maskless| {
        e.fork(jump_if_sharing_files, |_| {}, |e| claims::try_for_writing(e, address, 1, maskless));
    };
    e.fork(test, usual, maskless);
}
