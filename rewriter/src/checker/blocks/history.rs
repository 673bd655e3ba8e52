//! Compares two runs at each boundary that the hardened one passed.

use std::collections::{HashMap, HashSet};

use iced_x86::{InstructionInfoFactory, OpAccess, Register};

use super::{Subject, value_difference};
use crate::checker::judge::xor;
use crate::checker::machine::WINDOW;
use crate::checker::stepping::Moment;
use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet};

/// At a boundary the live registers and all values are the original's. And each granule that a secret store
/// has touched since the last one has a mask that it never had before.
pub fn compare(
    subject: &Subject<'_>,
    is_alone: bool,
    expected: &[Moment],
    actual: &[Moment],
) -> Result<(), String> {
    let granule = usize::from(subject.masking.level.granule());
    let mut used: HashMap<usize, HashSet<&[u8]>> = HashMap::new();
    let (mut done, read_later) = (0, read_later(subject, expected));
    for (moment, before) in actual.iter().skip(1).zip(actual) {
        let position =
            subject.boundaries.partition_point(|it| u64::from(it.translated) < moment.address);
        let address = subject.boundaries[position].original.into();
        let values = xor(&moment.data, &moment.masks);
        let live_on_any_path = live_before(subject, address) - RegisterSet::VOLATILE;
        let agrees = |(original, read_later): (&Moment, &RegisterSet)| {
            let live = live_on_any_path | *read_later;
            let differs = |number: usize| original.general[number] != moment.general[number];
            original.address == address
                && !(0..16).any(|number| {
                    live.overlaps(RegisterSet::gpr(Gpr(number as u8))) && differs(number)
                })
                && value_difference(&original.data, &values).is_none()
        };
        let Some(count) = expected.iter().zip(&read_later).skip(done).position(agrees) else {
            return Err(format!(
                "the state at {:#x} is not the original's at {address:#x}",
                moment.address
            ));
        };
        // One mask byte repeats too often to judge.
        for start in secret_granules(subject, is_alone, &expected[done..done + count])
            .filter(|_| granule > 1)
        {
            let earlier = used.entry(start).or_default();
            earlier.extend([&before.masks[start..][..granule], &[0; 8][..granule]]);
            if !earlier.insert(&moment.masks[start..][..granule]) {
                return Err(format!("the granule at {start:#x} has no fresh mask at {address:#x}"));
            }
        }
        done += count;
    }
    Ok(())
}

/// For each step, the volatile registers that this run goes on to read. A function keeps one for all its
/// callers, though only some of them have a value in it.
fn read_later(subject: &Subject<'_>, steps: &[Moment]) -> Vec<RegisterSet> {
    let (instructions, mut info) = (&subject.listing.instructions, InstructionInfoFactory::new());
    let mut live = RegisterSet::NONE;
    let backward = steps.iter().rev().map(|step| {
        let instruction = &instructions.all[instructions.at(step.address).unwrap()];
        live = Effects::of(instruction, &mut info).live_before(live) & RegisterSet::VOLATILE;
        live
    });
    let mut sets: Vec<_> = backward.collect();
    sets.reverse();
    sets
}

fn live_before(subject: &Subject<'_>, address: u64) -> RegisterSet {
    let index = subject.listing.instructions.at(address).unwrap();
    let effects =
        Effects::of(&subject.listing.instructions.all[index], &mut InstructionInfoFactory::new());
    effects.live_before(subject.listing.optimized_live_after(index))
}

/// The offsets in the window of the granules whose last store, in these steps, was of a secret.
fn secret_granules(
    subject: &Subject<'_>,
    is_alone: bool,
    steps: &[Moment],
) -> impl Iterator<Item = usize> {
    let granule = usize::from(subject.masking.level.granule());
    let (mut info, mut is_secret) = (InstructionInfoFactory::new(), HashMap::new());
    for step in steps {
        let instructions = &subject.listing.instructions;
        let instruction = &instructions.all[instructions.at(step.address).unwrap()];
        let stores_secret = subject.profile.sites[&step.address].secret_stores > 0
            && !instruction.is_call_near()
            && !instruction.is_call_near_indirect()
            && (is_alone || !subject.in_copy_routines.contains(&step.address));
        let value = |register: Register, _, _| {
            Some(if register.is_gpr() { step.general[register.number()] } else { 0 })
        };
        for access in info
            .info(instruction)
            .used_memory()
            .iter()
            .filter(|it| it.access() != OpAccess::Read && it.access() != OpAccess::CondRead)
        {
            let start = (access.virtual_address(0, value).unwrap() - WINDOW) as usize;
            for byte in start..start + access.memory_size().size() {
                is_secret.insert(byte / granule * granule, stores_secret);
            }
        }
    }
    is_secret.into_iter().filter_map(|(start, is_secret)| is_secret.then_some(start))
}
