//! Instructions with one memory operand. Where no mask is in the way and nothing secret is stored, the
//! original runs. Otherwise the access takes the [general form](super::general).
//!
//! That form of an atomic instruction is several steps. No other thread comes between them, since the page
//! has been [claimed](crate::memory::claims) for writing.

use cfx_x86::classes::is_xor;
use cfx_x86::forms::{high_byte_operand, with_general_addressing};
use cfx_x86::registers::Gpr;
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::general::{Access, Direct};
use crate::address::{self, borrows_for_address};
use crate::guards::fork_on_masks;
use crate::memory::load;
use crate::tags::Tag;
use crate::{Address, Emitter, Site};

pub fn translate(e: &mut Emitter, site: &Site<'_>, is_unmasked: bool) {
    if site.instruction.mnemonic() == Mnemonic::Xlatb {
        let (byte, value) = (table_byte(e, site.instruction), e.borrow_gpr());
        load::gpr(e, value, byte, 1);
        return emit!(e, Code::Mov_r8_rm8, Register::AL, value.sized(1));
    }
    let instruction = &with_general_addressing(site.instruction);
    let site = &Site { instruction, ..*site };
    let written = address::of_operand(e, instruction);
    let size = instruction.memory_size().size();
    let tag = site.flow.stored.map_or(Tag::Public, |slot| Tag::of(e, slot, size));
    let as_written = |e: &mut Emitter| site.execute(e, written.put_into(instruction));
    // A borrowed register in the address may need a REX prefix, which rules out AH to BH.
    let is_encodable =
        high_byte_operand(instruction).is_none() || !borrows_for_address(instruction);
    let is_public = !site.effects.stores || matches!(tag, Tag::Public);
    if is_encodable && is_unmasked && is_public {
        return as_written(e);
    } else if xors_in_place(instruction, written) {
        return xor_in_place(e, site, written);
    }

    let address = address::of_access(e, site, written);
    let direct = Direct::of(site, address, size, tag);
    let is_atomic = instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
    if is_encodable && site.effects.stores && (is_atomic || is_unmasked || !site.effects.loads) {
        let general = |e: &mut Emitter| {
            Access { site, address, size, memory: &Direct { must_rewrite: true, ..direct } }
                .emit(e);
            if is_atomic {
                emit!(e, Code::Mfence);
            }
        };
        direct.store.unless_plain(e, is_unmasked, as_written, |e| match is_atomic {
            true => fork_on_masks(e, address, general, as_written),
            false => general(e),
        });
    } else {
        Access { site, address, size, memory: &direct }.emit(e);
    }
}

pub(super) fn xor_in_place(e: &mut Emitter, site: &Site<'_>, address: Address) {
    let instruction = site.instruction;
    let mut with_data = address.put_into(instruction);
    if instruction.op_count() == 3 {
        with_data.set_op1_register(instruction.op0_register());
    }
    e.assembler.emit(Ok(address.shadow().put_into(instruction)));
    site.execute(e, with_data);
}

/// Whether applying the instruction to the mask and then to the data gives its result.
pub(super) fn xors_in_place(instruction: &Instruction, address: Address) -> bool {
    let is_in_address = Gpr::containing(instruction.op0_register())
        .is_some_and(|register| address.uses(register) || register == Gpr::RSP);
    is_xor(instruction)
        && instruction.op_mask() == Register::None
        && instruction.op0_kind() == OpKind::Register
        && !is_in_address
        && high_byte_operand(instruction).is_none()
}

/// The operand of `xlat`, which takes a register until the scope ends.
pub fn table_byte(e: &mut Emitter, instruction: &Instruction) -> Address {
    if instruction.memory_base() != Register::RBX || instruction.segment_prefix() == Register::FS {
        e.refuse();
    }
    let index = e.borrow_gpr();
    emit!(e, Code::Movzx_r32_rm8, index.sized(4), Register::AL);
    Address::new(Register::RBX, index.full(), 1, 0)
}
