//! The places in `cfx_abi::tags::Tags`.

use core::fmt;
use core::ops::{BitAnd, BitOr, BitOrAssign, Sub};

use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::Register;

use crate::Address;
use crate::guards::Probe;

/// Something that has tags of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u8);

impl Slot {
    pub const FLAGS: Self = Self(Gpr::RSP.0);
    pub const X87: Self = Self(56);
    /// Public while every high half of a vector register is zero.
    pub const HIGH_HALVES: Self = Self(57);
    /// The memory operand.
    pub const OPERAND: Self = Self(58);
    /// Public while the stack pointer is a multiple of 8. It has no place in memory.
    pub const STACK: Self = Self(59);

    /// `None` for the stack pointer, which is never secret.
    pub fn gpr(register: Gpr) -> Option<Self> {
        (register != Gpr::RSP).then_some(Self(register.0))
    }

    pub fn low_half(register: Vector) -> Self {
        Self(16 + register.0)
    }

    pub fn high_half(register: Vector) -> Self {
        Self(32 + register.0)
    }

    pub fn opmask(register: Register) -> Option<Self> {
        register.is_k().then(|| Self(48 + register.number() as u8))
    }

    pub fn is_general(self) -> bool {
        self.0 < 16 && self != Self::FLAGS
    }

    pub fn address(self) -> Address {
        let (number, vectors) = (usize::from(self.0 % 16), thread!(block.tags.vectors));
        match self {
            Self(..16) => thread!(block.tags.general).plus(number),
            Self(..32) => vectors.plus(4 * number),
            Self(..48) => vectors.plus(4 * number + 2),
            Self(..56) => thread!(block.tags.opmasks).plus(number),
            Self::X87 => thread!(block.tags.x87),
            Self::HIGH_HALVES => thread!(block.tags.high_halves),
            _ => {
                debug_assert_eq!(self, Self::OPERAND);
                thread!(block.tags.operand)
            }
        }
    }

    /// In bytes.
    pub fn size(self) -> usize {
        match self {
            Self(16..48) => 2,
            Self::OPERAND => 4,
            _ => 1,
        }
    }

    pub fn all_bits(self) -> u32 {
        ones(8 * self.size())
    }

    pub fn whole(self) -> Lanes {
        Lanes { slot: self, bits: self.all_bits() }
    }

    /// The slots that hold the tags of `size` bytes from this one's start.
    pub fn covering(self, size: usize) -> Slots {
        let has_high_half = size > 16 && self != Self::OPERAND;
        Slots(1 << self.0 | u64::from(has_high_half) << 16 << self.0)
    }
}

/// The tags of this many secret bytes, up to 32.
pub(crate) fn ones(bytes: usize) -> u32 {
    !u32::MAX.unbounded_shl(bytes as u32)
}

/// Some of a slot's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    pub slot: Slot,
    pub bits: u32,
}

impl Lanes {
    /// None for a register that has no tags, and two for both halves of a vector.
    pub fn of(register: Register) -> impl Iterator<Item = Self> {
        let general = Gpr::containing(register).and_then(Slot::gpr).map(|slot| {
            let is_high_byte = (Register::AH..=Register::BH).contains(&register);
            Self { slot, bits: ones(register.size()) << u32::from(is_high_byte) }
        });
        let vector = Vector::containing(register);
        let high = vector.filter(|_| !register.is_xmm()).map(Slot::high_half);
        let others = [vector.map(Slot::low_half), high, Slot::opmask(register)];
        general.into_iter().chain(others.into_iter().flatten().map(Slot::whole))
    }

    pub fn is_whole(self) -> bool {
        self.bits == self.slot.all_bits()
    }

    pub fn probe(self) -> Probe {
        let bits = (!self.is_whole()).then_some(self.bits);
        Probe { address: self.slot.address(), size: self.slot.size(), bits }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Slots(u64);

impl Slots {
    pub const NONE: Self = Self(0);
    /// Those of the general registers and the flags, whose tags lie side by side.
    pub const GENERAL: Self = Self(0xffff);
    /// Those that count as live throughout.
    pub const ALWAYS_LIVE: Self = Self(0xff << 48).with(Slot::X87);
    /// Those of the program's registers.
    pub const REGISTERS: Self = Self((1 << (Slot::X87.0 + 1)) - 1);
    pub const ALL: Self = Self((1 << (Slot::STACK.0 + 1)) - 1);

    /// Those that matter where these registers are live.
    pub fn live(registers: RegisterSet) -> Self {
        Self::from(registers) | Self::ALWAYS_LIVE | Slot::HIGH_HALVES | Slot::STACK
    }

    pub const fn with(self, slot: Slot) -> Self {
        Self(self.0 | 1 << slot.0)
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn has(self, slot: Slot) -> bool {
        self.overlaps(slot.into())
    }

    pub fn overlaps(self, other: Self) -> bool {
        !(self & other).is_empty()
    }

    pub fn iter(self) -> impl Iterator<Item = Slot> {
        let mut rest = self.0;
        core::iter::from_fn(move || {
            let slot = (rest != 0).then(|| Slot(rest.trailing_zeros() as u8));
            rest &= rest.wrapping_sub(1);
            slot
        })
    }
}

impl From<Slot> for Slots {
    fn from(slot: Slot) -> Self {
        Self(1 << slot.0)
    }
}

impl From<RegisterSet> for Slots {
    fn from(registers: RegisterSet) -> Self {
        let others = registers - RegisterSet::FLAGS - RegisterSet::gpr(Gpr::RSP);
        Self(others.bits() | u64::from(registers.overlaps(RegisterSet::FLAGS)) << Slot::FLAGS.0)
    }
}

impl FromIterator<Slot> for Slots {
    fn from_iter<I: IntoIterator<Item = Slot>>(slots: I) -> Self {
        slots.into_iter().fold(Self::NONE, |set, slot| set | slot)
    }
}

impl<T: Into<Self>> BitOr<T> for Slots {
    type Output = Self;

    fn bitor(self, other: T) -> Self {
        Self(self.0 | other.into().0)
    }
}

impl<T: Into<Self>> BitOrAssign<T> for Slots {
    fn bitor_assign(&mut self, other: T) {
        *self = *self | other;
    }
}

impl BitAnd for Slots {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl<T: Into<Self>> Sub<T> for Slots {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        Self(self.0 & !other.into().0)
    }
}

impl fmt::Debug for Slots {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|slot| match slot {
            Slot::FLAGS => write!(formatter, " flags"),
            Slot(number @ ..16) => write!(formatter, " {:?}", Gpr(number).full()),
            Slot(number @ ..32) => write!(formatter, " low{}", number % 16),
            Slot(number @ ..48) => write!(formatter, " high{}", number % 16),
            Slot(number @ ..56) => write!(formatter, " k{}", number % 16),
            Slot::X87 => write!(formatter, " x87"),
            Slot::HIGH_HALVES => write!(formatter, " high-halves"),
            Slot::OPERAND => write!(formatter, " operand"),
            _ => write!(formatter, " stack"),
        })
    }
}
