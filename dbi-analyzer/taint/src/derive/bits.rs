//! Finds the instructions with which string functions turn a comparison of vectors into a position.

use iced_x86::{EncodingKind, Mnemonic};

use super::builder::Builder;
use crate::lanes::{BitOperation, BitRule, Count};

impl Builder<'_> {
    pub fn bit_rule(&self) -> Option<BitRule> {
        use BitOperation::*;
        use Mnemonic as M;
        let (mnemonic, output) = (self.instruction.mnemonic(), self.general(0)?);
        let width = 8 * self.width(0);
        // `strcmp` steps the low part of a short comparison's result.
        if width < 32 && (mnemonic != M::Inc || self.source(0)?.offset != 0) {
            return None;
        }
        let has_constant = self.constant().is_some();
        let (first, second) = self.inputs();
        let count = || match self.constant() {
            Some(count) => Some(Count::Constant(count as u8)),
            None => self.general(second).map(Count::Register),
        };
        let shifted = || self.general((self.instruction.encoding() == EncodingKind::VEX).into());
        let operation = match mnemonic {
            M::Pmovmskb | M::Vpmovmskb if self.instruction.op1_register().is_vector_register() => {
                Extract(self.source(1)?)
            }
            M::Mov => Keep(self.general(1)?),
            M::Not => Keep(output),
            M::Xor | M::Or if has_constant => Keep(output),
            M::Xor | M::Or => Combine([output, self.general(1).filter(|&it| it != output)?]),
            M::And if !has_constant => And([self.general(first)?, self.general(second)?]),
            M::Inc | M::Dec => Add(output),
            M::Add | M::Sub if has_constant => Add(output),
            M::Shl | M::Sal | M::Shlx => ShiftLeft(shifted()?, count()?),
            M::Shr | M::Shrx | M::Sar | M::Sarx => {
                let is_signed = matches!(mnemonic, M::Sar | M::Sarx);
                ShiftRight { value: shifted()?, count: count()?, is_signed }
            }
            M::Tzcnt | M::Bsf | M::Blsmsk => FindLowest(self.general(1)?),
            _ => return None,
        };
        let inputs = match operation {
            Extract(_) => 0,
            Combine([left, right]) | And([left, right]) => left.bit() | right.bit(),
            Keep(cell) | Add(cell) | FindLowest(cell) | ShiftLeft(cell, _) => cell.bit(),
            ShiftRight { value, .. } => value.bit(),
        };
        Some(BitRule { operation, output, width, inputs })
    }
}
