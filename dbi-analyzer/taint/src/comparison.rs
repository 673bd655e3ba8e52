//! Finds the conditions that the public parts of a comparison's operands decide by themselves.
//!
//! A secret byte in an `int` is never `EOF`, and always passes a bounds check against 256. Only
//! [`Cell::CONDITIONS`] learns of it, so what is masked does not come to depend on the values of one run.

use crate::address::Address;
use crate::conditions::Test;
use crate::machine::Machine;
use crate::pointers::SMALL;
use crate::registers::{Cell, Place, Registers, all_if, ones, spread_to_bits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Register(Place),
    Memory,
    Constant(u64),
    /// The mask of `bzhi`: as many low bits as the register says.
    LowBits(Cell),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `cmp`.
    Difference,
    /// `test`.
    Conjunction,
}

#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub kind: Kind,
    pub sides: [Side; 2],
    /// In bytes.
    pub len: u32,
    /// For the arithmetic with which string functions test the result of `pmovmskb`. Only
    /// [`Test::Equal`] is refined, and only while an operand is known by bits.
    pub is_incidental: bool,
}

/// All that an operand can be, whatever the secret. Unsigned.
#[derive(Clone, Copy)]
struct Values {
    least: u64,
    most: u64,
    /// The bits that are those of `least` in every value.
    fixed: u64,
}

impl Values {
    fn with_secret_bits(value: u64, secret: u64, all: u64) -> Self {
        Self { least: value & !secret & all, most: (value | secret) & all, fixed: !secret & all }
    }

    /// Nothing is mapped at 0.
    fn of_offset_pointer(value: u64) -> Self {
        let least = value.saturating_sub(SMALL).max(1).min(value);
        Self { least, most: value.saturating_add(SMALL), fixed: 0 }
    }

    /// `sign` is the value of the highest bit.
    fn signed(self, sign: u64) -> [i128; 2] {
        let extend = |value: u64| i128::from(value ^ sign) - i128::from(sign);
        match (self.least ^ self.most) & sign {
            0 => [self.least, self.most].map(extend),
            _ => [sign, sign - 1].map(extend),
        }
    }
}

impl Comparison {
    /// The set of general registers that it reads.
    pub fn registers(&self) -> u64 {
        self.sides.iter().fold(0, |set, side| match side {
            Side::Register(place) => set | place.cell.bit(),
            Side::LowBits(cell) => set | cell.bit(),
            _ => set,
        })
    }

    /// The set of registers in which it looks for offset pointers.
    pub fn pointers(&self) -> u64 {
        if self.kind == Kind::Difference && self.len == 8 { self.registers() } else { 0 }
    }

    #[inline]
    pub fn applies(&self, loaded: u64, registers: &Registers) -> bool {
        match self.is_incidental {
            true => registers.known_by_bit & self.registers() != 0,
            false => loaded != 0 || registers.any_steers(self.registers()),
        }
    }

    /// Before the steps run: the taint of [`Cell::CONDITIONS`]. It looks at no summary but the offset
    /// pointers, unless an operand is known by bits.
    #[inline(never)]
    pub fn secret_conditions(
        &self,
        load: Option<&Address>,
        loaded: u64,
        registers: &Registers,
        machine: &impl Machine,
    ) -> u64 {
        let all = ones(8 * self.len);
        let values_of = |side| match side {
            Side::Constant(value) => Values::with_secret_bits(value, 0, all),
            Side::Register(Place { cell, offset, .. }) => {
                let value = machine.general(cell.index());
                if registers.offset_pointers & self.pointers() & cell.bit() != 0 {
                    return Values::of_offset_pointer(value);
                }
                let [value, secret] =
                    [value, registers.secret_bits(cell)].map(|it| it >> (8 * offset));
                Values::with_secret_bits(value, secret, all)
            }
            Side::LowBits(count) => {
                let mask = ones((machine.general(count.index()) as u8).into());
                Values::with_secret_bits(mask, all_if(registers.get(count) & 1 != 0), all)
            }
            Side::Memory => {
                let mut bytes = [0; 8];
                let part = &mut bytes[..self.len as usize];
                let is_read = load.is_some_and(|at| machine.read(at.resolve(machine), part));
                let secret = if is_read { spread_to_bits(loaded) } else { all };
                Values::with_secret_bits(u64::from_le_bytes(bytes), secret, all)
            }
        };
        let (left, right) = (values_of(self.sides[0]), values_of(self.sides[1]));
        let sign = all ^ all >> 1;
        match self.kind {
            Kind::Difference if self.sides[0] == self.sides[1] => 0,
            Kind::Difference => undecided(left, right, sign),
            Kind::Conjunction => {
                let (least, most) = (left.least & right.least, left.most & right.most);
                let both = Values::with_secret_bits(least, least ^ most, all);
                undecided(both, Values::with_secret_bits(0, 0, all), sign)
            }
        }
    }

    /// After the steps.
    pub fn conclude(&self, secret_conditions: u64, registers: &mut Registers) {
        let taint = match self.is_incidental {
            true => registers.get(Cell::CONDITIONS) & (secret_conditions | !Test::Equal.bit()),
            false => secret_conditions,
        };
        registers.set(Cell::CONDITIONS, taint);
    }
}

/// The tests of `left - right` that can go either way.
fn undecided(left: Values, right: Values, sign: u64) -> u64 {
    let differences = |[least, most]: [i128; 2], [low, high]: [i128; 2]| [least - high, most - low];
    let [unsigned_left, unsigned_right] =
        [left, right].map(|it| [it.least, it.most].map(i128::from));
    let unsigned = differences(unsigned_left, unsigned_right);
    let signed = differences(left.signed(sign), right.signed(sign));
    let crosses = |[least, most]: [i128; 2], limit: i128| least < limit && limit <= most;
    let bits_differ = (left.least ^ right.least) & left.fixed & right.fixed != 0;
    let is_undecided = |test: &Test| match test {
        Test::Below => crosses(unsigned, 0),
        Test::NotAbove => crosses(unsigned, 1),
        Test::Equal => !bits_differ && (crosses(unsigned, 0) || crosses(unsigned, 1)),
        Test::Negative => signed[0] >> sign.ilog2() != signed[1] >> sign.ilog2(),
        Test::Less => crosses(signed, 0),
        Test::NotGreater => crosses(signed, 1),
    };
    Test::EACH.into_iter().filter(is_undecided).fold(0, |taint, test| taint | test.bit())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: u64 = 0xf;
    const SIGN: u64 = 8;

    /// The tests that hold, as the processor would find them on four bits.
    fn outcomes(left: u64, right: u64) -> u64 {
        let (low, high) = (left ^ SIGN, right ^ SIGN);
        let holds = |test: &Test| match test {
            Test::Below => left < right,
            Test::NotAbove => left <= right,
            Test::Equal => left == right,
            Test::Negative => left.wrapping_sub(right) & SIGN != 0,
            Test::Less => low < high,
            Test::NotGreater => low <= high,
        };
        Test::EACH.into_iter().filter(holds).fold(0, |set, test| set | test.bit())
    }

    #[test]
    fn every_test_that_a_secret_can_turn_is_undecided_and_an_order_only_then() {
        let orders = Test::Below.bit() | Test::NotAbove.bit();
        for case in 0..1 << 16 {
            let [left, left_secret, right, right_secret] = [0, 4, 8, 12].map(|at| case >> at & ALL);
            let others = |value: u64, secret: u64| {
                (0..=ALL).filter(move |other| (other ^ value) & !secret == 0)
            };
            let turned = others(left, left_secret)
                .flat_map(|one| others(right, right_secret).map(move |other| outcomes(one, other)))
                .fold(0, |set, other| set | other ^ outcomes(left, right));
            let [left, right] = [(left, left_secret), (right, right_secret)]
                .map(|(value, secret)| Values::with_secret_bits(value, secret, ALL));
            let found = undecided(left, right, SIGN);
            assert_eq!((turned & !found, found & !turned & orders), (0, 0), "{case:#06x}");
        }
    }
}
