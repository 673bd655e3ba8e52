//! Follows the result of `pmovmskb` bit by bit.
//!
//! `strlen` and its kin read whole vectors, and with them whatever lies beside the string. Only by bits
//! can one tell that a stale secret beyond the terminator has no say in the length.

use crate::machine::Machine;
use crate::registers::{Cell, Place, Registers, ones};

#[derive(Clone, Copy, Debug)]
pub enum Count {
    Constant(u8),
    Register(Cell),
}

/// An operation on general registers.
#[derive(Clone, Copy, Debug)]
pub enum BitOperation {
    Extract(Place),
    /// A move, or bitwise logic with a constant.
    Keep(Cell),
    Combine([Cell; 2]),
    And([Cell; 2]),
    /// The addition of a constant, whose carries only go up.
    Add(Cell),
    ShiftLeft(Cell, Count),
    ShiftRight {
        value: Cell,
        count: Count,
        is_signed: bool,
    },
    /// `tzcnt`, `bsf` and `blsmsk`, which look no further than the lowest set bit.
    FindLowest(Cell),
}

#[derive(Clone, Copy, Debug)]
pub struct BitRule {
    pub operation: BitOperation,
    pub output: Cell,
    /// In bits.
    pub width: u32,
    /// The set of general registers that it reads.
    pub inputs: u64,
}

impl BitRule {
    #[inline]
    pub fn applies(&self, registers: &Registers) -> bool {
        registers.known_by_bit & self.inputs != 0
            || matches!(self.operation, BitOperation::Extract(_))
    }

    /// Before the steps run: the secret bits of the result, unless the steps know as much.
    #[inline(never)]
    pub fn secret_bits(&self, registers: &Registers, machine: &impl Machine) -> Option<u64> {
        use BitOperation::*;
        let all = ones(self.width);
        let bits = |cell| registers.secret_bits(cell) & all;
        let value = |cell: Cell| machine.general(cell.index());
        let places = |count| match count {
            Count::Constant(count) => Some(u32::from(count) % self.width),
            Count::Register(cell) => {
                (registers.get(cell) & 1 == 0).then(|| value(cell) as u32 % self.width)
            }
        };
        let below_secrets = |cell| ones(bits(cell).trailing_zeros());
        let result = match self.operation {
            Extract(vector) => registers.read(vector),
            Keep(cell) => bits(cell),
            Combine([left, right]) => bits(left) | bits(right),
            And([left, right]) => {
                let may_be_set = |cell| value(cell) | bits(cell);
                (bits(left) | bits(right)) & may_be_set(left) & may_be_set(right)
            }
            Add(cell) => !below_secrets(cell),
            ShiftLeft(cell, count) => bits(cell) << places(count)?,
            ShiftRight { value, count, is_signed } => {
                let (bits, places) = (bits(value), places(count)?);
                let has_secret_sign = is_signed && bits >> (self.width - 1) != 0;
                bits >> places | if has_secret_sign { !(all >> places) } else { 0 }
            }
            FindLowest(cell) => (value(cell) & all & below_secrets(cell) != 0).then_some(0)?,
        };
        let kept = if self.width < 32 { registers.secret_bits(self.output) & !all } else { 0 };
        Some(result & all | kept)
    }

    /// The general registers whose values [`Self::secret_bits`] asks for.
    pub fn needed_registers(&self) -> u64 {
        use BitOperation::*;
        match self.operation {
            And(_) | FindLowest(_) => self.inputs,
            ShiftLeft(_, Count::Register(count))
            | ShiftRight { count: Count::Register(count), .. } => count.bit(),
            _ => 0,
        }
    }
}
