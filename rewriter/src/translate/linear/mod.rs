//! The code of linearized runs: see `cfx_abi::linear` for their state, and `crate::linearize` for the plan.
//!
//! A run never enters the runtime, and no secret steers it. Where it is abandoned, each live register is
//! either as it was when the run started, or among those that the start has saved.

/// The address of a field of `cfx_abi::linear::State`.
macro_rules! state {
    ($($field:ident).+) => {
        thread!(block.linear.$($field).+)
    };
}

/// The address of a field of a structure whose offset in the thread's area is in a register.
macro_rules! field {
    ($base:expr, $structure:ty, $field:ident) => {
        $crate::translate::address::Address::in_thread_at($base)
            .plus(std::mem::offset_of!($structure, $field))
    };
}

mod flow;
mod fork;
mod log;
mod run;
mod station;
mod workshop;

use iced_x86::{Code, ConditionCode, Instruction};

use super::Translator;
use super::scratch::Pool;
use crate::assembler::{Label, Section, Target};
use crate::code::effects::Effects;
use crate::code::registers::RegisterSet;
pub use fork::{Fork, LoopTest};
pub use run::RunStart;
pub use station::{FrameShape, StationCode};

impl Translator {
    /// Makes ready for code that stands before `instruction`, where `live` is live.
    fn before(&mut self, instruction: &Instruction, live: RegisterSet) {
        self.effects = Effects::of(instruction, &mut self.info);
        let named = Effects { reads: self.effects.reads, ..Effects::default() };
        (self.pool, self.hints, self.drift_site) = (Pool::around(&named, live), None, None);
    }

    fn between_instructions(&mut self, live: RegisterSet) {
        self.before(&Instruction::with(Code::Nopd), live);
    }

    /// Starts the linearized copy, with the one place that all its ways of abandoning a run lead to.
    pub fn start_linear_copy(&mut self) -> Label {
        let abandon = self.assembler.here();
        emit!(self, Code::Jmp_rm64, thread!(staging.on_fault).data());
        self.abandon = Some(abandon);
        abandon
    }

    pub(super) fn is_linear(&self) -> bool {
        self.abandon.is_some()
    }

    /// Only for an instruction's own code, whose parked registers the run's start has saved.
    pub(super) fn abandon(&self) -> Target {
        Target::Label(self.abandon.expect("`start_linear_copy` comes first"))
    }

    fn abandon_if(&mut self, condition: ConditionCode) {
        self.leave_if(condition, self.abandon());
    }

    fn leave_if(&mut self, condition: ConditionCode, target: Target) {
        let way_out = self.way_out(target);
        self.assembler.jump_if(condition, way_out);
    }

    fn leave(&mut self, target: Target) {
        self.give_all_back();
        self.assembler.jump(target);
    }

    /// Leads to `target` from within scopes. For code in the hot section.
    pub(super) fn way_out(&mut self, target: Target) -> Target {
        if self.undo.is_empty() {
            return target;
        }
        self.assembler.section = Section::Cold;
        let start = self.assembler.here();
        self.leave(target);
        self.assembler.section = Section::Hot;
        Target::Label(start)
    }
}
