//! Finds the instructions that compute pointers, or check an allocation's size.

use iced_x86::{ConditionCode, Mnemonic, OpKind, Register};

use super::builder::Builder;
use crate::address::Address;
use crate::pointers::{Arithmetic, Operand, PointerRule};
use crate::registers::Cell;
use crate::sizes::{GLIBC_PADDING, SizeCheck};

impl Builder<'_> {
    pub fn pointer_rule(&self) -> Option<PointerRule> {
        use Mnemonic::*;
        let mnemonic = self.instruction.mnemonic();
        let output = self.operand(0).filter(|_| self.general(0) != Some(Cell::RSP))?;
        let registers = || Some([self.general(0)?, self.general(1)?]);
        let operands = || Some([output, self.operand(1)?]);
        let both = (0..2).filter_map(|it| self.general(it)).fold(0, |set, it| set | it.bit());
        let (arithmetic, inputs) = match (mnemonic, self.width(0)) {
            // The result is zero.
            (Sub, _) if both.count_ones() == 1 && registers().is_some() => return None,
            (Sub, 4) => (Arithmetic::Subtract32, both),
            (_, width) if width != 8 => return None,
            (Mov, _) => (Arithmetic::Copy, registers()?[1].bit()),
            (Add | Inc, _) => (Arithmetic::Add(operands()?), both),
            (Sub | Dec, _) => (Arithmetic::Subtract(operands()?), both),
            (And, _) if self.constant().is_none() => (Arithmetic::Mask, both),
            (Lea, _) => {
                let address = Address::named_by(self.instruction);
                (Arithmetic::Lea(address), address.registers)
            }
            _ if self.instruction.condition_code() != ConditionCode::None
                && self.general(0).is_some() =>
            {
                let flags = Cell::STATUS.bit() | Cell::OVERFLOW.bit();
                (Arithmetic::Copy, both | flags)
            }
            _ => return None,
        };
        Some(PointerRule { arithmetic, output, inputs })
    }

    pub fn size_check(&self) -> Option<SizeCheck> {
        let instruction = self.instruction;
        let first = self.general(0).filter(|_| self.width(0) == 8)?;
        match instruction.mnemonic() {
            Mnemonic::Test if self.general(1) == Some(first) => Some(SizeCheck::Sign(first)),
            Mnemonic::Cmp => Some(SizeCheck::Compare([first, self.general(1)?])),
            Mnemonic::Add if self.constant() == Some(GLIBC_PADDING) => Some(SizeCheck::Pad(first)),
            Mnemonic::Lea
                if instruction.memory_displacement64() == GLIBC_PADDING
                    && instruction.memory_base().is_gpr64()
                    && instruction.memory_index() == Register::None =>
            {
                Some(SizeCheck::Pad(Cell::general(instruction.memory_base().number())))
            }
            _ => None,
        }
    }

    pub fn general(&self, operand: u32) -> Option<Cell> {
        match self.operand(operand)? {
            Operand::Register(cell) => Some(cell),
            _ => None,
        }
    }

    /// `None` for a register that is not a general one. The step of `inc` counts as a constant.
    fn operand(&self, operand: u32) -> Option<Operand> {
        if operand >= self.variables {
            return Some(Operand::Constant);
        }
        let register = self.instruction.op_register(operand);
        match self.instruction.op_kind(operand) {
            OpKind::Memory => Some(Operand::Memory),
            OpKind::Register if register.is_gpr() => {
                Some(Operand::Register(Cell::general(register.full_register().number())))
            }
            _ => None,
        }
    }
}
