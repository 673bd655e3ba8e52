//! Shortens calls through words that the loader binds to symbols.

use std::collections::BTreeMap;

use cfx_abi::module::Binding;
use cfx_x86::assembler::{Assembler, BREAKPOINT, Label, Section};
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

/// The words whose targets the runtime looks up for the module, once they are read-only.
#[derive(Default)]
pub struct Bindings(BTreeMap<Binding, Label>);

impl Bindings {
    /// For a branch to a stub, if the loader is going to make its word read-only.
    pub fn add(
        &mut self,
        program: &Program<'_>,
        branch: &Instruction,
        assembler: &mut Assembler,
    ) -> Option<Label> {
        let slot = through_stub(program, branch)?.ip_rel_memory_address();
        let is_frozen = slot.is_multiple_of(8) && program.module.frozen_data().contains(&slot);
        let binding = Binding { slot: slot as u32, stub: branch.near_branch_target() as u32 };
        is_frozen.then(|| *self.0.entry(binding).or_insert_with(|| assembler.label()))
    }

    /// Ends code that will start at an aligned address. Returns how many there are.
    pub fn write(self, assembler: &mut Assembler) -> usize {
        assembler.section = Section::Shared;
        for (binding, label) in &self.0 {
            while !assembler.total_length().is_multiple_of(align_of::<Binding>() as u64) {
                assembler.bytes(&[BREAKPOINT]);
            }
            assembler.bind(*label);
            assembler.bytes(&binding.to_bytes());
        }
        self.0.len()
    }
}
