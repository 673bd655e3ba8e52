//! Emits the versions of one function, and the ways into them, between them and out of them.
//!
//! Other code is entered and left with all tags stored and the reserved registers at home. Within a function,
//! each edge makes hold what its target knows.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use cfx_abi::tags::GRANULE;
use cfx_emit::guards::{Probe, jump_if_any, jump_unless_aligned};
use cfx_emit::kept::{Kept, keep};
use cfx_emit::memory::{MaskShare, claims};
use cfx_emit::reserved::make_resident;
use cfx_emit::services::{count_slow_code, sample_slow_code};
use cfx_emit::tags::{Knowledge, Slot, Slots, conform, store_known};
use cfx_emit::{Emitter, Site, instructions};
use cfx_x86::assembler::{Label, Position, Section, Target, Zone};
use cfx_x86::flow::{falls_through, goes_on};
use cfx_x86::registers::RegisterSet;
use cranelift_entity::SecondaryMap;
use iced_x86::Instruction;

use super::gathering::Gathering;
use super::ir::{Assumption, Function, Role, Step, Trace, TraceId};
use super::links::Links;
use super::masks::Sequences;
use super::selection::Version;
use super::values::Values;
use crate::baseline::{Boundary, Code, Overrides, Replacement, drift_site};
use crate::facts::Facts;
use crate::program::Index;

/// How many instructions on either side count as using a register soon.
const NEARBY: usize = 4;

/// So many tags are stored before a conditional jump, for both its ways.
const MOST_STORED_FOR_BOTH: usize = 2;

/// What is public at a shortcut.
const CLEAN: Slots = Slots::GENERAL.with(Slot::STACK);

/// The places in one version that other code leads to.
struct Labels {
    entries: SecondaryMap<TraceId, Option<Label>>,
    bodies: SecondaryMap<TraceId, Option<Label>>,
    /// By instruction: its step, where an earlier version may go on.
    landings: HashMap<Index, (TraceId, usize, Label)>,
}

struct Writer<'a, 'file> {
    facts: &'a Facts<'a, 'file>,
    overrides: &'a dyn Overrides,
    versions: &'a [Function],
    /// The version that other code enters, unless that is clean and takes a shortcut.
    way_in: usize,
    labels: Vec<Labels>,
    links: &'a RefCell<Links>,
    base: u64,
}

/// Whether [`CLEAN`] holds once the `live` tags have been stored.
fn is_clean(e: &Emitter, live: RegisterSet) -> bool {
    let stale = e.known.unstored - Slots::live(live);
    (CLEAN - (e.known.public - stale)).is_empty()
}

/// The places in optimized code that are needed to join it to the rest.
#[derive(Default)]
pub struct Places {
    /// The start of each trace, with the way in for other code.
    pub entries: Vec<(Index, Position)>,
    /// Where each version of a function starts its work. Every way into it leads there.
    pub heads: Vec<Position>,
}

pub fn write(
    code: &mut Code,
    places: &mut Places,
    facts: &Facts<'_, '_>,
    versions: &[Function],
    links: &RefCell<Links>,
    overrides: &dyn Overrides,
    base: u64,
) {
    let assembler = &mut code.emitter.assembler;
    let labels = versions.iter().enumerate().map(|(number, function)| {
        let mut labels = Labels {
            entries: SecondaryMap::new(),
            bodies: SecondaryMap::new(),
            landings: HashMap::new(),
        };
        for (id, trace) in &function.traces {
            (labels.entries[id], labels.bodies[id]) =
                (Some(assembler.label()), Some(assembler.label()));
            for (at, step) in trace.steps.iter().enumerate().filter(|_| number > 0) {
                labels
                    .landings
                    .extend(step.boundary.map(|index| (index, (id, at, assembler.label()))));
            }
        }
        labels
    });
    let way_in = usize::from(versions[0].is_bypassed);
    let writer =
        Writer { facts, overrides, versions, way_in, links, base, labels: labels.collect() };
    for (version, function) in versions.iter().enumerate() {
        let is_fallback = version > way_in && !matches!(function.version, Version::Secret { .. });
        let likely_zone = if is_fallback { Zone::Fallback } else { Zone::Likely };
        let (likely, unlikely): (Vec<_>, Vec<_>) =
            function.traces.keys().partition(|id| function.traces[*id].is_likely);
        for (zone, order) in [(likely_zone, likely), (Zone::Unlikely, unlikely)] {
            code.emitter.assembler.zone = zone;
            let mut is_fallen_into = false;
            for (position, &id) in order.iter().enumerate() {
                writer.entry(code, version, id, is_fallen_into);
                is_fallen_into = writer.trace(code, version, id, order.get(position + 1).copied());
            }
        }
    }
    let assembler = &code.emitter.assembler;
    for (id, trace) in &versions[0].traces {
        places.entries.push((trace.start, assembler.position_of(writer.entry_label(way_in, id))));
        if facts.program.functions.starts_at(facts.program.address(trace.start)) {
            let bodies = (0..versions.len()).map(|version| writer.body_label(version, id));
            places.heads.extend(bodies.map(|body| assembler.position_of(body)));
        }
    }
}

impl Writer<'_, '_> {
    fn entry_label(&self, version: usize, id: TraceId) -> Label {
        self.labels[version].entries[id].expect("each trace has one")
    }

    fn body_label(&self, version: usize, id: TraceId) -> Label {
        self.labels[version].bodies[id].expect("each trace has one")
    }

    fn boundary(&self, known: Knowledge, index: Index) -> Boundary {
        Boundary { known, tags_needed: self.facts.tags_needed_before(index) }
    }

    /// Makes ready for code that stands before the instruction at `index`.
    fn prepare(&self, e: &mut Emitter, index: Index) {
        e.prepare_between(RegisterSet::NONE, self.facts.live_before(index));
    }

    /// Stores the tags and puts the reserved registers back, where these are live.
    fn hand_over(&self, e: &mut Emitter, tags_needed: RegisterSet, live: RegisterSet) {
        store_known(e, Slots::live(tags_needed));
        keep(e, Kept::default());
        make_resident(e, RegisterSet::NONE, live);
    }

    fn is_handed_over(&self, e: &Emitter, tags_needed: RegisterSet) -> bool {
        !e.known.unstored.overlaps(Slots::live(tags_needed)) && e.resident.is_empty()
    }

    /// A way to `target`, which is other code for the instruction at `index`.
    fn way_out(&self, e: &mut Emitter, index: Index, target: Target) -> Target {
        let tags_needed = self.facts.tags_needed_before(index);
        if self.is_handed_over(e, tags_needed) {
            return target;
        }
        e.aside(|e| {
            self.hand_over(e, tags_needed, self.facts.live_before(index));
            e.assembler.jump(target);
        })
    }

    /// The fastest way to the target of a direct branch, once the `live` tags have been stored.
    fn way_to(&self, e: &Emitter, branch: &Instruction, live: RegisterSet) -> Target {
        let target = branch.near_branch_target();
        let shortcut = self.links.borrow().shortcut(target).filter(|_| is_clean(e, live));
        shortcut.map_or(Target::Translation(target), Target::Label)
    }

    /// Where a trace's instructions run if this version's guards for it fail.
    fn fallback(&self, version: usize, id: TraceId) -> Target {
        match version + 1 < self.versions.len() {
            true => Target::Label(self.entry_label(version + 1, id)),
            false => Target::Baseline(
                self.facts.program.address(self.versions[version].traces[id].start),
            ),
        }
    }

    /// Makes hold what the trace knows at its start.
    fn arrive(&self, e: &mut Emitter, version: usize, id: TraceId) {
        let trace = &self.versions[version].traces[id];
        self.prepare(e, trace.start);
        conform(e, trace.steps[0].known, trace.live, |e| {
            self.way_out(e, trace.start, self.fallback(version, id))
        });
        make_resident(e, trace.resident, self.facts.live_before(trace.start));
        keep(e, trace.kept);
    }

    fn entry(&self, code: &mut Code, version: usize, id: TraceId, is_fallen_into: bool) {
        let trace = &self.versions[version].traces[id];
        let is_returned_to = version == self.way_in && trace.is_entry;
        let is_inline = !is_fallen_into
            && (is_returned_to || self.facts.program.is_entered_indirectly(trace.start));
        let boundary =
            is_inline.then(|| self.boundary(code.emitter.known.forgotten(), trace.start));
        code.piece(self.facts.program.address(trace.start), boundary, |e| {
            e.assembler.section = if is_inline { Section::Hot } else { Section::Cold };
            (e.known, e.resident, e.kept) =
                (e.known.forgotten(), RegisterSet::NONE, Kept::default());
            e.sequence = Sequences::alone(trace.start);
            if version == self.way_in {
                self.overrides.mark_entry(e, trace.start);
            }
            e.assembler.bind(self.entry_label(version, id));
            let shortcut = self.links.borrow().shortcut(self.facts.program.address(trace.start));
            if let Some(shortcut) = shortcut.filter(|_| version == 0) {
                let mut clean = e.known;
                clean.find_public(CLEAN);
                self.prepare(e, trace.start);
                conform(e, clean, CLEAN, |_| self.fallback(version, id));
                e.assembler.bind(shortcut);
            }
            if trace.counts_on_flags {
                e.assembler.jump(Target::Baseline(self.facts.program.address(trace.start)));
            } else {
                self.arrive(e, version, id);
                self.overrides.enter_optimized(e, trace.start);
                if !is_inline {
                    e.assembler.jump(Target::Label(self.body_label(version, id)));
                }
            }
            e.assembler.section = Section::Hot;
            e.assembler.bind(self.body_label(version, id));
        });
    }

    /// Returns whether control falls into the `upcoming` trace, which is written next.
    fn trace(
        &self,
        code: &mut Code,
        version: usize,
        id: TraceId,
        upcoming: Option<TraceId>,
    ) -> bool {
        let (program, trace) = (self.facts.program, &self.versions[version].traces[id]);
        let falls_to_target = upcoming != trace.next
            && matches!(trace.last().role, Role::Jump(to @ Some(_)) if to == upcoming)
            && (trace.next.is_some() || !falls_through(&trace.last().instruction));
        let gathering = trace.gathering.as_ref().map(|it| (it, code.emitter.assembler.label()));
        for (at, step) in trace.steps.iter().enumerate() {
            let waits = |(range, assumption): &(std::ops::Range<usize>, Assumption)| {
                matches!(assumption, Assumption::Guarded) && range.contains(&at)
            };
            let is_last = at + 1 == trace.steps.len();
            let has_flags = trace.flags_lent(at).is_none_or(|(run, _)| run.start == at);
            let boundary =
                step.boundary.filter(|_| has_flags && !trace.assumptions.iter().any(waits));
            let boundary = boundary.map(|index| self.boundary(step.known, index));
            code.piece(program.address(step.boundary.unwrap_or(step.index)), boundary, |e| {
                let landing =
                    step.boundary.and_then(|index| self.labels[version].landings.get(&index));
                landing.inspect(|(.., label)| e.assembler.bind(*label));
                match gathering {
                    Some((gathering, jump)) if at == 0 => self.gather(e, trace, gathering, jump),
                    Some((gathering, jump)) if at == gathering.jump => e.assembler.bind(jump),
                    _ => {}
                }
                self.step(e, version, id, at, is_last && falls_to_target);
                if let Some((_, recipe)) = trace.flags_lent(at).filter(|(run, _)| run.end == at + 1)
                {
                    recipe.write(e);
                }
            });
        }
        if falls_to_target {
            return true;
        }

        // The last step may have been moved there, and so not stand for the last instruction.
        let (last, closing) =
            (trace.last(), program.instruction(trace.start.plus(trace.steps.len() - 1)));
        let onward = match last.role {
            Role::Replaced(Replacement::Choice { join, .. }) => program.address(join),
            Role::Replaced(Replacement::Run) => return false,
            _ if goes_on(closing) => closing.next_ip(),
            _ => return false,
        };
        let is_within = program.functions.containing(onward) == program.function_of(last.index);
        let boundary = program.instructions.at(onward).filter(|_| is_within);
        let boundary = boundary.map(|index| self.boundary(code.emitter.known, index));
        code.piece(if is_within { onward } else { program.address(last.index) }, boundary, |e| {
            let Some(next) = trace.next else {
                let target = Target::Translation(onward);
                match program.instructions.at(onward) {
                    Some(index) => self.hand_over(
                        e,
                        self.facts.tags_needed_before(index),
                        self.facts.live_before(index),
                    ),
                    None => self.hand_over(e, RegisterSet::ALL, RegisterSet::ALL),
                }
                e.assembler.jump(target);
                return false;
            };
            // After other code has run, the version that it would enter gets another chance. Clean code stays so.
            let is_barrier = matches!(last.role, Role::Barrier);
            let next_version = if is_barrier { version.min(self.way_in) } else { version };
            self.arrive(e, next_version, next);
            if is_barrier {
                self.overrides.enter_optimized(e, self.versions[0].traces[next].start);
            }
            let follows = next_version == version && Some(next) == upcoming;
            if !follows {
                e.assembler.jump(Target::Label(self.body_label(next_version, next)));
            }
            follows
        })
    }

    /// Goes on at its end, unless it does several iterations and goes to the loop's `jump`.
    fn gather(&self, e: &mut Emitter, trace: &Trace, gathering: &Gathering, jump: Label) {
        let (narrow, Step { known, index, .. }) =
            (e.assembler.label(), &trace.steps[gathering.jump]);
        Self::stand_before(e, trace, &trace.steps[0]);
        instructions::attempt(e, |e| {
            gathering.write(e, &trace.steps, Target::Label(narrow));
            self.prepare(e, *index);
            let baseline = Target::Baseline(self.facts.program.address(*index));
            let live = Slots::live(self.facts.tags_needed_before(*index));
            conform(e, *known, live, |e| self.way_out(e, *index, baseline));
            e.assembler.jump(Target::Label(jump));
        });
        e.assembler.bind(narrow);
    }

    fn stand_before(e: &mut Emitter, trace: &Trace, step: &Step) {
        // Storing more tags than was planned does no harm, but a landing does not know of it.
        (e.known, e.resident, e.kept) = (step.known, trace.resident, trace.kept);
        e.sequence = Sequences::alone(step.index);
    }

    /// The guards that a step has taken over from later ones.
    fn guard_ahead(e: &mut Emitter, step: &Step, exit: Target) {
        let masks = step.must_be_unmasked.iter();
        let addresses = masks.clone().map(|(address, _)| address).chain(&step.must_be_claimed);
        let used = addresses.fold(RegisterSet::NONE, |set, address| set | address.registers());
        e.prepare_between(used, step.live_before());
        step.must_be_aligned
            .iter()
            .for_each(|address| jump_unless_aligned(e, *address, GRANULE, exit));
        let probes = Vec::from_iter(masks.flat_map(|(at, size)| Probe::of_mask(*at, *size)));
        e.scoped(|e| {
            if probes.len() > 1 {
                e.borrow_flags_between();
            }
            step.must_be_claimed.iter().for_each(|address| claims::for_reading(e, *address, 1));
            let exit = e.way_out(exit);
            jump_if_any(e, &probes, exit);
        });
    }

    /// With `falls_to_target`, it is a jump to the trace that is written next.
    fn step(&self, e: &mut Emitter, version: usize, id: TraceId, at: usize, falls_to_target: bool) {
        let (program, function) = (self.facts.program, &self.versions[version]);
        let (trace, step) = (&function.traces[id], &function.traces[id].steps[at]);
        Self::stand_before(e, trace, step);
        self.overrides.before_optimized(e, step.index);
        let can_count = |step: &Step| step.boundary.is_some() && !step.needs_flags_kept();
        if function.is_slow && can_count(step) && !trace.steps[..at].iter().any(can_count) {
            let index = step.boundary.unwrap_or(step.index);
            count_slow_code(e, trace.steps.len(), drift_site(index, self.base), |e| {
                self.hand_over(e, self.facts.tags_needed_before(index), step.live_before());
                e.known = e.known.forgotten();
                sample_slow_code(e);
            });
        }
        let exit = step.boundary.filter(|_| step.can_leave()).map(|index| {
            let exit = match self.leaves_for_callers_sake(version, trace, at) {
                true => self.way_out(e, index, Target::Baseline(program.address(index))),
                false => self.exit(e, version, index),
            };
            trace.flags_lent(at).map_or(exit, |(_, recipe)| {
                e.aside(|e| {
                    recipe.write(e);
                    e.assembler.jump(exit);
                })
            })
        });
        exit.inspect(|exit| Self::guard_ahead(e, step, *exit));
        let nearby =
            &trace.steps[at.saturating_sub(NEARBY)..trace.steps.len().min(at + NEARBY + 1)];
        let original = (&step.instruction, program.bytes_of(program.instruction(step.index)));
        let site = Site {
            tags_needed: step.tags_needed,
            expect: step.expect,
            exit,
            is_optimized: matches!(step.role, Role::Plain),
            may_be_caught: step.is_pinned,
            share: step.share,
            meets_masks: trace.is_likely && (step.has_met_masks || function.has_stale_masks),
            busy: nearby
                .iter()
                .fold(RegisterSet::NONE, |set, it| set | it.effects.reads | it.effects.changes),
            ..Site::new(original, step.effects, &step.flow, step.live_after)
        };
        match step.role {
            Role::Plain => {
                self.overrides.translate(e, step.index, &site);
            }
            Role::Jump(Some(to)) if falls_to_target => {
                let mut opposite = step.instruction;
                opposite.negate_condition_code();
                if let Some(next) = trace.next {
                    let way = self.way_within(e, version, id, next);
                    e.assembler.jump_if(opposite.condition_code(), way);
                }
                self.arrive(e, version, to);
            }
            Role::Jump(target) => self.jump(e, version, (id, step), target),
            Role::Barrier => {
                let tags_needed = step.effects.live_before(step.tags_needed);
                let (target, is_clean) =
                    (self.way_to(e, &step.instruction, tags_needed), is_clean(e, tags_needed));
                self.hand_over(e, tags_needed, step.live_before());
                let stack = e.known.public & Slot::STACK.into();
                e.known = Knowledge { public: stack, ..e.known.forgotten() };
                let branch = program.instruction(step.index);
                let bind =
                    || self.links.borrow_mut().bind(program, branch, is_clean, &mut e.assembler);
                let binding = trace.is_likely.then(bind).flatten();
                self.overrides.translate(e, step.index, &Site { target, binding, ..site });
                e.known = e.known.forgotten();
            }
            Role::Replaced(replacement) => {
                if let Replacement::Run = replacement {
                    self.hand_over(e, RegisterSet::ALL, step.live_before());
                    e.known = e.known.forgotten();
                }
                self.overrides.replace(e, step.index);
            }
        }
    }

    fn jump(
        &self,
        e: &mut Emitter,
        version: usize,
        (from, step): (TraceId, &Step),
        target: Option<TraceId>,
    ) {
        let instruction = &step.instruction;
        let index = self.facts.program.target_of(instruction);
        let tags_needed = index.map_or(RegisterSet::ALL, |it| self.facts.tags_needed_before(it));
        let outside = self.way_to(e, instruction, tags_needed);
        let leave = |e: &mut Emitter| {
            self.hand_over(e, tags_needed, step.live_after);
            e.assembler.jump(outside);
        };
        if !instruction.is_jcc_short_or_near() {
            return match target {
                Some(to) => self.go_to(e, version, to),
                None => leave(e),
            };
        }
        let way = match target {
            Some(to) => self.way_within(e, version, from, to),
            None if self.is_handed_over(e, step.tags_needed) => outside,
            None => e.aside(leave),
        };
        e.assembler.jump_if(instruction.condition_code(), way);
    }

    fn go_to(&self, e: &mut Emitter, version: usize, to: TraceId) {
        self.arrive(e, version, to);
        e.assembler.jump(Target::Label(self.body_label(version, to)));
    }

    /// The target for a conditional jump between two traces. It may store some tags for both ways.
    fn way_within(&self, e: &mut Emitter, version: usize, from: TraceId, to: TraceId) -> Target {
        let Trace { steps, live, resident, kept, .. } = &self.versions[version].traces[to];
        let (tested, stored) = e.known.lacking(steps[0].known, *live);
        let is_cheap = to <= from || stored.iter().count() <= MOST_STORED_FOR_BOTH;
        if tested.is_empty()
            && *resident == e.resident
            && e.kept.covers(*kept)
            && is_cheap
            && (stored - e.known.unstored).is_empty()
            && !(steps[0].known.secret & stored).overlaps(e.known.public)
        {
            store_known(e, stored);
            Target::Label(self.body_label(version, to))
        } else {
            e.aside(|e| self.go_to(e, version, to))
        }
    }

    /// Whether a step guards only what is popped, and a dense version would take public results for secret.
    fn leaves_for_callers_sake(&self, version: usize, trace: &Trace, at: usize) -> bool {
        let next_access = trace.steps[at..].iter().find(|step| step.touches_memory());
        self.versions[version].version.is_public()
            && self.versions.get(version + 1).is_some_and(|next| next.version.is_dense())
            && next_access.is_some_and(|step| step.instruction.code() == iced_x86::Code::Pop_r64)
    }

    /// Where a guard leads that fails before the instruction at `index`.
    fn exit(&self, e: &mut Emitter, version: usize, index: Index) -> Target {
        let baseline = Target::Baseline(self.facts.program.address(index));
        let landing = self.labels.get(version + 1).and_then(|labels| labels.landings.get(&index));
        let Some(&(id, at, label)) = landing else { return self.way_out(e, index, baseline) };
        let trace = &self.versions[version + 1].traces[id];
        let (mut drawn, mut aligned) = (BTreeSet::new(), Vec::new());
        for (_, assumption) in trace.assumptions.iter().filter(|(range, _)| range.contains(&at)) {
            match *assumption {
                Assumption::Drawn(sequence) => _ = drawn.insert(sequence),
                Assumption::Aligned(place) if aligned.contains(&place) => {}
                Assumption::Aligned(place) => aligned.push(place),
                Assumption::FlagsLent(_) => {}
                Assumption::Guarded => return self.way_out(e, index, baseline),
            }
        }
        let values = (!aligned.is_empty()).then(|| Values::along(&trace.steps[..=at])[at]);
        let addresses =
            aligned.iter().map(|place| values?.address(*place, trace.steps[at].live_before()));
        let Some(addresses) = addresses.collect::<Option<Vec<_>>>() else {
            return self.way_out(e, index, baseline);
        };
        e.aside(|e| {
            self.prepare(e, index);
            if !addresses.is_empty() {
                let misaligned = self.way_out(e, index, baseline);
                addresses
                    .iter()
                    .for_each(|address| jump_unless_aligned(e, *address, GRANULE, misaligned));
            }
            let live = Slots::live(self.facts.tags_needed_before(index));
            conform(e, trace.steps[at].known, live, |e| self.way_out(e, index, baseline));
            for sequence in drawn {
                e.scoped(|e| {
                    let mask = e.borrow_vector();
                    MaskShare { sequence, draws: true, is_aligned: false }
                        .into_vector(e, mask, GRANULE);
                });
            }
            keep(e, trace.kept);
            e.assembler.jump(Target::Label(label));
        })
    }
}
