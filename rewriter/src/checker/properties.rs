//! What a translation must do besides computing the right values.

use cfx_abi::tags::{GRANULE, TAG_BITS, Tags};
use cfx_emit::Expect;
use cfx_emit::tags::{Lanes, Slots};
use cfx_x86::avx512::is_evex;
use cfx_x86::classes::{Class, is_plain_move, tests_distant_bit};
use cfx_x86::registers::RegisterSet;
use fastrand::Rng;
use iced_x86::{InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::judge::{Outcome, run_original};
use super::machine::{Machine, WINDOW};
use super::state::{change_secrets, granules, is_tagged, tags_of, untagged_register, update};
use super::trial::Trial;

/// A mask has a tag or is zero, and is new wherever a secret byte was written or overwritten.
pub fn mask_fault(trial: &Trial, outcome: &Outcome) -> Option<String> {
    let pairs = granules(&trial.masks).zip(granules(&outcome.masks));
    let changes =
        granules(&trial.values).zip(granules(&outcome.values)).map(|(old, new)| old ^ new);
    pairs.zip(changes).enumerate().find_map(|(number, ((old, new), changed))| {
        let secret_bytes = (((old | new) & TAG_BITS) >> 7) * 0xff;
        let needs_draw = changed & secret_bytes != 0 || old != new;
        let kept_bytes =
            ((old ^ new) & !TAG_BITS).to_le_bytes().iter().filter(|it| **it == 0).count();
        let fault = match new {
            0 => return None,
            _ if new & TAG_BITS == 0 => "a mask and no tag",
            _ if needs_draw && kept_bytes > 4 => "no fresh mask",
            _ => return None,
        };
        Some(format!("the granule at {:#x} has {fault}", number * GRANULE))
    })
}

/// The registers that say where an instruction's operands are, or how many.
fn steering(trial: &Trial) -> Slots {
    let instruction = &trial.instruction;
    let mut registers = vec![instruction.memory_base(), instruction.memory_index()];
    match trial.class {
        Class::String => registers.extend([Register::RSI, Register::RDI, Register::RCX]),
        Class::SaveState | Class::RestoreState => registers.extend([Register::RAX, Register::RDX]),
        Class::Stack => registers.push(Register::RBP),
        // A secret one is hidden by a blend.
        Class::Partial if is_evex(instruction) && trial.is_known_writable => {}
        Class::Partial if is_evex(instruction) => registers.push(instruction.op_mask()),
        Class::Partial if instruction.op0_kind() == OpKind::Memory => {
            registers.push(instruction.op1_register())
        }
        Class::Partial if trial.effects.stores => {
            registers.extend([instruction.op2_register(), Register::RDI])
        }
        _ if tests_distant_bit(instruction) => registers.push(instruction.op1_register()),
        _ if instruction.mnemonic() == Mnemonic::Lea => registers.clear(),
        _ => {}
    }
    registers.into_iter().flat_map(Lanes::of).map(|lanes| lanes.slot).collect()
}

/// Runs the original again with other secrets. Whatever comes out otherwise must have a tag.
pub fn missing_tag(
    machine: &mut Machine,
    trial: &Trial,
    expected: &Outcome,
    actual: &Outcome,
) -> Option<String> {
    let (instruction, mut random) = (&trial.instruction, Rng::with_seed(trial.seed));
    // These let a secret decide how often they repeat, or where control goes.
    let is_steered = trial.class == Class::String
        && trial.effects.changes.overlaps(RegisterSet::FLAGS)
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
    if is_steered
        || trial.class == Class::Branch
        || matches!(instruction.mnemonic(), Mnemonic::Popf | Mnemonic::Popfq)
    {
        return None;
    }
    let (mut registers, mut values, mut tags) =
        (trial.registers.clone(), trial.values.clone(), trial.tags);
    steering(trial).iter().for_each(|slot| _ = update(&mut tags, slot, |_| 0));
    change_secrets(&mut registers, &tags, &mut random);
    let may_change = trial.changeable_memory();
    for (_, value) in values
        .iter_mut()
        .enumerate()
        .filter(|(at, _)| is_tagged(trial.masks[*at]) && may_change(*at))
    {
        *value ^= random.u8(..);
    }
    let other = run_original(machine, trial, &registers, &values)?;

    let both = [&expected.registers, &other.registers];
    let bare = untagged_register(both, &actual.tags, trial.live_after, trial.compared_flags());
    let is_bare =
        |at: &usize| expected.values[*at] != other.values[*at] && !is_tagged(actual.masks[*at]);
    bare.or_else(|| {
        (0..values.len()).find(is_bare).map(|at| format!("a secret is untagged at {at:#x}"))
    })
}

/// Nothing is secret that no secret went into, a copy keeps its tags, and a secret address gives a secret.
pub fn wrong_tag(trial: &Trial, actual: &Outcome) -> Option<String> {
    let instruction = &trial.instruction;
    let live = Slots::from(trial.live_after) | Slots::ALWAYS_LIVE;
    let has_tags = |tags: &Tags, slots: Slots| slots.iter().any(|slot| tags_of(tags, slot) != 0);
    if trial.expect == Expect::Secret
        || is_evex(instruction)
        || matches!(instruction.mnemonic(), Mnemonic::Rdrand | Mnemonic::Rdseed)
    {
        return None;
    }
    if !has_tags(&trial.tags, Slots::REGISTERS) && trial.masks.iter().all(|mask| *mask == 0) {
        let has_masks = actual.masks.iter().any(|mask| *mask != 0);
        return (has_masks || has_tags(&actual.tags, live))
            .then(|| "a tag came from nowhere".into());
    }
    if trial.class != Class::MemoryOperand
        || !is_plain_move(instruction)
        || cfx_x86::forms::high_byte_operand(instruction).is_some()
    {
        return None;
    }
    let access = InstructionInfoFactory::new().info(instruction).used_memory()[0];
    let (start, size) =
        ((trial.address_of(&access)? - WINDOW) as usize, access.memory_size().size());
    let in_memory = |masks: &[u8]| {
        (0..size).fold(0, |bits, at| bits | u32::from(is_tagged(masks[start + at])) << at)
    };
    let in_register = |tags: &Tags, register: Register| {
        let lanes = Lanes::of(register).zip([0, 16]);
        lanes.fold(0, |bits, (lanes, shift)| {
            bits | (tags_of(tags, lanes.slot) & lanes.bits) << shift
        })
    };
    if trial.effects.stores {
        let (copied, source) =
            (in_memory(&actual.masks), in_register(&trial.tags, instruction.op1_register()));
        let beside = (0..trial.masks.len()).filter(|at| !(start..start + size).contains(at));
        let is_spread =
            beside.into_iter().any(|at| is_tagged(actual.masks[at]) != is_tagged(trial.masks[at]));
        let is_exact = copied == source
            || size > 16 && trial.known.secret.overlaps(trial.effects.reads.into());
        return (is_spread || !is_exact)
            .then(|| format!("the tags {source:#x} were stored as {copied:#x}"));
    }
    let destination = instruction.op0_register();
    let is_seen = destination.size() >= 4
        && Lanes::of(destination).all(|it| live.has(it.slot))
        && Lanes::of(destination).count() > 0;
    let source = if has_tags(&trial.tags, steering(trial)) {
        u32::MAX >> (32 - size)
    } else {
        in_memory(&trial.masks)
    };
    let copied = in_register(&actual.tags, destination) & u32::MAX >> (32 - size);
    (is_seen && copied != source)
        .then(|| format!("the tags {source:#x} were loaded as {copied:#x}"))
}

pub fn plain_spill(trial: &Trial, thread_block: &[u8]) -> Option<String> {
    let registers = || trial.registers.general.iter().chain(trial.registers.vectors.as_flattened());
    let is_telling = |word: &u64| {
        word.count_ones() > 16 && word.count_zeros() > 16 && word.rotate_left(8) != *word
    };
    granules(thread_block)
        .any(|word| is_telling(&word) && registers().any(|value| *value == word))
        .then(|| "a register was spilled unmasked".into())
}
