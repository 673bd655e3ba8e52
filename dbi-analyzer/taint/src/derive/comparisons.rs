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
        let is_mask = || self.general(0).is_some() && self.width(0) <= 4;
        let (kind, second) = match self.instruction.mnemonic() {
            Mnemonic::Cmp => (Kind::Difference, second()?),
            Mnemonic::Test => (Kind::Conjunction, second()?),
            Mnemonic::Inc if is_mask() => (Kind::Step, Side::Constant(u64::MAX)),
            Mnemonic::Sub if is_mask() => (Kind::Step, Side::Constant(self.constant()?)),
            _ => return None,
        };
        Some(Comparison { kind, sides: [side(0)?, second], len: self.width(0) })
    }
}
