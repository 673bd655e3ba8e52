//! Lends registers and flags to a translation until its scope ends.
//!
//! A dead register costs nothing, and the [reserved](crate::reserved) ones are dead nearly everywhere. A
//! live general register is parked in a lane of a vector register, and a live vector register is spilled
//! under a fresh mask. None of this touches the flags.

use core::mem::offset_of;

use cfx_abi::thread::{SPILL_SLOTS, Spill};
use cfx_x86::assembler::Section;
use cfx_x86::codes;
use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::{Code, Register};

use crate::kept::BACKUP;
use crate::{Address, Emitter};

#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    /// Registers whose values are needed.
    pub(crate) live: RegisterSet,
    /// Registers that the instruction names, or that are lent already.
    pub(crate) taken: RegisterSet,
    /// Registers that nearby instructions use, which would be slow to park or spill.
    pub busy: RegisterSet,
    pub flags_live: bool,
    /// Whether the mask of the operand that the instruction loads has been read.
    pub(crate) is_operand_claimed: bool,
    pub(crate) spill_slots_used: usize,
    /// A borrowed vector register whose second lane is empty.
    spare_lane: Option<Vector>,
}

/// Where something that is borrowed has been put aside.
#[derive(Clone, Copy)]
pub enum Loan {
    /// With the number of bytes.
    Spilled(Vector, usize, Address),
    /// With the lane.
    Parked(Gpr, Vector, i32),
    Moved(Gpr, Gpr),
    Flags(Gpr),
}

impl Pool {
    pub(crate) fn around(effects: &Effects, live_after: RegisterSet) -> Self {
        Self {
            live: live_after,
            taken: effects.reads | effects.changes | RegisterSet::gpr(Gpr::RSP),
            flags_live: effects.live_before(live_after).overlaps(RegisterSet::FLAGS),
            ..Self::default()
        }
    }

    /// RCX comes first, since shifts need it. Those that a callee saves come last: an unwinder that starts
    /// at a fault would take a borrowed one for the caller's.
    fn gpr_outside(excluded: RegisterSet) -> Option<Gpr> {
        first_outside([1, 0, 2, 6, 7, 8, 9, 10, 11, 3, 5, 12, 13, 14, 15], excluded)
    }

    /// A parked register takes a while to come back, so those that compilers use least come first.
    fn idle_gpr_outside(excluded: RegisterSet) -> Option<Gpr> {
        first_outside([11, 10, 9, 8, 1, 2, 6, 7, 0, 3, 5, 12, 13, 14, 15], excluded)
    }

    fn vector_outside(excluded: RegisterSet) -> Option<Vector> {
        (0..16).rev().map(Vector).find(|it| !excluded.overlaps(RegisterSet::vector(*it)))
    }

    pub fn dead_gpr(&self) -> Option<Gpr> {
        Self::gpr_outside(self.live | self.taken)
    }

    pub fn dead_vector(&self) -> Option<Vector> {
        Self::vector_outside(self.live | self.taken)
    }

    pub fn dead_vectors(&self) -> usize {
        16 - (self.live | self.taken).vectors().count()
    }

    /// Keeps a register from being lent until the scope ends.
    pub fn take(&mut self, register: Gpr) {
        self.taken |= RegisterSet::gpr(register);
    }

    /// Makes a borrowed register free to borrow again, within the scope that borrowed it.
    pub fn give_back(&mut self, register: Gpr) {
        self.release(RegisterSet::gpr(register));
    }

    pub(crate) fn release(&mut self, registers: RegisterSet) {
        self.live = self.live - registers;
        self.taken = self.taken - registers;
    }
}

fn first_outside(order: [u8; 15], excluded: RegisterSet) -> Option<Gpr> {
    order.into_iter().map(Gpr).find(|it| !excluded.overlaps(RegisterSet::gpr(*it)))
}

impl Emitter {
    /// For a path that leaves the scopes which began with `depth` loans or more.
    pub fn give_back_since(&mut self, depth: usize) {
        for at in (depth..self.loans.len()).rev() {
            match self.loans[at] {
                Loan::Spilled(register, size, slot) => unspill(self, register, size, slot),
                Loan::Parked(register, parking, 0) => {
                    emit!(self, Code::VEX_Vmovq_rm64_xmm, register.full(), parking.xmm())
                }
                Loan::Parked(register, parking, lane) => {
                    emit!(self, codes::extract(8), register.full(), parking.xmm(), lane);
                }
                Loan::Moved(register, holder) => {
                    emit!(self, Code::Mov_r64_rm64, register.full(), holder.full())
                }
                Loan::Flags(holder) => self.swapped(holder, Gpr::RAX, |e, _| {
                    // Overflows just when `seto` wrote a one.
                    emit!(e, Code::Add_AL_imm8, Register::AL, 0x7f);
                    emit!(e, Code::Sahf);
                }),
            }
        }
    }

    pub fn borrow_gpr(&mut self) -> Gpr {
        let register = self.pool.dead_gpr().unwrap_or_else(|| self.park_any());
        self.pool.take(register);
        register
    }

    /// Allows this very register to be destroyed until the scope ends, even if the instruction names it.
    pub fn borrow_exactly(&mut self, register: Gpr) {
        let is_needed = (self.pool.live | self.pool.taken).overlaps(RegisterSet::gpr(register));
        self.pool.take(register);
        match self.pool.dead_gpr() {
            _ if !is_needed => {}
            Some(holder) => {
                self.pool.take(holder);
                emit!(self, Code::Mov_r64_rm64, holder.full(), register.full());
                self.loans.push(Loan::Moved(register, holder));
            }
            None => self.park(register),
        }
    }

    pub fn borrow_vector(&mut self) -> Vector {
        let register = self.pool.dead_vector().unwrap_or_else(|| self.spill_any());
        self.pool.taken |= RegisterSet::vector(register);
        register
    }

    /// Allows the flags to be destroyed until the scope ends.
    pub fn borrow_flags(&mut self) {
        if self.pool.flags_live {
            let holder = self.borrow_gpr();
            self.hold_flags_in(holder);
        }
    }

    /// The same with fewer moves, in code that reads no register but those that it was prepared for.
    pub fn borrow_flags_between(&mut self) {
        if self.pool.flags_live && !self.pool.taken.overlaps(RegisterSet::gpr(Gpr::RAX)) {
            self.borrow_exactly(Gpr::RAX);
            self.hold_flags_in(Gpr::RAX);
        }
        self.borrow_flags();
    }

    fn hold_flags_in(&mut self, holder: Gpr) {
        self.pool.flags_live = false;
        self.swapped(holder, Gpr::RAX, |e, _| {
            emit!(e, Code::Lahf);
            emit!(e, Code::Seto_rm8, Register::AL);
        });
        self.loans.push(Loan::Flags(holder));
    }

    /// Emits `body` with two registers exchanged. It is given a function that says where a register's
    /// value is meanwhile.
    pub fn swapped(
        &mut self,
        first: Gpr,
        second: Gpr,
        body: impl FnOnce(&mut Self, &dyn Fn(Gpr) -> Gpr),
    ) {
        let exchange = |e: &mut Self| {
            if first != second {
                emit!(e, Code::Xchg_rm64_r64, first.full(), second.full());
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

    fn park_any(&mut self) -> Gpr {
        let Pool { taken, busy, .. } = self.pool;
        if let Some(register) = self.kept.backup.filter(|it| !taken.overlaps(RegisterSet::gpr(*it)))
        {
            self.parked |= RegisterSet::gpr(register);
            self.loans.push(Loan::Parked(register, BACKUP, 0));
            return register;
        }
        let choices = [taken | busy | self.last_parked, taken | busy, taken];
        let Some(register) = choices.into_iter().find_map(Pool::idle_gpr_outside) else {
            self.refuse();
            return Gpr::RAX;
        };
        if self.assembler.section == Section::Hot {
            self.last_parked = RegisterSet::gpr(register);
        }
        self.park(register);
        register
    }

    fn park(&mut self, register: Gpr) {
        self.parked |= RegisterSet::gpr(register);
        if let Some(parking) = self.pool.spare_lane.take() {
            let (insert, parking_xmm) = (Code::VEX_Vpinsrq_xmm_xmm_rm64_imm8, parking.xmm());
            emit!(self, insert, parking_xmm, parking_xmm, register.full(), 1);
            self.loans.push(Loan::Parked(register, parking, 1));
        } else {
            let parking = self.borrow_vector();
            emit!(self, Code::VEX_Vmovq_xmm_rm64, parking.xmm(), register.full());
            self.loans.push(Loan::Parked(register, parking, 0));
            self.pool.spare_lane = Some(parking);
        }
    }

    /// A 256-bit instruction amid SSE code costs hundreds of cycles, so one with a dead high half is best.
    fn spill_any(&mut self) -> Vector {
        let Pool { taken, busy, live, spill_slots_used, .. } = self.pool;
        let wide = live & RegisterSet::HIGH_HALVES;
        let choices = [taken | busy | wide, taken | wide, taken | busy, taken];
        let register = choices.into_iter().find_map(Pool::vector_outside);
        let Some(register) = register.filter(|_| spill_slots_used < SPILL_SLOTS) else {
            self.refuse();
            return Vector(0);
        };
        let slot = thread!(block.spills).plus(spill_slots_used * size_of::<Spill>());
        self.pool.spill_slots_used += 1;
        self.parked |= RegisterSet::vector(register);
        let size =
            if wide.overlaps(RegisterSet::vector(register)) { self.vector_size() } else { 16 };
        spill(self, register, size, slot);
        self.loans.push(Loan::Spilled(register, size, slot));
        register
    }
}

/// See [`cfx_abi::thread::Generators::wide`].
pub fn unused_mask() -> Address {
    thread!(block.generators.wide)
}

/// Stores `size` bytes of a register in a [`Spill`], under a fresh mask. Zeroes the register.
pub fn spill(e: &mut Emitter, register: Vector, size: usize, slot: Address) {
    let value = register.sized(size);
    store_under_unused_mask(e, register, register, size, slot);
    emit!(e, codes::vector_load(size), value, unused_mask().data());
    emit!(e, codes::vector_store(size), slot.plus(offset_of!(Spill, mask)).data(), value);
    use_up_mask(e, register, size);
}

/// Fills in [`Spill::masked`]. Destroys `temp`.
pub fn store_under_unused_mask(
    e: &mut Emitter,
    value: Vector,
    temp: Vector,
    size: usize,
    slot: Address,
) {
    let masked = temp.sized(size);
    emit!(e, codes::vector_xor(size), masked, value.sized(size), unused_mask().data());
    emit!(e, codes::vector_store(size), slot.plus(offset_of!(Spill, masked)).data(), masked);
}

/// Replaces the unused mask, which is in `register`, by the next, and zeroes the register. The runtime saves all
/// registers under that mask, so one that kept it would be stored as zeros each time. A high half that is in use
/// would also slow SSE code down.
pub fn use_up_mask(e: &mut Emitter, register: Vector, size: usize) {
    let mask = register.sized(size);
    emit!(e, codes::vector_add(size), mask, mask, thread!(block.generators.wide_step).data());
    emit!(e, codes::vector_or(size), mask, mask, thread!(block.tag_bits).data());
    emit!(e, codes::vector_store(size), unused_mask().data(), mask);
    zero(e, register);
}

pub fn unspill(e: &mut Emitter, register: Vector, size: usize, slot: Address) {
    let value = register.sized(size);
    emit!(e, codes::vector_load(size), value, slot.plus(offset_of!(Spill, masked)).data());
    emit!(e, codes::vector_xor(size), value, value, slot.plus(offset_of!(Spill, mask)).data());
}

pub fn zero(e: &mut Emitter, register: Vector) {
    emit!(e, codes::vector_xor(16), register.xmm(), register.xmm(), register.xmm());
}
