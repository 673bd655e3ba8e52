//! Goes from one state of knowledge to another: by storing what is known, and testing what is not.

use alloc::vec::Vec;

use cfx_abi::tags::{Correction, GRANULE, Tags};
use cfx_x86::assembler::Target;
use cfx_x86::codes;
use cfx_x86::registers::Gpr;
use iced_x86::{Code, ConditionCode};

use super::knowledge::Knowledge;
use super::slots::{Slot, Slots};
use crate::guards::{Probe, jump_if_any, jump_unless_aligned};
use crate::{Address, Emitter};

const SIZE: usize = size_of::<Tags>();

fn offset(slot: Slot) -> usize {
    (slot.address().displacement() - thread!(block.tags).displacement()) as usize
}

/// For each byte of the thread's tags, whether it belongs to one of `slots`.
fn bytes_of(slots: Slots) -> [bool; SIZE] {
    let mut bytes = [false; SIZE];
    for slot in (slots - Slot::STACK).iter() {
        bytes[offset(slot)..][..slot.size()].fill(true);
    }
    bytes
}

/// For a boundary at which the `needed` slots matter.
pub fn correction(known: Knowledge, needed: Slots) -> Correction {
    let bits = |slots: Slots| {
        let places = (slots - Slot::STACK).iter().map(|it| ((1 << it.size()) - 1) << offset(it));
        places.fold(0, |all, bits: u128| all | bits)
    };
    Correction { public: bits(known.public & needed), as_stored: bits(known.unknown(needed)) }
}

/// Brings the thread's tags of these slots up to date. Keeps all registers and flags.
pub fn store_known(e: &mut Emitter, slots: Slots) {
    let due = e.known.unstored & slots;
    if due.is_empty() {
        return;
    }
    for (alike, value) in [(e.known.public, 0), (e.known.secret, -1)] {
        // Neighbours that are known too may be stored again, which saves stores.
        let (is_due, is_alike) = (bytes_of(due & alike), bytes_of(alike));
        let mut at = 0;
        while at < SIZE {
            let count = |size: usize| is_due[at..][..size].iter().filter(|due| **due).count();
            let pays = |size: &usize| {
                at.is_multiple_of(*size)
                    && !is_alike[at..][..*size].contains(&false)
                    && count(*size) > count(*size / 2).max(count(*size) - count(*size / 2))
            };
            let size = [8, 4, 2].into_iter().find(pays).unwrap_or(1);
            if count(size) > 0 {
                emit!(e, codes::store_immediate(size), thread!(block.tags).plus(at).data(), value);
            }
            at += size;
        }
    }
    e.known.unstored = e.known.unstored - due;
}

/// Makes `wanted` hold for the `live` slots, or leaves by `exit` with the present knowledge. A slot may be
/// taken for secret that is not.
pub fn conform(
    e: &mut Emitter,
    wanted: Knowledge,
    live: Slots,
    exit: impl FnOnce(&mut Emitter) -> Target,
) {
    let tested = (wanted.public & live) - e.known.public;
    if tested.overlaps(e.known.secret) {
        let exit = exit(e);
        e.assembler.jump(exit);
    } else if !tested.is_empty() {
        let exit = exit(e);
        e.scoped(|e| test_public(e, tested, exit));
    }
    e.known.find_public(tested);
    e.known.set((wanted.secret & live) - e.known.secret, super::Secrecy::Secret);
    store_known(e, live - wanted.unstored);
    e.known = wanted;
}

/// Most slots are loaded alone: a load that spans two recent stores would wait until both have retired. Code
/// that tests all the general ones stores none.
fn test_public(e: &mut Emitter, mut slots: Slots, exit: Target) {
    if (Slots::GENERAL - slots).is_empty() {
        if slots != Slots::GENERAL {
            e.borrow_flags_between();
        }
        let (general, exit) = (thread!(block.tags.general), e.way_out(exit));
        match !e.pool.flags_live && e.pool.dead_gpr().is_some() {
            true => jump_if_any(e, &[general, general.plus(8)].map(|it| Probe::whole(it, 8)), exit),
            false => jump_if_any(e, &[Probe::whole(general, 16)], exit),
        }
        slots = slots - Slots::GENERAL;
    }
    // These are mostly saved and restored together, and so stored together.
    let last_four = Slots::from_iter((12..16).map(Gpr).filter_map(Slot::gpr));
    let whole = (last_four - slots)
        .is_empty()
        .then(|| Probe::whole(thread!(block.tags.general).plus(12), 4));
    let others = slots - Slot::STACK - whole.map_or(Slots::NONE, |_| last_four);
    let probes =
        Vec::from_iter(whole.into_iter().chain(others.iter().map(|slot| slot.whole().probe())));
    if probes.len() > 2 || slots.has(Slot::STACK) {
        e.borrow_flags_between();
    }
    let has_sum =
        !e.pool.flags_live && probes.len() > if e.pool.dead_gpr().is_some() { 2 } else { 4 };
    let sum = has_sum.then(|| e.borrow_gpr());
    let exit = e.way_out(exit);
    if let Some(sum) = sum {
        for (position, &Probe { address, size, .. }) in probes.iter().enumerate() {
            match position {
                0 => emit!(e, codes::mov_zero_extended(size), sum.sized(4), address.data()),
                _ => emit!(e, codes::or(size), sum.sized(size), address.data()),
            }
        }
        emit!(e, Code::Test_rm32_r32, sum.sized(4), sum.sized(4));
        e.assembler.jump_if(ConditionCode::ne, exit);
    } else {
        jump_if_any(e, &probes, exit);
    }
    if slots.has(Slot::STACK) {
        jump_unless_aligned(e, Address::at(Gpr::RSP), GRANULE, exit);
    }
}
