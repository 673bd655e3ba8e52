//! Finds the tags of a memory operand, or tests that it has none.

use alloc::vec::Vec;

use cfx_abi::marker::PUBLIC_PREFIX;
use cfx_abi::tags::TAG_BITS;
use cfx_x86::assembler::Target;
use cfx_x86::codes;
use cfx_x86::registers::Gpr;
use iced_x86::{Code, ConditionCode};

use super::knowledge::Secrecy;
use super::slots::{Slot, Slots, ones};
use crate::guards::{Probe, jump_if_any, jump_unless_writable};
use crate::memory::{self, Routine, claims};
use crate::{Address, Emitter};

/// An operand that is loaded.
#[derive(Clone, Copy)]
pub struct Loaded {
    pub address: Address,
    pub size: usize,
    /// The registers that its address comes from.
    pub steered_by: Slots,
    pub may_be_pointer: bool,
}

pub(crate) fn probes(e: &Emitter, slots: Slots) -> Vec<Probe> {
    e.known.unknown(slots).iter().map(|slot| slot.whole().probe()).collect()
}

/// Goes on only if the operand has no mask, or with `only_tags` no tag, and its address no tag.
pub fn guard(e: &mut Emitter, loaded: Loaded, only_tags: bool, exit: Target) {
    let Loaded { address, size, steered_by, .. } = loaded;
    debug_assert_ne!(e.known.secrecy(steered_by), Secrecy::Secret);
    let mut masks = Probe::of_mask(address, size);
    for probe in masks.iter_mut().filter(|probe| only_tags && probe.size <= 4) {
        probe.bits = Some(TAG_BITS as u32 & ones(8 * probe.size));
    }
    let exit = e.way_out(exit);
    jump_if_any(e, &[probes(e, steered_by), masks].concat(), exit);
}

/// Stores the operand's tags in the `width` bytes at `into`, and so claims it.
pub fn store_tags(e: &mut Emitter, loaded: Loaded, (into, width): (Address, usize)) {
    let Loaded { address, size, steered_by, may_be_pointer } = loaded;
    let secret_address = |e: &mut Emitter| {
        if !may_be_pointer {
            claims::for_reading(e, address, size);
            return emit!(e, codes::store_immediate(width), into.data(), ones(size.min(8 * width)));
        }
        memory::call(e, Routine::LookUp, address, None);
        if into != Slot::OPERAND.address() {
            let tags = e.borrow_gpr();
            emit!(e, Code::Mov_r32_rm32, tags.sized(4), Slot::OPERAND.address().data());
            emit!(e, codes::store(width), into.data(), tags.sized(width));
        }
    };
    let public_address = |e: &mut Emitter| {
        let tags = e.borrow_gpr();
        tags_into(e, tags, address, size);
        emit!(e, codes::store(width), into.data(), tags.sized(width));
    };
    match e.known.secrecy(steered_by) {
        Secrecy::Public => e.scoped(public_address),
        Secrecy::Secret => e.scoped(secret_address),
        Secrecy::Unknown => {
            let probes = probes(e, steered_by);
            e.fork(|e, secret| jump_if_any(e, &probes, secret), public_address, secret_address);
        }
    }
}

/// Gives a bit for each byte. An operand of an unusual size is secret as a whole or not at all.
pub(crate) fn tags_into(e: &mut Emitter, tags: Gpr, address: Address, size: usize) {
    let (tag_bits, whole) = (thread!(block.tag_bits).data(), tags.full());
    match size {
        1 | 2 | 4 | 8 => {
            emit!(e, codes::mov_zero_extended(size), tags.widened(size), address.mask());
            emit!(e, Code::VEX_Pext_r64_r64_rm64, whole, whole, tag_bits);
        }
        16 | 32 => e.scoped(|e| {
            let (mask, wide) = (e.borrow_vector().sized(size), Code::VEX_Vpmovmskb_r32_ymm);
            emit!(e, codes::vector_load(size), mask, address.mask());
            emit!(
                e,
                if size > 16 { wide } else { Code::VEX_Vpmovmskb_r32_xmm },
                tags.sized(4),
                mask
            );
        }),
        _ => e.scoped(|e| {
            e.borrow_flags();
            claims::for_reading(e, address.plus(size.saturating_sub(1)), 1);
            emit!(e, Code::Mov_r32_imm32, tags.sized(4), 0);
            for (offset, piece) in codes::pieces(size) {
                emit!(e, codes::or(piece), tags.sized(piece), address.plus(offset).mask());
            }
            emit!(e, Code::And_r64_rm64, whole, tag_bits);
            emit!(e, Code::Neg_rm64, whole);
            emit!(e, Code::Sbb_r64_rm64, whole, whole);
        }),
    }
}

/// Stores the tags of the word at a secret address in [`Slot::OPERAND`]: it is secret unless it is an
/// untagged pointer to writable memory. Destroys `word` and the flags.
pub(crate) fn look_up(e: &mut Emitter, word: Gpr) {
    let (operand, at) = (Slot::OPERAND.address().data(), Address::at(word));
    let (value, done) = (e.borrow_gpr(), e.assembler.label());

    emit!(e, Code::Mov_rm32_imm32, operand, ones(8));
    emit!(e, Code::Mov_r64_rm64, value.full(), at.mask());
    emit!(e, Code::Test_rm64_r64, thread!(block.tag_bits).data(), value.full());
    e.assembler.jump_if(ConditionCode::ne, Target::Label(done));
    // Which entry of a table this is, its address has shown already.
    emit!(e, Code::Xor_r64_rm64, value.full(), at.data());
    e.assembler.bytes(&[PUBLIC_PREFIX]);
    emit!(e, Code::Lea_r64_m, value.full(), Address::at(value).data());
    jump_unless_writable(e, value, Target::Label(done));
    emit!(e, Code::Mov_rm32_imm32, operand, 0);
    e.assembler.bind(done);
}
