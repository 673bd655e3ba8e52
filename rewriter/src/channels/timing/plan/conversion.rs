//! Finds the secret branches whose two ways only compute in general registers until they meet. Such a
//! branch needs no run: both ways are computed, and conditional moves pick the results.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, Register};

use crate::channels::timing::choice::{Choice, ChoiceStep};
use crate::facts::Facts;
use crate::program::Index;
use cfx_x86::classes::{Class, tests_distant_bit};
use cfx_x86::effects::has_plain_effects;
use cfx_x86::flow::direct_target;
use cfx_x86::registers::{Gpr, RegisterSet};

/// The most instructions under one branch.
const LARGEST: usize = 48;

/// Keeps the search short where branches nest.
const MOST_STEPS: usize = 4096;

const LENDABLE_REGISTERS: usize = 15;

/// So many can be parked even if no vector register is free.
const MOST_BORROWED: usize = 10;

pub struct Conversion {
    pub choice: Choice,
    /// The instruction at which both ways go on. One `ret` stands for any other.
    pub join: Index,
}

impl Conversion {
    pub fn find<'a>(facts: &'a Facts<'a, '_>, branch: Index) -> Option<Self> {
        let mut search = Search { facts, steps_left: MOST_STEPS };
        let (choice, join) = search.choice(branch, None, LARGEST)?;
        let named = choice.named().gprs().filter(|register| *register != Gpr::RSP).count();
        (choice.borrowed() <= MOST_BORROWED.min(LENDABLE_REGISTERS - named))
            .then_some(Self { choice, join })
    }
}

struct Search<'a, 'file> {
    facts: &'a Facts<'a, 'file>,
    steps_left: usize,
}

impl Search<'_, '_> {
    fn instruction(&self, index: Index) -> &Instruction {
        self.facts.program.instruction(index)
    }

    fn at(&self, address: u64) -> Option<Index> {
        self.facts.program.instructions.at(address)
    }

    fn is_same_place(&self, one: Index, other: Index) -> bool {
        one == other || [one, other].iter().all(|at| self.instruction(*at).code() == Code::Retnq)
    }

    /// The join lies on every path from the branch, so the search follows one, up to `limit`.
    fn choice(
        &mut self,
        branch: Index,
        limit: Option<Index>,
        room: usize,
    ) -> Option<(Choice, Index)> {
        let mut join = branch;
        for _ in 0..room {
            let instruction = self.instruction(join);
            join = match instruction.flow_control() {
                FlowControl::UnconditionalBranch => self.at(direct_target(instruction)?)?,
                FlowControl::ConditionalBranch => self.at(instruction.next_ip())?,
                _ => self.at(instruction.next_ip()).filter(|_| self.is_harmless(join))?,
            };
            if let Some(choice) = self.choice_up_to(branch, join, room) {
                return Some((choice, join));
            }
            if limit.is_some_and(|limit| self.is_same_place(join, limit)) {
                break;
            }
        }
        None
    }

    fn choice_up_to(&mut self, branch: Index, join: Index, room: usize) -> Option<Choice> {
        let mut jump = *self.instruction(branch);
        let live_at_join = self.facts.live_before(join);
        if !jump.is_jcc_short_or_near() || live_at_join.overlaps(RegisterSet::FLAGS) {
            return None;
        }
        let mut starts = [self.at(jump.near_branch_target())?, self.at(jump.next_ip())?];
        let taken = self.way(starts[0], join, room)?;
        let onward = self.way(starts[1], join, room.checked_sub(size(&taken))?)?;
        let mut ways = [taken, onward];

        // The second way starts with the flags that the first has left.
        let spoils = |first: usize| {
            changes(&ways[first])
                .overlaps(self.facts.live_before(starts[1 - first]) & RegisterSet::FLAGS)
        };
        let shorter = usize::from(size(&ways[1]) < size(&ways[0]));
        if [shorter, 1 - shorter].into_iter().find(|first| !spoils(*first))? == 1 {
            starts.reverse();
            ways.reverse();
            jump.negate_condition_code();
        }
        let [first, second] = ways;
        Some(Choice {
            condition: jump.condition_code(),
            restored: changes(&first) & self.facts.live_before(starts[1]) & RegisterSet::GPRS,
            selected: (changes(&first) | changes(&second)) & live_at_join & RegisterSet::GPRS,
            first,
            second: with_exits(second),
        })
    }

    fn way(&mut self, mut at: Index, join: Index, room: usize) -> Option<Vec<ChoiceStep>> {
        let mut steps = Vec::new();
        while !self.is_same_place(at, join) {
            self.steps_left = self.steps_left.checked_sub(1)?;
            let (instruction, room) = (*self.instruction(at), room.checked_sub(size(&steps) + 1)?);
            at = match instruction.flow_control() {
                FlowControl::UnconditionalBranch => self.at(direct_target(&instruction)?)?,
                FlowControl::ConditionalBranch => {
                    let (choice, join) = self.choice(at, Some(join), room)?;
                    steps.push(ChoiceStep::Nested(choice));
                    join
                }
                _ if self.is_harmless(at) => {
                    let effects = self.facts.effects(at);
                    if Class::of(&instruction, &effects) != Class::Inert {
                        let live_after = self.facts.live_after(at);
                        steps.push(ChoiceStep::Plain { instruction, effects, live_after });
                    }
                    self.at(instruction.next_ip())?
                }
                _ => return None,
            };
        }
        Some(steps)
    }

    /// Whether it changes only general registers and flags, and cannot fault.
    fn is_harmless(&self, index: Index) -> bool {
        let (instruction, effects) = (self.instruction(index), self.facts.effects(index));
        let can_run = match Class::of(instruction, &effects) {
            // The others are markers.
            Class::Inert => return effects.reads == RegisterSet::NONE,
            Class::Unchanged => instruction.flow_control() == FlowControl::Next,
            Class::MemoryOperand => {
                matches!(instruction.memory_base(), Register::RSP | Register::RIP)
                    && instruction.memory_index() == Register::None
                    && !instruction.has_segment_prefix()
                    && !effects.stores
                    && !tests_distant_bit(instruction)
            }
            _ => false,
        };
        can_run
            && has_plain_effects(instruction)
            && !(effects.reads | effects.changes).overlaps(RegisterSet::VECTORS)
            && !effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP))
    }
}

/// Flattens a way that ends with a comparison and a branch over the rest.
fn with_exits(mut way: Vec<ChoiceStep>) -> Vec<ChoiceStep> {
    if let [.., ChoiceStep::Plain { instruction, effects, .. }, ChoiceStep::Nested(inner)] =
        &mut way[..]
        && matches!(instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test)
        && !effects.loads
        && inner.first.is_empty()
    {
        let exit = ChoiceStep::Exit {
            comparison: *instruction,
            effects: *effects,
            condition: inner.condition,
        };
        let rest = std::mem::take(&mut inner.second);
        way.truncate(way.len() - 2);
        way.push(exit);
        way.extend(rest);
    }
    way
}

fn size(way: &[ChoiceStep]) -> usize {
    let of_step = |step: &ChoiceStep| match step {
        ChoiceStep::Plain { .. } => 1,
        ChoiceStep::Exit { .. } => 2,
        ChoiceStep::Nested(choice) => 1 + size(&choice.first) + size(&choice.second),
    };
    way.iter().map(of_step).sum()
}

fn changes(way: &[ChoiceStep]) -> RegisterSet {
    way.iter().fold(RegisterSet::NONE, |set, step| set | step.changes())
}
