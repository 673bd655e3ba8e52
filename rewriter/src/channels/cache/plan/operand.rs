//! What the terms of a memory operand say about its table.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::extent::{Evidence, Extent};
use super::numbers::terms;
use super::span::Span;
use super::widening::Samples;
use super::{Base, Start};
use crate::facts::definitions::Search;
use crate::program::Index;
use cfx_x86::registers::Gpr;

/// A memory operand, divided into its public and its secret terms.
pub struct Operand<'a> {
    instruction: &'a Instruction,
    pub public: Vec<(Gpr, u32)>,
    secret: Vec<(Gpr, u32)>,
    /// Whether the profile speaks of the one secret term. A hardened run may name a borrowed register.
    is_named: bool,
}

impl<'a> Operand<'a> {
    pub fn of(instruction: &'a Instruction, secret_registers: u16) -> Self {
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

    pub fn vouches_for(&self, start: Start) -> bool {
        self.is_named && self.start(Base::Zero) == Some(start)
    }

    fn displacement(&self) -> Span {
        Span::only((self.instruction.memory_displacement64() as i64).into())
    }

    pub fn by_code(&self, search: &mut Search<'_, '_>, index: Index) -> Option<Extent> {
        let is_relative = self.instruction.is_ip_rel_memory_operand();
        let mut base = if is_relative { Base::Module } else { Base::Zero };
        let mut offsets = self.displacement();
        for &(register, weight) in &self.secret {
            let is_byte = self.instruction.memory_index() == Register::AL && register == Gpr::RAX;
            let value = search.number(index, register.sized(if is_byte { 1 } else { 8 }));
            let value = if is_byte { value.unsigned(1) } else { value };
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
    pub fn by_profile(
        &self,
        search: &mut Search<'_, '_>,
        index: Index,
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
