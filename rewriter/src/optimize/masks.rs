//! Lets secret stores share a mask, and the test of their alignment.
//!
//! The host compares a block only with its own earlier states. So one fresh mask serves any number of
//! stores, as long as no two of them go to the same address, or to the same offset in different pages.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_abi::thread::SHARED_MASKS;
use iced_x86::{Code, Register};

use super::step::Step;
use super::values::{Anchor, Place, Values};
use crate::code::registers::RegisterSet;
use crate::translate::{Class, MaskShare, is_aligned_move, stores_in_one_piece};

/// With fewer stores, each tests its own address, so that a misaligned one stays in optimized code.
const STORES_WORTH_AN_EXIT: usize = 3;

struct SecretStore {
    at: usize,
    place: Place,
    size: usize,
}

struct Group {
    anchor: Anchor,
    written: Vec<Range<i64>>,
    slot: usize,
}

/// Deals out the thread's shared masks in turn.
#[derive(Default)]
pub struct Slots(usize);

impl Slots {
    fn take(&mut self) -> usize {
        self.0 = (self.0 + 1) % SHARED_MASKS;
        self.0
    }
}

pub fn share(steps: &mut [Step], granule: usize, slots: &mut Slots) {
    let values = Values::along(steps);
    let mut start = 0;
    for stretch in steps.split_inclusive_mut(Step::is_barrier) {
        let values = &values[start..][..stretch.len()];
        start += stretch.len();
        let mut stores: Vec<SecretStore> = (0..stretch.len())
            .filter_map(|at| SecretStore::of(at, &stretch[at], &values[at]))
            .collect();
        form_runs(stretch, &stores, granule, slots);
        stores.retain(|store| store.size >= granule);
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
        let is_one_store = step.stores_secret()
            && stores_in_one_piece(&step.instruction)
            && step.treatment.scan.is_none();
        Some(Self { at, place: values.place_of(&step.instruction).filter(|_| is_one_store)?, size })
    }
}

fn form_runs(steps: &mut [Step], stores: &[SecretStore], granule: usize, slots: &mut Slots) {
    let mut groups: Vec<Group> = Vec::new();
    for &SecretStore { at, place: Place { anchor, offset }, size } in stores {
        let bytes = offset..offset.saturating_add(size as i64);
        let is_apart = |other: &Range<i64>| {
            (other.end <= bytes.start || bytes.end <= other.start)
                && other.start.abs_diff(bytes.start) < PAGE / 2
        };
        let may_share = size >= granule;
        let own = groups.iter().position(|group| may_share && group.anchor == anchor);
        let joined =
            own.map(|it| groups.swap_remove(it)).filter(|it| it.written.iter().all(is_apart));
        let draws = joined.is_none();
        let mut group =
            joined.unwrap_or_else(|| Group { anchor, written: Vec::new(), slot: slots.take() });
        steps[at].hints.share = Some(MaskShare { slot: group.slot, draws, is_aligned: false });
        group.written.push(bytes);
        groups.retain(|other| other.slot != group.slot);
        // Such a store may leave out its draw, so none that follows can count on it.
        let may_not_draw = draws && steps[at].treatment.store_when_shared.is_some();
        if may_share && !may_not_draw {
            groups.push(group);
        }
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
        if let Some(group) = &mut steps[store.at].hints.share {
            group.is_aligned = is_aligned;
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
        .map_while(|at| Some((at, values[at].address(place, steps[at].live_before())?)));
    let chosen =
        candidates.clone().find(|(at, _)| !steps[*at].needs_flags_kept()).or(candidates.next());
    chosen.map(|(at, address)| steps[at].must_be_aligned.push(address)).is_some()
}
