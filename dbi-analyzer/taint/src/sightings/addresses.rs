//! Describes an access through a secret address.

use iced_x86::Register;

use super::Sighting;
use crate::address::Address;
use crate::machine::Machine;
use crate::pointers::SMALL;
use crate::registers::{Cell, Place, Registers, ones};
use crate::rule::Rule;

/// One execution's accesses through secret addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The least and the most of the elements' first bytes.
    pub least: u64,
    pub most: u64,
    pub element_len: u32,
    /// How many addresses the secret picked.
    pub choices: u32,
    /// The secret general registers of the address, as bits by number.
    pub registers: u16,
    /// The value of the only secret register, unless that may be a pointer.
    pub index: Option<i64>,
    /// The most bytes from the first to the last, whatever the registers' secret bytes hold.
    pub reach: u64,
    pub stack_pointer: u64,
}

impl Access {
    pub(crate) fn join(self, other: Self) -> Self {
        Self {
            least: self.least.min(other.least),
            most: self.most.max(other.most),
            choices: self.choices + other.choices,
            registers: self.registers | other.registers,
            index: None,
            reach: self.reach.max(other.reach),
            ..self
        }
    }

    /// With a further part of the address that has this taint and is multiplied by `scale`.
    pub(crate) fn moved_by(self, taint: u64, scale: u8) -> Self {
        let farthest = largest_change(taint).saturating_mul(scale.into());
        Self { reach: self.reach.saturating_add(farthest), index: None, ..self }
    }
}

/// Of a number whose secret bytes are `taint`.
fn largest_change(taint: u64) -> u64 {
    ones(8 * (u64::BITS - taint.leading_zeros()))
}

impl Rule {
    /// Tells the machine if a secret decides the address.
    #[inline(never)]
    pub(crate) fn report_address(&self, registers: &Registers, machine: &mut impl Machine) {
        let Some(at) = &self.steerable else { return };
        let access = at.access(at.resolve(machine), registers, machine);
        if access.registers != 0 {
            machine.sight(Sighting::Access(access));
        }
    }
}

impl Address {
    /// `address` is what the operand resolves to.
    #[inline(always)]
    pub(crate) fn access(
        &self,
        address: u64,
        registers: &Registers,
        machine: &impl Machine,
    ) -> Access {
        let (mut secret, mut reach) = (0, u64::from(self.len.max(1)));
        self.for_each_term(|place, scale| {
            let change = match registers.offset_pointers & place.cell.bit() {
                0 => largest_change(registers.get(place.cell) & ones(place.len.into())),
                _ => 2 * SMALL,
            };
            secret |= u64::from(change != 0) << place.cell.index();
            reach = reach.saturating_add(change.saturating_mul(scale));
        });
        let is_plain = secret.is_power_of_two() && registers.offset_pointers & secret == 0;
        Access {
            least: address,
            most: address,
            element_len: self.len.max(1),
            choices: 1,
            registers: secret as u16,
            index: is_plain.then(|| self.as_index(secret, address, machine)).flatten(),
            reach,
            stack_pointer: machine.general(Cell::RSP.index()),
        }
    }

    /// Each register with at least its factor.
    #[inline(always)]
    fn for_each_term(&self, mut visit: impl FnMut(Place, u64)) {
        self.base.inspect(|place| visit(*place, 1));
        self.index.inspect(|place| visit(*place, self.scale.into()));
        self.bit_offset.inspect(|place| visit(*place, 1));
    }

    /// A program that is not position-independent has small pointers, but they still make up most of
    /// the address.
    #[inline(always)]
    fn as_index(&self, register: u64, address: u64, machine: &impl Machine) -> Option<i64> {
        if self.bit_offset.is_some() || self.wraps_at_32_bits {
            return None;
        }
        let (mut value, mut factor) = (0, 0);
        self.for_each_term(|place, scale| {
            if place.cell.bit() == register {
                value = machine.general(place.cell.index()) & ones(8 * u32::from(place.len));
                factor += scale as i64;
            }
        });
        let value = i64::from(i32::try_from(value as i64).ok()?);
        let added = value * factor;
        let masks = if self.segment == Register::GS { machine.gs_base() } else { 0 };
        let rest = (address.wrapping_sub(masks) as i64).wrapping_sub(added);
        (added.abs() < rest).then_some(value)
    }
}
