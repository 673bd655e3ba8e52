//! How a path of a linearized run gets past one instruction.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::program::{Index, Program};
use cfx_x86::avx512::is_avx512;
use cfx_x86::classes::{Class, is_floating_point, is_plain_move, tests_distant_bit};
use cfx_x86::effects::Effects;

use cfx_x86::registers::{Gpr, RegisterSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Passage {
    Onward(Index),
    Branch {
        taken: Index,
        onward: Index,
    },
    /// Without a callee, the call is indirect. Without a way back, it is not expected to return.
    Call {
        callee: Option<Index>,
        back: Option<Index>,
    },
    /// Without a callee, it goes through a word that the loader binds.
    TailCall {
        callee: Option<Index>,
    },
    /// Any other indirect jump.
    Computed,
    Return,
    /// What it does could not be undone, so the run is abandoned.
    Stop,
}

impl Passage {
    /// `is_function` says whether the code at an instruction is known to be called.
    pub fn of(
        program: &Program<'_>,
        index: Index,
        effects: &Effects,
        is_function: impl Fn(Index) -> bool,
    ) -> Option<Self> {
        let (instruction, calls) = (program.instruction(index), program.calls());
        let next = program.instructions.at(instruction.next_ip());
        let target = program.flow.edges[index].target;
        let class = Class::of(instruction, effects);
        Some(match instruction.code() {
            _ if class == Class::Untranslatable || is_avx512(instruction) => return None,
            Code::Retnq => Self::Return,
            Code::Call_rel32_64 => {
                let callee = calls
                    .callee(index)
                    .filter(|it| program.instruction(*it).code() != Code::Pop_r64)?;
                Self::Call { callee: Some(callee), back: calls.way_back(index) }
            }
            Code::Call_rm64 => Self::Call { callee: None, back: calls.way_back(index) },
            Code::Jmp_rm64 if program.is_bound(index) => Self::TailCall { callee: None },
            Code::Jmp_rm64 => Self::Computed,
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => match target? {
                callee if is_function(callee) => Self::TailCall { callee: Some(callee) },
                target => Self::Onward(target),
            },
            _ if instruction.flow_control() == FlowControl::ConditionalBranch => {
                Self::Branch { taken: target?, onward: next? }
            }
            _ => Self::Onward(next.filter(|_| can_be_undone(instruction, effects, class))?),
        })
    }

    /// Within the function.
    pub fn successors(self) -> impl Iterator<Item = Index> {
        let pair = match self {
            Self::Onward(next) => [Some(next), None],
            Self::Branch { taken, onward } => [Some(taken), Some(onward)],
            Self::Call { back, .. } => [back, None],
            _ => [None; 2],
        };
        pair.into_iter().flatten()
    }

    pub fn callee(self) -> Option<Index> {
        match self {
            Self::Call { callee, .. } | Self::TailCall { callee } => callee,
            _ => None,
        }
    }

    /// Its successors and its callee.
    pub fn all_ways(self) -> impl Iterator<Item = Index> {
        self.successors().chain(self.callee())
    }

    pub fn runs_unknown_code(self) -> bool {
        matches!(
            self,
            Self::Call { callee: None, .. } | Self::TailCall { callee: None } | Self::Computed
        )
    }
}

/// Whether all that it changes is in the registers that a run saves, or in memory that it can log.
fn can_be_undone(instruction: &Instruction, effects: &Effects, class: Class) -> bool {
    use Mnemonic as M;
    let mnemonic = instruction.mnemonic();
    let is_supported = match class {
        Class::Inert => instruction.memory_displacement32().to_le_bytes() != classify_operand(),
        Class::Unchanged => instruction.flow_control() == FlowControl::Next,
        Class::MemoryOperand => !(effects.stores && tests_distant_bit(instruction)),
        Class::Stack => {
            matches!(mnemonic, M::Push | M::Leave)
                || mnemonic == M::Pop && instruction.op0_kind() == OpKind::Register
        }
        Class::String => true,
        Class::Partial => !effects.stores,
        _ => false,
    };
    is_supported
        && !uses_other_state(instruction)
        && !(effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP)) && may_switch_stacks(instruction))
}

fn classify_operand() -> [u8; 4] {
    let [_, _, _, operand @ ..] = cfx_abi::marker::CLASSIFY;
    operand
}

/// x87 and MMX registers, the direction flag, and the flags of floating-point exceptions.
fn uses_other_state(instruction: &Instruction) -> bool {
    use Mnemonic as M;

    let name = format!("{:?}", instruction.mnemonic());
    let name = name.strip_prefix('V').unwrap_or(&name).to_ascii_lowercase();
    let only_moves_bits = || {
        let kinds = "mov and or xor shuf unpck blend perm insert extract broadcast test";
        is_plain_move(instruction) || kinds.split(' ').any(|kind| name.starts_with(kind))
    };
    cfx_x86::effects::uses_x87(instruction)
        || is_floating_point(instruction) && !only_moves_bits()
        || name.starts_with("cvt")
        || matches!(
            instruction.mnemonic(),
            M::Std | M::Cld | M::Fldcw | M::Ldmxcsr | M::Vldmxcsr | M::Wrpkru
        )
}

/// Other moves of the stack pointer are tested when they run.
fn may_switch_stacks(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    match instruction.mnemonic() {
        M::Push | M::Leave => false,
        M::Pop => instruction.op0_register() == Register::RSP,
        M::Add | M::Sub | M::And | M::Mov => instruction.op1_kind() == OpKind::Memory,
        M::Lea => !matches!(instruction.memory_base(), Register::RSP | Register::RBP),
        _ => true,
    }
}
