//! How compiled code sees a thread's [`Registers`].

use core::mem::offset_of;

use iced_x86::MemoryOperand;

use super::{STATE, at};
use crate::registers::{Cell, Registers};

/// Compiled code changes the cells in place, but keeps none of the sets that summarize them.
#[derive(Clone, Copy)]
pub struct Loan {
    /// The offset pointers, and above them the masked registers.
    pub origins: u32,
    /// The general registers of which more is known than compiled code can follow. It counts on offset
    /// pointers being public and on masked registers being secret.
    pub refused: u16,
}

impl Loan {
    /// Brings the general and the vector registers within a one-byte displacement.
    pub const BIAS: usize = offset_of!(Registers, cells) + 128;
}

impl Registers {
    /// Before compiled code runs.
    #[inline]
    pub fn lend(&self) -> Loan {
        let odd = self.offset_pointers & self.tainted | self.masked & !self.tainted;
        Loan {
            origins: (offset_bits(self.offset_pointers) | masked_bits(self.masked)) as u32,
            refused: (self.known_by_bit | odd) as u16,
        }
    }

    /// After it has run, and before any other use.
    pub fn take_back(&mut self, origins: u32) {
        self.tainted = self.cells.iter().rfold(0, |set, &taint| set << 1 | u64::from(taint != 0));
        self.learn_origins(origins);
    }

    #[inline]
    pub(super) fn learn_origins(&mut self, origins: u32) {
        (self.offset_pointers, self.masked) = ((origins & 0xffff).into(), (origins >> 16).into());
    }
}

/// For a set of cells, their bits in [`Loan::origins`].
pub fn offset_bits(cells: u64) -> i32 {
    (cells as u16).into()
}

pub fn masked_bits(cells: u64) -> i32 {
    offset_bits(cells) << 16
}

pub fn origin_bits(cells: u64) -> i32 {
    offset_bits(cells) | masked_bits(cells)
}

pub fn cell(cell: Cell) -> MemoryOperand {
    field(offset_of!(Registers, cells) + 8 * cell.index())
}

pub fn last_tested() -> MemoryOperand {
    field(offset_of!(Registers, last_tested))
}

fn field(offset: usize) -> MemoryOperand {
    at(STATE, offset as i64 - Loan::BIAS as i64)
}
