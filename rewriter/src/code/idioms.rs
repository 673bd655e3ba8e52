//! What compilers mean by instructions that read a register without wanting its value.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::effects::{Effects, saves_state};
use super::registers::RegisterSet;

/// The effects, less the reads that may be of garbage. They are a guess, so no register is lent by them.
pub fn meant(instruction: &Instruction, effects: &Effects) -> Effects {
    use Mnemonic as M;
    let last = instruction.op_count().saturating_sub(1);
    let has_equal_sources = last > 0
        && instruction.op_kind(last) == OpKind::Register
        && instruction.op_register(last) == instruction.op_register(last - 1);
    let is_to_register = instruction.op0_kind() == OpKind::Register;
    let ignoring = Effects { reads: RegisterSet::NONE, ..*effects };
    let overwriting = Effects { replaces: effects.changes, ..ignoring };
    match instruction.mnemonic() {
        // Pushes also align the stack, and most system calls take fewer than six arguments.
        M::Push if is_to_register => ignoring,
        M::Syscall => ignoring,
        _ if saves_state(instruction) => ignoring,
        M::Sbb | M::Pcmpeqb | M::Pcmpeqw | M::Pcmpeqd | M::Vpcmpeqb | M::Vpcmpeqw | M::Vpcmpeqd
            if has_equal_sources =>
        {
            overwriting
        }
        M::Or if is_to_register && instruction.try_immediate(1).is_ok_and(|it| it == u64::MAX) => {
            overwriting
        }
        // The rest of the register is rarely wanted.
        _ if instruction.op0_register().is_gpr8() || instruction.op0_register().is_gpr16() => {
            Effects { replaces: effects.changes, ..*effects }
        }
        _ => *effects,
    }
}

/// Whether a call has the form of one through a TLS descriptor, across which compilers keep every register.
pub fn may_get_thread_local(call: &Instruction) -> bool {
    call.code() == Code::Call_rm64
        && (call.memory_base(), call.memory_index()) == (Register::RAX, Register::None)
        && call.memory_displacement64() == 0
}
