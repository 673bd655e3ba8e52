//! Finds the instructions that compare integers.

use iced_x86::Mnemonic;

use super::builder::Builder;
use crate::comparison::{Comparison, Kind, Side};

impl Builder<'_> {
    pub fn comparison(&self) -> Option<Comparison> {
        let side = |operand| match self.is_memory(operand) {
            true => Some(Side::Memory),
            false => self.source(operand).map(Side::Register),
        };
        let second = || self.constant().map(Side::Constant).or_else(|| side(1));
        let (mnemonic, len) = (self.instruction.mnemonic(), self.width(0));
        let is_incidental = !matches!(mnemonic, Mnemonic::Cmp | Mnemonic::Test);
        if is_incidental && (len > 4 || self.general(0).is_none()) {
            return None;
        }
        let (kind, sides) = match mnemonic {
            Mnemonic::Cmp => (Kind::Difference, [side(0)?, second()?]),
            Mnemonic::Test => (Kind::Conjunction, [side(0)?, second()?]),
            Mnemonic::Inc => (Kind::Difference, [side(0)?, Side::Constant(u64::MAX)]),
            Mnemonic::Sub => (Kind::Difference, [side(0)?, Side::Constant(self.constant()?)]),
            Mnemonic::And if self.general(1).is_some() => (Kind::Conjunction, [side(0)?, side(1)?]),
            Mnemonic::Bzhi => (Kind::Conjunction, [side(1)?, Side::LowBits(self.general(2)?)]),
            _ => return None,
        };
        Some(Comparison { kind, sides, len, is_incidental })
    }
}
