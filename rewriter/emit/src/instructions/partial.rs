//! Masked vector moves and gathers, which touch only the elements that a vector selects.

use cfx_x86::assembler::{Label, Target};
use cfx_x86::codes;
use cfx_x86::registers::{Gpr, Vector};
use iced_x86::{Code, ConditionCode, Mnemonic, OpKind, Register};

use crate::guards::{jump_if_sharing_files, jump_unless_writable};
use crate::memory::{Store, Value, claims, load};
use crate::scratch::zero;
use crate::tags::{Lanes, Secrecy, Slot, Slots, Tag, dynamic};
use crate::{Address, Emitter, Site, address};

/// A bit for each byte of a register: its top one.
fn top_bits(e: &mut Emitter, bits: Gpr, register: Register) {
    let code =
        if register.is_ymm() { Code::VEX_Vpmovmskb_r32_ymm } else { Code::VEX_Vpmovmskb_r32_xmm };
    emit!(e, code, bits.sized(4), register);
}

/// The same instruction, run on the shadow, touches the same elements.
pub(super) fn load(e: &mut Emitter, site: &Site<'_>) {
    let (instruction, address) = (site.instruction, address::of_operand(e, site.instruction));
    let (destination, mut on_shadow) =
        (instruction.op0_register(), address.shadow().put_into(instruction));
    let (size, mask) = (destination.size(), e.borrow_vector());
    on_shadow.set_op0_register(mask.sized(size));
    if instruction.is_vsib() {
        // A gather keeps the elements that it skips, and clears its selector.
        let selector = e.borrow_vector().sized(size);
        on_shadow.set_op2_register(selector);
        // The first one claims the pages.
        emit!(e, codes::vector_load(size), selector, instruction.op2_register());
        e.assembler.emit(Ok(on_shadow));
        emit!(e, codes::vector_load(size), selector, instruction.op2_register());
        zero(e, mask);
    }
    e.assembler.emit(Ok(on_shadow));
    e.scoped(|e| {
        let tags = e.borrow_gpr();
        top_bits(e, tags, mask.sized(size));
        emit!(e, Code::Mov_rm32_r32, Slot::OPERAND.address().data(), tags.sized(4));
    });
    let mut flow = site.flow.clone();
    flow.sources.extend(flow.address.iter().map(Slot::whole));
    e.known.set(Slot::OPERAND.into(), Secrecy::Unknown);
    dynamic::compute(e, &flow, Slots::ALL);
    site.execute(e, address.put_into(instruction));
    emit!(e, codes::vector_xor(size), destination, destination, mask.sized(size));
}

/// Where masks are involved, it goes an element at a time. That would show a secret selector, so for one the
/// whole operand is blended, unless some of it cannot be written.
pub(super) fn store(e: &mut Emitter, site: &Site<'_>) {
    let instruction = site.instruction;
    let has_operand = instruction.op0_kind() == OpKind::Memory;
    if !has_operand && instruction.segment_prefix() == Register::FS {
        return e.refuse();
    }
    let (first, second) = (instruction.op1_register(), instruction.op2_register());
    let (address, selector, value) = match has_operand {
        true => (address::of_operand(e, instruction), first, second),
        false if instruction.op0_kind() == OpKind::MemorySegRDI => {
            (Address::at(Gpr::RDI), second, first)
        }
        false => (Address::new(Register::EDI, Register::None, 1, 0), second, first),
    };
    let element = match instruction.mnemonic() {
        Mnemonic::Vmaskmovps | Mnemonic::Vpmaskmovd => 4,
        Mnemonic::Vmaskmovpd | Mnemonic::Vpmaskmovq => 8,
        _ => 1,
    };
    let (size, tag) = (value.size(), Tag::of(e, Slot::OPERAND, value.size()));
    let Some(lanes) = Lanes::of(selector).next() else { return e.refuse() };
    let selector_tag = Tag::of(e, lanes.slot, size);
    let as_written = |e: &mut Emitter| {
        site.execute(e, if has_operand { address.put_into(instruction) } else { *instruction })
    };
    Store::new(address.of_unknown_alignment(), size, tag).unless_plain(e, false, as_written, |e| {
        e.borrow_flags();
        let (selected, piece) = (e.borrow_gpr(), e.borrow_gpr());
        let done = blend_if_secret(e, (address, size), (selector_tag, size / 8), piece, |e| {
            blend(e, address, element, selector, value)
        });
        top_bits(e, selected, selector);
        for offset in (0..size).step_by(element) {
            let skipped = e.assembler.label();
            emit!(e, Code::Bt_rm32_imm8, selected.sized(4), (offset + element - 1) as i32);
            e.assembler.jump_if(ConditionCode::ae, Target::Label(skipped));
            e.scoped(|e| {
                let mut half = Vector(value.number() as u8);
                if offset >= 16 {
                    half = e.borrow_vector();
                    emit!(e, Code::VEX_Vextracti128_xmmm128_ymm_imm8, half.xmm(), value, 1);
                }
                emit!(
                    e,
                    codes::extract(element),
                    piece.widened(element),
                    half.xmm(),
                    (offset % 16 / element) as i32
                );
            });
            Store::new(address.plus(offset), element, tag).rewrite(e, Value::General(piece));
            e.assembler.bind(skipped);
        }
        e.assembler.bind(done);
    });
}

/// For a secret selector and an operand that can all be written, emits `blend` and a jump to the label that
/// it returns. Otherwise control goes on. The selector's tags take `width` bytes. Destroys `scratch` and the flags.
pub(super) fn blend_if_secret(
    e: &mut Emitter,
    (address, size): (Address, usize),
    (selector, width): (Tag, usize),
    scratch: Gpr,
    blend: impl FnOnce(&mut Emitter),
) -> Label {
    let (by_elements, done) = (e.assembler.label(), e.assembler.label());
    if !matches!(selector, Tag::Public) {
        let by_elements = Target::Label(by_elements);
        if let Tag::In(tags) = selector {
            emit!(e, codes::cmp_immediate(width), tags.data(), 0);
            e.assembler.jump_if(ConditionCode::e, by_elements);
        }
        jump_if_sharing_files(e, by_elements);
        for offset in [0, size - 1] {
            emit!(e, Code::Lea_r64_m, scratch.full(), address.plus(offset).data());
            jump_unless_writable(e, scratch, by_elements);
        }
        for offset in [0, size - 1] {
            claims::for_writing(e, address.plus(offset), 1);
        }
        e.scoped(blend);
        e.assembler.jump(Target::Label(done));
    }
    e.assembler.bind(by_elements);
    done
}

fn blend(e: &mut Emitter, address: Address, element: usize, selector: Register, value: Register) {
    let (size, blended) = (value.size(), e.borrow_vector());
    let code = match (element, size) {
        (1, _) => Code::VEX_Vpblendvb_xmm_xmm_xmmm128_xmm,
        (4, 16) => Code::VEX_Vblendvps_xmm_xmm_xmmm128_xmm,
        (4, _) => Code::VEX_Vblendvps_ymm_ymm_ymmm256_ymm,
        (_, 16) => Code::VEX_Vblendvpd_xmm_xmm_xmmm128_xmm,
        _ => Code::VEX_Vblendvpd_ymm_ymm_ymmm256_ymm,
    };
    load::vector(e, blended, address, size);
    emit!(e, code, blended.sized(size), blended.sized(size), value, selector);
    Store::new(address, size, Tag::Secret).rewrite(e, Value::Vector(blended));
}
