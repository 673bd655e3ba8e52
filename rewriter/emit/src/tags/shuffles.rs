//! The instructions that move whole words into, out of and within a 128-bit register.
//!
//! Compilers pack two neighbouring fields into a vector to store them at once. If that mixed their tags, a
//! secret would reach the length or the pointer beside it.

use cfx_x86::effects::is_wide;
use iced_x86::{Instruction, Mnemonic, OpKind};

use super::slots::{Lanes, Slot};

/// The first or the second eight bytes of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Word {
    pub slot: Slot,
    pub number: u8,
}

/// Where each word of the result comes from. `None` is a public one.
pub type Words = [Option<Word>; 2];

pub fn words_of(instruction: &Instruction) -> Option<Words> {
    use Mnemonic as M;
    let count = instruction.op_count();
    let has_constant = count > 0 && instruction.op_kind(count - 1) == OpKind::Immediate8;
    let constant = if has_constant { instruction.immediate8() } else { 0 };
    // With two operands, the destination is the first source.
    let last = (count - u32::from(has_constant)).checked_sub(1)?;
    let word = |operand: u32, number: u8| match instruction.op_kind(operand) {
        OpKind::Memory => Some(Word { slot: Slot::OPERAND, number }),
        _ => Lanes::of(instruction.op_register(operand))
            .next()
            .map(|it| Word { slot: it.slot, number }),
    };
    let (first, second) =
        (|number| word(last.saturating_sub(1), number), |number| word(last, number));
    let is_store = instruction.op0_kind() == OpKind::Memory;
    Some(match (instruction.mnemonic(), constant) {
        _ if is_wide(instruction) => return None,
        (M::Movlps | M::Vmovlps | M::Movlpd | M::Vmovlpd, _) if is_store => [second(0), None],
        (M::Movhps | M::Vmovhps | M::Movhpd | M::Vmovhpd, _) if is_store => [second(1), None],
        (M::Pextrq | M::Vpextrq, _) => [second(constant % 2), None],
        (M::Pinsrq | M::Vpinsrq, _) if constant % 2 == 1 => [first(0), second(0)],
        (M::Pinsrq | M::Vpinsrq | M::Movlps | M::Vmovlps | M::Movlpd | M::Vmovlpd, _) => {
            [second(0), first(1)]
        }
        (M::Movhps | M::Vmovhps | M::Movhpd | M::Vmovhpd | M::Movlhps | M::Vmovlhps, _)
        | (M::Punpcklqdq | M::Vpunpcklqdq | M::Unpcklpd | M::Vunpcklpd, _) => [first(0), second(0)],
        (M::Punpckhqdq | M::Vpunpckhqdq | M::Unpckhpd | M::Vunpckhpd, _) => [first(1), second(1)],
        (M::Movhlps | M::Vmovhlps, _) => [second(1), first(1)],
        (M::Shufpd | M::Vshufpd, _) => [first(constant % 2), second(constant / 2 % 2)],
        (M::Palignr | M::Vpalignr, 8) => [second(1), first(0)],
        (M::Psrldq | M::Vpsrldq, 8) => [second(1), None],
        (M::Pshufd | M::Vpshufd, 0x44 | 0x4e | 0xee) => {
            [second(constant / 2 % 2), second(constant / 32 % 2)]
        }
        _ => return None,
    })
}
