//! Runs one trial both ways and compares the outcomes.

use cfx_abi::tags::Tags;
use cfx_emit::reserved::make_resident;
use cfx_emit::tags::{Flow, Slot, Slots, store_known};
use cfx_emit::{Emitter, Site, instructions};
use cfx_x86::assembler::Target;
use cfx_x86::registers::{RegisterSet, Vector};
use fastrand::Rng;
use iced_x86::InstructionInfoFactory;

use super::machine::{Ending, Machine, ORIGINAL, Registers, TRANSLATED, TRANSLATED_TARGET};
use super::properties::{mask_fault, missing_tag, plain_spill, wrong_tag};
use super::state::{self, xor};
use super::trial::Trial;

pub enum Verdict {
    Agree,
    OriginalFaulted,
    Differ(String),
}

/// The state after a run, as the program sees it.
pub struct Outcome {
    pub ending: Ending,
    pub registers: Registers,
    pub values: Vec<u8>,
    pub masks: Vec<u8>,
    pub tags: Tags,
}

pub fn judge(machine: &mut Machine, trial: &Trial) -> Verdict {
    match translation(trial, instructions::translate) {
        Some(translation) => compare(machine, trial, &translation),
        None => Verdict::Differ("it has no translation".into()),
    }
}

/// Ends with all tags stored and the reserved registers at home. A failed guard leaves for the baseline.
pub fn translation(
    trial: &Trial,
    translate: impl Fn(&mut Emitter, &Site<'_>) -> bool,
) -> Option<Vec<u8>> {
    let Trial { instruction, bytes, effects, live_after, .. } = trial;
    let flow = Flow::of(instruction, effects, *live_after, &mut InstructionInfoFactory::new());
    let baseline = Site::new((instruction, bytes), *effects, &flow, *live_after);
    let hand_over = |e: &mut Emitter, live| {
        store_known(e, Slots::live(live));
        make_resident(e, RegisterSet::NONE, live);
        e.known = e.known.forgotten();
    };
    let e = &mut Emitter::new(trial.generator, trial.known);
    (e.resident, e.has_avx512) = (trial.resident, trial.registers.has_avx512);
    let (end, mut is_translated) = (e.assembler.label(), true);
    let exit = trial.is_optimized.then(|| {
        e.aside(|e| {
            hand_over(e, baseline.live_before());
            is_translated &= translate(e, &baseline);
            e.assembler.jump(Target::Label(end));
        })
    });
    let Trial { expect, is_optimized, share, .. } = *trial;
    let meets_masks = trial.seed.is_multiple_of(2);
    is_translated &=
        translate(e, &Site { exit, expect, is_optimized, share, meets_masks, ..baseline });
    hand_over(e, *live_after);
    e.assembler.bind(end);
    e.assembler.bytes(&Machine::ending(Ending::FellThrough));
    let assembler = std::mem::take(&mut e.assembler);
    is_translated.then(|| assembler.finish(TRANSLATED, |_| TRANSLATED_TARGET, |_| TRANSLATED))
}

/// Sets up a run of `translation`, and returns the registers to start it with.
pub fn prepare(machine: &mut Machine, trial: &Trial, translation: &[u8]) -> Registers {
    let random = &mut Rng::with_seed(trial.seed);
    machine.take_drift_flag();
    machine.declare_writable(trial.is_known_writable);
    machine.place(TRANSLATED, &[translation, &Machine::ending(Ending::FellThrough)].concat());
    let mut tags = trial.tags;
    for slot in trial.known.unstored.iter() {
        state::update(&mut tags, slot, |bits| !bits);
    }
    let memory = (&trial.values[..], &trial.masks[..]);
    let registers = state::enter(machine, (&trial.registers, trial.resident), memory, tags, random);
    machine.thread().block.alone = if trial.is_alone { u64::MAX } else { 0 };
    registers
}

/// `None` if it faults.
pub fn run_original(
    machine: &mut Machine,
    trial: &Trial,
    registers: &Registers,
    values: &[u8],
) -> Option<Outcome> {
    machine.place(ORIGINAL, &[&trial.bytes[..], &Machine::ending(Ending::FellThrough)].concat());
    machine.data().copy_from_slice(values);
    let (ending, registers) = machine.run(ORIGINAL, registers);
    let values = machine.data().to_vec();
    (ending != Ending::Faulted).then(|| Outcome {
        ending,
        registers,
        values,
        masks: Vec::new(),
        tags: Tags::default(),
    })
}

pub fn compare(machine: &mut Machine, trial: &Trial, translation: &[u8]) -> Verdict {
    let Some(mut expected) = run_original(machine, trial, &trial.registers, &trial.values) else {
        return Verdict::OriginalFaulted;
    };
    let start = prepare(machine, trial, translation);
    machine.thread().block.mxcsr_mask =
        u32::from_le_bytes(expected.registers.x87[28..32].try_into().unwrap()).into();
    let (ending, mut registers) = machine.run(TRANSLATED, &start);
    state::fetch_from_home(&machine.thread().block, &mut registers, RegisterSet::NONE);
    let (masks, mut tags) = (machine.masks().to_vec(), machine.thread().block.tags);
    if trial.known.is_all_secret {
        tags = Tags { high_halves: tags.high_halves, ..Tags::ALL_SECRET };
    }
    let mut actual =
        Outcome { ending, registers, values: xor(machine.data(), &masks), masks, tags };

    actual.values[trial.scratch_memory()].copy_from_slice(&expected.values[trial.scratch_memory()]);
    if expected.ending == Ending::AtOriginalTarget {
        expected.ending = Ending::AtTranslatedTarget;
    }
    let difference = (ending != expected.ending)
        .then(|| format!("{ending:?} instead of {:?}", expected.ending))
        .or_else(|| register_difference(trial, &expected.registers, &actual))
        .or_else(|| {
            first_difference(&expected.values, &actual.values)
                .map(|at| format!("the value at {at:#x} differs"))
        })
        .or_else(|| {
            (machine.thread().staging.on_fault != 0).then(|| "it still catches faults".into())
        })
        .or_else(|| plain_spill(trial, machine.thread_block_bytes()))
        .or_else(|| mask_fault(trial, &actual))
        .or_else(|| if trial.known.is_all_secret { None } else { wrong_tag(trial, &actual) })
        .or_else(|| missing_tag(machine, trial, &expected, &actual));
    difference.map_or(Verdict::Agree, |difference| {
        let Trial { known, resident, expect, is_optimized, live_after, .. } = trial;
        Verdict::Differ(format!("{difference}, with {expect:?}, {is_optimized}, {resident:x?}, {live_after:x?}, {known:?}"))
    })
}

fn first_difference(left: &[u8], right: &[u8]) -> Option<usize> {
    (left != right)
        .then(|| left.iter().zip(right).take_while(|(left, right)| left == right).count())
}

fn register_difference(trial: &Trial, expected: &Registers, outcome: &Outcome) -> Option<String> {
    let actual = &outcome.registers;
    let is_live = |part: RegisterSet| trial.live_after.overlaps(part);
    let flags = trial.compared_flags();
    if let Some(fault) = state::register_difference(expected, actual, trial.live_after, flags) {
        return Some(fault);
    }
    let has_high_half = |it: Vector| {
        is_live(RegisterSet::high_half(it)) && actual.vectors[usize::from(it.0)][2..] != [0; 6]
    };
    if state::tags_of(&outcome.tags, Slot::HIGH_HALVES) == 0
        && (0..16).map(Vector).any(has_high_half)
    {
        return Some("a high half is in use unnoticed".into());
    }
    // The x87 instruction and data pointers name the translation's own addresses.
    let x87_differs =
        [0..5, 24..160].into_iter().any(|range| expected.x87[range.clone()] != actual.x87[range]);
    x87_differs.then(|| "the x87 state differs".into())
}
