//! A branch whose two ways are both computed, one after the other, in general registers.

use cfx_abi::marker::MERGE_PREFIX;
use iced_x86::{Code, ConditionCode, Instruction, Register};

use super::general::Access;
use super::scratch::Pool;
use super::{Translator, codes};
use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet};
use crate::treatment::Store;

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

impl Translator {
    /// `live` is what may be read after the branch.
    pub fn choose(&mut self, choice: &Choice, live: RegisterSet) {
        let named = Effects { reads: choice.named(), ..Effects::default() };
        (self.pool, self.hints, self.drift_site) = (Pool::around(&named, live), None, None);
        self.choice(choice);
    }

    fn choice(&mut self, choice: &Choice) {
        self.scoped(|this| {
            // Not zero once the real path has reached the end. Its results are then in the copies.
            let is_done = this.borrow_gpr();
            this.set_if(choice.condition, is_done);
            let kept = (choice.restored | choice.selected).gprs();
            let kept: Vec<_> = kept.map(|register| (register, this.borrow_gpr())).collect();
            let among = |set: RegisterSet| {
                kept.iter().copied().filter(move |(it, _)| set.overlaps(RegisterSet::gpr(*it)))
            };
            let selected: Vec<_> = among(choice.selected).collect();
            for (register, copy) in among(choice.restored) {
                emit!(this, Code::Mov_r64_rm64, copy.full(), register.full());
            }
            choice.first.iter().for_each(|step| this.choice_step(step, is_done, &selected));
            for (register, copy) in among(choice.restored & choice.selected) {
                emit!(this, Code::Xchg_rm64_r64, copy.full(), register.full());
            }
            for (register, copy) in among(choice.restored - choice.selected) {
                emit!(this, Code::Mov_r64_rm64, register.full(), copy.full());
            }
            for (register, copy) in among(choice.selected - choice.restored) {
                emit!(this, Code::Mov_r64_rm64, copy.full(), register.full());
            }
            choice.second.iter().for_each(|step| this.choice_step(step, is_done, &selected));
            emit!(this, Code::Test_rm64_r64, is_done.full(), is_done.full());
            selected.iter().for_each(|(register, copy)| this.take_unless_zero(*register, *copy));
        });
    }

    fn choice_step(&mut self, step: &ChoiceStep, is_done: Gpr, selected: &[(Gpr, Gpr)]) {
        match step {
            ChoiceStep::Nested(choice) => self.choice(choice),
            ChoiceStep::Exit { comparison, condition, .. } => {
                emit!(self, Code::Test_rm64_r64, is_done.full(), is_done.full());
                for (register, copy) in selected {
                    self.assembler.bytes(&[MERGE_PREFIX]);
                    emit!(self, Code::Cmove_r64_rm64, copy.full(), register.full());
                }
                self.assembler.emit(Ok(*comparison));
                emit!(self, codes::move_if(*condition), is_done.full(), Register::RSP);
            }
            ChoiceStep::Plain { instruction, effects, live_after } if effects.loads => {
                self.scoped(|this| {
                    (this.effects, this.live_after) = (*effects, *live_after);
                    // The other way may still want flags that this one has no use for.
                    this.pool.flags_live = true;
                    let address = this.address_of(instruction);
                    let size = instruction.memory_size().size();
                    this.unmasked(Access { instruction, address, size, store: Store::Public });
                });
            }
            ChoiceStep::Plain { instruction, .. } => self.assembler.emit(Ok(*instruction)),
        }
    }

    /// To 1 or 0. Keeps the flags.
    pub(super) fn set_if(&mut self, condition: ConditionCode, register: Gpr) {
        emit!(self, Code::Mov_r32_imm32, register.sized(4), 0);
        emit!(self, codes::set_if(condition), register.sized(1));
    }

    /// Merges two paths' values of a register.
    pub(super) fn take_unless_zero(&mut self, register: Gpr, other: Gpr) {
        self.assembler.bytes(&[MERGE_PREFIX]);
        emit!(self, Code::Cmovne_r64_rm64, register.full(), other.full());
    }
}
