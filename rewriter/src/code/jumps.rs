//! Tells the indirect jumps whose targets cannot read the flags: a `switch`, or a tail call.

use iced_x86::Mnemonic;

use super::discover::Instructions;
use super::effects::Effects;
use super::flow::Flow;
use super::functions::Functions;
use super::registers::{Gpr, RegisterSet};

pub struct IndirectJumps<'a> {
    instructions: &'a Instructions,
    effects: &'a [Effects],
    flow: &'a Flow,
    functions: &'a Functions,
    /// By function: whether a pointer or one of its tables leads to code that reads the flags.
    has_reading_target: Vec<bool>,
}

impl<'a> IndirectJumps<'a> {
    /// `reads_flags` says whether known code reads the flags that are there before an instruction.
    pub fn new(
        instructions: &'a Instructions,
        effects: &'a [Effects],
        flow: &'a Flow,
        functions: &'a Functions,
        reads_flags: impl Fn(usize) -> bool,
    ) -> Self {
        let mut own = vec![false; functions.count()];
        for (index, target) in instructions.all.iter().enumerate() {
            if instructions.is_pointed_to(index) && reads_flags(index) {
                own[functions.containing(target.ip())] = true;
            }
        }
        let mut has_reading_target = own.clone();
        for &(user, entry) in &instructions.table_entries {
            has_reading_target[functions.containing(user.into())] |=
                own[functions.containing(entry.into())];
        }
        Self { instructions, effects, flow, functions, has_reading_target }
    }

    pub fn passes_no_flags(&self, index: usize) -> bool {
        let jump = &self.instructions.all[index];
        if !jump.is_jmp_near_indirect() {
            return false;
        }
        let may_be_read = self.has_reading_target[self.functions.containing(jump.ip())];
        let Some(register) = Gpr::containing(jump.op0_register()) else {
            return !may_be_read;
        };
        let last_to_change = |part: RegisterSet| {
            self.flow.leading_to(index).find(|at| self.effects[*at].changes.overlaps(part))
        };
        let Some(setter) = last_to_change(RegisterSet::gpr(register)) else { return !may_be_read };
        let is_straight = || (setter + 1..=index).all(|at| !self.flow.is_branched_to(at));
        match self.instructions.all[setter].mnemonic() {
            Mnemonic::Add => last_to_change(RegisterSet::FLAGS) == Some(setter) && is_straight(),
            Mnemonic::Mov | Mnemonic::Pop => !may_be_read,
            _ => false,
        }
    }
}
