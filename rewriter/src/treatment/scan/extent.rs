//! Where a secret address can fall, by the code that computes it and by the profile.

use cfx_formats::dependence::{Extent as Seen, SecretAccess};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::definitions::Search;
use super::numbers::terms;
use super::span::Span;
use super::widening::{Objects, Samples};
use super::{Base, Start};
use crate::code::registers::Gpr;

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
    index: usize,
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
    let mut extents = if is_wasteful { [widened, allowed, seen] } else { [allowed, widened, seen] };
    for extent in extents.iter_mut().flatten() {
        if let Some(origin) = address_in_module(search, index, extent.start) {
            let first = seen.filter(|it| it.start == extent.start).unwrap_or(*extent).offsets;
            extent.offsets = objects.clip(extent.offsets, first, origin, samples);
        }
    }
    extents.into_iter().flatten().collect()
}

/// Where `start` lies in the file, if that is fixed.
fn address_in_module(search: &mut Search<'_, '_>, index: usize, start: Start) -> Option<i128> {
    match start.base {
        _ if start.index.is_some() || start.is_thread_local => None,
        Base::Module => Some(0),
        Base::Zero => (!search.listing.module.is_position_independent()).then_some(0),
        Base::Register(register) => {
            search.pointer(index, register).filter(|it| it.base == Base::Module)?.offset.constant()
        }
        Base::Slot(..) => None,
    }
}

/// A memory operand, divided into its public and its secret terms.
struct Operand<'a> {
    instruction: &'a Instruction,
    public: Vec<(Gpr, u32)>,
    secret: Vec<(Gpr, u32)>,
    /// Whether the profile speaks of the one secret term. A hardened run may name a borrowed register.
    is_named: bool,
}

impl<'a> Operand<'a> {
    fn of(instruction: &'a Instruction, secret_registers: u16) -> Self {
        let mut public = terms(instruction);
        let is_named = |(register, _): &mut (Gpr, u32)| {
            *register != Gpr::RSP && secret_registers >> register.0 & 1 == 1
        };
        let mut secret: Vec<_> = public.extract_if(.., is_named).collect();
        let is_named = secret.len() == 1 && secret_registers.is_power_of_two();
        if secret.is_empty() && bit_offset(instruction).is_none() {
            secret.extend(public.pop_if(|(register, _)| *register != Gpr::RSP));
        }
        Self { instruction, public, secret, is_named }
    }

    /// The public terms, and `base` if there is room for it.
    fn start(&self, mut base: Base) -> Option<Start> {
        let mut index = None;
        for &(register, weight) in &self.public {
            if weight == 1 && base == Base::Zero {
                base = Base::Register(register);
            } else if index.replace((register, weight)).is_some()
                || !weight.is_power_of_two()
                || register == Gpr::RSP
            {
                return None;
            }
        }
        let is_thread_local = self.instruction.segment_prefix() == Register::FS;
        Some(Start { base, index, displacement: 0, is_thread_local })
    }

    fn displacement(&self) -> Span {
        Span::only((self.instruction.memory_displacement64() as i64).into())
    }

    fn by_code(&self, search: &mut Search<'_, '_>, index: usize) -> Option<Extent> {
        let is_relative = self.instruction.is_ip_rel_memory_operand();
        let mut base = if is_relative { Base::Module } else { Base::Zero };
        let mut offsets = self.displacement();
        for &(register, weight) in &self.secret {
            let is_byte = self.instruction.memory_index() == Register::AL && register == Gpr::RAX;
            let value = search.number(index, register.sized(if is_byte { 1 } else { 8 }));
            let value = value.times(weight.into());
            let may_point = !value.is_bounded() && weight == 1 && base == Base::Zero;
            let pointer = may_point.then(|| search.pointer(index, register)).flatten();
            base = pointer.map_or(base, |pointer| pointer.base);
            offsets = offsets.plus(pointer.map_or(value, |pointer| pointer.offset));
        }
        if let Some(register) = bit_offset(self.instruction) {
            let size = register.size();
            let words = search.number(index, register).signed(size).shifted_right(3 + size.ilog2());
            offsets = offsets.plus(words.times(size as i64));
        }
        Some(Extent { start: self.start(base)?, offsets, evidence: Evidence::Code })
    }

    /// From the bounds of the secret register: as they were seen, and widened.
    fn by_profile(
        &self,
        search: &mut Search<'_, '_>,
        index: usize,
        samples: Samples,
        (least, most): (i64, i64),
    ) -> Option<(Extent, Extent)> {
        let is_usable = self.is_named && bit_offset(self.instruction).is_none();
        let (register, weight) = *self.secret.first().filter(|_| is_usable)?;
        let start = self.start(Base::Zero)?;
        let seen = Span::between(least.into(), most.into());
        let fixed_bits = search.number(index, register.full()).varying_from();
        let seen = Span { fixed_bits: fixed_bits.min(seen.width().trailing_zeros()), ..seen };
        let extent = |values: Span| Extent {
            start,
            offsets: values.times(weight.into()).plus(self.displacement()),
            evidence: Evidence::Profile,
        };
        Some((extent(seen), extent(samples.of_index(seen))))
    }
}

/// The register with which `bt` and its kin reach beyond their operand.
fn bit_offset(instruction: &Instruction) -> Option<Register> {
    use Mnemonic as M;
    let is_bit_string = matches!(instruction.mnemonic(), M::Bt | M::Bts | M::Btr | M::Btc);
    (is_bit_string && instruction.op1_kind() == OpKind::Register)
        .then(|| instruction.op1_register())
}
