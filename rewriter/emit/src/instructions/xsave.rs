//! `fxsave`, `xsave` and their inverses, which lazy binding uses.
//!
//! The processor would store the vector registers unmasked, so they are moved one by one, each with its
//! tags, and the real instruction handles only the x87 state, in the staging page. Components beyond AVX
//! are left alone: a hardened program cannot use them.

use cfx_abi::xsave::{
    AVX, HEADER, HIGH_HALVES, LOW_HALVES, MXCSR, MXCSR_MASK, SSE, X87, X87_REGISTERS,
};
use cfx_x86::assembler::Target;
use cfx_x86::codes;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::{Code, ConditionCode, Mnemonic, Register};

use super::general::{Direct, copy_from_staging};
use crate::memory::{Store, Value, claims, load};
use crate::reserved::{self, RESERVED};
use crate::scratch::{spill, unspill, zero};
use crate::tags::loads::{self, Loaded};
use crate::tags::{Slot, Slots, Tag};
use crate::{Address, Emitter, Site, address};

/// Offsets and sizes of the x87 state, which MXCSR interrupts.
const X87_RANGES: [(usize, usize); 2] = [(0, MXCSR), (X87_REGISTERS, LOW_HALVES - X87_REGISTERS)];

/// The header's second word, whose top bit says that the area is compacted.
const COMPACTED_COMPONENTS: usize = HEADER + 8;

const HALF: usize = 16;

#[derive(Clone, Copy)]
struct Area {
    address: Address,
    /// The registers that the address comes from.
    steered_by: Slots,
    /// An `fxsave` area: always the x87 and SSE state, and no header.
    is_legacy: bool,
    /// Whether x87 instruction and data pointers are 64 bits wide.
    is_wide: bool,
}

/// One half of a vector register, and its place in the area.
#[derive(Clone, Copy)]
struct Half {
    register: Vector,
    is_high: bool,
    slot: Slot,
    place: Address,
    home: Option<Address>,
}

pub(super) fn save(e: &mut Emitter, site: &Site<'_>) {
    let is_compacted = matches!(site.instruction.mnemonic(), Mnemonic::Xsavec | Mnemonic::Xsavec64);
    with_area(e, site, |e, area| {
        let staged = thread!(staging.x87_state);
        let copy_out = |e: &mut Emitter, from: Address, offset: usize, size: usize, tag: Tag| {
            let place = area.address.plus(offset);
            copy_from_staging(e, &Direct::of(site, place, size, tag), from, place, size);
        };
        if_requested(e, area, X87, |e| {
            on_staged_x87_state(e, if area.is_wide { Code::Xsave64_mem } else { Code::Xsave_mem });
            let tag = Tag::of(e, Slot::X87, 1);
            X87_RANGES.iter().for_each(|&(at, size)| copy_out(e, staged.plus(at), at, size, tag));
        });
        if_requested(e, area, if is_compacted { SSE } else { SSE | AVX }, |e| {
            emit!(e, Code::Stmxcsr_m32, staged.plus(MXCSR).data());
            copy_out(e, staged.plus(MXCSR), MXCSR, 4, Tag::Public);
            copy_out(e, thread!(block.mxcsr_mask), MXCSR_MASK, 4, Tag::Public);
        });
        for component in [SSE, AVX] {
            if_requested(e, area, component, |e| each_half(e, area, component, save_half));
        }
        if !area.is_legacy {
            write_header(e, area.address, is_compacted);
        }
    });
}

fn save_half(e: &mut Emitter, Half { register, is_high, slot, place, home }: Half) {
    let value = if is_high || home.is_some() { e.borrow_vector() } else { register };
    match home {
        Some(home) => unspill(e, value, HALF, home),
        None if is_high => {
            emit!(e, Code::VEX_Vextracti128_xmmm128_ymm_imm8, value.xmm(), register.ymm(), 1)
        }
        None => {}
    }
    Store::new(place, HALF, Tag::of(e, slot, HALF)).write(e, Value::Vector(value));
}

/// Says that every requested component is in use, but for high halves that are known to be zero.
fn write_header(e: &mut Emitter, area: Address, is_compacted: bool) {
    let (requested, in_use) = (e.borrow_gpr(), e.borrow_gpr());
    let write = |e: &mut Emitter, offset, word, size| {
        Store::new(area.plus(offset), size, Tag::Public).write(e, Value::General(word));
    };
    emit!(e, Code::Mov_r32_rm32, requested.sized(4), Register::EAX);
    emit!(e, Code::And_rm32_imm8, requested.sized(4), u32::from(X87 | SSE | AVX));
    emit!(e, Code::Movzx_r32_rm8, in_use.sized(4), Slot::HIGH_HALVES.address().data());
    emit!(e, Code::Or_rm32_imm8, in_use.sized(4), u32::from(X87 | SSE));
    emit!(e, Code::And_r32_rm32, in_use.sized(4), requested.sized(4));
    if is_compacted {
        emit!(e, Code::Bts_rm64_imm8, requested.full(), 63);
        write(e, COMPACTED_COMPONENTS, requested, 8);
        return write(e, HEADER, in_use, 8);
    }
    // The bits of other components stay. They steer the processor, and so are no secret.
    let others = e.borrow_gpr();
    load::gpr(e, others, area.plus(HEADER), 1);
    emit!(e, Code::VEX_Andn_r64_r64_rm64, others.full(), requested.full(), others.full());
    e.assembler.bytes(&[cfx_abi::marker::PUBLIC_PREFIX]);
    emit!(e, Code::Lea_r64_m, in_use.full(), Address::at(in_use).indexed_by(others).data());
    write(e, HEADER, in_use, 1);
}

pub(super) fn restore(e: &mut Emitter, site: &Site<'_>) {
    with_area(e, site, |e, area| {
        let (staged, stored) = (thread!(staging.x87_state), thread!(staging.operand));
        claims::for_reading(e, area.address, HIGH_HALVES + 16 * HALF);
        let is_stored = |e: &mut Emitter, component: u8| {
            emit!(e, Code::Test_rm8_imm8, stored.data(), u32::from(component));
        };
        if area.is_legacy {
            emit!(e, Code::Mov_rm8_imm8, stored.data(), u32::from(X87 | SSE));
        } else {
            copy_to_staging(e, area.address.plus(HEADER), stored, 16);
        }
        if_requested(e, area, X87, |e| {
            for (offset, size) in X87_RANGES {
                copy_to_staging(e, area.address.plus(offset), staged.plus(offset), size);
            }
            find_tags(e, area, area.address.plus(X87_RANGES[1].0), X87_RANGES[1].1, Slot::X87);
            is_stored(e, X87);
            emit!(e, Code::Setne_rm8, staged.plus(HEADER).data());
            on_staged_x87_state(
                e,
                if area.is_wide { Code::Xrstor64_mem } else { Code::Xrstor_mem },
            );
        });
        if_requested(e, area, SSE | AVX, |e| {
            let skip = e.assembler.label();
            if !area.is_legacy {
                // In the compacted format MXCSR belongs to the SSE component alone.
                emit!(
                    e,
                    Code::Test_rm8_imm8,
                    stored.plus(COMPACTED_COMPONENTS - HEADER + 7).data(),
                    0x80
                );
                unless_zero(e, |e| {
                    emit!(e, Code::Test_AL_imm8, Register::AL, u32::from(SSE));
                    e.assembler.jump_if(ConditionCode::e, Target::Label(skip));
                });
            }
            copy_to_staging(e, area.address.plus(MXCSR), staged.plus(MXCSR), 4);
            emit!(e, Code::Ldmxcsr_m32, staged.plus(MXCSR).data());
            e.assembler.bind(skip);
        });
        // A component that was not stored is restored as zeros.
        if_requested(e, area, SSE, |e| {
            each_half(e, area, SSE, |e, half| {
                let value = e.borrow_vector();
                zero(e, value);
                is_stored(e, SSE);
                unless_zero(e, |e| load_half(e, area, half, value));
                restore_half(e, half, value);
            });
        });
        if_requested(e, area, AVX, |e| {
            let (in_use, scratch) = (Slot::HIGH_HALVES.address().data(), e.borrow_vector());
            emit!(e, Code::VEX_Vzeroupper);
            reserved::clear_halves(e, RegisterSet::HIGH_HALVES, scratch);
            emit!(e, Code::Mov_rm8_imm8, in_use, 0);
            is_stored(e, AVX);
            unless_zero(e, |e| {
                emit!(e, Code::Mov_rm8_imm8, in_use, 0xff);
                each_half(e, area, AVX, |e, half| {
                    load_half(e, area, half, scratch);
                    restore_half(e, half, scratch);
                });
            });
        });
    });
}

fn find_tags(e: &mut Emitter, area: Area, address: Address, size: usize, slot: Slot) {
    if !e.known.is_all_secret {
        let loaded = Loaded { address, size, steered_by: area.steered_by, may_be_pointer: false };
        loads::store_tags(e, loaded, (slot.address(), slot.size()));
    }
}

fn load_half(e: &mut Emitter, area: Area, half: Half, value: Vector) {
    find_tags(e, area, half.place, HALF, half.slot);
    load::vector(e, value, half.place, HALF);
}

fn restore_half(e: &mut Emitter, Half { register, is_high, home, .. }: Half, value: Vector) {
    let (whole, insert) = (register.ymm(), Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8);
    match home {
        Some(home) => spill(e, value, HALF, home),
        None if is_high => emit!(e, insert, whole, whole, value.xmm(), 1),
        None => emit!(e, Code::Movdqa_xmm_xmmm128, register.xmm(), value.xmm()),
    }
}

fn copy_to_staging(e: &mut Emitter, source: Address, staged: Address, size: usize) {
    e.scoped(|e| {
        let value = e.borrow_gpr();
        for (offset, piece) in codes::pieces(size) {
            load::gpr(e, value, source.plus(offset), piece);
            emit!(e, codes::store(piece), staged.plus(offset).data(), value.sized(piece));
        }
    });
}

/// Emits `body` with the flags free, and only the reserved vector registers to borrow.
fn with_area(e: &mut Emitter, site: &Site<'_>, body: impl FnOnce(&mut Emitter, Area)) {
    use Mnemonic as M;
    let (instruction, mnemonic) = (site.instruction, site.instruction.mnemonic());
    e.known = e.known.forgotten();
    let used = site.effects.reads & RegisterSet::GPRS;
    e.prepare_between(used | (RegisterSet::VECTORS - RESERVED), site.live_after);
    e.scoped(|e| {
        let address = address::of_operand(e, instruction).known_aligned();
        e.borrow_flags();
        let area = Area {
            address,
            steered_by: (address.registers() & used).into(),
            is_legacy: matches!(mnemonic, M::Fxsave | M::Fxsave64 | M::Fxrstor | M::Fxrstor64),
            is_wide: matches!(
                mnemonic,
                M::Fxsave64 | M::Fxrstor64 | M::Xsave64 | M::Xsavec64 | M::Xsaveopt64 | M::Xrstor64
            ),
        };
        body(e, area);
    });
}

fn if_requested(e: &mut Emitter, area: Area, components: u8, body: impl FnOnce(&mut Emitter)) {
    if !area.is_legacy {
        emit!(e, Code::Test_AL_imm8, Register::AL, u32::from(components));
        unless_zero(e, body);
    } else if components != AVX {
        e.scoped(body);
    }
}

fn unless_zero(e: &mut Emitter, body: impl FnOnce(&mut Emitter)) {
    let skip = e.assembler.label();
    e.assembler.jump_if(ConditionCode::e, Target::Label(skip));
    e.scoped(body);
    e.assembler.bind(skip);
}

fn each_half(e: &mut Emitter, area: Area, component: u8, body: impl Fn(&mut Emitter, Half)) {
    let is_high = component == AVX;
    for register in (0..16).map(Vector) {
        let (start, slot) = match is_high {
            true => (HIGH_HALVES, Slot::high_half(register)),
            false => (LOW_HALVES, Slot::low_half(register)),
        };
        let place = area.address.plus(start + HALF * usize::from(register.0));
        let home = reserved::home(e, register).map(|home| home.plus(HALF * usize::from(is_high)));
        e.scoped(|e| body(e, Half { register, is_high, slot, place, home }));
    }
}

/// Runs `xsave` or `xrstor` for the x87 component alone.
fn on_staged_x87_state(e: &mut Emitter, code: Code) {
    e.scoped(|e| {
        e.pool.take(Gpr::RDX);
        for (register, components) in [(Gpr::RAX, X87), (Gpr::RDX, 0)] {
            e.borrow_exactly(register);
            emit!(e, Code::Mov_r32_imm32, register.sized(4), u32::from(components));
        }
        emit!(e, code, thread!(staging.x87_state).data());
    });
}
