//! Runs one trial both ways and compares the outcomes.

use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, Register, RflagsBits, UsedMemory};

use super::machine::{Ending, Machine, ORIGINAL, Registers, TRANSLATED, TRANSLATED_TARGET, WINDOW};
use super::trial::Trial;
use crate::code::registers::{Gpr, RegisterSet, Vector};
use crate::statistics::OpenReason;
use crate::translate::{Class, DriftSite, Request, Translator};
use crate::treatment::Store;

pub enum Verdict {
    Agree,
    OriginalFaulted,
    Differ(String),
}

pub fn judge(machine: &mut Machine, trial: &Trial) -> Verdict {
    let Trial { instruction, bytes, live_after, treatment, .. } = trial;
    let mut translator = Translator::new(&trial.masking);
    let request = Request {
        instruction,
        bytes,
        live_after: *live_after,
        treatment: *treatment,
        callee: None,
        drift_site: treatment.reports_drift.then_some(DriftSite { number: 0, flag: TRANSLATED }),
    };
    if translator.translate(&request).open == Some(OpenReason::Untranslated) {
        return Verdict::Differ("it has no translation".into());
    }
    translator.assembler.bytes(&Machine::ending(Ending::FellThrough));
    compare(machine, trial, &translator.assembler.finish(TRANSLATED, |_| TRANSLATED_TARGET))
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

    machine.take_drift_flag();
    machine.place(TRANSLATED, &[translation, &fall_through].concat());
    machine.data().copy_from_slice(&xor(&trial.values, &trial.masks));
    machine.masks().copy_from_slice(&trial.masks);
    fastrand::Rng::with_seed(trial.generator_seed).fill(machine.thread_block_bytes());
    let block = &mut machine.thread().block;
    (block.thread_pointer, block.gate) = (trial.registers.fs_base, Machine::DRIFT_SERVICE);
    block.alone = if trial.is_alone { u64::MAX } else { 0 };
    block.mxcsr_mask = u32::from_le_bytes(expected.x87[28..32].try_into().unwrap()).into();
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
        .or_else(|| race_fault(trial, &masks))
        .or_else(|| drift_fault(trial, machine.take_drift_flag()))
        .or_else(|| mask_fault(trial, &values, &masks))
        .or_else(|| plain_spill(trial, machine.thread_block_bytes()));
    difference.map_or(Verdict::Agree, |difference| {
        Verdict::Differ(format!(
            "{difference}, with {:?}, {:?}, {:x?}",
            trial.treatment, trial.masking, trial.live_after
        ))
    })
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

fn first_difference(left: &[u8], right: &[u8]) -> Option<usize> {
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

/// Where another thread may be reading, atomic instructions and stores that keep a mask change none.
fn race_fault(trial: &Trial, masks: &[u8]) -> Option<String> {
    let has_high_byte = (Register::AH..=Register::BH).contains(&trial.instruction.op1_register());
    let must_keep = trial.store() == Store::KeepMask
        || trial.class == Class::Atomic && !trial.is_alone && !has_high_byte;
    let changed = first_difference(&trial.masks, masks).filter(|_| must_keep)?;
    Some(format!("the mask at {changed:#x} changed under other threads"))
}

/// Drift is reported only for masks, and always where that takes no spill.
fn drift_fault(trial: &Trial, reported: bool) -> Option<String> {
    let mut info = InstructionInfoFactory::new();
    let is_masked_load = |access: &UsedMemory| {
        let start = trial.address_of(access).map(|address| address.wrapping_sub(WINDOW) as usize);
        matches!(access.access(), OpAccess::Read | OpAccess::ReadWrite)
            && access.segment() != Register::FS
            && start.and_then(|start| trial.masks.get(start)).is_some_and(|mask| *mask != 0)
    };
    let borrows_for_address = is_bit_string(trial)
        || matches!(trial.instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Xadd | Mnemonic::Xlatb);
    let must_report = trial.class == Class::MemoryOperand
        && !borrows_for_address
        && trial.instruction.rflags_read() == 0
        && !trial.live_after.overlaps(RegisterSet::FLAGS)
        && info.info(&trial.instruction).used_memory().iter().any(is_masked_load);
    // A repeated copy may load what it has just stored.
    let may_report = trial.masks.iter().any(|mask| *mask != 0)
        || trial.class == Class::String && trial.store() == Store::Secret;
    match reported {
        true if !may_report || !trial.treatment.reports_drift => {
            Some("it reported false drift".into())
        }
        false if must_report && trial.treatment.reports_drift => Some("it missed drift".into()),
        _ => None,
    }
}

/// A secret store must refresh every granule that it touches, and no other; a public one must leave no mask.
fn mask_fault(trial: &Trial, values: &[u8], masks: &[u8]) -> Option<String> {
    // Stores through RSP are widened on the premise that it is aligned.
    let uses_stack =
        trial.class == Class::Stack || trial.instruction.memory_base() == Register::RSP;
    let is_misaligned = uses_stack && !trial.registers.general[4].is_multiple_of(8);
    let granule = if is_misaligned { 1 } else { usize::from(trial.masking.level.granule()) };
    let is_masked_class =
        matches!(trial.class, Class::MemoryOperand | Class::Stack | Class::String);
    if !is_masked_class
        || matches!(trial.instruction.mnemonic(), Mnemonic::Pushf | Mnemonic::Pushfq)
    {
        return None;
    }
    let is_segment_push = trial.instruction.op0_register().is_segment_register();
    let changed = (0..values.len()).filter(|at| values[*at] != trial.values[*at]);
    for at in changed {
        let unit = at / granule * granule..(at / granule + 1) * granule;
        let stale_bytes =
            unit.clone().filter(|at| masks[*at] == trial.masks[*at] || masks[*at] == 0).count();
        match trial.store() {
            Store::Secret if granule > 1 && stale_bytes == granule && !is_segment_push => {
                return Some(format!("the granule at {at:#x} has no fresh mask"));
            }
            Store::Public if masks[at] != 0 => {
                return Some(format!("a public store left a mask at {at:#x}"));
            }
            _ => {}
        }
    }
    if is_misaligned
        || trial.store() != Store::Secret
        || trial.class != Class::MemoryOperand
        || is_bit_string(trial)
    {
        return None;
    }
    let mut info = InstructionInfoFactory::new();
    let access = info.info(&trial.instruction).used_memory()[0];
    let start = (trial.address_of(&access)? - WINDOW) as usize;
    let size = if access.access() == OpAccess::Read { 0 } else { access.memory_size().size() };
    let touched = start / granule * granule..(start + size).next_multiple_of(granule);
    let refreshed = |at: &usize| masks[*at] != trial.masks[*at];
    if let Some(stray) =
        (0..masks.len()).filter(refreshed).find(|at| size == 0 || !touched.contains(at))
    {
        return Some(format!("the mask at {stray:#x} changed outside the store"));
    }
    // A fresh mask keeps three given bytes once in 16 million times.
    let keeps = |edge: std::ops::Range<usize>| {
        edge.len() >= 3 && !edge.into_iter().any(|at| refreshed(&at))
    };
    (size > 0 && (keeps(touched.start..start) || keeps(start + size..touched.end)))
        .then(|| "the store was not widened to whole granules".into())
}

fn is_bit_string(trial: &Trial) -> bool {
    matches!(trial.instruction.mnemonic(), Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc)
}

fn plain_spill(trial: &Trial, thread_block: &[u8]) -> Option<String> {
    let registers = || trial.registers.general.iter().chain(trial.registers.vectors.as_flattened());
    let mut words = thread_block.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    words
        .any(|word| registers().any(|value| *value == word))
        .then(|| "a register was spilled unmasked".into())
}
