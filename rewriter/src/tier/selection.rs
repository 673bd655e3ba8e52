//! Chooses the code that is optimized, cuts it into traces, and says which versions each function gets.

use cfx_emit::instructions::takes_knowledge;
use cfx_formats::settings::{Masking, Optimize};
use cfx_x86::classes::{Class, is_floating_point, is_plain_move};
use cfx_x86::flow::is_call;
use cfx_x86::registers::RegisterSet;
use cranelift_entity::EntitySet;
use iced_x86::Mnemonic;

use crate::baseline::Overrides;
use crate::facts::Facts;
use crate::program::{Index, Indices};

/// Keeps the passes' searches short, and so the way through the baseline after a failed guard.
const LONGEST_TRACE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// For calls that meet no secret.
    Public,
    /// For the secrets that the profile saw. A `dense` function computes mostly on those, so there a value
    /// that is only sometimes secret is taken for secret, and no tags are computed for it.
    Secret { is_dense: bool },
    /// For secrets that the profile did not see. It guards no tag, unless `is_guessing`: then the profile saw
    /// none here at all, addresses and counts are guarded, and all else that is computed with is taken for secret.
    Wary { is_guessing: bool },
}

impl Version {
    /// Whether a value that may be secret is taken to be.
    pub fn is_dense(self) -> bool {
        matches!(self, Self::Secret { is_dense: true } | Self::Wary { .. })
    }
}

pub struct Chosen {
    /// Runs of instructions that control enters only at the first, in address order. Branches may leave
    /// anywhere, and whatever lets other code run comes last.
    pub traces: Vec<Indices>,
    /// A failed guard goes on to the next.
    pub versions: Vec<Version>,
    /// Whether drift has been reported in it, so that its wary version need not report more.
    pub has_drift: bool,
}

#[derive(Default)]
pub struct Selection {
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
        let mut drifted = EntitySet::new();
        drifted.extend(facts.profile.drift.iter().map(|at| program.functions.containing(*at)));
        let swept = program
            .blocks
            .values()
            .filter(|block| program.instructions.swept.contains(block.start));
        let blocks: Vec<_> = swept.copied().collect();
        for blocks in blocks
            .chunk_by(|one, next| program.function_of(one.start) == program.function_of(next.start))
        {
            let has_drift = drifted.contains(program.function_of(blocks[0].start));
            let code = blocks[0].start.until(blocks[blocks.len() - 1].end);
            let is_wanted = has_drift || masking.optimize == Optimize::All;
            let is_arithmetic = is_arithmetic(facts, code);
            // A function that ran is likely to take its other paths too, and a thunk leaves no trace.
            if is_wanted
                || is_arithmetic
                || facts.is_profiled(code.start)
                || is_thunk(facts, blocks)
            {
                let traces = cut(facts, blocks, overrides);
                selection.trace_starts.extend(traces.iter().map(|trace| trace.start));
                let mut versions = profiled_versions(facts, code, masking, overrides);
                let saw_secrets = versions != [Version::Public];
                let is_dense = versions.iter().any(|version| version.is_dense());
                if (is_wanted || is_arithmetic || is_dense) && !masking.mask_everything {
                    versions.push(Version::Wary { is_guessing: is_arithmetic && !saw_secrets });
                }
                selection.functions.push(Chosen { traces, versions, has_drift });
            }
        }
        selection
    }

    pub fn starts_trace(&self, index: Index) -> bool {
        self.trace_starts.contains(index)
    }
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

/// Whether it is mostly what ciphers and big numbers are made of. Such code is slowest in the baseline, and
/// is likely to meet secrets on a path that the analysis did not take.
fn is_arithmetic(facts: &Facts<'_, '_>, code: Indices) -> bool {
    use Mnemonic as M;
    let computes = |index: &Index| {
        let (instruction, effects) = (facts.program.instruction(*index), facts.effects(*index));
        let is_vector = effects.changes.overlaps(RegisterSet::VECTORS)
            && effects.reads.overlaps(RegisterSet::VECTORS);
        match instruction.mnemonic() {
            M::Adc
            | M::Sbb
            | M::Adcx
            | M::Adox
            | M::Mul
            | M::Mulx
            | M::Imul
            | M::Rol
            | M::Ror
            | M::Rorx
            | M::Shl
            | M::Shr
            | M::Sar
            | M::Shld
            | M::Shrd
            | M::And
            | M::Andn
            | M::Or
            | M::Not
            | M::Neg
            | M::Bswap => true,
            M::Xor | M::Add | M::Sub => {
                !effects.stores
                    && instruction.try_immediate(1).is_err()
                    && instruction.op0_register() != instruction.op1_register()
            }
            _ => is_vector && !is_plain_move(instruction) && !is_floating_point(instruction),
        }
    };
    let computing = code.iter().filter(computes).count();
    let is_function = facts.program.functions.starts_at(facts.program.address(code.start));
    is_function && computing >= 4 && 4 * computing >= code.len()
}

fn cut(facts: &Facts<'_, '_>, blocks: &[Indices], overrides: &dyn Overrides) -> Vec<Indices> {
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
    let mut traces: Vec<Indices> = Vec::new();
    for block in blocks {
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
                Some(last)
                    if !(is_head && index == block.start)
                        && index.previous().is_some_and(goes_on)
                        && !is_full(last) =>
                {
                    last.end = index.next()
                }
                _ => traces.push(index.until(index.next())),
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
    traces.retain(|trace| !is_padding(trace));
    traces
}

fn profiled_versions(
    facts: &Facts<'_, '_>,
    code: Indices,
    masking: &Masking,
    overrides: &dyn Overrides,
) -> Vec<Version> {
    let (mut accesses, mut at_secret_sites, mut secret) = (0.0, 0.0, 0.0);
    // What a function saves for its caller says nothing of its own work.
    let is_own = |index: &Index| !facts.program.instruction(*index).is_stack_instruction();
    for site in code.iter().filter(is_own).filter_map(|index| facts.site(index)) {
        let secrets = site.secret_loads.max(site.secret_stores);
        accesses += site.executions as f64;
        at_secret_sites += if secrets > 0 { site.executions as f64 } else { 0.0 };
        secret += secrets as f64;
    }
    let is_dense = at_secret_sites > 0.25 * accesses;
    let meets_secrets = code
        .iter()
        .filter_map(|index| facts.site(index))
        .any(|it| it.secret_loads > 0 || it.secret_stores > 0);
    let is_overridden = code
        .iter()
        .any(|index| overrides.special(index).is_some() || overrides.replacement(index).is_some());
    if masking.mask_everything || is_overridden || is_dense && secret > 0.95 * at_secret_sites {
        vec![Version::Secret { is_dense }]
    } else if meets_secrets {
        vec![Version::Public, Version::Secret { is_dense }]
    } else {
        vec![Version::Public]
    }
}
