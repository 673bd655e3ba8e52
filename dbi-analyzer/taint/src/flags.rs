//! The three bytes of [`Cell::STATUS`].
//!
//! Translated code saves the status flags in one byte, with `lahf`. So that it computes no more secrets
//! than the original, a value that is made from any of them takes the taint of [`ANY`]. Branches make no
//! value, and look closer: the `dec` that ends a loop of `adc` leaves a secret carry and a public ZF.

use iced_x86::RflagsBits;

use crate::registers::{Cell, Place, Registers, all_if};

/// Secret if one of the five may be. Only an instruction that replaces them all makes it public.
pub(crate) const ANY: Place = Place::low(Cell::STATUS, 1);
pub(crate) const CARRY: Place = Place { offset: 1, ..ANY };
/// SF, ZF, AF and PF.
pub(crate) const RESULT: Place = Place { offset: 2, ..ANY };
pub(crate) const WHOLE: Place = Place::low(Cell::STATUS, 3);

pub(crate) const RESULT_FLAGS: u32 =
    RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;

impl Registers {
    /// Gives SF, ZF, AF, PF and CF one taint.
    pub fn set_status(&mut self, is_secret: bool) {
        self.write(WHOLE, all_if(is_secret));
    }
}
