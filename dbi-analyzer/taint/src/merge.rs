//! The selections with which hardened code joins two paths: see [`cfx_abi::marker::MERGE_PREFIX`].

use iced_x86::{ConditionCode, Instruction, Mnemonic, OpKind, RflagsBits};

use crate::machine::Machine;
use crate::registers::{Cell, Registers, all_if, ones};

#[derive(Clone, Copy, Debug)]
pub enum Merge {
    /// `cmovcc r64, r64`. The first input is also the output.
    General { inputs: [Cell; 2], flags: u64 },
    /// `vpblendvb` between registers, by their numbers.
    Vector { output: usize, inputs: [usize; 2], mask: usize, len: u32 },
}

impl Merge {
    pub fn new(instruction: &Instruction) -> Option<Self> {
        if !instruction.op_kinds().all(|kind| kind == OpKind::Register) {
            return None;
        }
        let number = |operand| instruction.op_register(operand).number();
        if instruction.mnemonic() == Mnemonic::Vpblendvb {
            let (inputs, len) = ([1, 2].map(number), instruction.op0_register().size() as u32);
            return Some(Self::Vector { output: number(0), inputs, mask: number(3), len });
        }
        let is_cmov = instruction.condition_code() != ConditionCode::None
            && instruction.op0_register().is_gpr64();
        let reads = |flags: u32| all_if(instruction.rflags_read() & flags != 0);
        is_cmov.then(|| Self::General {
            inputs: [0, 1].map(|operand| Cell::general(number(operand))),
            flags: reads(RflagsBits::OF) & Cell::OVERFLOW.bit()
                | reads(!RflagsBits::OF) & Cell::STATUS.bit(),
        })
    }

    /// The set of general registers that it reads.
    pub fn general_inputs(self) -> u64 {
        match self {
            Self::General { inputs: [first, second], .. } => first.bit() | second.bit(),
            Self::Vector { .. } => 0,
        }
    }

    pub fn apply(self, registers: &mut Registers, machine: &impl Machine) {
        match self {
            Self::General { inputs, flags } => {
                let [first, second] = inputs.map(|it| machine.general(it.index()).to_le_bytes());
                let taint = all_if(registers.any(flags)) & differences(&first, &second)
                    | registers.get(inputs[0])
                    | registers.get(inputs[1]);
                let [is_offset_pointer, is_masked] = [registers.offset_pointers, registers.masked]
                    .map(|set| set & self.general_inputs() != 0);
                let output = inputs[0];
                registers.forget_origins(output.bit() as u16);
                registers.set(output, taint);
                // Compiled rules count on the stack pointer having no origin.
                let is_offset_pointer = is_offset_pointer && taint == 0 && output != Cell::RSP;
                registers.offset_pointers |= all_if(is_offset_pointer) & output.bit();
                registers.masked |= all_if(is_masked) & registers.tainted & output.bit();
            }
            Self::Vector { output, inputs, mask, len } => {
                let [first, second] = inputs.map(|number| machine.vector(number));
                let taint_of = |number| registers.get(Cell::vector(number));
                let taint = taint_of(mask) & differences(&first, &second)
                    | taint_of(inputs[0])
                    | taint_of(inputs[1]);
                registers.set(Cell::vector(output), taint & ones(len));
            }
        }
    }
}

/// One bit for each byte.
fn differences(first: &[u8], second: &[u8]) -> u64 {
    first.iter().zip(second).rfold(0, |bits, (one, other)| bits << 1 | u64::from(one != other))
}
