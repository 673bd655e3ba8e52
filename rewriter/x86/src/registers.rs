//! Sets of registers and status flags.

use core::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use iced_x86::{Register, RflagsBits};

/// A general register, by the processor's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpr(pub u8);

impl Gpr {
    pub const RAX: Self = Self(0);
    pub const RCX: Self = Self(1);
    pub const RDX: Self = Self(2);
    pub const RBX: Self = Self(3);
    pub const RSP: Self = Self(4);
    pub const RBP: Self = Self(5);
    pub const RSI: Self = Self(6);
    pub const RDI: Self = Self(7);
    pub const R11: Self = Self(11);

    pub fn containing(register: Register) -> Option<Self> {
        register.is_gpr().then(|| Self(register.full_register().number() as u8))
    }

    /// The register's low `size` bytes.
    pub fn sized(self, size: usize) -> Register {
        let number = u32::from(self.0);
        match size {
            1 if number < 4 => Register::AL + number,
            1 => Register::SPL + (number - 4),
            2 => Register::AX + number,
            4 => Register::EAX + number,
            _ => Register::RAX + number,
        }
    }

    pub fn full(self) -> Register {
        self.sized(8)
    }

    /// The narrowest form that holds `size` bytes and whose writes clear the rest.
    pub fn widened(self, size: usize) -> Register {
        self.sized(size.max(4))
    }
}

/// One of the sixteen vector registers of AVX2. Its *high half* is all that lies above its first 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vector(pub u8);

impl Vector {
    pub fn containing(register: Register) -> Option<Self> {
        (register.is_vector_register() && register.number() < 16)
            .then(|| Self(register.number() as u8))
    }

    pub fn xmm(self) -> Register {
        Register::XMM0 + u32::from(self.0)
    }

    pub fn ymm(self) -> Register {
        Register::YMM0 + u32::from(self.0)
    }

    pub fn sized(self, size: usize) -> Register {
        match size {
            ..=16 => self.xmm(),
            17..=32 => self.ymm(),
            _ => Register::ZMM0 + u32::from(self.0),
        }
    }
}

/// One bit for each general register, each half of a vector register and each status flag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RegisterSet(u64);

impl RegisterSet {
    const LOW_SHIFT: u32 = 16;
    const HIGH_SHIFT: u32 = 32;
    const FLAG_SHIFT: u32 = 48;

    pub const NONE: Self = Self(0);
    pub const GPRS: Self = Self(0xffff);
    /// RBX, RBP and R12 to R15.
    pub const CALLEE_SAVED: Self = Self(0xf028);
    pub const LOW_HALVES: Self = Self(0xffff << Self::LOW_SHIFT);
    pub const HIGH_HALVES: Self = Self(0xffff << Self::HIGH_SHIFT);
    pub const VECTORS: Self = Self(Self::LOW_HALVES.0 | Self::HIGH_HALVES.0);
    pub const FLAGS: Self = Self::flags(u32::MAX);
    pub const ALL: Self = Self(Self::GPRS.0 | Self::VECTORS.0 | Self::FLAGS.0);

    pub const fn gpr(register: Gpr) -> Self {
        Self(1 << register.0)
    }

    pub const fn low_half(register: Vector) -> Self {
        Self(1 << Self::LOW_SHIFT << register.0)
    }

    pub const fn high_half(register: Vector) -> Self {
        Self(1 << Self::HIGH_SHIFT << register.0)
    }

    pub const fn vector(register: Vector) -> Self {
        Self(Self::low_half(register).0 | Self::high_half(register).0)
    }

    /// The vector registers from `first` up.
    pub const fn vectors_from(first: Vector) -> Self {
        let numbers = 0xffff >> first.0 << first.0;
        Self(numbers << Self::LOW_SHIFT | numbers << Self::HIGH_SHIFT)
    }

    /// The status flags among iced's `RflagsBits`.
    pub const fn flags(bits: u32) -> Self {
        use RflagsBits as F;
        Self(((bits & (F::OF | F::SF | F::ZF | F::AF | F::CF | F::PF)) as u64) << Self::FLAG_SHIFT)
    }

    /// The same, and the high half of each vector register whose low half is in it.
    pub fn with_high_halves(self) -> Self {
        self | Self((self & Self::LOW_HALVES).0 << (Self::HIGH_SHIFT - Self::LOW_SHIFT))
    }

    pub fn gprs(self) -> impl Iterator<Item = Gpr> {
        (0..16).map(Gpr).filter(move |register| self.overlaps(Self::gpr(*register)))
    }

    /// Those of which it holds either half.
    pub fn vectors(self) -> impl Iterator<Item = Vector> {
        (0..16).map(Vector).filter(move |register| self.overlaps(Self::vector(*register)))
    }

    /// General registers from bit 0, low halves from bit 16, high halves from bit 32, and then the flags.
    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn contains(self, other: Self) -> bool {
        (other - self).is_empty()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for RegisterSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for RegisterSet {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for RegisterSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for RegisterSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
