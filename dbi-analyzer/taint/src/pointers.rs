//! Keeps secret lengths from making the addresses of ordinary buffers secret.
//!
//! A public pointer to writable memory, plus a small secret, is an *offset pointer*. While it stays in
//! general registers, what is loaded through it is secret, and so is its distance from another pointer.
//! To every other use, storing above all, it is public. A pointer that a secret *selects*, by `cmov`,
//! bitwise logic or adding a masked difference, is an ordinary secret.

use crate::address::Address;
use crate::machine::Machine;
use crate::registers::{Cell, Registers};

/// No length or index is larger.
pub const SMALL: u64 = u32::MAX as u64;

#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Register(Cell),
    Memory,
    Constant,
}

/// What an instruction does with pointers, beyond its steps. Operands have 64 bits unless noted.
#[derive(Clone, Copy, Debug)]
pub enum Arithmetic {
    /// `mov` or `cmov` between registers.
    Copy,
    Add([Operand; 2]),
    Subtract([Operand; 2]),
    /// The difference of two pointers is often wanted as an `int`.
    Subtract32,
    Lea(Address),
    /// `and` with a variable.
    Mask,
}

#[derive(Clone, Copy, Debug)]
pub struct PointerRule {
    pub arithmetic: Arithmetic,
    pub output: Operand,
    /// The set of registers that it reads.
    pub inputs: u64,
}

/// What a result is, where the steps do not say all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    AsComputed,
    OffsetPointer,
    /// Secret in this many bytes.
    Distance(u32),
    /// A secret that may be zero or the difference of two pointers.
    Masked,
}

/// One input of a sum.
#[derive(Clone, Copy, Default)]
pub struct Term {
    pub value: u64,
    pub is_secret: bool,
    pub is_offset_pointer: bool,
    pub is_masked: bool,
}

impl Term {
    pub fn of_register(cell: Cell, registers: &Registers, machine: &impl Machine) -> Self {
        Self {
            value: machine.general(cell.index()),
            is_secret: registers.get(cell) != 0,
            is_offset_pointer: registers.offset_pointers & cell.bit() != 0,
            is_masked: registers.masked & cell.bit() != 0,
        }
    }

    /// Whether `self` is a pointer that `offset` turns into an offset pointer, or leaves one.
    pub fn moves_by(self, offset: Self, machine: &impl Machine) -> bool {
        if !offset.is_secret {
            return self.is_offset_pointer;
        }
        !self.is_secret
            && !offset.is_masked
            && (offset.value as i64).unsigned_abs() <= SMALL
            && (self.is_offset_pointer || machine.is_writable(self.value))
    }
}

impl PointerRule {
    /// Before the steps run. `load` is the memory operand, and `loaded` its taint.
    #[inline(never)]
    pub fn outcome(
        &self,
        load: Option<&Address>,
        loaded: u64,
        registers: &Registers,
        machine: &impl Machine,
    ) -> Outcome {
        let has_offset_pointer = registers.offset_pointers & self.inputs != 0;
        let has_secret = loaded != 0 || registers.any(self.inputs);
        let term = |operand| match operand {
            Operand::Register(cell) => Term::of_register(cell, registers, machine),
            Operand::Memory => {
                let mut bytes = [0; 8];
                load.map(|at| machine.read(at.resolve(machine), &mut bytes));
                Term { value: u64::from_le_bytes(bytes), is_secret: loaded != 0, ..Term::default() }
            }
            Operand::Constant => Term::default(),
        };
        let is_offset_pointer = match self.arithmetic {
            Arithmetic::Mask if has_secret => return Outcome::Masked,
            Arithmetic::Copy if registers.masked & self.inputs != 0 => {
                return Outcome::Masked;
            }
            Arithmetic::Subtract32 if has_offset_pointer => return Outcome::Distance(4),
            Arithmetic::Mask | Arithmetic::Subtract32 => false,
            Arithmetic::Copy => has_offset_pointer && !has_secret,
            Arithmetic::Add([_, Operand::Constant])
            | Arithmetic::Subtract([_, Operand::Constant]) => has_offset_pointer,
            Arithmetic::Add(operands) => {
                let [left, right] = operands.map(term);
                left.moves_by(right, machine) || right.moves_by(left, machine)
            }
            Arithmetic::Subtract(operands) => {
                let [left, right] = operands.map(term);
                if right.is_offset_pointer || has_offset_pointer && machine.is_writable(right.value)
                {
                    return Outcome::Distance(8);
                }
                left.moves_by(right, machine) && !machine.is_writable(right.value)
            }
            Arithmetic::Lea(address) => address.is_offset_pointer(registers, machine),
        };
        if is_offset_pointer { Outcome::OffsetPointer } else { Outcome::AsComputed }
    }

    /// The general registers whose values [`Self::outcome`] asks for.
    pub fn needed_registers(&self) -> u64 {
        match self.arithmetic {
            Arithmetic::Add([_, Operand::Constant])
            | Arithmetic::Subtract([_, Operand::Constant]) => 0,
            Arithmetic::Add(_) | Arithmetic::Subtract(_) => self.inputs,
            Arithmetic::Lea(address) if address.is_sum() => self.inputs,
            _ => 0,
        }
    }
}
