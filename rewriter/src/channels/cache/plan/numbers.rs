//! Bounds the value of a register from the instructions that compute it.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::span::Span;
use crate::facts::definitions::{Location, Search};
use crate::program::Index;
use cfx_x86::registers::Gpr;

impl Search<'_, '_> {
    /// The values that `register` can have before instruction `index`, modulo its size.
    pub fn number(&mut self, index: Index, register: Register) -> Span {
        match Gpr::containing(register) {
            Some(gpr) if is_high_byte(register) => {
                self.content(index, Location::Register(gpr), 2).unsigned(2).shifted_right(8)
            }
            Some(gpr) => self.content(index, Location::Register(gpr), register.size()),
            None => Span::ANY,
        }
    }

    /// The same for an operand of that instruction.
    pub fn operand(&mut self, index: Index, operand: u32) -> Span {
        let instruction = self.instruction(index);
        let size = operand_size(instruction, operand);
        match (instruction.op_kind(operand), Location::of(instruction, operand)) {
            (OpKind::Register, _) => self.number(index, instruction.op_register(operand)),
            (OpKind::Memory, Some(slot)) => self.content(index, slot, size),
            (OpKind::Memory, None) => Span::ANY.unsigned(size),
            _ => (instruction.try_immediate(operand))
                .map_or(Span::ANY, |value| Span::only(value.into()))
                .unsigned(size),
        }
    }

    fn content(&mut self, index: Index, location: Location, size: usize) -> Span {
        let found = self.deeper(|this| {
            let writers = this.definitions(index, location)?.writers.into_iter();
            let written = writers.map(|writer| this.written(writer, location, size));
            written.collect::<Option<Vec<_>>>()?.into_iter().reduce(Span::hull)
        });
        found.unwrap_or(Span::ANY.unsigned(size))
    }

    /// The low `size` bytes of `location` after `writer`.
    fn written(&mut self, writer: Index, location: Location, size: usize) -> Option<Span> {
        use Mnemonic as M;
        let instruction = self.instruction(writer);
        let is_in = |register| location == Location::Register(register);
        let (result, width) = match instruction.mnemonic() {
            M::Cdqe => (self.number(writer, Register::EAX).signed(4), 8),
            M::Cwde => (self.number(writer, Register::AX).signed(2), 4),
            M::Div | M::Idiv if is_in(Gpr::RDX) && operand_size(instruction, 0) >= 4 => {
                // A negative remainder is no index.
                let divisor =
                    self.operand(writer, 0).unsigned(operand_size(instruction, 0)).most.max(1);
                (Span::between(0, divisor - 1), operand_size(instruction, 0))
            }
            _ if Location::of(instruction, 0) != Some(location) => return None,
            _ if is_high_byte(instruction.op0_register()) => return None,
            _ => (self.result(writer).unwrap_or(Span::ANY), operand_size(instruction, 0)),
        };
        // A narrow write leaves the other bytes as they were.
        let clears_the_rest = width == 4 && is_in(location.register());
        let is_whole = width >= size
            || clears_the_rest
            || self.content(writer, location, size).unsigned(size).most >> (8 * width) == 0;
        is_whole.then(|| if width < size { result.unsigned(width) } else { result.compact(size) })
    }

    /// What an instruction leaves in its first operand, modulo that operand's size.
    fn result(&mut self, index: Index) -> Option<Span> {
        use Mnemonic as M;
        let instruction = self.instruction(index);
        let size = operand_size(instruction, 0);
        let (bits, count) = (8 * size as i128, instruction.op_count());
        let (left, right) = (count.saturating_sub(2), count.checked_sub(1)?);
        let is_with_itself = instruction.op0_kind() == OpKind::Register
            && instruction.op1_kind() == OpKind::Register
            && instruction.op0_register() == instruction.op1_register();
        let mut value = |operand| self.operand(index, operand);
        let distance = |count: Span| count.constant().map(|it| it.rem_euclid(bits.max(32)) as u32);
        Some(match instruction.mnemonic() {
            M::Mov => value(1),
            M::Movzx => value(1).unsigned(operand_size(instruction, 1)),
            M::Movsx | M::Movsxd => value(1).signed(operand_size(instruction, 1)),
            M::Xor | M::Sub if is_with_itself => Span::only(0),
            M::Sbb if is_with_itself => Span::between(-1, 0),
            M::And => value(0).unsigned(size).and(value(1).unsigned(size)),
            M::Andn => value(2).unsigned(size).and(Span::ANY),
            M::Or | M::Xor => value(0).unsigned(size).mixed(value(1).unsigned(size)),
            M::Add if is_with_itself => value(0).times(2),
            M::Add => value(0).plus(value(1)),
            M::Sub => value(0).plus(value(1).times(-1)),
            M::Inc => value(0).plus(Span::only(1)),
            M::Dec => value(0).plus(Span::only(-1)),
            M::Neg => value(0).times(-1),
            M::Not => value(0).times(-1).plus(Span::only(-1)),
            M::Imul if count > 1 => value(left).times(value(right).signed(size).constant()? as i64),
            M::Shl | M::Sal | M::Shlx => value(left).times(1 << distance(value(right))?),
            M::Shr | M::Shrx => match distance(value(right)) {
                Some(distance) => value(left).unsigned(size).shifted_right(distance),
                None => Span::between(0, value(left).unsigned(size).most),
            },
            M::Sar | M::Sarx => value(left).signed(size).shifted_right(distance(value(right))?),
            M::Bextr => Span::between(0, (1 << (value(2).constant()? >> 8 & 0xff).min(64)) - 1),
            M::Bzhi => Span::between(0, (1 << value(2).unsigned(1).most.min(64)) - 1),
            M::Tzcnt | M::Lzcnt | M::Popcnt => Span::between(0, bits),
            M::Bsf | M::Bsr => Span::between(0, bits - 1),
            M::Pextrb | M::Vpextrb => Span::ANY.unsigned(1),
            M::Pextrw | M::Vpextrw => Span::ANY.unsigned(2),
            M::Lea => self.sum(index)?,
            _ if instruction.condition_code() == iced_x86::ConditionCode::None => return None,
            // What remains is `setcc` and `cmovcc`.
            _ if count == 1 => Span::between(0, 1),
            _ => value(0).hull(value(1)),
        })
    }

    fn sum(&mut self, index: Index) -> Option<Span> {
        let instruction = self.instruction(index);
        let is_plain = |register: Register| register == Register::None || register.is_gpr64();
        let (base, scaled) = (instruction.memory_base(), instruction.memory_index());
        if !is_plain(base) || !is_plain(scaled) {
            return None;
        }
        let size = operand_size(instruction, 0);
        let displacement = Span::only((instruction.memory_displacement64() as i64).into());
        Some(terms(instruction).into_iter().fold(displacement, |sum, (register, weight)| {
            sum.plus(self.number(index, register.sized(size)).times(weight.into()))
        }))
    }
}

/// The general registers of an instruction's address, each with its factor.
pub fn terms(instruction: &Instruction) -> Vec<(Gpr, u32)> {
    let scale = instruction.memory_index_scale();
    match [instruction.memory_base(), instruction.memory_index()].map(Gpr::containing) {
        [Some(base), Some(index)] if base == index => vec![(base, 1 + scale)],
        [base, index] => base.map(|it| (it, 1)).into_iter().chain(index.zip(Some(scale))).collect(),
    }
}

/// At most eight bytes. An immediate has the size of the first operand.
fn operand_size(instruction: &Instruction, operand: u32) -> usize {
    match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).size().clamp(1, 8),
        OpKind::Memory => instruction.memory_size().size().clamp(1, 8),
        _ if operand > 0 => operand_size(instruction, 0),
        _ => 8,
    }
}

fn is_high_byte(register: Register) -> bool {
    (Register::AH..=Register::BH).contains(&register)
}
