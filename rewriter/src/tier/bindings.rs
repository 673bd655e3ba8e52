//! Skips the stubs that lead to words which the loader binds to symbols.

use iced_x86::{Code, Instruction};

use crate::program::Program;

/// For a direct call or jump to a stub that only jumps through a bound word: the same through that word.
pub fn through_stub(program: &Program<'_>, branch: &Instruction) -> Option<Instruction> {
    let mut jump = *program.instruction(program.stub_jump(program.target_of(branch)?)?);
    jump.set_code(match branch.code() {
        Code::Call_rel32_64 => Code::Call_rm64,
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Code::Jmp_rm64,
        _ => return None,
    });
    jump.set_has_repne_prefix(false);
    jump.set_next_ip(branch.next_ip());
    Some(jump)
}
