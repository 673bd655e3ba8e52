//! The vector registers that translated code keeps for itself.
//!
//! No calling convention is trusted, so in most code every register is live. Scratch therefore comes from
//! four registers whose program values lie in masked *homes*. An instruction that names one fetches it and
//! puts it back. Optimized code may instead make it *resident* for whole traces.
//!
//! A module without AVX-512 does not zero the last 32 bytes of a home. So one with it does that wherever the
//! processor would, even if it knows that no high half is in use.

use core::mem::offset_of;
use core::ops::Range;

use cfx_abi::thread::{FIRST_RESERVED, Spill};
use cfx_x86::codes;
use cfx_x86::effects::is_wide;
use cfx_x86::registers::{RegisterSet, Vector};
use iced_x86::Code;

use crate::scratch::{spill, unspill, zero};
use crate::{Address, Emitter, Site};

pub const RESERVED: RegisterSet = RegisterSet::vectors_from(Vector(FIRST_RESERVED as u8));

/// Where the program's value of a register is, if not in the register.
pub fn home(e: &Emitter, register: Vector) -> Option<Address> {
    (RESERVED - e.resident).overlaps(RegisterSet::vector(register)).then(|| slot(register))
}

fn slot(register: Vector) -> Address {
    thread!(block.homes).plus((usize::from(register.0) - FIRST_RESERVED) * size_of::<Spill>())
}

/// Emits `body` with the program's values in the registers that the instruction names.
pub(crate) fn with_named(e: &mut Emitter, site: &Site<'_>, body: impl FnOnce(&mut Emitter)) {
    let (effects, away) = (site.effects, RESERVED - e.resident);
    // Otherwise the program's value would go on as a loop's masks.
    assert!(!(effects.reads | effects.changes).overlaps(e.kept.registers()));
    let size = if is_wide(site.instruction) { e.vector_size() } else { 16 };
    for register in ((effects.reads | (effects.changes - effects.replaces)) & away).vectors() {
        unspill(e, register, size, slot(register));
    }
    e.scoped(body);
    for register in (effects.changes & site.live_after & away).vectors() {
        spill(e, register, size, slot(register));
        let clears_high = size == 16 && effects.changes.overlaps(RegisterSet::high_half(register));
        if clears_high && may_have_high_halves(e) {
            clear_halves(e, RegisterSet::high_half(register), register);
        }
    }
}

/// In the homes.
pub(crate) fn may_have_high_halves(e: &Emitter) -> bool {
    e.has_avx512 || !e.known.has_no_high_halves()
}

/// Zeroes these halves in their homes. Destroys `scratch`.
pub(crate) fn clear_halves(e: &mut Emitter, halves: RegisterSet, scratch: Vector) {
    zero(e, scratch);
    for register in (halves & RESERVED).vectors() {
        let (low, high) = (RegisterSet::low_half(register), RegisterSet::high_half(register));
        let parts = [(low, 0..16), (high, 16..32), (high, 32..e.vector_size())];
        for (_, bytes) in parts.into_iter().filter(|(half, _)| halves.overlaps(*half)) {
            clear(e, register, bytes, scratch);
        }
    }
}

fn clear(e: &mut Emitter, register: Vector, bytes: Range<usize>, zeros: Vector) {
    let fields = [offset_of!(Spill, masked), offset_of!(Spill, mask)];
    for field in fields.into_iter().filter(|_| !bytes.is_empty()) {
        let (place, size) = (slot(register).plus(field + bytes.start), bytes.len());
        emit!(e, codes::vector_store(size), place.data(), zeros.sized(size));
    }
}

/// Makes just these registers resident, where `live` is live. Keeps the flags.
pub fn make_resident(e: &mut Emitter, registers: RegisterSet, live: RegisterSet) {
    debug_assert!(RESERVED.contains(registers));
    if registers == e.resident {
        return;
    }
    let size = if e.known.has_no_high_halves() { 16 } else { e.vector_size() };
    for register in ((e.resident - registers) & live).vectors() {
        spill(e, register, size, slot(register));
        clear(e, register, size.max(32)..e.vector_size(), register);
    }
    for register in ((registers - e.resident) & live).vectors() {
        unspill(e, register, size, slot(register));
    }
    e.resident = registers;
    let bits = registers.vectors().map(|it| 1 << (usize::from(it.0) - FIRST_RESERVED));
    emit!(e, Code::Mov_rm32_imm32, thread!(block.resident).data(), bits.sum::<u32>());
}
