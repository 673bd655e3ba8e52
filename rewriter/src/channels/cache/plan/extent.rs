//! Where a secret address can fall, by the code that computes it and by the profile.

use cfx_formats::dependence::{Extent as Seen, SecretAccess};

use super::operand::Operand;
use super::span::Span;
use super::widening::{Objects, Samples};
use super::{Base, Start};
use crate::facts::definitions::Search;
use crate::program::Index;
use cfx_x86::registers::Gpr;

/// Up to this many bytes, a load scans all that the code allows, however little of it the profile saw.
const CHEAP_LOAD: i128 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Code,
    Profile,
}

#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// With no displacement.
    pub start: Start,
    pub offsets: Span,
    pub evidence: Evidence,
}

/// The best first.
pub fn candidates(
    search: &mut Search<'_, '_>,
    objects: &Objects,
    index: Index,
    access: &SecretAccess,
    stores: bool,
) -> Vec<Extent> {
    let instruction = search.instruction(index);
    let samples = Samples {
        count: access.executions,
        size: instruction.memory_size().size() as i128,
        are_stores: stores,
    };
    let operand = Operand::of(instruction, access.secret_registers);
    let allowed = operand.by_code(search, index);
    let seen_in =
        |base, offsets| Extent { start: Start::of(base), offsets, evidence: Evidence::Profile };
    // A table's stride is never guessed from samples. A public index moves it in its own steps.
    let steps = operand.public.iter().map(|(_, weight)| weight.trailing_zeros());
    let fixed_bits = steps.fold(allowed.map_or(0, |it| it.offsets.varying_from()), u32::min);
    let spaced = |least: i64, most: i64| {
        let seen = Span::between(least.into(), most.max(least).into());
        Span { fixed_bits: fixed_bits.min(seen.width().trailing_zeros()), ..seen }
    };
    let (seen, widened) = match access.extent {
        Seen::Index { least, most } => {
            let by_profile = operand.by_profile(search, index, samples, (least, most.max(least)));
            by_profile.unzip()
        }
        Seen::Module { least, most } => {
            let seen = spaced(least, most);
            let widened = objects.around(seen, samples);
            (Some(seen_in(Base::Module, seen)), Some(seen_in(Base::Module, widened)))
        }
        Seen::Stack { least, most } => {
            let (base, seen) = (Base::Register(Gpr::RSP), spaced(least, most));
            (Some(seen_in(base, seen)), Some(seen_in(base, samples.around(seen))))
        }
        Seen::Unknown => (None, None),
    };

    // The search trusts frame slots and callees, so the profile can prove it wrong.
    let is_refuted = |allowed: &Extent| {
        seen.is_some_and(|it| it.start == allowed.start && !allowed.offsets.covers(it.offsets))
    };
    let allowed = allowed.filter(|it| it.offsets.is_bounded() && it.offsets.width() > 0);
    let allowed = allowed.filter(|it| !is_refuted(it));
    let is_wasteful = allowed.zip(widened).is_some_and(|(allowed, widened)| {
        let cheap = if stores { 0 } else { CHEAP_LOAD };
        allowed.offsets.width() > cheap.max(widened.offsets.width())
    });
    // A base that the profile does not vouch for may be secret itself, if the addresses lay further apart.
    let is_doubtful = allowed.zip(seen).is_some_and(|(allowed, seen)| {
        !operand.vouches_for(allowed.start) && seen.offsets.width() > allowed.offsets.width()
    });
    let mut extents = if is_doubtful {
        [widened, seen, allowed]
    } else if is_wasteful {
        [widened, allowed, seen]
    } else {
        [allowed, widened, seen]
    };
    for extent in extents.iter_mut().flatten() {
        if let Some(origin) = address_in_module(search, index, extent.start) {
            let first = seen.filter(|it| it.start == extent.start).unwrap_or(*extent).offsets;
            extent.offsets = objects.clip(extent.offsets, first, origin, samples);
        }
    }
    extents.into_iter().flatten().collect()
}

/// Where `start` lies in the file, if that is fixed.
fn address_in_module(search: &mut Search<'_, '_>, index: Index, start: Start) -> Option<i128> {
    match start.base {
        _ if start.index.is_some() || start.is_thread_local => None,
        Base::Module => Some(0),
        Base::Zero => (!search.program.module.is_position_independent()).then_some(0),
        Base::Register(register) => {
            search.pointer(index, register).filter(|it| it.base == Base::Module)?.offset.constant()
        }
        Base::Slot(..) => None,
    }
}
