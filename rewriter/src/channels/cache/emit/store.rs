//! Scanned stores: every granule of the table is stored again under a fresh mask, the element with its
//! new value.
//!
//! The mask of a window is written first, and is writable just where masks are allowed and the data is
//! writable. So a fault leaves every value whole.

use super::extract::count_bytes;
use super::table::Table;
use super::{unless_faulting, wipe};
use crate::channels::cache::shape::WINDOW;
use crate::channels::runs::is_running;
use crate::channels::runs::log::log;
use cfx_abi::tags::GRANULE;
use cfx_emit::memory::Value;
use cfx_emit::memory::masks;
use cfx_emit::{Address, Emitter, emit};
use cfx_x86::codes;
use iced_x86::{Code, ConditionCode};

use cfx_x86::assembler::Target;
use cfx_x86::registers::{Gpr, Vector};

/// The most that one shuffle can place.
const PIECE: usize = 16;

/// The registers of a pass over the table.
#[derive(Clone, Copy)]
struct Pass {
    /// Of a window: from 8 to 32 bytes.
    width: usize,
    window: Gpr,
    scratch: Gpr,
    /// The new bytes, over and over.
    value: Vector,
    /// The number of each byte.
    positions: Vector,
    /// In each byte, what takes just the positions beyond the value to 128 or more.
    bias: Vector,
    mask: Vector,
    selector: Vector,
    old: Vector,
    merged: Vector,
}

/// Stores `stored`, or goes `outside`.
pub fn rewrite(
    e: &mut Emitter,
    table: Table,
    (address, size): (Address, usize),
    outside: Target,
    stored: Value,
) {
    let (depth, unit) = (e.loans.len(), GRANULE);
    let length = table.scan.last as usize + size;
    if is_running(e) {
        log(e, table.start, table.start.plus(length));
    }
    let [window, last, scratch] = [(); 3].map(|()| e.borrow_gpr());
    let [value, positions, bias, mask, selector, old, merged] = [(); 7].map(|()| e.borrow_vector());
    let width = (1 << length.ilog2()).clamp(unit, WINDOW as usize);
    let pass = Pass { width, window, scratch, value, positions, bias, mask, selector, old, merged };

    let piece_size = size.min(PIECE);
    count_bytes(e, positions, 0, scratch);
    count_bytes(e, bias, PIECE as u8, scratch);
    let join = Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8;
    emit!(e, join, positions.ymm(), positions.ymm(), bias.xmm(), 1);
    emit!(e, Code::Mov_r32_imm32, scratch.sized(4), 128 - piece_size as i32);
    emit!(e, Code::VEX_Vmovd_xmm_rm32, bias.xmm(), scratch.sized(4));
    repeat(e, bias, 1);

    let round_down = |e: &mut Emitter, into: Gpr, address: Address| {
        emit!(e, Code::Lea_r64_m, into.full(), address.data());
        emit!(e, Code::And_rm64_imm8, into.full(), -(unit as i32));
    };
    round_down(e, last, table.start.plus(length + unit - 1).minus(width));
    unless_faulting(e, scratch, (depth, outside), |e| {
        for offset in (0..size).step_by(PIECE) {
            match stored {
                Value::General(stored) => {
                    emit!(e, Code::VEX_Vmovq_xmm_rm64, value.xmm(), stored.full())
                }
                Value::Vector(stored) => emit!(
                    e,
                    Code::VEX_Vextracti128_xmmm128_ymm_imm8,
                    value.xmm(),
                    stored.ymm(),
                    (offset / PIECE) as i32
                ),
            }
            repeat(e, value, piece_size);
            round_down(e, window, table.start);
            rewrite_windows(e, pass, last, address.plus(offset));
        }
    });
    wipe(e, [value, positions, bias, mask, selector, old, merged]);
}

/// From the pass's window to the one at `last`, which may overlap the one before.
fn rewrite_windows(e: &mut Emitter, pass: Pass, last: Gpr, target: Address) {
    let (window, at_last) = (pass.window.full(), e.assembler.label());
    emit!(e, Code::Cmp_r64_rm64, window, last.full());
    e.assembler.jump_if(ConditionCode::ae, Target::Label(at_last));
    mask_for(e, pass);
    let next = e.assembler.here();
    rewrite_window(e, pass, target);
    emit!(e, Code::Add_rm64_imm8, window, pass.width as i32);
    emit!(e, Code::Cmp_r64_rm64, window, last.full());
    e.assembler.jump_if(ConditionCode::b, Target::Label(next));
    e.assembler.bind(at_last);
    mask_for(e, pass);
    rewrite_window(e, Pass { window: last, ..pass }, target);
}

fn mask_for(e: &mut Emitter, Pass { mask, width, scratch, .. }: Pass) {
    e.scoped(|e| {
        e.pool.give_back(scratch);
        masks::fresh_vector(e, mask, width.max(16));
    });
}

fn rewrite_window(e: &mut Emitter, pass: Pass, target: Address) {
    let Pass { width, scratch, .. } = pass;
    let (window, narrow) = (Address::at(pass.window), pass.selector.xmm());
    let [value, positions, bias, selector, merged] =
        [pass.value, pass.positions, pass.bias, pass.selector, pass.merged].map(Vector::ymm);
    emit!(e, Code::Lea_r64_m, scratch.full(), target.data());
    emit!(e, Code::Sub_r64_rm64, scratch.full(), pass.window.full());
    // With saturation throughout, a distant target selects no byte.
    emit!(e, Code::VEX_Vmovd_xmm_rm32, narrow, scratch.sized(4));
    emit!(e, Code::VEX_Vpackssdw_xmm_xmm_xmmm128, narrow, narrow, narrow);
    emit!(e, Code::VEX_Vpacksswb_xmm_xmm_xmmm128, narrow, narrow, narrow);
    repeat(e, pass.selector, 1);
    emit!(e, Code::VEX_Vpsubsb_ymm_ymm_ymmm256, selector, positions, selector);
    emit!(e, Code::VEX_Vpaddusb_ymm_ymm_ymmm256, selector, selector, bias);
    emit!(e, Code::VEX_Vpshufb_ymm_ymm_ymmm256, merged, value, selector);

    let [merged, selector, old, mask] =
        [pass.merged, pass.selector, pass.old, pass.mask].map(|it| it.sized(width));
    let blend = match width {
        32 => Code::VEX_Vpblendvb_ymm_ymm_ymmm256_ymm,
        _ => Code::VEX_Vpblendvb_xmm_xmm_xmmm128_xmm,
    };
    let xor = codes::vector_xor(width);
    emit!(e, codes::vector_load(width), old, window.data());
    emit!(e, xor, old, old, window.mask());
    emit!(e, blend, merged, merged, old, selector);
    emit!(e, xor, merged, merged, mask);
    let store = if width < 16 { codes::vector_scalar_store } else { codes::vector_store };
    emit!(e, store(width), window.mask(), mask);
    emit!(e, store(width), window.data(), merged);
}

/// Fills a register with its low `size` bytes.
fn repeat(e: &mut Emitter, register: Vector, size: usize) {
    let (whole, low) = (register.ymm(), register.xmm());
    match size {
        1 => emit!(e, Code::VEX_Vpbroadcastb_ymm_xmmm8, whole, low),
        2 => emit!(e, Code::VEX_Vpbroadcastw_ymm_xmmm16, whole, low),
        4 => emit!(e, Code::VEX_Vpbroadcastd_ymm_xmmm32, whole, low),
        8 => emit!(e, Code::VEX_Vpbroadcastq_ymm_xmmm64, whole, low),
        _ => emit!(e, Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8, whole, whole, low, 1),
    }
}
