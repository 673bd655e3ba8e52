//! A branch whose two ways are both computed, one after the other, in general registers.

use cfx_abi::marker::MERGE_PREFIX;
use iced_x86::{Code, ConditionCode, Instruction};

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
    Plain { instruction: Instruction, effects: Effects, live_after: RegisterSet },
    Nested(Choice),
}

impl ChoiceStep {
    pub fn changes(&self) -> RegisterSet {
        match self {
            Self::Plain { effects, .. } => effects.changes,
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
            ChoiceStep::Plain { effects, .. } => set | effects.reads | effects.changes,
            ChoiceStep::Nested(choice) => set | choice.named(),
        })
    }

    /// The most general registers that its translation borrows at once.
    pub fn borrowed(&self) -> usize {
        let within = self.steps().map(|step| match step {
            ChoiceStep::Plain { effects, .. } => 2 * usize::from(effects.loads),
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
            let is_first = this.borrow_gpr();
            emit!(this, codes::set_if(choice.condition), is_first.sized(1));
            let kept = (choice.restored | choice.selected).gprs();
            let kept: Vec<_> = kept.map(|register| (register, this.borrow_gpr())).collect();
            let among = |set: RegisterSet| {
                kept.iter().copied().filter(move |(it, _)| set.overlaps(RegisterSet::gpr(*it)))
            };
            for (register, copy) in among(choice.restored) {
                emit!(this, Code::Mov_r64_rm64, copy.full(), register.full());
            }
            choice.first.iter().for_each(|step| this.choice_step(step));
            for (register, copy) in among(choice.restored & choice.selected) {
                emit!(this, Code::Xchg_rm64_r64, copy.full(), register.full());
            }
            for (register, copy) in among(choice.restored - choice.selected) {
                emit!(this, Code::Mov_r64_rm64, register.full(), copy.full());
            }
            for (register, copy) in among(choice.selected - choice.restored) {
                emit!(this, Code::Mov_r64_rm64, copy.full(), register.full());
            }
            choice.second.iter().for_each(|step| this.choice_step(step));
            emit!(this, Code::Test_rm8_r8, is_first.sized(1), is_first.sized(1));
            among(choice.selected)
                .for_each(|(register, copy)| this.take_unless_zero(register, copy));
        });
    }

    fn choice_step(&mut self, step: &ChoiceStep) {
        match step {
            ChoiceStep::Nested(choice) => self.choice(choice),
            ChoiceStep::Plain { instruction, effects, live_after } if effects.loads => {
                self.scoped(|this| {
                    (this.effects, this.live_after) = (*effects, *live_after);
                    // The other way may still want flags that this one has no use for.
                    this.pool.flags_live = true;
                    let (address, size) =
                        (this.address_of(instruction), instruction.memory_size().size());
                    this.unmasked(Access { instruction, address, size, store: Store::Public });
                });
            }
            ChoiceStep::Plain { instruction, .. } => self.assembler.emit(Ok(*instruction)),
        }
    }

    /// Merges two paths' values of a register.
    pub(super) fn take_unless_zero(&mut self, register: Gpr, other: Gpr) {
        self.assembler.bytes(&[MERGE_PREFIX]);
        emit!(self, Code::Cmovne_r64_rm64, register.full(), other.full());
    }
}
