//! Instructions of AVX-512 with a vector and a memory operand. All that they store is secret.

use cfx_abi::tags::GRANULE;
use cfx_x86::assembler::Target;
use cfx_x86::avx512::{Reach, is_move};
use cfx_x86::codes;
use cfx_x86::forms::{RegisterForm, register_form};
use cfx_x86::registers::{Gpr, Vector};
use iced_x86::{Code, ConditionCode, IcedError, Instruction, Register};

use super::general::{Access, Direct, Memory};
use super::operand::{xor_in_place, xors_in_place};
use super::partial::blend_if_secret;
use crate::memory::{Store, Value, load};
use crate::tags::{Slot, Tag};
use crate::{Address, Emitter, Site, address};

pub(super) fn translate(e: &mut Emitter, site: &Site<'_>, is_unmasked: bool) {
    let (instruction, stores) = (site.instruction, site.effects.stores);
    let (address, size) = (address::of_operand(e, instruction), instruction.memory_size().size());
    let Some(reach) = Reach::of(instruction, stores) else { return e.refuse() };
    let direct = Direct::of(site, address, size, Tag::Secret);
    let (first, second) = (instruction.op0_register(), instruction.op1_register());
    match (reach, stores, is_move(instruction)) {
        (_, false, _) if is_unmasked => site.execute(e, address.put_into(instruction)),
        (_, false, _) if xors_in_place(instruction, address) => xor_in_place(e, site, address),
        (Reach::Whole, false, true) => {
            emit!(e, codes::evex_move64(size), first, address.mask());
            emit!(e, codes::evex_xor(size), first, first, address.data());
        }
        (Reach::Whole, true, true) if size == 64 => direct.store.rewrite_zmm(e, second),
        (Reach::Selected(element), true, _) => {
            store_selected(e, instruction, address.of_unknown_alignment(), element)
        }
        _ => {
            Access { site, address, size, memory: &Operand { instruction, reach, direct } }.emit(e)
        }
    }
}

/// Loads what a register must hold in order to stand in for the operand.
struct Operand<'a> {
    instruction: &'a Instruction,
    reach: Reach,
    direct: Direct,
}

impl Memory for Operand<'_> {
    fn load_gpr(&self, e: &mut Emitter, destination: Gpr, address: Address, size: usize) {
        self.direct.load_gpr(e, destination, address, size);
    }

    fn load_vector(&self, e: &mut Emitter, destination: Vector, address: Address, size: usize) {
        let (instruction, whole) = (self.instruction, destination.sized(size));
        if let Reach::Selected(element) = self.reach {
            return e.scoped(|e| {
                let data = e.borrow_vector().sized(size);
                for (into, from) in [(whole, address.mask()), (data, address.data())] {
                    let load = Instruction::with2(codes::evex_move(element, size), into, from);
                    e.assembler.emit(selecting(load, instruction.op_mask(), true));
                }
                emit!(e, codes::vector_xor(size), whole, whole, data);
            });
        }
        load::vector(e, destination, address, size);
        if let (true, RegisterForm::Vector(_, width)) =
            (instruction.is_broadcast(), register_form(instruction))
        {
            let code = if size == 4 { codes::evex_broadcast32 } else { codes::vector_broadcast };
            emit!(e, code(width), destination.sized(width), destination.xmm());
        }
    }

    fn store(&self, e: &mut Emitter, value: Value, address: Address, size: usize) {
        self.direct.store(e, value, address, size);
    }
}

fn selecting(
    instruction: Result<Instruction, IcedError>,
    opmask: Register,
    zeroes_others: bool,
) -> Result<Instruction, IcedError> {
    let mut instruction = instruction?;
    instruction.set_op_mask(opmask);
    instruction.set_zeroing_masking(zeroes_others);
    Ok(instruction)
}

/// Goes a word at a time, and within a word that is not all selected an element at a time. That would show a
/// secret opmask, so for one the whole operand is blended.
fn store_selected(e: &mut Emitter, instruction: &Instruction, address: Address, element: usize) {
    let (opmask, value) = (instruction.op_mask(), instruction.op1_register());
    let (size, per_word) = (value.size(), (GRANULE / element) as i32);
    let Some(tags) = Slot::opmask(opmask).map(|slot| Tag::of(e, slot, 1)) else {
        return e.refuse();
    };
    e.borrow_flags();
    let ([selected, word, at], copy) = ([(); 3].map(|()| e.borrow_gpr()), e.borrow_vector());
    let (rest, all_of_word) = (copy.sized(size), (1 << per_word) - 1);
    let done = blend_if_secret(e, (address, size), (tags, 1), word, |e| {
        load::vector(e, copy, address, size);
        let blend = Instruction::with2(codes::evex_move(element, size), rest, value);
        e.assembler.emit(selecting(blend, opmask, false));
        Store::new(address, size, Tag::Secret).rewrite(e, Value::Vector(copy));
    });

    emit!(e, codes::evex_move64(size), rest, value);
    emit!(e, Code::Lea_r64_m, at.full(), address.data());
    emit!(e, Code::Mov_r32_imm32, word.sized(4), (size / element) as u32);
    emit!(e, Code::VEX_Kmovq_r64_kr, selected.full(), opmask);
    emit!(e, Code::VEX_Bzhi_r64_rm64_r64, selected.full(), selected.full(), word.full());
    e.assembler.jump_if(ConditionCode::e, Target::Label(done));
    let store = |e: &mut Emitter, offset: usize, size: usize| {
        Store::new(Address::at(at).plus(offset), size, Tag::Secret)
            .rewrite(e, Value::General(word));
    };
    let next_word = e.assembler.here();
    let is_partial = |e: &mut Emitter, partial| {
        emit!(e, Code::Lea_r32_m, word.sized(4), Address::at(selected).plus(1).data());
        emit!(e, Code::Test_rm32_imm32, word.sized(4), all_of_word);
        emit!(e, Code::VEX_Vmovq_rm64_xmm, word.full(), copy.xmm());
        e.assembler.jump_if(ConditionCode::ne, partial);
    };
    let by_elements = |e: &mut Emitter| {
        for number in (0..per_word).filter(|_| element < GRANULE) {
            let skipped = e.assembler.label();
            emit!(e, Code::Test_rm32_imm32, selected.sized(4), 1 << number);
            e.assembler.jump_if(ConditionCode::e, Target::Label(skipped));
            store(e, number as usize * element, element);
            e.assembler.bind(skipped);
            emit!(e, Code::Shr_rm64_imm8, word.full(), 8 * element as i32);
        }
    };
    e.fork(is_partial, |e| store(e, 0, GRANULE), by_elements);
    emit!(e, codes::evex_align_words(size), rest, rest, rest, 1);
    emit!(e, Code::Add_rm64_imm8, at.full(), GRANULE as i32);
    emit!(e, Code::Shr_rm64_imm8, selected.full(), per_word);
    e.assembler.jump_if(ConditionCode::ne, Target::Label(next_word));
    e.assembler.bind(done);
}
