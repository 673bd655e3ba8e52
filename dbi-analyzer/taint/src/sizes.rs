//! Recognizes the size that an allocator is asked for, and makes it public.
//!
//! Otherwise one secret length spreads through the chunk headers of the whole heap. Stripped and static
//! programs name no `malloc`, so it is known by how it guards against overflow, which translation keeps.

use core::ops::RangeInclusive;

use crate::machine::Machine;
use crate::pointers::SMALL;
use crate::registers::{Cell, Registers};

/// What glibc adds to a request before rounding it down: a header of 8 bytes, and 15 for alignment.
pub const GLIBC_PADDING: u64 = 23;

/// musl refuses what comes within a page or two of `PTRDIFF_MAX`.
pub const MUSL_LIMITS: RangeInclusive<u64> = i64::MAX as u64 - 0x2000..=i64::MAX as u64 - 0x1000;

#[derive(Clone, Copy, Debug)]
pub enum SizeCheck {
    /// `test r, r`, with which glibc refuses a request above `PTRDIFF_MAX`.
    Sign(Cell),
    /// The addition of [`GLIBC_PADDING`].
    Pad(Cell),
    Compare([Cell; 2]),
}

/// A request that has just become public.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    value: u64,
    taint: u64,
}

impl SizeCheck {
    pub fn registers(self) -> u64 {
        match self {
            Self::Sign(cell) | Self::Pad(cell) => cell.bit(),
            Self::Compare([left, right]) => left.bit() | right.bit(),
        }
    }

    /// Before the steps run, if one of the registers is secret.
    #[inline(never)]
    pub fn apply(self, registers: &mut Registers, machine: &impl Machine) {
        let value = |cell: Cell| machine.general(cell.index());
        let is_limit = |cell| registers.get(cell) == 0 && MUSL_LIMITS.contains(&value(cell));
        let request = match self {
            Self::Sign(cell) => return registers.last_tested = value(cell),
            Self::Pad(cell) if registers.last_tested == value(cell) => cell,
            Self::Compare([request, limit]) | Self::Compare([limit, request])
                if is_limit(limit) =>
            {
                request
            }
            _ => return,
        };
        if value(request) <= SMALL {
            registers.last_tested = u64::MAX;
            registers.new_size =
                Some(Size { value: value(request), taint: registers.get(request) });
            registers.publish(request);
        }
    }
}

impl Registers {
    /// Makes the other copies of a new size public as well. `value` gives each register that it knows.
    #[inline]
    pub fn publish_copies_of_size(&mut self, value: impl Fn(usize) -> Option<u64>) {
        let Some(size) = self.new_size else { return };
        self.new_size = None;
        for number in 0..16 {
            let cell = Cell::general(number);
            if self.get(cell) == size.taint && value(number) == Some(size.value) {
                self.publish(cell);
            }
        }
    }

    /// Rules pass over public registers, and so would never clear an origin that stayed behind.
    fn publish(&mut self, cell: Cell) {
        self.set(cell, 0);
        self.forget_origins(cell.bit() as u16);
    }
}
