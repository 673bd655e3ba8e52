//! The rule that fits any instruction: every output depends on every input.

use iced_x86::{CpuidFeature, EncodingKind, Mnemonic, OpAccess, OpKind, Register};

use super::builder::Builder;
use super::{may_read, may_write};
use crate::registers::{Cell, Place};
use crate::steps::{Step, Steps};

const X87: Place = Place::low(Cell::X87, 1);

impl Builder<'_> {
    pub fn default_rule(&self) -> Steps {
        let mut steps = Steps::default();
        self.read_all(&mut steps);
        self.write_all(&mut steps);
        steps
    }

    /// Makes the whole accumulator depend on every input.
    pub fn read_all(&self, steps: &mut Steps) {
        if !self.info.used_memory().is_empty() {
            steps.push(Step::Spread { from: Place::low(Cell::LOADED, 64), at: 0 });
        }
        // iced takes its destination for a pure output.
        if self.instruction.mnemonic() == Mnemonic::Insertq {
            self.copy(steps, 0, 0);
            steps.push(Step::Smear);
        }
        for used in self.info.used_registers() {
            if may_read(used.access())
                && !self.only_addresses_memory(used.register())
                && let Some(from) = Place::of(used.register()).filter(|it| it.cell != Cell::RSP)
            {
                steps.push(Step::Spread { from, at: 0 });
            }
        }
        if self.uses_x87() {
            steps.push(Step::Spread { from: X87, at: 0 });
        }
        self.read_flags(steps);
    }

    fn write_all(&self, steps: &mut Steps) {
        for used in self.info.used_registers().iter().filter(|used| may_write(used.access())) {
            let register = self.as_named(used.register());
            let Some(to) = Place::of(register).filter(|it| it.cell != Cell::RSP) else { continue };
            if to == X87 || matches!(used.access(), OpAccess::CondWrite | OpAccess::ReadCondWrite) {
                // Whether a 32-bit register is written also decides whether it is zero-extended.
                let to = if register.is_gpr32() { Place::low(to.cell, 8) } else { to };
                steps.push(Step::Merge { to });
                continue;
            }
            steps.push(Step::Write { to, at: 0 });
            if self.zero_extends(register) {
                steps.push(Step::Clear { to: to.above() });
            }
        }
        if self.info.used_memory().iter().any(|it| may_write(it.access())) {
            steps.push(Step::Write { to: Place::low(Cell::STORED, 64), at: 0 });
        }
        if self.uses_x87() {
            steps.push(Step::Merge { to: X87 });
        }
        self.write_flags(steps);
    }

    /// Such a register taints what is loaded through it, which the load sees to, but not what is stored.
    fn only_addresses_memory(&self, register: Register) -> bool {
        let addresses = |it: &iced_x86::UsedMemory| it.base() == register || it.index() == register;
        let is_named = self.named_registers().any(|named| named == register);
        // A gather's indices are no part of its `Address`.
        register.is_gpr() && !is_named && self.info.used_memory().iter().any(addresses)
    }

    fn named_registers(&self) -> impl Iterator<Item = Register> {
        (0..self.variables)
            .filter(|&operand| self.instruction.op_kind(operand) == OpKind::Register)
            .map(|operand| self.instruction.op_register(operand))
    }

    /// iced reports a write that zero-extends as one of the full register. This finds the part that
    /// receives data.
    fn as_named(&self, written: Register) -> Register {
        let is_first_operand = self.variables > 0
            && may_write(self.info.op0_access())
            && self.instruction.op0_register().full_register() == written;
        let first = self.instruction.op0_register();
        if is_first_operand && self.zero_extends(first) {
            first
        } else if written.is_zmm() && self.instruction.encoding() == EncodingKind::VEX {
            Register::YMM0 + written.number() as u32
        } else {
            written
        }
    }

    /// The control word is no data: C libraries read and set it around every conversion.
    fn uses_x87(&self) -> bool {
        use CpuidFeature::{FPU, FPU287, FPU387};
        self.instruction.cpuid_features().iter().any(|it| matches!(it, FPU | FPU287 | FPU387))
            && !matches!(self.instruction.mnemonic(), Mnemonic::Fldcw | Mnemonic::Fnstcw)
    }
}
