//! A second, faster translation of the code that the profile saw.
//!
//! The baseline translation of every instruction stays, and can take over at any boundary: there all that
//! is live is as in the original. So optimized code may assume what it has tested, and leaves where a test
//! fails or where the profile ends. Control comes back at the next branch to the start of a trace.

mod bindings;
mod masks;
mod pushes;
mod schedule;
mod selection;
mod step;
mod tables;
mod values;

use std::ops::Range;

use cfx_formats::settings::Masking;
use iced_x86::{Instruction, InstructionInfoFactory};

use crate::assembler::{Assembler, Position, Section, Target};
use crate::code::registers::RegisterSet;
use crate::code::{Listing, direct_target, falls_through};
use crate::linearize::{Entrances, Plan};
use crate::translate::{DriftSite, Request, Translator};
use crate::translation::Pieces;
use crate::treatment::Treatments;
use bindings::{Binding, Bindings};
use masks::Slots;
use step::Step;
use tables::Stretches;

/// How many instructions on either side count as using a register soon.
const NEARBY: usize = 4;

type Linear<'a, 'file> = (&'a Plan<'a, 'file>, &'a Entrances);

pub struct Optimized {
    pub assembler: Assembler,
    pub pieces: Pieces,
    /// Sorted by `index`.
    pub heads: Vec<Head>,
}

/// The start of a trace.
pub struct Head {
    pub index: usize,
    /// Where optimized code goes.
    pub body: Position,
    /// Where other code goes, if it can.
    pub entry: Option<Position>,
}

impl Optimized {
    /// `base` is the address of the baseline translation.
    pub fn of<'file>(
        listing: &Listing<'file>,
        treatments: &Treatments<'_, '_>,
        linear: Option<Linear<'_, 'file>>,
        masking: &Masking,
        base: u64,
    ) -> Self {
        let mut writer = Writer {
            listing,
            linear,
            base,
            granule: masking.level.granule().into(),
            translator: Translator::new(masking),
            pieces: Pieces::default(),
            stretches: Stretches::of(listing, treatments),
        };
        let is_replaced = |index| linear.is_some_and(|(plan, _)| plan.replaces(index));
        let traces = selection::traces(listing, treatments, masking.optimize, is_replaced);
        let (mut heads, mut info) = (Vec::new(), InstructionInfoFactory::new());
        let (bindings, mut is_fallen_into) = (Bindings::of(listing), false);
        let mut slots = Slots::default();
        for (number, trace) in traces.iter().enumerate() {
            let mut steps: Vec<Step> = trace
                .clone()
                .map(|index| {
                    Step::of(index, listing, treatments, &bindings, &writer.stretches, &mut info)
                })
                .collect();
            heads.push(writer.head(&steps[0], is_fallen_into));
            plan(&mut steps, writer.granule, &mut slots);
            is_fallen_into =
                writer.trace(&steps, trace, traces.get(number + 1).map(|next| next.start));
        }
        Self { assembler: writer.translator.assembler, pieces: writer.pieces, heads }
    }
}

fn plan(steps: &mut [Step], granule: usize, slots: &mut Slots) {
    schedule::schedule(steps);
    pushes::clear_together(steps);
    masks::share(steps, granule, slots);
    for at in 0..steps.len() {
        let nearby = &steps[at.saturating_sub(NEARBY)..steps.len().min(at + NEARBY + 1)];
        let used = |set, step: &Step| set | step.effects.reads | step.effects.changes;
        steps[at].hints.busy = nearby.iter().fold(RegisterSet::NONE, used);
    }
}

struct Writer<'a, 'file> {
    listing: &'a Listing<'file>,
    linear: Option<Linear<'a, 'file>>,
    base: u64,
    granule: usize,
    translator: Translator,
    pieces: Pieces,
    stretches: Stretches,
}

impl Writer<'_, '_> {
    fn original(&self, index: usize) -> &Instruction {
        &self.listing.instructions.all[index]
    }

    /// Emits `body` as a piece that stands for the instruction at `address`.
    fn piece(&mut self, address: u64, is_boundary: bool, body: impl FnOnce(&mut Translator)) {
        let start = self.translator.assembler.checkpoint();
        body(&mut self.translator);
        self.pieces.add(&self.translator.assembler, start, address, is_boundary);
    }

    fn head(&mut self, first: &Step, is_fallen_into: bool) -> Head {
        let (index, address) = (first.index, self.original(first.index).ip());
        let has_entry = selection::is_head(self.listing, index) && !first.needs_flags_kept();
        let is_inline = !is_fallen_into && selection::is_entered_indirectly(self.listing, index);
        let (mut entry, linear) = (None, self.linear);
        let forgotten = self.stretches.forgotten_on_entry(index);
        self.piece(address, true, |translator| {
            if has_entry {
                translator.assembler.section = if is_inline { Section::Hot } else { Section::Cold };
                if let Some((plan, entrances)) = linear {
                    plan.mark_optimized(index, entrances, &mut translator.assembler);
                }
                entry = Some(translator.assembler.position());
                translator.leave_if_cautious(Target::Baseline(address));
                translator.forget_tables(forgotten);
                if !is_inline {
                    translator.assembler.jump(Target::Translation(address));
                }
                translator.assembler.section = Section::Hot;
            }
        });
        Head { index, body: self.translator.assembler.position(), entry }
    }

    /// Returns whether control falls into the trace that is written next, which starts at `next`.
    fn trace(&mut self, steps: &[Step], trace: &Range<usize>, next: Option<usize>) -> bool {
        let last = *self.original(trace.end - 1);
        let follows = |address| next.is_some() && self.listing.instructions.at(address) == next;
        let onward = last.next_ip();
        let may_reach_next = direct_target(&last).is_some_and(follows)
            && next.is_some_and(|next| !selection::is_entered_indirectly(self.listing, next));
        // An analysis of hardened code has to see each branch go the way that the original does.
        let may_invert = last.is_jcc_short_or_near() && self.linear.is_none();
        let is_jump = last.is_jmp_short_or_near() || may_invert;

        if let Some((plan, entrances)) = self.linear.filter(|(it, _)| it.replaces(trace.end - 1)) {
            steps[..steps.len() - 1].iter().for_each(|step| self.step(step));
            let (listing, mut falls_into_next) = (self.listing, false);
            let forgotten = self.stretches.slots_used(listing, trace.end - 1);
            self.piece(last.ip(), true, |translator| {
                translator.forget_tables(forgotten);
                let join = plan.replace_in_optimized(trace.end - 1, entrances, translator);
                let Some(join) = join else { return };
                falls_into_next =
                    Some(join) == next && !selection::is_entered_indirectly(listing, join);
                if !falls_into_next {
                    translator
                        .assembler
                        .jump(Target::Translation(listing.instructions.all[join].ip()));
                }
            });
            return falls_into_next;
        }
        if is_jump && may_reach_next && !follows(onward) {
            // What lay between this trace and the next is left out.
            steps[..steps.len() - 1].iter().for_each(|step| self.step(step));
            let mut opposite = last;
            opposite.negate_condition_code();
            let forgotten = self.stretches.forgotten_before(trace.end - 1);
            self.piece(last.ip(), true, |translator| {
                translator.forget_tables(forgotten);
                if last.is_jcc_short_or_near() {
                    translator
                        .assembler
                        .jump_if(opposite.condition_code(), Target::Translation(onward));
                }
            });
            return true;
        }
        let falls_into_next = falls_through(&last) && follows(onward);
        steps.iter().for_each(|step| self.step(step));
        if falls_through(&last) && !falls_into_next {
            let function = |address| self.listing.functions.containing(address);
            let is_within = function(onward) == function(last.ip());
            let address = if is_within { onward } else { last.ip() };
            self.piece(address, is_within, |it| it.assembler.jump(Target::Translation(onward)));
        }
        falls_into_next
    }

    fn step(&mut self, step: &Step) {
        let (listing, granule) = (self.listing, self.granule);
        let original = &listing.instructions.all[step.index];
        let callee = direct_target(&step.instruction).and_then(|it| listing.instructions.at(it));
        let request = Request {
            instruction: &step.instruction,
            bytes: listing.bytes_of(original),
            live_after: step.live_after,
            treatment: step.treatment,
            callee: callee.map(|callee| &listing.instructions.all[callee]),
            drift_site: step
                .treatment
                .is_drift_site()
                .then(|| DriftSite::of(step.index, self.base)),
            hints: Some(step.hints),
        };
        let stands_for = step.boundary.unwrap_or(original.ip());
        let forgotten = self.stretches.forgotten_before(step.index);
        self.piece(stands_for, step.boundary.is_some(), |translator| {
            translator.forget_tables(forgotten);
            let exit = Target::Baseline(stands_for);
            if let Some(Binding { word, function }) = step.must_be_bound {
                translator.leave_unless_bound(word, function, exit);
            }
            for address in &step.must_be_aligned {
                translator.leave_unless_aligned(*address, granule, step.live_before(), exit);
            }
            translator.translate(&request);
        });
    }
}
