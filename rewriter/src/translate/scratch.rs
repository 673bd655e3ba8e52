//! Lends registers and flags to a translation, and gives them back when its scope ends.
//!
//! A dead register costs nothing. A live general register is parked in a lane of a vector register, and
//! a live vector register is spilled under a fresh mask. None of this touches the flags.

use std::mem::offset_of;

use cfx_abi::thread::{SPILL_SLOTS, Spill};
use iced_x86::{Code, Register};

use super::address::Address;
use super::{Translator, codes};
use crate::assembler::Section;
use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet, Vector};

#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    /// Registers whose values are needed.
    live: RegisterSet,
    /// Registers that the instruction names, or that are lent already.
    taken: RegisterSet,
    /// Registers that nearby instructions use, which would be slow to park or spill.
    pub busy: RegisterSet,
    /// The register that the instruction stores, if nothing reads it afterwards.
    pub spent: Option<Gpr>,
    pub flags_live: bool,
    spill_slots_used: usize,
    /// A borrowed vector register whose second lane is empty.
    spare_lane: Option<Vector>,
}

#[derive(Clone, Copy)]
pub enum Undo {
    Unspill(Vector, usize, Address),
    Unpark(Gpr, Vector, i32),
    RestoreFlags(Gpr),
}

impl Pool {
    pub fn around(effects: &Effects, live_after: RegisterSet) -> Self {
        Self {
            live: live_after,
            taken: effects.reads | effects.changes | RegisterSet::gpr(Gpr::RSP),
            flags_live: effects.live_before(live_after).overlaps(RegisterSet::FLAGS),
            ..Self::default()
        }
    }

    /// For code that many instructions share. It has to keep the flags itself, if they matter.
    pub fn all_live() -> Self {
        Self::around(&Effects::default(), RegisterSet::GPRS | RegisterSet::VECTORS)
    }

    /// RCX comes first, since shifts need it. Those that a callee saves come last: an unwinder that starts
    /// at a fault would take a borrowed one for the caller's.
    fn gpr_outside(excluded: RegisterSet) -> Option<Gpr> {
        let order = [1, 0, 2, 6, 7, 8, 9, 10, 11, 3, 5, 12, 13, 14, 15];
        order.into_iter().map(Gpr).find(|register| !excluded.overlaps(RegisterSet::gpr(*register)))
    }

    fn vector_outside(excluded: RegisterSet) -> Option<Vector> {
        (0..16)
            .rev()
            .map(Vector)
            .find(|register| !excluded.overlaps(RegisterSet::vector(*register)))
    }

    pub fn dead_gpr(&self) -> Option<Gpr> {
        Self::gpr_outside(self.live | self.taken)
    }

    pub fn dead_vector(&self) -> Option<Vector> {
        Self::vector_outside(self.live | self.taken)
    }

    pub fn dead_vectors(&self) -> usize {
        let is_dead = |it: &Vector| !(self.live | self.taken).overlaps(RegisterSet::vector(*it));
        (0..16).map(Vector).filter(is_dead).count()
    }

    pub fn has_two_dead_vectors(&self) -> bool {
        let others =
            |first| Self::vector_outside(self.live | self.taken | RegisterSet::vector(first));
        self.dead_vector().and_then(others).is_some()
    }

    pub fn is_spent(&self, value: Gpr, address: Address) -> bool {
        self.spent == Some(value) && !address.uses(value)
    }

    /// Notes that `value` is stored next, and not needed by the translation after that.
    pub fn spend(&mut self, value: Gpr) {
        let is_needed = (self.live | RegisterSet::gpr(Gpr::RSP)).overlaps(RegisterSet::gpr(value));
        self.spent = (!is_needed).then_some(value);
    }

    /// Keeps a register from being lent until the scope ends.
    pub fn take(&mut self, register: Gpr) {
        self.taken |= RegisterSet::gpr(register);
    }

    /// Makes a borrowed register free to borrow again, within the scope that borrowed it.
    pub fn give_back(&mut self, register: Gpr) {
        self.live = self.live - RegisterSet::gpr(register);
        self.taken = self.taken - RegisterSet::gpr(register);
    }

    /// For instructions that name every vector register: lends, by spilling, all but `in_use`.
    pub fn share_vectors_except(&mut self, in_use: Vector) {
        self.live |= RegisterSet::VECTORS;
        self.taken = (self.taken - RegisterSet::VECTORS) | RegisterSet::vector(in_use);
    }
}

impl Translator {
    /// Emits `body`, and then restores all that it borrowed. Control must leave `body` at its end.
    pub(super) fn scoped(&mut self, body: impl FnOnce(&mut Self)) {
        let (pool, depth) = (self.pool, self.undo.len());
        body(self);
        for undo in self.undo.split_off(depth).into_iter().rev() {
            self.give_back(undo);
        }
        self.pool = pool;
    }

    /// For a path that leaves before the scopes end.
    pub(super) fn give_all_back(&mut self) {
        self.give_back_since(0);
    }

    /// The same for a path that leaves only the scopes that began with `depth` loans or more.
    pub(super) fn give_back_since(&mut self, depth: usize) {
        for undo in self.undo.clone().into_iter().skip(depth).rev() {
            self.give_back(undo);
        }
    }

    fn give_back(&mut self, undo: Undo) {
        match undo {
            Undo::Unspill(register, size, slot) => self.unspill(register, size, slot),
            Undo::Unpark(register, parking, 0) => {
                emit!(self, Code::VEX_Vmovq_rm64_xmm, register.full(), parking.xmm())
            }
            Undo::Unpark(register, parking, lane) => {
                emit!(self, Code::VEX_Vpextrq_rm64_xmm_imm8, register.full(), parking.xmm(), lane);
            }
            Undo::RestoreFlags(holder) => self.flags_from(holder),
        }
    }

    pub(super) fn borrow_gpr(&mut self) -> Gpr {
        let register = self.pool.dead_gpr().unwrap_or_else(|| self.park_gpr());
        self.pool.take(register);
        register
    }

    pub(super) fn borrow_vector(&mut self) -> Vector {
        let register = self.pool.dead_vector().unwrap_or_else(|| self.spill_vector());
        self.pool.taken |= RegisterSet::vector(register);
        register
    }

    /// Allows the flags to be destroyed until the scope ends.
    pub(super) fn borrow_flags(&mut self) {
        if std::mem::take(&mut self.pool.flags_live) {
            let holder = self.borrow_gpr();
            self.flags_into(holder);
            self.undo.push(Undo::RestoreFlags(holder));
        }
    }

    pub(super) fn flags_into(&mut self, holder: Gpr) {
        self.as_rax(holder, |this| {
            emit!(this, Code::Lahf);
            emit!(this, Code::Seto_rm8, Register::AL);
        });
    }

    pub(super) fn flags_from(&mut self, holder: Gpr) {
        self.as_rax(holder, |this| {
            // Overflows just when `seto` wrote a one.
            emit!(this, Code::Add_AL_imm8, Register::AL, 0x7f);
            emit!(this, Code::Sahf);
        });
    }

    fn as_rax(&mut self, register: Gpr, body: impl FnOnce(&mut Self)) {
        self.swapped(register, Gpr::RAX, |this, _| body(this));
    }

    /// Emits `body` with two registers exchanged. It is given a function that says where a register's
    /// value is meanwhile.
    pub(super) fn swapped(
        &mut self,
        first: Gpr,
        second: Gpr,
        body: impl FnOnce(&mut Self, &dyn Fn(Gpr) -> Gpr),
    ) {
        let exchange = |this: &mut Self| {
            if first != second {
                emit!(this, Code::Xchg_rm64_r64, first.full(), second.full());
            }
        };
        exchange(self);
        body(self, &|register| match register {
            _ if register == first => second,
            _ if register == second => first,
            _ => register,
        });
        exchange(self);
    }

    fn park_gpr(&mut self) -> Gpr {
        let Pool { taken, busy, .. } = self.pool;
        // A register takes a while to come back, so optimized code does not park the same one again.
        let rested = self.hints.and(Pool::gpr_outside(taken | busy | self.last_parked));
        let idle = rested.or(Pool::gpr_outside(taken | busy));
        let Some(register) = idle.or(Pool::gpr_outside(taken)) else {
            self.refuse();
            return Gpr::RAX;
        };
        self.parked |= RegisterSet::gpr(register);
        let is_out_of_vectors = self.pool.dead_vector().is_none();
        if self.assembler.section == Section::Hot {
            self.last_parked = RegisterSet::gpr(register);
        }
        if let Some(parking) = self.pool.spare_lane.take_if(|_| is_out_of_vectors) {
            emit!(
                self,
                Code::VEX_Vpinsrq_xmm_xmm_rm64_imm8,
                parking.xmm(),
                parking.xmm(),
                register.full(),
                1
            );
            self.undo.push(Undo::Unpark(register, parking, 1));
        } else {
            let parking = self.borrow_vector();
            emit!(self, Code::VEX_Vmovq_xmm_rm64, parking.xmm(), register.full());
            self.undo.push(Undo::Unpark(register, parking, 0));
            self.pool.spare_lane = Some(parking);
        }
        register
    }

    fn spill_vector(&mut self) -> Vector {
        let has_slot = self.pool.spill_slots_used < SPILL_SLOTS;
        let Pool { taken, busy, .. } = self.pool;
        let register = Pool::vector_outside(taken | busy).or(Pool::vector_outside(taken));
        let Some(register) = register.filter(|_| has_slot) else {
            self.refuse();
            return Vector(0);
        };
        let slot =
            thread!(block.spills.slots).plus(self.pool.spill_slots_used * size_of::<Spill>());
        self.pool.spill_slots_used += 1;
        self.parked |= RegisterSet::vector(register);
        let is_narrow = (RegisterSet::TRACKED_HIGH_HALVES - self.pool.live)
            .overlaps(RegisterSet::high_half(register));
        let size = if is_narrow { 16 } else { 32 };
        let (value, unused_mask) = (register.sized(size), thread!(block.generators.wide).data());
        emit!(self, codes::vector_xor(size), value, value, unused_mask);
        emit!(self, codes::vector_store(size), slot.plus(offset_of!(Spill, masked)).data(), value);
        emit!(self, codes::vector_load(size), value, unused_mask);
        emit!(self, codes::vector_store(size), slot.plus(offset_of!(Spill, mask)).data(), value);
        self.step_wide_generator(register, size);
        self.undo.push(Undo::Unspill(register, size, slot));
        register
    }

    pub(super) fn unspill(&mut self, register: Vector, size: usize, slot: Address) {
        let value = register.sized(size);
        emit!(self, codes::vector_load(size), value, slot.plus(offset_of!(Spill, masked)).data());
        emit!(
            self,
            codes::vector_xor(size),
            value,
            value,
            slot.plus(offset_of!(Spill, mask)).data()
        );
    }
}
