//! One version of a function, as the passes see it.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use cfx_emit::instructions::takes_knowledge;
use cfx_emit::kept::Kept;
use cfx_emit::memory::MaskShare;
use cfx_emit::tags::{Flow, Knowledge, Secrecy, Slots};
use cfx_emit::{Address, Expect};
use cfx_x86::classes::Class;
use cfx_x86::effects::Effects;
use cfx_x86::flow::{falls_through, is_call};
use cfx_x86::registers::{Gpr, RegisterSet};
use cranelift_entity::{PrimaryMap, entity_impl};
use iced_x86::{Code, Instruction, InstructionInfoFactory, Register};

use super::character::is_computation;
use super::flags::Recipe;
use super::gathering::Gathering;
use super::links::through_stub;
use super::selection::{Chosen, Version};
use super::values::Place;
use crate::baseline::{Overrides, Replacement};
use crate::facts::Facts;
use crate::program::Index;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TraceId(u32);
entity_impl!(TraceId, "trace");

pub struct Function {
    pub version: Version,
    pub traces: PrimaryMap<TraceId, Trace>,
    /// Whether only clean code enters it.
    pub is_bypassed: bool,
    /// Whether its instructions count as slow code.
    pub is_slow: bool,
    /// Whether it is mostly what ciphers and big numbers are made of.
    pub is_arithmetic: bool,
    pub has_stale_masks: bool,
    /// Whether the registers that it saves for its caller are too likely to have tags for a guard.
    pub saves_secrets: bool,
}

pub struct Trace {
    /// Its first instruction.
    pub start: Index,
    pub steps: Vec<Step>,
    /// The slots that matter at its start.
    pub live: Slots,
    /// Whether it is expected to run.
    pub is_likely: bool,
    /// The reserved registers that hold the program's values throughout it.
    pub resident: RegisterSet,
    pub kept: Kept,
    /// For a loop over bytes, how to do eight at once.
    pub gathering: Option<Gathering>,
    /// Whether it is usually entered from other code.
    pub is_entry: bool,
    /// Whether it knows how the flags were set, so that other code cannot enter it.
    pub counts_on_flags: bool,
    /// Where control goes from its end, if that is within the function.
    pub next: Option<TraceId>,
    /// What the steps in a range take for granted, because of what came before them.
    pub assumptions: Vec<(Range<usize>, Assumption)>,
}

#[derive(Clone, Copy)]
pub enum Assumption {
    /// This sequence holds a mask that is fresh for them.
    Drawn(usize),
    Aligned(Place),
    /// A guard has been passed.
    Guarded,
    /// The flags may be destroyed. They are computed again after the last step, and on each way out.
    FlagsLent(Recipe),
}

/// What a step does to the state that optimized code keeps.
#[derive(Clone, Copy)]
pub enum Role {
    Plain,
    /// A direct jump, with its target if that is within the function.
    Jump(Option<TraceId>),
    /// Other code runs, or the translation assumes nothing. All tags are stored first.
    Barrier,
    Replaced(Replacement),
}

/// One instruction.
#[derive(Clone)]
pub struct Step {
    /// The instruction that it stands for.
    pub index: Index,
    pub instruction: Instruction,
    pub effects: Effects,
    pub class: Class,
    pub flow: Flow,
    pub role: Role,
    pub live_after: RegisterSet,
    pub tags_needed: RegisterSet,
    pub expect: Expect,
    /// What is known before it.
    pub known: Knowledge,
    /// The instruction before which the program's state is as before this step. Only there
    /// can other code take over.
    pub boundary: Option<Index>,
    /// Whether it must stay where it is.
    pub is_pinned: bool,
    /// Whether a channel overrides its translation.
    pub is_special: bool,
    pub share: Option<MaskShare>,
    /// How to compute the flags again, before it or after it.
    pub recipe: Option<Recipe>,
    /// Whether the profile saw it store to a granule that had a secret.
    pub has_met_masks: bool,
    /// Addresses that must be those of granules, or the step is left before it starts.
    pub must_be_aligned: Vec<Address>,
    /// The same for operands of later steps, with their sizes, that must have no masks.
    pub must_be_unmasked: Vec<(Address, usize)>,
    /// Bytes whose pages are claimed before that, so that no step waits for one between a guard and its load.
    pub must_be_claimed: Vec<Address>,
}

impl Function {
    pub fn lower(
        facts: &Facts<'_, '_>,
        chosen: &Chosen,
        version: Version,
        overrides: &dyn Overrides,
    ) -> Self {
        let (program, mut info) = (facts.program, InstructionInfoFactory::new());
        let starts =
            chosen.traces.iter().zip(0..).map(|(code, id)| (code.start, TraceId::from_u32(id)));
        let starts: HashMap<Index, TraceId> = starts.collect();
        let mut function = Self {
            version,
            traces: PrimaryMap::new(),
            is_bypassed: version == Version::Clean && chosen.is_clean_bypassed,
            is_arithmetic: chosen.is_arithmetic,
            has_stale_masks: chosen.has_stale_masks,
            saves_secrets: chosen.saves_secrets,
            is_slow: matches!(version, Version::Wary { .. }) && !chosen.has_drift,
        };
        // The tags of dead registers stay zero too, or the next test of them all would fail.
        let always = if version == Version::Clean { Slots::GENERAL } else { Slots::NONE };
        for (code, is_likely) in chosen.traces.iter().zip(&chosen.is_likely) {
            let is_computation = is_computation(facts, *code);
            let step = |index| {
                let mut step = Step::of(facts, index, overrides, &starts, &mut info);
                step.expect = step.first_expectation(facts, version, is_computation);
                step
            };
            let steps: Vec<Step> = code.iter().map(step).collect();
            let last = &steps[steps.len() - 1];
            let next = match last.role {
                Role::Replaced(Replacement::Choice { join, .. }) => Some(join),
                Role::Replaced(Replacement::Run) => None,
                _ => program
                    .instructions
                    .at(last.instruction.next_ip())
                    .filter(|_| falls_through(&last.instruction)),
            };
            function.traces.push(Trace {
                start: code.start,
                live: Slots::live(facts.tags_needed_before(code.start)) | always,
                is_likely: *is_likely,
                resident: RegisterSet::NONE,
                kept: Kept::default(),
                gathering: None,
                counts_on_flags: false,
                is_entry: program.functions.starts_at(program.address(code.start)),
                next: next.and_then(|next| starts.get(&next).copied()),
                steps,
                assumptions: Vec::new(),
            });
        }
        function
    }

    /// Checks what the writer relies on.
    pub fn validate(&self) -> Result<(), String> {
        for (id, trace) in &self.traces {
            let Some((_, others)) = trace.steps.split_last() else {
                return Err(format!("{id} is empty"));
            };
            if trace.steps[0].boundary != Some(trace.start) {
                return Err(format!("{id} starts at no boundary"));
            }
            if others.iter().any(|step| matches!(step.role, Role::Barrier | Role::Replaced(_))) {
                return Err(format!("other code runs within {id}"));
            }
            if let Some(step) =
                trace.steps.iter().find(|step| step.can_leave() && step.boundary.is_none())
            {
                return Err(format!("{} has a guard and no boundary", step.instruction));
            }
        }
        Ok(())
    }
}

impl Trace {
    /// The run of steps around this one that may destroy the flags.
    pub fn flags_lent(&self, at: usize) -> Option<(&Range<usize>, Recipe)> {
        self.assumptions.iter().find_map(|(steps, assumption)| match assumption {
            Assumption::FlagsLent(recipe) if steps.contains(&at) => Some((steps, *recipe)),
            _ => None,
        })
    }

    pub fn last(&self) -> &Step {
        &self.steps[self.steps.len() - 1]
    }

    /// Those that it leads to with its knowledge, each with the position of the step after which it does.
    pub fn successors(&self) -> impl Iterator<Item = (usize, TraceId)> {
        let jumps = self.steps.iter().enumerate().filter_map(|(at, step)| match step.role {
            Role::Jump(target) => Some((at, target?)),
            _ => None,
        });
        let onward = self.next.filter(|_| !matches!(self.last().role, Role::Barrier));
        jumps.chain(onward.map(|next| (self.steps.len() - 1, next)))
    }
}

impl Step {
    fn of(
        facts: &Facts<'_, '_>,
        index: Index,
        overrides: &dyn Overrides,
        starts: &HashMap<Index, TraceId>,
        info: &mut InstructionInfoFactory,
    ) -> Self {
        let (program, special) = (facts.program, overrides.special(index));
        let original = program.instruction(index);
        let shortened = through_stub(program, original);
        let instruction = shortened.unwrap_or(*original);
        let mut effects = shortened.map_or(facts.effects(index), |it| Effects::of(&it, info));
        let class = Class::of(&instruction, &effects);
        effects.reads |= special.unwrap_or_default();
        let role = match overrides.replacement(index) {
            Some(replacement) => Role::Replaced(replacement),
            None if takes_knowledge(class, program.bytes_of(original)) => Role::Plain,
            None if instruction.is_jcc_short_or_near() || instruction.is_jmp_short_or_near() => {
                Role::Jump(program.target_of(&instruction).and_then(|it| starts.get(&it).copied()))
            }
            None => Role::Barrier,
        };
        Self {
            index,
            instruction,
            effects,
            class,
            flow: facts.flow(index, original, info),
            role,
            live_after: facts.live_after(index),
            tags_needed: facts.tags_needed_after(index),
            expect: Expect::Anything,
            known: Knowledge::default(),
            boundary: Some(index),
            is_pinned: program.is_guarded(index) || overrides.is_pinned(index),
            is_special: special.is_some(),
            share: None,
            recipe: None,
            has_met_masks: facts
                .site(index)
                .is_some_and(|it| it.secret_overwrites > 0 || it.splits64 > 0),
            must_be_aligned: Vec::new(),
            must_be_unmasked: Vec::new(),
            must_be_claimed: Vec::new(),
        }
    }

    /// [`super::demand`] refines [`Expect::Secret`].
    fn first_expectation(
        &self,
        facts: &Facts<'_, '_>,
        version: Version,
        is_computation: bool,
    ) -> Expect {
        let instruction = &self.instruction;
        let (constants, size) =
            (facts.program.module.constants(), instruction.memory_size().size());
        let address = instruction.ip_rel_memory_address();
        let is_constant = instruction.is_ip_rel_memory_operand()
            && !instruction.has_segment_prefix()
            && self.class == Class::MemoryOperand
            && !self.effects.stores
            && !cfx_x86::classes::tests_distant_bit(instruction)
            && constants.start <= address
            && address.saturating_add(size as u64) <= constants.end;
        match (version, facts.site(self.index)) {
            _ if !self.flow.loads || !matches!(self.role, Role::Plain) => Expect::Anything,
            _ if self.is_special => Expect::Secret,
            _ if is_constant => Expect::Unmasked,
            (Version::Clean | Version::Public, _) => Expect::NoMask,
            (Version::Secret { is_dense }, Some(site)) if site.secret_loads > 0 => {
                if is_dense {
                    Expect::Secret
                } else {
                    Expect::Anything
                }
            }
            (Version::Wary { is_guessing }, site) => {
                let is_secret = is_guessing || site.is_some_and(|site| site.secret_loads > 0);
                if is_secret { Expect::Secret } else { Expect::Anything }
            }
            // Another length often takes another loop over the same data.
            (Version::Secret { is_dense: true }, None) if is_computation => Expect::Secret,
            (_, None) => Expect::Anything,
            // Unmasking is no slower than a guard that keeps the flags, and can be moved.
            (Version::Secret { is_dense: true }, _)
                if self.needs_flags_kept()
                    && self.class == Class::MemoryOperand
                    && self.flow.sources.len() > 1 =>
            {
                Expect::Anything
            }
            // Public bytes beside secret ones have masks.
            _ if size < 8 && self.class != Class::Stack => Expect::NoTag,
            _ => Expect::NoMask,
        }
    }

    pub fn live_before(&self) -> RegisterSet {
        let live = self.effects.live_before(self.live_after);
        if self.is_pinned { live | RegisterSet::CALLEE_SAVED } else { live }
    }

    pub fn needs_flags_kept(&self) -> bool {
        self.live_before().overlaps(RegisterSet::FLAGS)
    }

    pub fn touches_memory(&self) -> bool {
        self.effects.loads || self.effects.stores
    }

    /// Whether all that it stores is known to be public.
    pub fn stores_public(&self) -> bool {
        let stored =
            self.flow.stored.map_or(Slots::NONE, |slot| slot.covering(self.operand_size()));
        self.effects.stores && self.known_after(self.known).secrecy(stored) == Secrecy::Public
    }

    /// Whether it is a public store of whole granules to the stack, whose masks are cleared without a test.
    pub fn clears_stack(&self) -> bool {
        let instruction = &self.instruction;
        let is_slot = (instruction.memory_base(), instruction.memory_index())
            == (Register::RSP, Register::None)
            && instruction.memory_displacement64().is_multiple_of(8);
        (is_slot || instruction.code() == Code::Push_r64)
            && self.known.has_aligned_stack()
            && !self.effects.loads
            && self.operand_size() >= 8
            && self.stores_public()
    }

    pub fn operand_size(&self) -> usize {
        match self.instruction.stack_pointer_increment() {
            _ if !self.instruction.is_stack_instruction() => self.instruction.memory_size().size(),
            increment @ (-2 | 2) => increment.unsigned_abs() as usize,
            _ => 8,
        }
    }

    /// Whether it pushes a register for its caller, whose tags say nothing of the function's own work.
    pub fn saves_register(&self) -> bool {
        self.instruction.code() == Code::Push_r64
            && self.effects.reads.overlaps(RegisterSet::CALLEE_SAVED - RegisterSet::gpr(Gpr::RSP))
    }

    pub fn is_call(&self) -> bool {
        is_call(&self.instruction)
    }

    /// Whether its own load has a guard, given what is known.
    pub fn is_guarded(&self) -> bool {
        self.flow.loads
            && matches!(
                self.known.expectation(&self.flow, self.expect),
                Expect::NoMask | Expect::NoTag
            )
    }

    pub fn can_leave(&self) -> bool {
        self.is_guarded() || !self.must_be_aligned.is_empty() || !self.must_be_unmasked.is_empty()
    }

    /// What is known after it, on a way that stays within the function.
    pub fn known_after(&self, mut known: Knowledge) -> Knowledge {
        match self.role {
            Role::Plain => known.step(&self.flow, self.expect),
            Role::Replaced(Replacement::Choice { secret, .. }) => {
                known.set(secret, Secrecy::Secret)
            }
            _ => {}
        }
        known
    }
}

impl fmt::Display for Function {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first_steps = self.traces.values().take(1).flat_map(|trace| &trace.steps);
        let start = first_steps.map(|step| step.instruction.ip()).min().unwrap_or(0);
        writeln!(formatter, "function {start:x}, {:?}", self.version)?;
        for (id, trace) in &self.traces {
            let Knowledge { public, secret, is_all_secret, .. } = trace.steps[0].known;
            let heat = if trace.is_likely { "" } else { ", unlikely" };
            match is_all_secret {
                true => writeln!(formatter, "{id}{heat}:")?,
                false => writeln!(formatter, "{id}{heat}: public{public:?}; secret{secret:?}")?,
            }
            if self.is_bypassed && trace.is_entry {
                writeln!(formatter, "  ; only for clean code")?;
            }
            if !trace.resident.is_empty() {
                writeln!(
                    formatter,
                    "  ; holds {} reserved registers",
                    trace.resident.vectors().count()
                )?;
            }
            if trace.kept.sequence {
                writeln!(formatter, "  ; keeps a sequence")?;
            }
            if let Some(register) = trace.kept.backup {
                writeln!(formatter, "  ; keeps a copy of {:?}", register.full())?;
            }
            if trace.gathering.is_some() {
                writeln!(formatter, "  ; gathers bytes")?;
            }
            for (at, step) in trace.steps.iter().enumerate() {
                write!(formatter, "  {:x}  {}", step.instruction.ip(), step.instruction)?;
                if step.flow.loads && matches!(step.role, Role::Plain) {
                    write!(
                        formatter,
                        "  ; loads {:?}",
                        step.known.expectation(&step.flow, step.expect)
                    )?;
                }
                if let Some(MaskShare { draws, is_aligned, .. }) = step.share {
                    let [draws, is_aligned] =
                        [(draws, "draws", "shares"), (is_aligned, ", aligned", "")]
                            .map(|(it, yes, no)| if it { yes } else { no });
                    write!(formatter, "  ; {draws} a mask{is_aligned}")?;
                }
                if step.expect == Expect::Unmasked && !step.flow.loads {
                    write!(formatter, "  ; meets no mask")?;
                }
                if trace.flags_lent(at).is_some() {
                    write!(formatter, "  ; borrows the flags")?;
                }
                let guards = step.must_be_aligned.len() + step.must_be_unmasked.len();
                if guards > 0 {
                    write!(formatter, "  ; {guards} guards first")?;
                }
                writeln!(formatter)?;
            }
        }
        Ok(())
    }
}
