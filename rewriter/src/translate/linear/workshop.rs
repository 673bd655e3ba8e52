//! Moves the program's registers to and from a run's state, each under a mask of its own.

use std::mem::offset_of;

use cfx_abi::linear::{Pair, Registers};
use cfx_abi::marker::MERGE_PREFIX;
use cfx_abi::thread::Spill;
use iced_x86::Code;

use crate::code::registers::{Gpr, RegisterSet, Vector};
use crate::translate::address::Address;
use crate::translate::scratch::Undo;
use crate::translate::{Translator, codes};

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

impl Translator {
    /// `first` gets [`Work::real`] while the flags are still the program's. `body` may destroy them.
    pub(super) fn workshop(
        &mut self,
        live: RegisterSet,
        moved: RegisterSet,
        first: impl FnOnce(&mut Self, Gpr),
        body: impl FnOnce(&mut Self, Work),
    ) {
        self.between_instructions(live | moved);
        self.pool.busy = moved;
        self.scoped(|this| {
            let real = this.borrow_gpr();
            first(this, real);
            this.borrow_flags();
            let [frame, mask, temp] = [(); 3].map(|()| this.borrow_gpr());
            let is_aside = moved.gprs().any(|register| this.parking_of(register).is_some());
            let spare = is_aside.then(|| this.borrow_gpr());
            let has_vectors = moved.overlaps(RegisterSet::VECTORS);
            let vectors = has_vectors.then(|| [(); 4].map(|()| this.borrow_vector()));
            body(this, Work { frame, real, mask, temp, spare, vectors });
        });
    }

    fn parking_of(&self, register: Gpr) -> Option<(Vector, i32)> {
        self.undo.iter().find_map(|undo| match *undo {
            Undo::Unpark(parked, parking, lane) if parked == register => Some((parking, lane)),
            _ => None,
        })
    }

    pub(super) fn load_pair(&mut self, value: Gpr, pair: Address) {
        emit!(self, Code::Mov_r64_rm64, value.full(), pair.plus(offset_of!(Pair, masked)).data());
        emit!(self, Code::Xor_r64_rm64, value.full(), pair.plus(offset_of!(Pair, mask)).data());
    }

    /// Destroys `value`.
    pub(super) fn store_pair(&mut self, pair: Address, value: Gpr, mask: Gpr) {
        emit!(self, Code::Mov_rm64_r64, pair.plus(offset_of!(Pair, mask)).data(), mask.full());
        emit!(self, Code::Xor_r64_rm64, value.full(), mask.full());
        emit!(self, Code::Mov_rm64_r64, pair.plus(offset_of!(Pair, masked)).data(), value.full());
    }

    /// `place` holds [`Registers`]. To store there, [`Work::mask`] must be one that is fresh for it.
    pub(super) fn transfer(&mut self, how: Transfer, set: RegisterSet, place: Address, work: Work) {
        let pair = |register: Gpr| {
            place.plus(offset_of!(Registers, general) + size_of::<Pair>() * usize::from(register.0))
        };
        for register in set.gprs().filter(|register| *register != Gpr::RSP) {
            let Some(((parking, lane), spare)) = self.parking_of(register).zip(work.spare) else {
                self.transfer_gpr(how, register, pair(register), work);
                continue;
            };
            let parking = parking.xmm();
            if how != Transfer::Restore {
                emit!(self, Code::VEX_Vpextrq_rm64_xmm_imm8, spare.full(), parking, lane);
            }
            self.transfer_gpr(how, spare, pair(register), work);
            if !how.stores() {
                emit!(
                    self,
                    Code::VEX_Vpinsrq_xmm_xmm_rm64_imm8,
                    parking,
                    parking,
                    spare.full(),
                    lane
                );
            }
        }
        let flags = self.undo.iter().find_map(|undo| match undo {
            Undo::RestoreFlags(holder) if set.overlaps(RegisterSet::FLAGS) => Some(*holder),
            _ => None,
        });
        if let Some(holder) = flags {
            self.transfer_gpr(how, holder, pair(Gpr::RSP), work);
        }
        if let Some(scratch) = work.vectors.filter(|_| set.overlaps(RegisterSet::VECTORS)) {
            let place = place.plus(offset_of!(Registers, vectors));
            self.transfer_vectors(how, set, place, work.real, scratch);
        }
    }

    fn transfer_gpr(&mut self, how: Transfer, register: Gpr, pair: Address, work: Work) {
        let Work { real, mask, temp, .. } = work;
        match how {
            Transfer::Save => emit!(self, Code::Mov_r64_rm64, temp.full(), register.full()),
            Transfer::Restore => self.load_pair(register, pair),
            Transfer::Accumulate | Transfer::Select => {
                self.load_pair(temp, pair);
                emit!(self, Code::Test_rm32_r32, real.sized(4), real.sized(4));
                let [to, from] = if how.stores() { [temp, register] } else { [register, temp] };
                self.take_unless_zero(to, from);
            }
        }
        if how.stores() {
            self.store_pair(pair, temp, mask);
        }
    }

    fn transfer_vectors(
        &mut self,
        how: Transfer,
        set: RegisterSet,
        place: Address,
        real: Gpr,
        [value, mask, predicate, spare]: [Vector; 4],
    ) {
        if how.stores() {
            self.fresh_vector_mask(mask, 32);
        }
        if matches!(how, Transfer::Accumulate | Transfer::Select) {
            emit!(self, Code::VEX_Vmovd_xmm_rm32, predicate.xmm(), real.sized(4));
            emit!(self, Code::VEX_Vpslld_xmm_xmm_imm8, predicate.xmm(), predicate.xmm(), 7);
            emit!(self, Code::VEX_Vpbroadcastb_ymm_xmmm8, predicate.ymm(), predicate.xmm());
        }
        let blend = |this: &mut Self, to: Vector, from: Vector| {
            let (to, code) = (to.ymm(), Code::VEX_Vpblendvb_ymm_ymm_ymmm256_ymm);
            this.assembler.bytes(&[MERGE_PREFIX]);
            emit!(this, code, to, to, from.ymm(), predicate.ymm());
        };
        for vector in set.vectors() {
            let slot = place.plus(size_of::<Spill>() * usize::from(vector.0));
            let spill = self.undo.iter().find_map(|undo| match *undo {
                Undo::Unspill(spilled, size, slot) if spilled == vector => Some((size, slot)),
                _ => None,
            });
            let register = spill.map_or(vector, |(size, spill)| {
                self.unspill(spare, size, spill);
                spare
            });
            match how {
                Transfer::Save => self.store_spill(slot, register, mask, value),
                Transfer::Restore => self.unspill(register, 32, slot),
                Transfer::Accumulate => {
                    self.unspill(value, 32, slot);
                    blend(self, value, register);
                    self.store_spill(slot, value, mask, value);
                }
                Transfer::Select => {
                    self.unspill(value, 32, slot);
                    blend(self, register, value);
                }
            }
            if let Some((_, spill)) = spill.filter(|_| !how.stores()) {
                self.fresh_vector_mask(mask, 32);
                self.store_spill(spill, spare, mask, value);
            }
        }
    }

    fn store_spill(&mut self, slot: Address, value: Vector, mask: Vector, temp: Vector) {
        let [masked_place, mask_place] =
            [offset_of!(Spill, masked), offset_of!(Spill, mask)].map(|at| slot.plus(at).data());
        emit!(self, codes::vector_store(32), mask_place, mask.ymm());
        emit!(self, codes::vector_xor(32), temp.ymm(), value.ymm(), mask.ymm());
        emit!(self, codes::vector_store(32), masked_place, temp.ymm());
    }
}
