//! Shortens calls: those through words that the loader binds to symbols, and those between clean versions.

use std::collections::BTreeMap;
use std::mem::offset_of;

use cfx_abi::layout::PAGE;
use cfx_abi::module::{Binding, Bound, Shortcut};
use cfx_x86::assembler::{Assembler, BREAKPOINT, Label, Section, Target};
use iced_x86::{Code, Instruction};

use super::selection::{Selection, Version};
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

/// The ways between functions.
#[derive(Default)]
pub struct Links {
    /// By a function's address, the [`Shortcut`] into its clean version.
    shortcuts: BTreeMap<u32, Label>,
    /// The words whose targets the runtime looks up for the module, each with its [`Bound`].
    bindings: BTreeMap<Binding, Label>,
}

/// What the module's header says of them.
pub struct Counts {
    pub bindings: usize,
    pub shortcuts: usize,
}

impl Links {
    pub fn of(program: &Program<'_>, selection: &Selection, assembler: &mut Assembler) -> Self {
        let clean = selection.functions.iter().filter(|it| it.versions[0] == Version::Clean);
        let starts = clean.filter_map(|chosen| chosen.traces.first());
        let shortcuts =
            starts.map(|trace| (program.address(trace.start) as u32, assembler.label()));
        Self { shortcuts: shortcuts.collect(), ..Self::default() }
    }

    pub fn shortcut(&self, function: u64) -> Option<Label> {
        self.shortcuts.get(&u32::try_from(function).ok()?).copied()
    }

    /// For a branch to a stub, if the loader is going to make its word read-only: the word to go through instead.
    pub fn bind(
        &mut self,
        program: &Program<'_>,
        branch: &Instruction,
        is_clean: bool,
        assembler: &mut Assembler,
    ) -> Option<Target> {
        let slot = through_stub(program, branch)?.ip_rel_memory_address();
        let is_frozen = slot.is_multiple_of(8) && program.module.frozen_data().contains(&slot);
        let binding = Binding { slot: slot as u32, stub: branch.near_branch_target() as u32 };
        let bound = is_frozen
            .then(|| *self.bindings.entry(binding).or_insert_with(|| assembler.label()))?;
        let field =
            if is_clean { offset_of!(Bound, clean_entry) } else { offset_of!(Bound, entry) };
        Some(Target::Beside(bound, field as i32))
    }

    /// Ends code that will start on a page, as [`cfx_abi::module::Header::links`] expects.
    pub fn write(self, assembler: &mut Assembler) -> Counts {
        let counts = Counts { bindings: self.bindings.len(), shortcuts: self.shortcuts.len() };
        let tables =
            counts.bindings * size_of::<Binding>() + counts.shortcuts * size_of::<Shortcut>();
        let alignment = if counts.bindings == 0 { align_of::<Shortcut>() as u64 } else { PAGE };
        let pad = |assembler: &mut Assembler, rest: usize| {
            let end = assembler.total_length() + rest as u64;
            assembler.bytes(&vec![BREAKPOINT; (end.next_multiple_of(alignment) - end) as usize]);
        };
        assembler.section = Section::Shared;
        pad(assembler, tables);
        for Binding { slot, stub } in self.bindings.keys() {
            assembler.bytes([slot, stub].map(|word| word.to_le_bytes()).as_flattened());
        }
        for (function, label) in self.shortcuts {
            assembler.relative(&function.to_le_bytes(), Target::Label(label));
        }
        pad(assembler, counts.bindings * size_of::<Bound>());
        for label in self.bindings.into_values() {
            assembler.bind(label);
            assembler.bytes(&[0; size_of::<Bound>()]);
        }
        counts
    }
}
