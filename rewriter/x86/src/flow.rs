//! Where control goes after one instruction.

use iced_x86::{FlowControl, Instruction, OpKind};

pub fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{IndirectBranch, Return, UnconditionalBranch};
    !matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return)
}

/// Whether control may pass straight to the next instruction, as it does not after a call.
pub fn goes_on(instruction: &Instruction) -> bool {
    falls_through(instruction) && !is_call(instruction)
}

pub fn direct_target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64())
}

pub fn is_call(instruction: &Instruction) -> bool {
    instruction.is_call_near() || instruction.is_call_near_indirect()
}
