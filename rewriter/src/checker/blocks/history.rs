//! Compares two runs at each boundary that the hardened one passed.

use std::collections::HashSet;
use std::ops::Range;

use cfx_abi::linear::RED_ZONE;
use cfx_abi::tags::{GRANULE, TAG_BITS};
use cfx_emit::tags::{Slot, Slots};
use cfx_x86::effects::is_write;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, Register, RflagsBits};

use super::start::Start;
use super::subject::{Subject, Tier};
use crate::checker::machine::{WINDOW, WINDOW_SIZE};
use crate::checker::state::{
    flag_bits, granules, is_tagged, register_difference, tags_of, untagged_register,
};
use crate::checker::stepping::Moment;
use crate::program::Index;

/// The state before each instruction, and at the end.
pub struct Original {
    pub steps: Vec<Moment>,
    /// The same steps, with other secrets.
    pub others: [Vec<Moment>; 2],
}

/// What the steps so far have left.
struct Past {
    /// The bytes in which translated code has words of its own.
    is_foreign: [bool; WINDOW_SIZE],
    /// The bytes that were stored to since the last boundary.
    stored: Vec<Range<usize>>,
    /// The granules that the processor has pushed control flags to since then. If the stack is not aligned,
    /// these keep only a part of their masks.
    shared_with_flags: Vec<usize>,
    /// Each granule's number, with each draw that has masked it.
    draws: HashSet<(usize, u64)>,
    may_have_tags: bool,
}

/// At a boundary the live registers and all values are the original's, and all that depends on a secret has
/// a tag. Each granule in which a secret was stored or overwritten has a mask that it never had before.
pub fn compare(
    subject: &Subject<'_, '_>,
    start: &Start,
    original: &Original,
    actual: &[Moment],
) -> Result<(), String> {
    let draws = granules(&start.masks).map(|mask| mask & !TAG_BITS).enumerate().collect();
    let mut past = Past {
        is_foreign: [false; WINDOW_SIZE],
        stored: Vec::new(),
        shared_with_flags: Vec::new(),
        draws,
        may_have_tags: start.has_secrets,
    };
    let (mut at, mut masks) = (0, &start.masks[..]);
    // Each turn of a repeated string instruction starts at its boundary, and may do several elements.
    let repeats = |one: &Moment, next: &Moment| {
        let index = subject.facts.program.instructions.at(subject.original_at(one.address));
        one.address == next.address
            && index.is_some_and(|it| subject.facts.program.instruction(it).has_rep_prefix())
    };
    for moment in actual.chunk_by(repeats).map(|turns| &turns[0]) {
        let address = subject.original_at(moment.address);
        let locate = |fault| {
            format!(
                "{fault} at {address:#x} ({:#x}, {:?})",
                moment.address,
                subject.tier(moment.address)
            )
        };
        // An instruction may have several boundaries in a row, and a loop's may all look alike.
        let mut first_fault = None;
        loop {
            let step = &original.steps[at];
            if step.address == address {
                let Some(fault) = difference(subject, &past, step, moment) else { break };
                first_fault.get_or_insert(fault);
            }
            at += 1;
            if at == original.steps.len() {
                return Err(locate(first_fault.unwrap_or("control is astray".into())));
            }
            past.note(subject, step);
        }
        // A function may take registers for secret as it is entered.
        let index = index_of(subject, &original.steps[at]);
        past.may_have_tags |= index.is_some_and(|it| subject.presumes_secrets(it));
        let mut others = original.others.iter().map(|other| &other[at]);
        others
            .find_map(|other| missing_tag(subject, &past, [&original.steps[at], other], moment))
            .or_else(|| past.mask_fault(masks, moment))
            .or_else(|| (!past.may_have_tags).then(|| any_tag(subject, moment)).flatten())
            .map_or(Ok(()), |fault| Err(locate(fault)))?;
        masks = &moment.masks;
    }
    Ok(())
}

fn index_of(subject: &Subject<'_, '_>, step: &Moment) -> Option<Index> {
    subject.facts.program.instructions.at(step.address)
}

/// No program here reads the adjust flag, which most instructions leave undefined.
fn defined(registers: RegisterSet) -> RegisterSet {
    registers - RegisterSet::flags(RflagsBits::AF)
}

fn difference(
    subject: &Subject<'_, '_>,
    past: &Past,
    step: &Moment,
    moment: &Moment,
) -> Option<String> {
    let live = index_of(subject, step).map_or(RegisterSet::ALL, |it| subject.facts.live_before(it));
    let live = defined(live) | RegisterSet::gpr(Gpr::RSP);
    register_difference(&step.registers, &moment.registers, live, flag_bits(live)).or_else(|| {
        let at = past.differences(&step.values, &moment.values).next()?;
        Some(format!("the value at {at:#x} differs"))
    })
}

/// The registers whose tags the thread's block holds. Optimized code keeps some to itself.
fn with_stored_tags(subject: &Subject<'_, '_>, moment: &Moment) -> Option<RegisterSet> {
    let index = subject.facts.program.instructions.at(subject.original_at(moment.address));
    (subject.tier(moment.address) == Tier::Baseline && !subject.masking.mask_everything)
        .then(|| index.map_or(RegisterSet::ALL, |it| subject.facts.tags_needed_before(it)))
}

fn missing_tag(
    subject: &Subject<'_, '_>,
    past: &Past,
    [one, other]: [&Moment; 2],
    moment: &Moment,
) -> Option<String> {
    let bare =
        past.differences(&one.values, &other.values).find(|at| !is_tagged(moment.masks[*at]));
    bare.map(|at| format!("a secret is untagged in the byte {at:#x}")).or_else(|| {
        let (needed, both) =
            (with_stored_tags(subject, moment)?, [&one.registers, &other.registers]);
        let high_halves = moment.registers.vectors.iter().zip(RegisterSet::VECTORS.vectors());
        let mut high_halves =
            high_halves.filter(|(_, it)| needed.overlaps(RegisterSet::high_half(*it)));
        if tags_of(&moment.tags, Slot::HIGH_HALVES) == 0
            && high_halves.any(|(it, _)| it[2..] != [0; 6])
        {
            return Some("a high half is in use unnoticed".into());
        }
        untagged_register(both, &moment.tags, needed, flag_bits(defined(needed)))
    })
}

fn any_tag(subject: &Subject<'_, '_>, moment: &Moment) -> Option<String> {
    let needed = with_stored_tags(subject, moment).map_or(Slots::NONE, Slots::from);
    let has_tag = needed.iter().any(|slot| tags_of(&moment.tags, slot) != 0);
    (has_tag || moment.masks != [0; WINDOW_SIZE]).then(|| "a tag came from nowhere".into())
}

impl Past {
    /// The offsets of the program's own bytes in which two windows differ.
    fn differences<'a>(&'a self, one: &'a [u8], other: &'a [u8]) -> impl Iterator<Item = usize> {
        let words = granules(one).zip(granules(other)).enumerate();
        let unequal = words.filter(|(_, (one, other))| one != other);
        let bytes = unequal.flat_map(|(number, _)| number * GRANULE..(number + 1) * GRANULE);
        bytes.filter(|at| one[*at] != other[*at] && !self.is_foreign[*at])
    }

    fn note(&mut self, subject: &Subject<'_, '_>, step: &Moment) {
        let index = index_of(subject, step).expect("only the last step has no instruction");
        let instruction = subject.facts.program.instruction(index);
        self.may_have_tags |= subject.presumes_secrets(index);
        if matches!(instruction.mnemonic(), Mnemonic::Pushfq | Mnemonic::Popfq) {
            let top = step.registers.general[usize::from(Gpr::RSP.0)];
            let word = (top - RED_ZONE - 8 - WINDOW) as usize;
            self.is_foreign[word..][..8].fill(true);
            self.shared_with_flags.extend([word / GRANULE, (word + 7) / GRANULE]);
        }
        for bytes in stored_by(instruction, step) {
            self.is_foreign[bytes.clone()].fill(false);
            self.stored.push(bytes);
        }
    }

    fn mask_fault(&mut self, earlier: &[u8], moment: &Moment) -> Option<String> {
        let stored = std::mem::take(&mut self.stored).into_iter().flatten();
        let secret = stored.filter(|at| is_tagged(earlier[*at]) || is_tagged(moment.masks[*at]));
        let due: Vec<usize> = secret.map(|at| at / GRANULE).collect();
        let exempt = std::mem::take(&mut self.shared_with_flags);
        let masks = granules(earlier).zip(granules(&moment.masks)).enumerate();
        let mut drawn =
            masks.filter(|(number, (old, new))| *new != 0 && (old != new || due.contains(number)));
        drawn.find_map(|(number, (_, mask))| {
            let is_narrow = mask.to_le_bytes().iter().filter(|it| **it == 0).count() > 3;
            let fault = match mask & TAG_BITS {
                0 => "a mask and no tag",
                _ if exempt.contains(&number) => return None,
                _ if !self.draws.insert((number, mask & !TAG_BITS)) => "no fresh mask",
                _ if is_narrow => "a narrow mask",
                _ => return None,
            };
            Some(format!("the granule at {:#x} has {fault}", number * GRANULE))
        })
    }
}

/// The offsets in the window that a step is sure to store to. A repetition is a step of its own.
fn stored_by(instruction: &Instruction, step: &Moment) -> Vec<Range<usize>> {
    let value = |register: Register, _, _| {
        Some(match Gpr::containing(register) {
            Some(gpr) => step.registers.general[usize::from(gpr.0)],
            None if register == Register::FS => step.registers.fs_base,
            None => 0,
        })
    };
    let mut once = *instruction;
    once.set_has_rep_prefix(false);
    let is_partial = instruction.mnemonic() == Mnemonic::Vpmaskmovd;
    let mut info = InstructionInfoFactory::new();
    let stores =
        info.info(&once).used_memory().iter().filter(|it| is_write(it.access()) && !is_partial);
    let bytes = stores.map(|access| {
        let start = (access.virtual_address(0, value).unwrap() - WINDOW) as usize;
        start..start + access.memory_size().size()
    });
    bytes.collect()
}
