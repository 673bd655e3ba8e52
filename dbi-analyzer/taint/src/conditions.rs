//! The bytes of [`Cell::CONDITIONS`]: which conditions of a branch a secret decides.
//!
//! Translated code saves the status flags in one byte, with `lahf`. So that it computes no more secrets
//! than the original, values that are made from flags take the taint of [`Cell::STATUS`] as a whole.
//! Branches make no value, and look closer: the `dec` that ends a loop of `adc` leaves ZF public.

use iced_x86::{ConditionCode, RflagsBits};

use crate::registers::{Cell, Place, Registers, all_if};

/// Each stands for its opposite too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Test {
    Below,
    NotAbove,
    Equal,
    Negative,
    Less,
    NotGreater,
}

pub(crate) const ALL: Place = Place::low(Cell::CONDITIONS, Test::EACH.len() as u8);

impl Test {
    pub const EACH: [Self; 6] =
        [Self::Below, Self::NotAbove, Self::Equal, Self::Negative, Self::Less, Self::NotGreater];

    pub fn flags(self) -> u32 {
        use RflagsBits as Bits;
        match self {
            Self::Below => Bits::CF,
            Self::NotAbove => Bits::CF | Bits::ZF,
            Self::Equal => Bits::ZF,
            Self::Negative => Bits::SF,
            Self::Less => Bits::SF | Bits::OF,
            Self::NotGreater => Bits::SF | Bits::OF | Bits::ZF,
        }
    }

    pub fn place(self) -> Place {
        Place { cell: Cell::CONDITIONS, offset: self as u8, len: 1 }
    }

    /// Its bit in the cell's taint.
    pub fn bit(self) -> u64 {
        1 << self as u8
    }
}

/// Where the taint of a branch's condition is.
pub(crate) fn place_of(condition: ConditionCode) -> Option<Place> {
    use ConditionCode as C;
    Some(match condition {
        C::None => return None,
        C::o | C::no => Place::low(Cell::OVERFLOW, 1),
        C::p | C::np => Place::low(Cell::STATUS, 1),
        C::b | C::ae => Test::Below.place(),
        C::be | C::a => Test::NotAbove.place(),
        C::e | C::ne => Test::Equal.place(),
        C::s | C::ns => Test::Negative.place(),
        C::l | C::ge => Test::Less.place(),
        C::le | C::g => Test::NotGreater.place(),
    })
}

impl Registers {
    /// Replaces the taint of SF, ZF, AF, PF and CF, and that of OF.
    pub fn set_flags(&mut self, is_status_secret: bool, is_overflow_secret: bool) {
        self.set(Cell::STATUS, is_status_secret.into());
        self.set(Cell::OVERFLOW, is_overflow_secret.into());
        let signed = Test::Less.bit() | Test::NotGreater.bit();
        self.write(ALL, all_if(is_status_secret) | all_if(is_overflow_secret) & signed);
    }
}
