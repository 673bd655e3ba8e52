//! Lets secret stores share a mask, and the test of their alignment.
//!
//! The host compares a block only with its own earlier states. So one fresh mask serves any number of
//! stores, as long as no two of them go to the same address, or to the same offset in different pages.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_abi::tags::GRANULE;
use cfx_abi::thread::SHARED_MASKS;
use cfx_emit::instructions::general::stores_in_one_piece;
use cfx_emit::memory::MaskShare;
use cfx_emit::tags::Secrecy;
use cfx_x86::classes::{Class, is_aligned_move};
use cfx_x86::registers::RegisterSet;
use cranelift_entity::EntityRef;
use iced_x86::{Code, Register};

use super::demand::is_of_big_numbers;
use super::ir::{Assumption, Role, Step, Trace};
use super::values::{Anchor, Place, Values};
use crate::program::Index;

/// With fewer stores, each tests its own address, so that a misaligned one stays in optimized code. Under live
/// flags that takes too long.
const STORES_WORTH_AN_EXIT: usize = 3;

/// Of whole granules.
struct SecretStore {
    at: usize,
    place: Place,
    size: usize,
}

struct Group {
    anchor: Anchor,
    written: Vec<Range<i64>>,
    sequence: usize,
    first: usize,
}

/// Deals out the thread's sequences in turn, so that no draw waits for the one before. The first half is
/// for stores that share with none.
#[derive(Default)]
pub struct Sequences(usize);

impl Sequences {
    const ALONE: usize = SHARED_MASKS / 2;

    fn take(&mut self) -> usize {
        self.0 += 1;
        Self::ALONE + self.0 % (SHARED_MASKS - Self::ALONE)
    }

    pub fn alone(index: Index) -> usize {
        index.index() % Self::ALONE
    }
}

/// With `may_leave`, a misaligned address may leave the trace. Limbs are aligned in any case.
pub fn share(trace: &mut Trace, sequences: &mut Sequences, may_leave: bool) {
    let values = Values::along(&trace.steps);
    let steps = trace.steps.iter().enumerate();
    let stores: Vec<_> =
        steps.filter_map(|(at, step)| SecretStore::of(at, step, &values[at])).collect();
    form_groups(trace, &stores, sequences);
    if may_leave || trace.steps.iter().any(|step| is_of_big_numbers(&step.instruction)) {
        prove_alignment(trace, &values, &stores);
    }
}

impl SecretStore {
    fn of(at: usize, step: &Step, values: &Values) -> Option<Self> {
        let size = match step.class {
            Class::MemoryOperand => step.instruction.memory_size().size(),
            Class::Stack if step.instruction.code() == Code::Push_r64 => 8,
            _ => return None,
        };
        let is_secret = step.known_after(step.known).secrecy(step.flow.stored?.covering(size))
            == Secrecy::Secret;
        let is_one_store = matches!(step.role, Role::Plain)
            && !step.is_special
            && stores_in_one_piece(&step.instruction);
        let place = values.place_of(&step.instruction)?;
        (is_secret && is_one_store && size >= GRANULE).then_some(Self { at, place, size })
    }
}

fn form_groups(trace: &mut Trace, stores: &[SecretStore], sequences: &mut Sequences) {
    let mut groups: Vec<Group> = Vec::new();
    for &SecretStore { at, place: Place { anchor, offset }, size } in stores {
        let bytes = offset..offset.saturating_add(size as i64);
        let is_apart = |other: &Range<i64>| {
            (other.end <= bytes.start || bytes.end <= other.start)
                && other.start.abs_diff(bytes.start) < PAGE / 2
        };
        let own = groups.iter().position(|group| group.anchor == anchor);
        let joined =
            own.map(|it| groups.swap_remove(it)).filter(|it| it.written.iter().all(is_apart));
        let draws = joined.is_none();
        let mut group = joined.unwrap_or_else(|| Group {
            anchor,
            written: Vec::new(),
            sequence: sequences.take(),
            first: at,
        });
        trace.steps[at].share =
            Some(MaskShare { sequence: group.sequence, draws, is_aligned: false });
        trace.assumptions.push((group.first + 1..at + 1, Assumption::Drawn(group.sequence)));
        group.written.push(bytes);
        groups.retain(|other| other.sequence != group.sequence);
        groups.push(group);
    }
}

fn prove_alignment(trace: &mut Trace, values: &[Values], stores: &[SecretStore]) {
    let class = |store: &SecretStore| Place {
        anchor: store.place.anchor.modulo(GRANULE),
        offset: store.place.offset.rem_euclid(GRANULE as i64),
    };
    // For each class, where it is tested.
    let mut settled: Vec<(Place, Option<usize>)> = Vec::new();
    for (number, store) in stores.iter().enumerate() {
        let steps = &mut trace.steps;
        if is_aligned_by_nature(&steps[store.at]) {
            continue;
        }
        let known =
            settled.iter().find(|(place, _)| *place == class(store)).map(|(_, tested)| *tested);
        let tested = known.unwrap_or_else(|| {
            let alike = || stores[number..].iter().filter(|other| class(other) == class(store));
            // Two remainders of one address cannot both be zero.
            let is_first = settled
                .iter()
                .all(|(it, tested)| tested.is_none() || it.anchor != class(store).anchor);
            let has_live_flags = steps[store.at].live_after.overlaps(RegisterSet::FLAGS);
            let is_worth_it = (has_live_flags || alike().count() >= STORES_WORTH_AN_EXIT)
                && is_first
                && is_likely_aligned(store);
            let tested =
                is_worth_it.then(|| test_before(steps, values, store.at, class(store))).flatten();
            settled.push((class(store), tested));
            tested
        });
        if let (Some(tested), Some(share)) = (tested, &mut steps[store.at].share) {
            share.is_aligned = true;
            trace.assumptions.push((tested + 1..store.at + 1, Assumption::Aligned(class(store))));
        }
    }
}

/// Vectors that need no alignment often go to buffers of bytes, and leaving costs more than their own tests.
fn is_likely_aligned(store: &SecretStore) -> bool {
    store.size == GRANULE
}

/// The emitter sees these for itself.
fn is_aligned_by_nature(step: &Step) -> bool {
    let instruction = &step.instruction;
    let has_aligned_base = match instruction.memory_base() {
        Register::RSP => step.known.has_aligned_stack(),
        base => base == Register::RIP || base == Register::None,
    };
    step.class == Class::Stack
        || is_aligned_move(instruction)
        || has_aligned_base && instruction.memory_index() == Register::None
}

/// Puts a test at the nearest boundary that knows the address, preferring one where the flags are dead.
fn test_before(steps: &mut [Step], values: &[Values], store: usize, place: Place) -> Option<usize> {
    let mut candidates = (0..=store)
        .rev()
        .filter(|at| steps[*at].boundary.is_some())
        .map_while(|at| Some((at, values[at].address(place, steps[at].live_before())?)));
    let (at, address) =
        candidates.clone().find(|(at, _)| !steps[*at].needs_flags_kept()).or(candidates.next())?;
    steps[at].must_be_aligned.push(address);
    Some(at)
}
