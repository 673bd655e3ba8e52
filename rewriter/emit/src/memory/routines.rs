//! The rare and long cases of an access, written once for all the instructions of a module.
//!
//! A call uses no stack. It passes the way back and RCX in the two lanes of one vector register, the value
//! in another, tags in [`Slot::OPERAND`], and the address in RCX.

use alloc::collections::BTreeMap;
use core::mem::{replace, take};
use core::ops::Range;

use cfx_abi::tags::GRANULE;
use cfx_x86::assembler::{Label, Section, Target};
use cfx_x86::codes;
use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::{Code, ConditionCode, Register};

use super::{Store, Value, clear_mask, load, widen};
use crate::guards::{fork_on_alignment, fork_on_masks};
use crate::scratch::{Loan, Pool};
use crate::tags::{Knowledge, Slot, Slots, Tag, loads};
use crate::{Address, Emitter};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Routine {
    /// See [`loads::look_up`].
    LookUp,
    /// At any address. `is_secret` is `None` where the tags are passed.
    Store { size: usize, is_secret: Option<bool> },
}

impl Routine {
    pub fn store(size: usize, tag: Tag) -> Self {
        let is_secret = match tag {
            Tag::Public => Some(false),
            Tag::Secret => Some(true),
            Tag::In(_) => None,
        };
        Self::Store { size, is_secret }
    }
}

/// All that a routine's code depends on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Variant {
    routine: Routine,
    arguments: Vector,
    value: Option<Vector>,
    live: RegisterSet,
    spill_slots_used: usize,
    is_all_secret: bool,
}

#[derive(Clone, Copy)]
struct Written {
    start: Label,
    end: Label,
    /// The live registers that it puts aside.
    parked: RegisterSet,
}

#[derive(Default)]
pub struct Routines(BTreeMap<Variant, Written>);

/// The addresses of each routine in code that is placed at `base`, and the register whose first lane holds
/// the way back all through it.
pub fn routines(e: &Emitter, base: u64) -> impl Iterator<Item = (Range<u64>, Vector)> {
    e.routines.0.iter().map(move |(variant, written)| {
        let [start, end] =
            [written.start, written.end].map(|it| e.assembler.address_of_label(it, base));
        (start..end, variant.arguments)
    })
}

pub fn call(e: &mut Emitter, routine: Routine, address: Address, stored: Option<(Value, Tag)>) {
    e.scoped(|e| {
        let size = if let Routine::Store { size, .. } = routine { size } else { GRANULE };
        let value = stored.map(|(value, _)| {
            let copy = e.borrow_vector();
            match value {
                Value::General(value) => {
                    emit!(e, Code::VEX_Vmovq_xmm_rm64, copy.xmm(), value.full())
                }
                Value::Vector(value) => {
                    emit!(e, codes::vector_load(size.max(16)), copy.sized(size), value.sized(size))
                }
            }
            copy
        });
        let arguments = e.borrow_vector();
        let (both, rcx) = (arguments.xmm(), Register::RCX);
        emit!(e, codes::insert(8), both, both, rcx, 1);
        if let Some((_, Tag::In(tags))) = stored
            && tags != Slot::OPERAND.address()
        {
            emit!(e, codes::mov_zero_extended(size.div_ceil(GRANULE)), Register::ECX, tags.data());
            emit!(e, Code::Mov_rm32_r32, Slot::OPERAND.address().data(), Register::ECX);
        }
        let back = e.assembler.label();
        e.assembler.load_address(Gpr::RCX.0, Target::Label(back));
        emit!(e, codes::insert(8), both, both, rcx, 0);
        if address.uses(Gpr::RCX) {
            emit!(e, codes::extract(8), rcx, both, 1);
        }
        match stored {
            Some(_) => address.for_neighbours(e, Gpr::RCX),
            None => emit!(e, Code::Lea_r64_m, rcx, address.data()),
        }
        let variant = Variant {
            routine,
            arguments,
            value,
            live: live_during(e, arguments),
            spill_slots_used: e.pool.spill_slots_used,
            is_all_secret: e.known.is_all_secret,
        };
        let Written { start, parked, .. } =
            e.routines.0.get(&variant).copied().unwrap_or_else(|| write(e, variant));
        e.parked |= parked | RegisterSet::gpr(Gpr::RCX);
        e.assembler.jump(Target::Label(start));
        e.assembler.bind(back);
    });
}

/// More than is live, so that there are few variants.
fn live_during(e: &Emitter, arguments: Vector) -> RegisterSet {
    let Pool { live, taken, flags_live, .. } = e.pool;
    let dead = (0..16)
        .rev()
        .map(Vector)
        .map(RegisterSet::vector)
        .filter(|it| !(live | taken).overlaps(*it));
    let parkings = e.loans.iter().filter_map(|loan| match loan {
        Loan::Parked(_, parking, _) => Some(*parking),
        _ => None,
    });
    let narrow = parkings.chain([arguments]).map(RegisterSet::high_half);
    let mut free = dead.take(2).chain(narrow).fold(RegisterSet::gpr(Gpr::RCX), |set, it| set | it);
    if e.known.has_no_high_halves() {
        free |= RegisterSet::HIGH_HALVES;
    }
    if !flags_live {
        free |= RegisterSet::FLAGS;
    }
    RegisterSet::ALL - free
}

fn write(e: &mut Emitter, variant: Variant) -> Written {
    let Variant { routine, arguments, value, live, spill_slots_used, is_all_secret } = variant;
    let effects = Effects {
        reads: value.map_or(RegisterSet::NONE, RegisterSet::vector)
            | RegisterSet::vector(arguments),
        ..Effects::default()
    };
    let mut pool = Pool::around(&effects, live);
    pool.spill_slots_used = spill_slots_used;
    // The caller has seen to a secret address.
    let known = Knowledge { public: Slots::REGISTERS, is_all_secret, ..Knowledge::default() };
    let caller = (
        replace(&mut e.pool, pool),
        replace(&mut e.known, known),
        take(&mut e.loans),
        take(&mut e.parked),
        take(&mut e.sequence),
        take(&mut e.kept),
    );
    let (section, failed) =
        (replace(&mut e.assembler.section, Section::Shared), take(&mut e.assembler.failed));

    let (start, link) = (e.assembler.here(), thread!(staging.link).data());
    emit!(e, codes::vector_scalar_store(8), link, arguments.xmm());
    e.scoped(|e| {
        e.pool.take(Gpr::RCX);
        e.borrow_flags();
        match (routine, value) {
            (Routine::Store { size, is_secret }, Some(value)) => {
                let constant = |is_secret| if is_secret { Tag::Secret } else { Tag::Public };
                let tag = is_secret.map_or(Tag::In(Slot::OPERAND.address()), constant);
                let store = Store::new(Address::at(Gpr::RCX), size, tag);
                let as_it_is = |e: &mut Emitter| store.store_as_it_is(e, Value::Vector(value));
                fork_on_masks(e, store.address, |e| store_anywhere(e, store, value), as_it_is);
            }
            _ => loads::look_up(e, Gpr::RCX),
        }
    });
    emit!(e, codes::extract(8), Register::RCX, arguments.xmm(), 1);
    emit!(e, Code::Jmp_rm64, link);

    let written = Written { start, end: e.assembler.here(), parked: e.parked };
    if !e.assembler.failed {
        e.routines.0.insert(variant, written);
    }
    (e.pool, e.known, e.loans, e.parked, e.sequence, e.kept) = caller;
    e.assembler.section = section;
    e.assembler.failed |= failed;
    written
}

/// The address is in RCX. Destroys that, `value` and the flags.
fn store_anywhere(e: &mut Emitter, store: Store, value: Vector) {
    let Store { address, size, tag, .. } = store;
    if size < GRANULE {
        let scalar = e.borrow_gpr();
        let straddles = |e: &mut Emitter, straddles| {
            emit!(e, Code::Lea_r32_m, scalar.sized(4), address.plus(size - 1).data());
            emit!(e, Code::Xor_r32_rm32, scalar.sized(4), Register::ECX);
            emit!(e, Code::Test_rm8_imm8, scalar.sized(1), GRANULE as i32);
            load::from_vector(e, scalar, value, size);
            e.assembler.jump_if(ConditionCode::ne, straddles);
        };
        let within = |e: &mut Emitter| {
            e.pool.release(RegisterSet::gpr(Gpr::RCX) | RegisterSet::vector(value));
            widen::merge(e, store, scalar);
        };
        return e.fork(straddles, within, |e| {
            e.pool.release(RegisterSet::vector(value));
            widen::merge_bytewise(e, store, scalar);
        });
    }
    let whole = |e: &mut Emitter| store.mask_whole(e, Value::Vector(value));
    let aligned = |e: &mut Emitter| match tag {
        Tag::Secret => whole(e),
        Tag::Public => {
            clear_mask(e, address, size);
            store.store_as_it_is(e, Value::Vector(value));
        }
        Tag::In(tags) => {
            let is_mixed = |e: &mut Emitter, mixed| {
                emit!(e, codes::cmp_immediate(size / GRANULE), tags.data(), -1);
                e.assembler.jump_if(ConditionCode::ne, mixed);
            };
            e.fork(is_mixed, whole, |e| widen::store_aligned(e, store, value));
        }
    };
    fork_on_alignment(e, address, GRANULE, aligned, |e| widen::store_shifted(e, store, value));
}
