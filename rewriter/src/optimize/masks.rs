//! Lets secret stores share a mask, and the test of their alignment.
//!
//! The host compares a block only with its own earlier states. So one fresh mask serves any number of
//! stores, as long as no two of them go to the same address, or to the same offset in different pages.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_abi::thread::RUN_SLOTS;
use iced_x86::{Code, Register};

use super::step::Step;
use super::values::{Anchor, Place, Values};
use crate::code::registers::RegisterSet;
use crate::translate::{Class, RunStore, is_aligned_move, stores_in_one_piece};

/// With fewer stores, each tests its own address, so that a misaligned one stays in optimized code.
const STORES_WORTH_AN_EXIT: usize = 3;

struct SecretStore {
    at: usize,
    place: Place,
    size: usize,
}

struct Run {
    anchor: Anchor,
    written: Vec<Range<i64>>,
    last_used: usize,
}

pub fn share(steps: &mut [Step], granule: usize) {
    let values = Values::along(steps);
    let mut start = 0;
    for stretch in steps.split_inclusive_mut(Step::is_barrier) {
        let values = &values[start..][..stretch.len()];
        start += stretch.len();
        let stores: Vec<SecretStore> = (0..stretch.len())
            .filter_map(|at| SecretStore::of(at, &stretch[at], &values[at]))
            .filter(|store| store.size >= granule)
            .collect();
        form_runs(stretch, &stores);
        prove_alignment(stretch, values, &stores, granule);
    }
}

impl SecretStore {
    fn of(at: usize, step: &Step, values: &Values) -> Option<Self> {
        let size = match step.class {
            Class::MemoryOperand => step.instruction.memory_size().size(),
            Class::Stack if step.instruction.code() == Code::Push_r64 => 8,
            _ => return None,
        };
        let is_one_store = step.stores_secret() && stores_in_one_piece(&step.instruction);
        Some(Self { at, place: values.place_of(&step.instruction).filter(|_| is_one_store)?, size })
    }
}

fn form_runs(steps: &mut [Step], stores: &[SecretStore]) {
    let mut runs: [Option<Run>; RUN_SLOTS] = Default::default();
    for &SecretStore { at, place: Place { anchor, offset }, size } in stores {
        let bytes = offset..offset.saturating_add(size as i64);
        let own = runs.iter().position(|run| run.as_ref().is_some_and(|run| run.anchor == anchor));
        let oldest =
            (0..RUN_SLOTS).min_by_key(|slot| runs[*slot].as_ref().map(|run| run.last_used));
        let slot = own.or(oldest).unwrap_or(0);
        let is_apart = |other: &Range<i64>| {
            (other.end <= bytes.start || bytes.end <= other.start)
                && other.start.abs_diff(bytes.start) < PAGE / 2
        };
        let joined =
            runs[slot].take().filter(|run| own.is_some() && run.written.iter().all(is_apart));
        steps[at].hints.run = Some(RunStore { slot, draws: joined.is_none(), is_aligned: false });
        let mut written = joined.map(|run| run.written).unwrap_or_default();
        written.push(bytes);
        // Such a store may leave out its draw, so none that follows can count on it.
        let may_skip = steps[at].treatment.store_when_shared.is_some();
        let has_drawn = written.len() > 1 || !may_skip;
        runs[slot] = has_drawn.then_some(Run { anchor, written, last_used: at });
    }
}

fn prove_alignment(steps: &mut [Step], values: &[Values], stores: &[SecretStore], granule: usize) {
    let class = |store: &SecretStore| Place {
        anchor: store.place.anchor.modulo(granule),
        offset: store.place.offset.rem_euclid(granule as i64),
    };
    let mut settled: Vec<(Place, bool)> = Vec::new();
    for (number, store) in stores.iter().enumerate() {
        let known = settled.iter().find(|(place, _)| *place == class(store));
        let is_aligned = granule == 1
            || is_aligned_by_nature(&steps[store.at], granule)
            || known.map(|(_, is_aligned)| *is_aligned).unwrap_or_else(|| {
                let alike = || stores[number..].iter().filter(|other| class(other) == class(store));
                let is_worth_it = alike().count() >= STORES_WORTH_AN_EXIT
                    || alike().any(|other| keeps_flags(&steps[other.at]));
                // Two remainders of one address cannot both be zero.
                let is_first = settled
                    .iter()
                    .all(|(it, is_aligned)| !is_aligned || it.anchor != class(store).anchor);
                let is_tested =
                    is_worth_it && is_first && test_before(steps, values, store, granule);
                settled.push((class(store), is_tested));
                is_tested
            });
        if let Some(run) = &mut steps[store.at].hints.run {
            run.is_aligned = is_aligned;
        }
    }
}

fn keeps_flags(step: &Step) -> bool {
    step.live_after.overlaps(RegisterSet::FLAGS)
}

/// As in the baseline translation, the stack pointer is taken to be aligned.
fn is_aligned_by_nature(step: &Step, granule: usize) -> bool {
    let instruction = &step.instruction;
    let has_aligned_base = instruction.memory_index() == Register::None
        && matches!(instruction.memory_base(), Register::RSP | Register::RIP | Register::None);
    step.class == Class::Stack
        || is_aligned_move(instruction)
        || has_aligned_base && instruction.memory_displacement64().is_multiple_of(granule as u64)
}

/// Puts a test at the nearest boundary that knows the address, preferring one where the flags are dead.
fn test_before(steps: &mut [Step], values: &[Values], store: &SecretStore, granule: usize) -> bool {
    let place = Place { anchor: store.place.anchor.modulo(granule), ..store.place };
    let mut candidates = (0..=store.at)
        .rev()
        .filter(|at| steps[*at].boundary.is_some())
        .map_while(|at| Some((at, values[at].address(place)?)));
    let chosen =
        candidates.clone().find(|(at, _)| !steps[*at].needs_flags_kept()).or(candidates.next());
    chosen.map(|(at, address)| steps[at].must_be_aligned.push(address)).is_some()
}
