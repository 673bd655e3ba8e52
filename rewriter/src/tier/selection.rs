//! Chooses the code that is optimized, cuts it into traces, and says which versions each function gets.

use std::cmp::Reverse;

use cfx_emit::instructions::takes_knowledge;
use cfx_formats::settings::{Masking, Optimize};
use cfx_x86::classes::Class;
use cfx_x86::flow::is_call;
use cfx_x86::registers::RegisterSet;
use cranelift_entity::EntitySet;

use super::character::{Character, is_arithmetic, is_computation};
use super::heat;
use crate::baseline::Overrides;
use crate::facts::Facts;
use crate::program::{Index, Indices};

/// Keeps the passes' searches short, and so the way through the baseline after a failed guard.
const LONGEST_TRACE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// For code that meets no secret, while no general register has a tag. It changes none of those tags, so
    /// it has none to store, and one test tells whether it can be entered.
    Clean,
    /// For calls that meet no secret, whatever the registers hold that they leave alone.
    Public,
    /// For the secrets that the profile saw. A `dense` function computes mostly on those, so there a value
    /// that is only sometimes secret is taken for secret, and no tags are computed for it. Any other keeps tags
    /// exactly: one too many may reach a pointer, and from there all that is loaded through it.
    Secret { is_dense: bool },
    /// For secrets that the profile did not see. It guards no tag, unless `is_guessing`: then the profile saw
    /// none here at all, addresses and counts are guarded, and all else that is computed with is taken for secret.
    Wary { is_guessing: bool },
}

impl Version {
    pub fn is_public(self) -> bool {
        matches!(self, Self::Clean | Self::Public)
    }

    /// Whether a value that may be secret is taken to be.
    pub fn is_dense(self) -> bool {
        matches!(self, Self::Secret { is_dense: true } | Self::Wary { .. })
    }
}

pub struct Chosen {
    /// Runs of instructions that control enters only at the first, in address order. Branches may leave
    /// anywhere, and whatever lets other code run comes last.
    pub traces: Vec<Indices>,
    /// Whether each of them is expected to run.
    pub is_likely: Vec<bool>,
    executions: u64,
    /// A failed guard goes on to the next.
    pub versions: Vec<Version>,
    /// Whether the first is a clean one that only clean code enters. All other code enters the second.
    pub is_clean_bypassed: bool,
    /// Whether drift has been reported in it, so that its wary version need not report more.
    pub has_drift: bool,
    pub is_arithmetic: bool,
    /// Whether its stores are likely to find masks that others have left.
    pub has_stale_masks: bool,
    /// Whether its later versions run only when some register has a tag, which is then likely to be a caller's.
    pub saves_secrets: bool,
}

#[derive(Default)]
pub struct Selection {
    /// Those that ran most come first.
    pub functions: Vec<Chosen>,
    trace_starts: EntitySet<Index>,
}

impl Selection {
    pub fn of(facts: &Facts<'_, '_>, masking: &Masking, overrides: &dyn Overrides) -> Self {
        let program = facts.program;
        let mut selection = Self::default();
        if masking.optimize == Optimize::None {
            return selection;
        }
        let (mut drifted, mut likely) = (EntitySet::new(), EntitySet::new());
        drifted.extend(facts.profile.drift.iter().map(|at| program.functions.containing(*at)));
        let swept = program
            .blocks
            .values()
            .filter(|block| program.instructions.swept.contains(block.start));
        let blocks: Vec<_> = swept.copied().collect();
        let functions = blocks.chunk_by(|one, next| {
            program.function_of(one.start) == program.function_of(next.start)
        });
        let character = Character::of(facts);
        let neighbours = heat::neighbours(facts, functions.clone().map(span), character);
        for blocks in functions {
            let has_drift = drifted.contains(program.function_of(blocks[0].start));
            let code = span(blocks);
            let is_wanted = has_drift || masking.optimize == Optimize::All;
            let is_arithmetic = is_arithmetic(facts, code);
            let is_neighbour = neighbours.contains(code.start) && !is_wanted;
            // A function that ran is likely to take its other paths too, and a thunk leaves no trace.
            if is_wanted
                || is_arithmetic
                || facts.is_profiled(code.start)
                || is_thunk(facts, blocks)
                || is_neighbour
            {
                let executions = heat::executions(facts, code);
                if has_drift || is_wanted && executions == 0 {
                    likely.extend(blocks.iter().map(|block| block.start));
                } else if executions > 0 {
                    heat::find_likely(facts, blocks, &mut likely);
                }
                let (traces, is_likely): (Vec<_>, _) =
                    cut(facts, blocks, &likely, overrides).into_iter().unzip();
                selection.trace_starts.extend(traces.iter().map(|trace| trace.start));
                let mut versions = profiled_versions(facts, blocks, character, masking, overrides);
                let saw_secrets = versions != [Version::Public];
                let is_dense = versions.iter().any(|version| version.is_dense());
                let may_have_run =
                    executions > 0 || is_neighbour || has_drift || !is_arithmetic && !is_wanted;
                let has_clean = (character.has_few_secrets || !is_arithmetic)
                    && may_have_run
                    && versions[0] == Version::Public;
                let is_clean_bypassed = has_clean && character.has_many_secrets;
                if has_clean {
                    // A tag in a register that it leaves alone must not send it to code that makes more.
                    let needs_public =
                        !saw_secrets && !is_neighbour || is_dense || is_clean_bypassed;
                    versions.splice(..usize::from(!needs_public), [Version::Clean]);
                }
                if (is_wanted || is_arithmetic || is_dense) && !masking.mask_everything {
                    versions.push(Version::Wary { is_guessing: is_arithmetic && !saw_secrets });
                }
                selection.functions.push(Chosen {
                    traces,
                    is_likely,
                    executions,
                    versions,
                    is_clean_bypassed,
                    has_drift,
                    is_arithmetic,
                    has_stale_masks: !character.has_few_secrets,
                    saves_secrets: has_clean && !is_clean_bypassed,
                });
            }
        }
        selection.functions.sort_by_key(|chosen| Reverse(chosen.executions));
        selection
    }

    pub fn starts_trace(&self, index: Index) -> bool {
        self.trace_starts.contains(index)
    }
}

fn span(blocks: &[Indices]) -> Indices {
    blocks[0].start.until(blocks[blocks.len() - 1].end)
}

/// Whether a profiled function leads to these blocks, which touch no memory before they leave.
fn is_thunk(facts: &Facts<'_, '_>, blocks: &[Indices]) -> bool {
    let first = blocks[0];
    let touches_memory = |index: Index| facts.effects(index).loads || facts.effects(index).stores;
    let is_reached =
        facts.program.flow.sources(first.start).any(|source| facts.is_profiled(source));
    let is_short = blocks.len() <= 4
        && !facts.profile.sites.is_empty()
        && facts.program.is_entered_indirectly(first.start);
    !first.iter().any(touches_memory) && (is_reached || is_short)
}

/// Returns each trace, with whether its blocks are among the `likely`.
fn cut(
    facts: &Facts<'_, '_>,
    blocks: &[Indices],
    likely: &EntitySet<Index>,
    overrides: &dyn Overrides,
) -> Vec<(Indices, bool)> {
    let program = facts.program;
    let goes_on = |index: Index| {
        let (instruction, edges) = (program.instruction(index), program.flow.edges[index]);
        let class = Class::of(instruction, &facts.effects(index));
        let is_plain = takes_knowledge(class, program.bytes_of(instruction))
            || instruction.is_jcc_short_or_near();
        is_plain
            && !is_call(instruction)
            && edges.next == Some(index.next())
            && overrides.replacement(index).is_none()
    };
    let mut traces: Vec<(Indices, bool)> = Vec::new();
    for block in blocks {
        let is_likely = likely.contains(block.start);
        let is_head =
            program.flow.is_branched_to(block.start) || program.is_entered_indirectly(block.start);
        for index in block.iter() {
            // A long trace is cut where the flags are dead, which makes its guards cheap.
            let is_full = |trace: &Indices| {
                trace.len() >= 2 * LONGEST_TRACE
                    || trace.len() >= LONGEST_TRACE
                        && !facts.live_before(index).overlaps(RegisterSet::FLAGS)
            };
            match traces.last_mut() {
                Some((last, was_likely))
                    if !(is_head && index == block.start)
                        && *was_likely == is_likely
                        && index.previous().is_some_and(goes_on)
                        && !is_full(last) =>
                {
                    last.end = index.next()
                }
                _ => traces.push((index.until(index.next()), is_likely)),
            }
        }
    }
    // Nothing leads to the padding after a jump.
    let is_padding = |trace: &Indices| {
        program.flow.sources(trace.start).next().is_none()
            && !program.is_entered_indirectly(trace.start)
            && trace.iter().all(|index| {
                Class::of(program.instruction(index), &facts.effects(index)) == Class::Inert
            })
    };
    traces.retain(|(trace, _)| !is_padding(trace));
    traces
}

fn profiled_versions(
    facts: &Facts<'_, '_>,
    blocks: &[Indices],
    character: Character,
    masking: &Masking,
    overrides: &dyn Overrides,
) -> Vec<Version> {
    let code = span(blocks);
    let (mut accesses, mut at_secret_sites, mut secret) = (0.0, 0.0, 0.0);
    // What a function saves for its caller says nothing of its own work.
    let is_own = |index: &Index| !facts.program.instruction(*index).is_stack_instruction();
    for site in code.iter().filter(is_own).filter_map(|index| facts.site(index)) {
        let secrets = site.secret_loads.max(site.secret_stores);
        accesses += site.executions as f64;
        at_secret_sites += if secrets > 0 { site.executions as f64 } else { 0.0 };
        secret += secrets as f64;
    }
    let is_dense = character.is_cryptographic && at_secret_sites > 0.25 * accesses
        || at_secret_sites > 0.0 && is_arithmetic(facts, code)
        || secret > 0.75 * accesses && blocks.iter().any(|block| is_computation(facts, *block));
    let meets_secrets = code
        .iter()
        .filter_map(|index| facts.site(index))
        .any(|it| it.secret_loads > 0 || it.secret_stores > 0);
    let is_overridden = code
        .iter()
        .any(|index| overrides.special(index).is_some() || overrides.replacement(index).is_some());
    if masking.mask_everything
        || is_overridden
        || meets_secrets && secret > if is_dense { 0.95 } else { 0.3 } * at_secret_sites
    {
        vec![Version::Secret { is_dense }]
    } else if meets_secrets {
        vec![Version::Public, Version::Secret { is_dense }]
    } else {
        vec![Version::Public]
    }
}
