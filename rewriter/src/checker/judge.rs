//! Runs one trial both ways and compares the outcomes.

use iced_x86::{Mnemonic, RflagsBits};

use super::machine::{Ending, Machine, ORIGINAL, Registers, TRANSLATED, TRANSLATED_TARGET, WINDOW};
use super::properties::{copy_fault, drift_fault, mask_fault, plain_spill, race_fault};
use super::trial::Trial;
use crate::code::registers::{Gpr, RegisterSet, Vector};
use crate::statistics::OpenReason;
use crate::translate::{DriftSite, Outcome, Request, Translator};

pub enum Verdict {
    Agree,
    OriginalFaulted,
    Differ(String),
}

pub fn judge(machine: &mut Machine, trial: &Trial) -> Verdict {
    match translation(trial) {
        Some((translation, _)) => compare(machine, trial, &translation),
        None => Verdict::Differ("it has no translation".into()),
    }
}

pub fn translation(trial: &Trial) -> Option<(Vec<u8>, Outcome)> {
    let Trial { instruction, bytes, live_after, treatment, .. } = trial;
    let mut translator = Translator::new(&trial.masking);
    let request = Request {
        instruction,
        bytes,
        live_after: *live_after,
        treatment: *treatment,
        callee: None,
        hints: trial.hints,
        drift_site: treatment.is_drift_site().then_some(DriftSite { number: 0, flag: TRANSLATED }),
    };
    let outcome = translator.translate(&request);
    if outcome.open == Some(OpenReason::Untranslated) {
        return None;
    }
    translator.assembler.bytes(&Machine::ending(Ending::FellThrough));
    Some((translator.assembler.finish(TRANSLATED, |_| TRANSLATED_TARGET, |_| TRANSLATED), outcome))
}

/// Sets up all but the registers for a run of `translation`.
pub fn prepare(machine: &mut Machine, trial: &Trial, translation: &[u8]) {
    machine.take_drift_flag();
    machine.place(TRANSLATED, &[translation, &Machine::ending(Ending::FellThrough)].concat());
    machine.data().copy_from_slice(&xor(&trial.values, &trial.masks));
    machine.masks().copy_from_slice(&trial.masks);
    fastrand::Rng::with_seed(trial.generator_seed).fill(machine.thread_block_bytes());
    let gate = trial.treatment.scan.map_or(Machine::DRIFT_SERVICE, |_| Machine::DEVIATION_SERVICE);
    let block = &mut machine.thread().block;
    (block.thread_pointer, block.gate) = (trial.registers.fs_base, gate);
    block.alone = if trial.is_alone { u64::MAX } else { 0 };
    block.unmasked_tables.fill(cfx_abi::thread::NO_TABLE.into());
    machine.thread().staging.copies_masked_data = trial.copies_masked_data.into();
}

pub fn compare(machine: &mut Machine, trial: &Trial, translation: &[u8]) -> Verdict {
    let fall_through = Machine::ending(Ending::FellThrough);
    machine.place(ORIGINAL, &[&trial.bytes[..], &fall_through].concat());
    machine.data().copy_from_slice(&trial.values);
    let (expected_ending, expected) = machine.run(ORIGINAL, &trial.registers);
    if expected_ending == Ending::Faulted {
        return Verdict::OriginalFaulted;
    }
    let mut expected_values = machine.data().to_vec();

    prepare(machine, trial, translation);
    machine.thread().block.mxcsr_mask =
        u32::from_le_bytes(expected.x87[28..32].try_into().unwrap()).into();
    let (ending, actual) =
        machine.run(TRANSLATED, &Registers { fs_base: Machine::THREAD, ..trial.registers.clone() });

    // A call pushes the address after its translation, and only a return goes to an address as it is.
    let mnemonic = trial.instruction.mnemonic();
    if mnemonic == Mnemonic::Call {
        let after =
            translation.windows(fall_through.len()).position(|code| code == fall_through).unwrap();
        let slot = (expected.general[4] - WINDOW) as usize;
        expected_values[slot..slot + 8].copy_from_slice(&(TRANSLATED + after as u64).to_le_bytes());
    }
    let expected_ending = match expected_ending {
        Ending::AtOriginalTarget if mnemonic != Mnemonic::Ret => Ending::AtTranslatedTarget,
        other => other,
    };
    let masks = machine.masks().to_vec();
    let values = xor(machine.data(), &masks);
    let difference = (ending != expected_ending)
        .then(|| format!("{ending:?} instead of {expected_ending:?}"))
        .or_else(|| register_difference(trial, &expected, &actual))
        .or_else(|| {
            first_difference(&expected_values, &values)
                .map(|at| format!("the value at {at:#x} differs"))
        })
        .or_else(|| match &trial.table {
            Some(table) => table.fault(trial, &masks, machine.take_drift_flag()),
            None => race_fault(trial, &masks)
                .or_else(|| drift_fault(trial, machine.take_drift_flag()))
                .or_else(|| copy_fault(trial, machine.thread().staging.copies_masked_data != 0))
                .or_else(|| mask_fault(trial, &values, &masks)),
        })
        .or_else(|| {
            (machine.thread().staging.on_fault != 0).then(|| "it still catches faults".into())
        })
        .or_else(|| plain_spill(trial, machine.thread_block_bytes()));
    difference.map_or(Verdict::Agree, |difference| {
        Verdict::Differ(format!(
            "{difference}, with {:?}, {:?}, {:x?}",
            trial.treatment, trial.masking, trial.live_after
        ))
    })
}

pub fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

pub fn first_difference(left: &[u8], right: &[u8]) -> Option<usize> {
    (left != right)
        .then(|| left.iter().zip(right).take_while(|(left, right)| left == right).count())
}

fn register_difference(trial: &Trial, expected: &Registers, actual: &Registers) -> Option<String> {
    use RflagsBits as F;
    let is_live = |part: RegisterSet| trial.live_after.overlaps(part);
    for (index, number) in (0..16).enumerate() {
        if is_live(RegisterSet::gpr(Gpr(number)))
            && expected.general[index] != actual.general[index]
        {
            return Some(format!("{:?} differs", Gpr(number).full()));
        }
        let halves = [
            (RegisterSet::low_half(Vector(number)), 0..2),
            (RegisterSet::high_half(Vector(number)), 2..4),
        ];
        for (half, lanes) in halves {
            if is_live(half)
                && expected.vectors[index][lanes.clone()] != actual.vectors[index][lanes.clone()]
            {
                return Some(format!("lanes {lanes:?} of ymm{number} differ"));
            }
        }
    }
    let defined = trial.live_after - RegisterSet::flags(trial.instruction.rflags_undefined());
    let status = [(F::CF, 0), (F::PF, 2), (F::AF, 4), (F::ZF, 6), (F::SF, 7), (F::OF, 11)];
    let dead = status.into_iter().filter(|(flag, _)| !defined.overlaps(RegisterSet::flags(*flag)));
    let ignored = dead.fold(0, |bits, (_, position)| bits | 1 << position);
    if (expected.flags ^ actual.flags) & !ignored != 0 {
        return Some(format!("the flags are {:#x} instead of {:#x}", actual.flags, expected.flags));
    }
    // The x87 instruction and data pointers name the translation's own addresses.
    let x87_differs =
        [0..5, 24..160].into_iter().any(|range| expected.x87[range.clone()] != actual.x87[range]);
    x87_differs.then(|| "the x87 state differs".into())
}
