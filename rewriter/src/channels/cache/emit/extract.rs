//! Moves an element to the bottom of the window that holds it, by shuffles between registers.

use super::select::{Windows, blend, shift_lanes};
use super::table::Table;
use crate::channels::cache::shape::{Scan, WINDOW};
use cfx_emit::{Emitter, emit};
use iced_x86::Code;

use cfx_x86::registers::{Gpr, Vector};

/// `offset` holds the table's offset in each lane. It is destroyed, as is `spare`.
pub fn extract(e: &mut Emitter, table: Table, window: Vector, offset: Vector, spare: Vector) {
    let Scan { size, stride, .. } = table.scan;
    let (unit_bits, is_wide) = (table.unit_bits as i32, Windows::of(&table.scan).width > 16);
    if stride < size {
        return extract_unaligned(e, unit_bits, window, offset, spare);
    } else if stride >= WINDOW {
        return;
    }
    let narrow = window.xmm();
    if is_wide && size > 4 {
        // The shift loses no bit of the offset that is still needed.
        shift_lanes(e, spare, offset, 27 + unit_bits);
        emit!(e, Code::VEX_Vextracti128_xmmm128_ymm_imm8, offset.xmm(), window.ymm(), 1);
        emit!(e, blend(16), narrow, narrow, offset.xmm(), spare.xmm());
        shift_lanes(e, offset, spare, -27 - unit_bits);
    }
    if size > 8 {
        return;
    }
    let lane = if unit_bits == 2 { offset } else { spare };
    if lane != offset {
        shift_lanes(e, lane, offset, unit_bits - 2);
    }
    match size {
        8 => emit!(e, Code::VEX_Vpermilpd_xmm_xmm_xmmm128, narrow, narrow, lane.xmm()),
        _ if is_wide => {
            emit!(e, Code::VEX_Vpermd_ymm_ymm_ymmm256, window.ymm(), lane.ymm(), window.ymm())
        }
        _ => emit!(e, Code::VEX_Vpermilps_xmm_xmm_xmmm128, narrow, narrow, lane.xmm()),
    }
    if stride < 4 {
        shift_lanes(e, offset, offset, 30 + unit_bits);
        shift_lanes(e, offset, offset, -27);
        emit!(e, Code::VEX_Vpsrlvd_xmm_xmm_xmmm128, narrow, narrow, offset.xmm());
    } else if is_wide && size <= 4 {
        // As every other case does, this leaves the high half unused.
        emit!(e, Code::VEX_Vmovdqa_xmm_xmmm128, narrow, narrow);
    }
}

/// For an element that starts anywhere in the window's low half.
fn extract_unaligned(
    e: &mut Emitter,
    unit_bits: i32,
    window: Vector,
    offset: Vector,
    spare: Vector,
) {
    let (low, high, positions) = (window.xmm(), spare.xmm(), offset.xmm());
    shift_lanes(e, offset, offset, 28 + unit_bits);
    shift_lanes(e, offset, offset, -28);
    emit!(e, Code::VEX_Vpbroadcastb_xmm_xmmm8, positions, positions);
    e.scoped(|e| {
        let scratch = e.borrow_gpr();
        count_bytes(e, spare, 0, scratch);
    });
    emit!(e, Code::VEX_Vpaddb_xmm_xmm_xmmm128, positions, positions, spare.xmm());
    emit!(e, Code::VEX_Vextracti128_xmmm128_ymm_imm8, high, window.ymm(), 1);
    for half in [low, high] {
        emit!(e, Code::VEX_Vpshufb_xmm_xmm_xmmm128, half, half, positions);
    }
    emit!(e, Code::VEX_Vpsllw_xmm_xmm_imm8, positions, positions, 3);
    emit!(e, Code::VEX_Vpblendvb_xmm_xmm_xmmm128_xmm, low, low, high, positions);
}

/// Fills the low half of `into` with the bytes from `first` up. Destroys `scratch`.
pub fn count_bytes(e: &mut Emitter, into: Vector, first: u8, scratch: Gpr) {
    let word = |first: u8| u64::from_le_bytes(std::array::from_fn(|at| first + at as u8));
    let (into, scratch) = (into.xmm(), scratch.full());
    emit!(e, Code::Mov_r64_imm64, scratch, word(first));
    emit!(e, Code::VEX_Vmovq_xmm_rm64, into, scratch);
    emit!(e, Code::Mov_r64_imm64, scratch, word(first + 8));
    emit!(e, Code::VEX_Vpinsrq_xmm_xmm_rm64_imm8, into, into, scratch, 1);
}
