//! A branch whose two ways are both computed, one after the other, in general registers.

use crate::channels::direct::access_as_secret;
use crate::channels::runs::{set_if, take_unless_zero};
use cfx_abi::marker::MERGE_PREFIX;
use cfx_emit::tags::Flow;
use cfx_emit::{Emitter, Site, address, emit};
use cfx_x86::codes;
use iced_x86::{Code, ConditionCode, Instruction, Register};

use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet};

pub struct Choice {
    /// Holds if the first way is the real one.
    pub condition: ConditionCode,
    pub first: Vec<ChoiceStep>,
    pub second: Vec<ChoiceStep>,
    /// What the first way changes and the second needs as it was.
    pub restored: RegisterSet,
    /// The results.
    pub selected: RegisterSet,
}

pub enum ChoiceStep {
    Plain {
        instruction: Instruction,
        effects: Effects,
        live_after: RegisterSet,
    },
    Nested(Choice),
    /// In a second way: a comparison, and a branch on it straight to the choice's end. It shares the
    /// choice's registers, and adds nothing to the time that the rest of the way takes.
    Exit {
        comparison: Instruction,
        effects: Effects,
        condition: ConditionCode,
    },
}

impl ChoiceStep {
    pub fn changes(&self) -> RegisterSet {
        match self {
            Self::Plain { effects, .. } | Self::Exit { effects, .. } => effects.changes,
            Self::Nested(choice) => choice.changes(),
        }
    }
}

impl Choice {
    fn steps(&self) -> impl Iterator<Item = &ChoiceStep> {
        self.first.iter().chain(&self.second)
    }

    pub fn changes(&self) -> RegisterSet {
        self.steps().fold(RegisterSet::FLAGS, |set, step| set | step.changes())
    }

    pub fn named(&self) -> RegisterSet {
        self.steps().fold(RegisterSet::NONE, |set, step| match step {
            ChoiceStep::Plain { effects, .. } | ChoiceStep::Exit { effects, .. } => {
                set | effects.reads | effects.changes
            }
            ChoiceStep::Nested(choice) => set | choice.named(),
        })
    }

    /// The most general registers that its translation borrows at once.
    pub fn borrowed(&self) -> usize {
        let within = self.steps().map(|step| match step {
            ChoiceStep::Plain { effects, .. } | ChoiceStep::Exit { effects, .. } => {
                2 * usize::from(effects.loads)
            }
            ChoiceStep::Nested(choice) => choice.borrowed(),
        });
        1 + (self.restored | self.selected).gprs().count() + within.max().unwrap_or(0)
    }
}

/// `live` is what may be read after the branch.
pub fn choose(e: &mut Emitter, ways: &Choice, live: RegisterSet) {
    e.prepare_between(ways.named(), live);
    compute_both(e, ways);
}

fn compute_both(e: &mut Emitter, choice: &Choice) {
    e.scoped(|e| {
        // Not zero once the real path has reached the end. Its results are then in the copies.
        let is_done = e.borrow_gpr();
        set_if(e, choice.condition, is_done);
        let kept = (choice.restored | choice.selected).gprs();
        let kept: Vec<_> = kept.map(|register| (register, e.borrow_gpr())).collect();
        let among = |set: RegisterSet| {
            kept.iter().copied().filter(move |(it, _)| set.overlaps(RegisterSet::gpr(*it)))
        };
        let selected: Vec<_> = among(choice.selected).collect();
        for (register, copy) in among(choice.restored) {
            emit!(e, Code::Mov_r64_rm64, copy.full(), register.full());
        }
        choice.first.iter().for_each(|step| choice_step(e, step, is_done, &selected));
        for (register, copy) in among(choice.restored & choice.selected) {
            emit!(e, Code::Xchg_rm64_r64, copy.full(), register.full());
        }
        for (register, copy) in among(choice.restored - choice.selected) {
            emit!(e, Code::Mov_r64_rm64, register.full(), copy.full());
        }
        for (register, copy) in among(choice.selected - choice.restored) {
            emit!(e, Code::Mov_r64_rm64, copy.full(), register.full());
        }
        choice.second.iter().for_each(|step| choice_step(e, step, is_done, &selected));
        emit!(e, Code::Test_rm64_r64, is_done.full(), is_done.full());
        selected.iter().for_each(|(register, copy)| take_unless_zero(e, *register, *copy));
    });
}

fn choice_step(e: &mut Emitter, step: &ChoiceStep, is_done: Gpr, selected: &[(Gpr, Gpr)]) {
    match step {
        ChoiceStep::Nested(choice) => compute_both(e, choice),
        ChoiceStep::Exit { comparison, condition, .. } => {
            emit!(e, Code::Test_rm64_r64, is_done.full(), is_done.full());
            for (register, copy) in selected {
                e.assembler.bytes(&[MERGE_PREFIX]);
                emit!(e, Code::Cmove_r64_rm64, copy.full(), register.full());
            }
            e.assembler.emit(Ok(*comparison));
            emit!(e, codes::move_if(*condition), is_done.full(), Register::RSP);
        }
        ChoiceStep::Plain { instruction, effects, live_after } if effects.loads => {
            e.scoped(|e| {
                let flow = Flow::default();
                let site = &Site::new((instruction, &[]), *effects, &flow, *live_after);
                // The other way may still want flags that this one has no use for.
                e.pool.flags_live = true;
                let address = address::of_operand(e, instruction);
                access_as_secret(e, site, address);
            });
        }
        ChoiceStep::Plain { instruction, .. } => e.assembler.emit(Ok(*instruction)),
    }
}
