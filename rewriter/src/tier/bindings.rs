//! Skips the stubs that lead to words which the loader binds to symbols.

use iced_x86::{Code, Instruction, Mnemonic};

use crate::program::Program;

/// For a direct call or jump to a stub that only jumps through a bound word: the same through that word.
pub fn through_stub(program: &Program<'_>, branch: &Instruction) -> Option<Instruction> {
    let mut stub = program.target_of(branch)?;
    if program.instruction(stub).mnemonic() == Mnemonic::Endbr64 {
        stub = program.instructions.at(program.instruction(stub).next_ip())?;
    }
    let mut jump = *program.instruction(stub);
    let is_stub = jump.code() == Code::Jmp_rm64 && program.is_bound(stub);
    jump.set_code(match branch.code() {
        Code::Call_rel32_64 if is_stub => Code::Call_rm64,
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 if is_stub => Code::Jmp_rm64,
        _ => return None,
    });
    jump.set_has_repne_prefix(false);
    jump.set_next_ip(branch.next_ip());
    Some(jump)
}
