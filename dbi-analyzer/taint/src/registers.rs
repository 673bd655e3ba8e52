//! The taint of a thread's registers.

use iced_x86::Register;

use crate::sizes::Size;

/// The taint of `bytes` secret bytes, for up to 64 of them.
#[inline]
pub const fn ones(bytes: u32) -> u64 {
    !u64::MAX.unbounded_shl(bytes)
}

/// All ones if `secret`.
#[inline]
pub(crate) const fn all_if(secret: bool) -> u64 {
    if secret { u64::MAX } else { 0 }
}

/// The bits of the secret bytes of a word.
pub(crate) fn spread_to_bits(taint: u64) -> u64 {
    u64::from_le_bytes(core::array::from_fn(|byte| all_if(taint >> byte & 1 != 0) as u8))
}

/// Something that has a taint mask of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell(u8);

impl Cell {
    pub const RAX: Self = Self(0);
    pub const RCX: Self = Self(1);
    pub const RDX: Self = Self(2);
    pub const RBX: Self = Self(3);
    pub const RSP: Self = Self(4);
    pub const RBP: Self = Self(5);
    pub const RSI: Self = Self(6);
    pub const RDI: Self = Self(7);
    pub const R11: Self = Self(11);
    const FIRST_VECTOR: u8 = 16;
    const FIRST_OPMASK: u8 = 48;
    /// All x87 and MMX registers and the x87 status word, as one byte.
    pub const X87: Self = Self(56);
    /// OF. The flags form two groups because translated code saves them with `seto` and `lahf`.
    pub const OVERFLOW: Self = Self(57);
    /// SF, ZF, AF, PF and CF, as one byte.
    pub const STATUS: Self = Self(58);
    /// The memory operand that the current instruction reads.
    pub(crate) const LOADED: Self = Self(59);
    /// The memory operand that the current instruction writes.
    pub(crate) const STORED: Self = Self(60);

    /// The flags once more, as branches see them: see [`crate::conditions`].
    pub const CONDITIONS: Self = Self(61);

    /// A general register by its number in the instruction encoding.
    pub const fn general(number: usize) -> Self {
        Self(number as u8 % 16)
    }

    pub const fn vector(number: usize) -> Self {
        Self(Self::FIRST_VECTOR + number as u8 % 32)
    }

    #[inline]
    pub(crate) fn all_in(mut set: u64) -> impl Iterator<Item = Self> {
        core::iter::from_fn(move || {
            let cell = (set != 0).then(|| Self(set.trailing_zeros() as u8));
            set &= set.wrapping_sub(1);
            cell
        })
    }

    /// For a general register, its number.
    pub const fn index(self) -> usize {
        self.0 as usize % 64
    }

    /// This cell in a set of cells.
    pub(crate) const fn bit(self) -> u64 {
        1 << self.index()
    }
}

/// Consecutive bytes of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub cell: Cell,
    pub offset: u8,
    pub len: u8,
}

impl Place {
    pub const fn low(cell: Cell, len: u8) -> Self {
        Self { cell, offset: 0, len }
    }

    /// `None` for the registers that hold no data: segments, control registers and the like.
    pub fn of(register: Register) -> Option<Self> {
        let len = register.size() as u8;
        if register.is_gpr() {
            let offset = (Register::AH..=Register::BH).contains(&register).into();
            Some(Self { cell: Cell::general(register.full_register().number()), offset, len })
        } else if register.is_vector_register() {
            Some(Self::low(Cell::vector(register.number()), len))
        } else if register.is_k() {
            Some(Self::low(Cell(Cell::FIRST_OPMASK + register.number() as u8), len))
        } else {
            (register.is_st() || register.is_mm()).then_some(Self::low(Cell::X87, 1))
        }
    }

    /// The bytes of the cell above this place.
    pub const fn above(self) -> Self {
        let end = self.offset + self.len;
        Self { cell: self.cell, offset: end, len: 64 - end }
    }
}

#[derive(Clone, Debug)]
pub struct Registers {
    pub(crate) cells: [u64; 64],
    /// The set of cells that are not zero.
    pub(crate) tainted: u64,
    /// The set of public general registers that hold an offset pointer: see [`crate::pointers`].
    pub(crate) offset_pointers: u64,
    /// The set of secret general registers that `and` with a variable has produced.
    pub(crate) masked: u64,
    /// The set of secret general registers for which `bits` says more: see [`crate::lanes`].
    pub(crate) known_by_bit: u64,
    bits: [u64; 16],
    /// The secret whose sign was tested last, or `u64::MAX`, which is no size.
    pub(crate) last_tested: u64,
    pub(crate) new_size: Option<Size>,
}

impl Default for Registers {
    fn default() -> Self {
        Self {
            cells: [0; 64],
            tainted: 0,
            offset_pointers: 0,
            masked: 0,
            known_by_bit: 0,
            bits: [0; 16],
            last_tested: u64::MAX,
            new_size: None,
        }
    }
}

/// Leaves out what no later rule can see.
impl PartialEq for Registers {
    fn eq(&self, other: &Self) -> bool {
        let lasting = !(Cell::LOADED.bit() | Cell::STORED.bit());
        let summary = |it: &Self| {
            let origins = [it.offset_pointers, it.masked, it.known_by_bit];
            (it.tainted & lasting, origins, it.last_tested, it.new_size)
        };
        summary(self) == summary(other)
            && Cell::all_in(lasting).all(|cell| self.get(cell) == other.get(cell))
            && Cell::all_in(0xffff).all(|cell| self.secret_bits(cell) == other.secret_bits(cell))
    }
}

impl Registers {
    #[inline]
    pub fn get(&self, cell: Cell) -> u64 {
        self.cells[cell.index()]
    }

    /// The stack pointer stays public whatever is written to it: otherwise every local would be secret.
    #[inline]
    pub fn set(&mut self, cell: Cell, taint: u64) {
        let taint = if cell == Cell::RSP { 0 } else { taint };
        self.cells[cell.index()] = taint;
        self.tainted = self.tainted & !cell.bit() | u64::from(taint != 0) << cell.index();
    }

    #[inline]
    pub(crate) fn any(&self, cells: u64) -> bool {
        self.tainted & cells != 0
    }

    /// Whether a secret decides an address that is computed from these cells.
    #[inline]
    pub fn any_steers(&self, cells: u64) -> bool {
        (self.tainted | self.offset_pointers) & cells != 0
    }

    #[inline]
    pub(crate) fn knows_origins(&self, cells: u64) -> bool {
        (self.offset_pointers | self.masked | self.known_by_bit) & cells != 0
    }

    /// Drops what is known about general registers beyond their taint.
    #[inline]
    pub fn forget_origins(&mut self, registers: u16) {
        self.offset_pointers &= !u64::from(registers);
        self.masked &= !u64::from(registers);
        self.known_by_bit &= !u64::from(registers);
    }

    /// For a general register.
    pub(crate) fn secret_bits(&self, cell: Cell) -> u64 {
        if self.known_by_bit & self.tainted & cell.bit() != 0 {
            return self.bits[cell.index() % 16];
        }
        spread_to_bits(self.get(cell))
    }

    pub(crate) fn set_secret_bits(&mut self, cell: Cell, bits: u64) {
        let bytes = (0..8).filter(|byte| (bits >> (8 * byte)) as u8 != 0);
        self.set(cell, bytes.fold(0, |taint, byte| taint | 1 << byte));
        self.bits[cell.index() % 16] = bits;
        self.known_by_bit |= self.tainted & cell.bit();
    }

    #[inline]
    pub(crate) fn read(&self, place: Place) -> u64 {
        self.get(place.cell) >> place.offset & ones(place.len.into())
    }

    #[inline]
    pub(crate) fn write(&mut self, place: Place, taint: u64) {
        let bytes = ones(place.len.into()) << place.offset;
        self.set(place.cell, self.get(place.cell) & !bytes | taint << place.offset & bytes);
    }
}
