//! What a translation owes beyond the original's results: to masks, to other threads and to the runtime.

use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, Register, UsedMemory};

use super::judge::first_difference;
use super::machine::WINDOW;
use super::trial::Trial;
use crate::code::registers::RegisterSet;
use crate::translate::{Class, is_plain_move};
use crate::treatment::Store;

/// Where another thread may be reading, atomic instructions and stores that keep a mask change none.
pub fn race_fault(trial: &Trial, masks: &[u8]) -> Option<String> {
    let has_high_byte = (Register::AH..=Register::BH).contains(&trial.instruction.op1_register());
    let must_keep = trial.store() == Store::KeepMask
        || trial.class == Class::Atomic && !trial.is_alone && !has_high_byte;
    let copies_public = trial.store() == Store::LikeSource && trial.class == Class::MemoryOperand;
    let is_fresh = |(before, after): (&u8, &u8)| after != before && *after != 0;
    if copies_public && trial.masks.iter().zip(masks).any(is_fresh) {
        return Some("a copy of unmasked data drew a mask".into());
    }
    let changed = first_difference(&trial.masks, masks).filter(|_| must_keep)?;
    Some(format!("the mask at {changed:#x} changed under other threads"))
}

fn loads_masked_byte(trial: &Trial) -> bool {
    let is_masked_load = |access: &UsedMemory| {
        let start = trial.address_of(access).map(|address| address.wrapping_sub(WINDOW) as usize);
        matches!(access.access(), OpAccess::Read | OpAccess::ReadWrite)
            && start.and_then(|start| trial.masks.get(start)).is_some_and(|mask| *mask != 0)
    };
    InstructionInfoFactory::new().info(&trial.instruction).used_memory().iter().any(is_masked_load)
}

/// A copy routine notes that it has loaded masked data, and forgets that only as it returns.
pub fn copy_fault(trial: &Trial, is_noted: bool) -> Option<String> {
    let expected = if !trial.treatment.is_in_copy_routine {
        trial.copies_masked_data
    } else if trial.instruction.mnemonic() == Mnemonic::Ret {
        false
    } else if trial.copies_masked_data || trial.masks.iter().all(|mask| *mask == 0) {
        trial.copies_masked_data
    } else if !trial.is_alone && is_plain_move(&trial.instruction) && loads_masked_byte(trial) {
        true
    } else {
        return None;
    };
    (is_noted != expected).then(|| format!("the note of a masked source is {is_noted}"))
}

/// Drift is reported only for masks, and always where that takes no spill.
pub fn drift_fault(trial: &Trial, reported: bool) -> Option<String> {
    let borrows_for_address = is_bit_string(trial)
        || matches!(trial.instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Xadd | Mnemonic::Xlatb);
    let must_report = trial.class == Class::MemoryOperand
        && !borrows_for_address
        && trial.instruction.rflags_read() == 0
        && !trial.live_after.overlaps(RegisterSet::FLAGS)
        && !crate::translate::borrows_for_address(&trial.instruction)
        && loads_masked_byte(trial);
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
pub fn mask_fault(trial: &Trial, values: &[u8], masks: &[u8]) -> Option<String> {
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

pub fn plain_spill(trial: &Trial, thread_block: &[u8]) -> Option<String> {
    let registers = || trial.registers.general.iter().chain(trial.registers.vectors.as_flattened());
    let mut words = thread_block.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
    words
        .any(|word| registers().any(|value| *value == word))
        .then(|| "a register was spilled unmasked".into())
}
