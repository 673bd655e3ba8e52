//! Goes from one state of knowledge to another: by storing what is known, and testing what is not.

use alloc::vec::Vec;

use cfx_abi::tags::{GRANULE, Tags};
use cfx_x86::assembler::Target;
use cfx_x86::codes;
use cfx_x86::registers::Gpr;

use super::knowledge::Knowledge;
use super::slots::{Slot, Slots, ones};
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

fn test_public(e: &mut Emitter, slots: Slots, exit: Target) {
    let (is_tested, mut probes) = (bytes_of(slots), Vec::new());
    for (at, word) in is_tested.chunks(4).enumerate() {
        let set = || (0..4).filter(|byte| word[*byte]);
        let (Some(first), Some(last)) = (set().min(), set().max()) else { continue };
        let (start, size) = match last - first {
            0 => (first, 1),
            1 => (first, 2),
            _ => (0, 4),
        };
        let bits: u32 = set().map(|byte| 0xff << (8 * (byte - start))).sum();
        let bits = (bits != ones(8 * size)).then_some(bits);
        probes.push(Probe { address: thread!(block.tags).plus(4 * at + start), size, bits });
    }
    // Without the flags each test is slower, and cannot leave out any bytes.
    if probes.len() > 1 || slots.has(Slot::STACK) || probes.iter().any(|it| it.bits.is_some()) {
        e.borrow_flags();
    }
    let exit = e.way_out(exit);
    jump_if_any(e, &probes, exit);
    if slots.has(Slot::STACK) {
        jump_unless_aligned(e, Address::at(Gpr::RSP), GRANULE, exit);
    }
}
