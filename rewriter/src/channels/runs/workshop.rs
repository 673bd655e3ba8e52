//! Moves the program's registers to and from a run's state, each under a mask of its own.

use super::between_instructions;
use crate::channels::runs::take_unless_zero;
use cfx_emit::reserved;
use cfx_emit::scratch::{Loan, store_under_unused_mask, unspill, unused_mask, use_up_mask, zero};
use cfx_emit::{Address, Emitter, emit};
use cfx_x86::codes;
use std::mem::offset_of;

use cfx_abi::linear::{Pair, Registers};
use cfx_abi::marker::MERGE_PREFIX;
use cfx_abi::thread::Spill;
use iced_x86::Code;

use cfx_x86::registers::{Gpr, RegisterSet, Vector};

/// Borrowed registers. The program's values of them, and its flags, are wherever they were put aside.
#[derive(Clone, Copy)]
pub struct Work {
    pub frame: Gpr,
    /// A predicate: 1 or 0.
    pub real: Gpr,
    pub mask: Gpr,
    pub temp: Gpr,
    /// Stands in for a register that is put aside, if one to be moved is.
    spare: Option<Gpr>,
    /// A value, a mask, the predicate and a stand-in, if vectors are to be moved.
    vectors: Option<[Vector; 4]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transfer {
    Save,
    /// Saves if the predicate is 1.
    Accumulate,
    Restore,
    /// Restores if the predicate is 1.
    Select,
}

impl Transfer {
    fn stores(self) -> bool {
        matches!(self, Self::Save | Self::Accumulate)
    }
}

/// `first` gets [`Work::real`] while the flags are still the program's. `body` may destroy them.
pub fn workshop(
    e: &mut Emitter,
    live: RegisterSet,
    moved: RegisterSet,
    first: impl FnOnce(&mut Emitter, Gpr),
    body: impl FnOnce(&mut Emitter, Work),
) {
    between_instructions(e, live | moved);
    e.pool.busy = moved;
    e.scoped(|e| {
        let real = e.borrow_gpr();
        first(e, real);
        e.borrow_flags();
        let [frame, mask, temp] = [(); 3].map(|()| e.borrow_gpr());
        let is_aside = moved.gprs().any(|register| parking_of(e, register).is_some());
        let spare = is_aside.then(|| e.borrow_gpr());
        let has_vectors = moved.overlaps(RegisterSet::VECTORS);
        let vectors = has_vectors.then(|| [(); 4].map(|()| e.borrow_vector()));
        body(e, Work { frame, real, mask, temp, spare, vectors });
    });
}

fn parking_of(e: &Emitter, register: Gpr) -> Option<(Vector, i32)> {
    e.loans.iter().find_map(|loan| match *loan {
        Loan::Parked(parked, parking, lane) if parked == register => Some((parking, lane)),
        _ => None,
    })
}

pub fn load_pair(e: &mut Emitter, value: Gpr, pair: Address) {
    emit!(e, Code::Mov_r64_rm64, value.full(), pair.plus(offset_of!(Pair, masked)).data());
    emit!(e, Code::Xor_r64_rm64, value.full(), pair.plus(offset_of!(Pair, mask)).data());
}

/// Destroys `value`.
pub fn store_pair(e: &mut Emitter, pair: Address, value: Gpr, mask: Gpr) {
    emit!(e, Code::Mov_rm64_r64, pair.plus(offset_of!(Pair, mask)).data(), mask.full());
    emit!(e, Code::Xor_r64_rm64, value.full(), mask.full());
    emit!(e, Code::Mov_rm64_r64, pair.plus(offset_of!(Pair, masked)).data(), value.full());
}

/// `place` holds [`Registers`]. To store there, [`Work::mask`] must be one that is fresh for it.
pub fn transfer(e: &mut Emitter, how: Transfer, set: RegisterSet, place: Address, work: Work) {
    let pair = |register: Gpr| {
        place.plus(offset_of!(Registers, general) + size_of::<Pair>() * usize::from(register.0))
    };
    for register in set.gprs().filter(|register| *register != Gpr::RSP) {
        let Some(((parking, lane), spare)) = parking_of(e, register).zip(work.spare) else {
            transfer_gpr(e, how, register, pair(register), work);
            continue;
        };
        let parking = parking.xmm();
        if how != Transfer::Restore {
            emit!(e, Code::VEX_Vpextrq_rm64_xmm_imm8, spare.full(), parking, lane);
        }
        transfer_gpr(e, how, spare, pair(register), work);
        if !how.stores() {
            emit!(e, Code::VEX_Vpinsrq_xmm_xmm_rm64_imm8, parking, parking, spare.full(), lane);
        }
    }
    let flags = e.loans.iter().find_map(|loan| match loan {
        Loan::Flags(holder) if set.overlaps(RegisterSet::FLAGS) => Some(*holder),
        _ => None,
    });
    if let Some(holder) = flags {
        transfer_gpr(e, how, holder, pair(Gpr::RSP), work);
    }
    if let Some(scratch) = work.vectors.filter(|_| set.overlaps(RegisterSet::VECTORS)) {
        let place = place.plus(offset_of!(Registers, vectors));
        transfer_vectors(e, how, set, place, work.real, scratch);
    }
}

fn transfer_gpr(e: &mut Emitter, how: Transfer, register: Gpr, pair: Address, work: Work) {
    let Work { real, mask, temp, .. } = work;
    match how {
        Transfer::Save => emit!(e, Code::Mov_r64_rm64, temp.full(), register.full()),
        Transfer::Restore => load_pair(e, register, pair),
        Transfer::Accumulate | Transfer::Select => {
            load_pair(e, temp, pair);
            emit!(e, Code::Test_rm32_r32, real.sized(4), real.sized(4));
            let [to, from] = if how.stores() { [temp, register] } else { [register, temp] };
            take_unless_zero(e, to, from);
        }
    }
    if how.stores() {
        store_pair(e, pair, temp, mask);
    }
}

fn transfer_vectors(
    e: &mut Emitter,
    how: Transfer,
    set: RegisterSet,
    place: Address,
    real: Gpr,
    [value, mask, predicate, spare]: [Vector; 4],
) {
    // All the slots are at different offsets, so one mask serves them.
    emit!(e, codes::vector_load(32), mask.ymm(), unused_mask().data());
    if matches!(how, Transfer::Accumulate | Transfer::Select) {
        emit!(e, Code::VEX_Vmovd_xmm_rm32, predicate.xmm(), real.sized(4));
        emit!(e, Code::VEX_Vpslld_xmm_xmm_imm8, predicate.xmm(), predicate.xmm(), 7);
        emit!(e, Code::VEX_Vpbroadcastb_ymm_xmmm8, predicate.ymm(), predicate.xmm());
    }
    let blend = |e: &mut Emitter, to: Vector, from: Vector| {
        let (to, code) = (to.ymm(), Code::VEX_Vpblendvb_ymm_ymm_ymmm256_ymm);
        e.assembler.bytes(&[MERGE_PREFIX]);
        emit!(e, code, to, to, from.ymm(), predicate.ymm());
    };
    for vector in set.vectors() {
        let slot = place.plus(size_of::<Spill>() * usize::from(vector.0));
        let spill = e.loans.iter().find_map(|loan| match *loan {
            Loan::Spilled(spilled, size, slot) if spilled == vector => Some((size, slot)),
            _ => None,
        });
        let spill = spill.or(reserved::home(e, vector).map(|home| (32, home)));
        let register = spill.map_or(vector, |(size, spill)| {
            unspill(e, spare, size, spill);
            spare
        });
        match how {
            Transfer::Save => store_spill(e, slot, register, mask, value),
            Transfer::Restore => unspill(e, register, 32, slot),
            Transfer::Accumulate => {
                unspill(e, value, 32, slot);
                blend(e, value, register);
                store_spill(e, slot, value, mask, value);
            }
            Transfer::Select => {
                unspill(e, value, 32, slot);
                blend(e, register, value);
            }
        }
        if let Some((_, spill)) = spill.filter(|_| !how.stores()) {
            store_spill(e, spill, spare, mask, value);
        }
    }
    use_up_mask(e, mask, 32);
    // A high half that is in use slows SSE code down.
    [value, predicate, spare].into_iter().for_each(|scratch| zero(e, scratch));
}

fn store_spill(e: &mut Emitter, slot: Address, value: Vector, mask: Vector, temp: Vector) {
    emit!(e, codes::vector_store(32), slot.plus(offset_of!(Spill, mask)).data(), mask.ymm());
    store_under_unused_mask(e, value, temp, 32, slot);
}
