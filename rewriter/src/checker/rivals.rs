//! Lets another thread run wherever a translation may wait for a page.
//!
//! The window is cut into two pages, at each place where an operand can straddle them. The first read of a
//! page's masks may fault, and so may the first write. For each of these in turn, a *rival* changes all that it
//! can without changing the outcome: every mask, every tag, and the bytes beside the operands.

use std::collections::HashMap;
use std::ops::Range;

use cfx_abi::layout::{GS_BASE, SHADOW_BASE};
use cfx_emit::instructions;
use cfx_x86::classes::{Class, tests_distant_bit};
use cfx_x86::effects::is_write;
use cfx_x86::registers::{Gpr, RegisterSet};
use fastrand::Rng;
use iced_x86::{Decoder, Instruction, InstructionInfoFactory, Mnemonic, Register, UsedMemory};

use super::judge::{prepare, run_original, translation};
use super::machine::{Ending, Machine, Registers, TRANSLATED, WINDOW, WINDOW_SIZE};
use super::state::{self, is_tagged, random_masks, xor};
use super::stepping::{Rival, Watch};
use super::trial::{Liveness, Trial};
use super::{LIBRARIES, forms};

/// No aligned operand is wider, but for those that one instruction reaches whole.
const EDGE_ALIGNMENT: usize = 16;

/// Only string instructions and saved states have more, which are like those before.
const MOST_WAITS: usize = 12;

/// An access to the masks of these offsets in the window.
pub struct Touch {
    bytes: Range<usize>,
    is_write: bool,
}

/// Each instruction of the code that uses masks.
pub fn mask_accesses(code: &[u8], address: u64) -> HashMap<u64, UsedMemory> {
    let mut info = InstructionInfoFactory::new();
    let access = |instruction: Instruction| {
        let used = info.info(&instruction).used_memory();
        Some((instruction.ip(), *used.iter().find(|it| it.segment() == Register::GS)?))
    };
    Decoder::with_ip(64, code, address, 0).into_iter().filter_map(access).collect()
}

pub fn touch(access: &UsedMemory, registers: &Registers) -> Option<Touch> {
    let is_write = is_write(access.access());
    if access.vsib_size() != 0 {
        return Some(Touch { bytes: 0..WINDOW_SIZE, is_write });
    }
    let address = access.virtual_address(0, |register, _, _| match Gpr::containing(register) {
        Some(gpr) => Some(registers.general[usize::from(gpr.0)]),
        None => Some(if register == Register::GS { GS_BASE } else { 0 }),
    })?;
    let start = address.wrapping_sub(SHADOW_BASE + WINDOW) as usize;
    (start < WINDOW_SIZE)
        .then(|| Touch { bytes: start..start + access.memory_size().size(), is_write })
}

/// The positions of the touches that need a right which no earlier one has shown.
pub fn waits(touches: &[Option<Touch>]) -> Vec<usize> {
    let spans = touches.iter().flatten().map(|it| it.bytes.clone());
    let edges =
        spans.flat_map(|it| [it.start, it.end]).map(|at| at / EDGE_ALIGNMENT * EDGE_ALIGNMENT);
    let mut waits = Vec::new();
    for edge in edges {
        let mut rights = [None; 2];
        for (position, touch) in touches.iter().enumerate() {
            let Some(Touch { bytes, is_write }) = touch else { continue };
            for page in [bytes.start >= edge, bytes.end > edge].map(usize::from) {
                if rights[page] < Some(is_write) {
                    rights[page] = Some(is_write);
                    waits.push(position);
                }
            }
        }
    }
    waits.sort_unstable();
    waits.dedup();
    waits.truncate(MOST_WAITS);
    waits
}

/// Whether the original may read or write the byte at each offset.
fn operands(trial: &Trial) -> Vec<bool> {
    let (instruction, mut info) = (&trial.instruction, InstructionInfoFactory::new());
    let is_diffuse = instruction.is_string_instruction()
        || instruction.is_vsib()
        || tests_distant_bit(instruction)
        || matches!(trial.class, Class::SaveState | Class::RestoreState);
    let mut is_operand = vec![is_diffuse; WINDOW_SIZE];
    let accesses = info.info(instruction).used_memory().iter().filter(|_| !is_diffuse);
    let spans = accesses.filter_map(|access| {
        let start = trial.address_of(access)?.wrapping_sub(WINDOW) as usize;
        (start < WINDOW_SIZE).then(|| start..start + access.memory_size().size())
    });
    spans.chain([trial.scratch_memory()]).for_each(|span| is_operand[span].fill(true));
    is_operand
}

/// Returns how many interleavings agreed. `tamper` may change the translation.
fn judge(machine: &mut Machine, trial: &Trial, tamper: fn(&mut [u8])) -> Result<usize, String> {
    let Some(mut code) = translation(trial, instructions::translate) else { return Ok(0) };
    if run_original(machine, trial, &trial.registers, &trial.values).is_none() {
        return Ok(0);
    }
    tamper(&mut code);
    let accesses = mask_accesses(&code, TRANSLATED);
    let mut addresses = Vec::from_iter(accesses.keys().copied());
    addresses.sort_unstable();
    let watch = Watch { addresses: &addresses, path: &[], rival: None };
    let start = prepare(machine, trial, &code);
    let (_, _, moments) = machine.trace(TRANSLATED, &start, watch);
    let touches =
        Vec::from_iter(moments.iter().map(|it| touch(&accesses[&it.address], &it.registers)));

    let (waits, random) = (waits(&touches), &mut Rng::with_seed(!trial.seed));
    for &moment in &waits {
        // An atomic instruction that waits has not begun, so it must see what the rival does to its operand.
        let kept =
            if trial.class == Class::Atomic { vec![false; WINDOW_SIZE] } else { operands(trial) };
        let changed =
            |(value, is_kept): (&u8, &bool)| if *is_kept { *value } else { random.u8(..) };
        let values = Vec::from_iter(trial.values.iter().zip(&kept).map(changed));
        let masks =
            random_masks(if trial.known.is_all_secret { 1 } else { random.u8(..3) }, random);
        let Some(mut expected) = run_original(machine, trial, &trial.registers, &values) else {
            continue;
        };

        let start = prepare(machine, trial, &code);
        machine.thread().block.mxcsr_mask =
            u32::from_le_bytes(expected.registers.x87[28..32].try_into().unwrap()).into();
        let rival = Some(Rival { moment, kept: &kept, values: &values, masks: &masks });
        let (ending, mut registers, _) =
            machine.trace(TRANSLATED, &start, Watch { rival, ..watch });
        state::fetch_from_home(&machine.thread().block, &mut registers, RegisterSet::NONE);
        let left = machine.masks().to_vec();
        let actual = xor(machine.data(), &left);
        expected.values[trial.scratch_memory()].copy_from_slice(&actual[trial.scratch_memory()]);

        let is_operand = operands(trial);
        let is_untagged =
            |at: &usize| !is_operand[*at] && is_tagged(masks[*at]) && !is_tagged(left[*at]);
        let flags = trial.compared_flags() & state::STATUS_FLAGS;
        let fault = (ending == Ending::Faulted)
            .then(|| "it faulted".into())
            .or_else(|| {
                state::register_difference(&expected.registers, &registers, trial.live_after, flags)
            })
            .or_else(|| {
                (expected.registers.x87[32..160] != registers.x87[32..160])
                    .then(|| "x87 differs".into())
            })
            .or_else(|| (expected.values != actual).then(|| "a value differs".into()))
            .or_else(|| {
                (0..WINDOW_SIZE).find(is_untagged).map(|_| "a neighbour lost its tag".into())
            });
        if let Some(fault) = fault {
            let Trial { expect, is_optimized, .. } = trial;
            let at = moments[moment].address - TRANSLATED;
            return Err(format!(
                "{fault} after a wait at {at:#x}, with {expect:?}, {is_optimized}"
            ));
        }
    }
    Ok(waits.len())
}

fn check(forms: &[Instruction], rounds: usize, tamper: fn(&mut [u8])) -> Vec<String> {
    let (mut machine, random) = (Machine::acquire(), &mut Rng::with_seed(5));
    let (mut failures, mut interleavings) = (Vec::new(), 0);
    // `pushf` shows the stepping.
    let is_comparable =
        |it: &&Instruction| !matches!(it.mnemonic(), Mnemonic::Pushf | Mnemonic::Pushfq);
    for form in forms.iter().filter(is_comparable) {
        let trials = Liveness::ALL.into_iter().cycle().take(rounds);
        let judged = trials.map(|liveness| Trial::random(form, liveness, random));
        let mut touching = judged.take_while(|it| it.effects.loads || it.effects.stores);
        let outcome = touching
            .try_for_each(|it| judge(&mut machine, &it, tamper).map(|n| interleavings += n));
        failures.extend(outcome.err().map(|fault| format!("{form} ({:?}): {fault}", form.code())));
    }
    println!("{interleavings} interleavings agreed");
    assert!(interleavings > forms.len() || !failures.is_empty());
    failures
}

#[test]
fn no_translation_relies_on_what_it_read_before_it_waited() {
    assert_eq!(check(&forms::in_libraries(&LIBRARIES), 5, |_| {}), Vec::<String>::new());
}

#[test]
#[ignore = "long"]
fn soak_rivals_at_every_form() {
    assert_eq!(check(&forms::in_libraries(&LIBRARIES), 50, |_| {}), Vec::<String>::new());
    assert_eq!(check(&forms::from_random_bytes(2), 5, |_| {}), Vec::<String>::new());
}

#[test]
#[ignore = "long"]
fn soak_rivals_at_forms_of_avx512() {
    let forms = forms::of_avx512(6);
    if forms::has_avx512() {
        assert_eq!(check(&forms, 5, |_| {}), Vec::<String>::new());
    }
}

#[test]
fn the_checker_rejects_stores_that_claim_no_page() {
    let drop_claims = |code: &mut [u8]| {
        let instructions = Vec::from_iter(Decoder::new(64, code, 0));
        let is_claim = |it: &&Instruction| {
            it.mnemonic() == Mnemonic::Or
                && it.segment_prefix() == Register::GS
                && it.try_immediate(1).is_ok()
        };
        for claim in instructions.iter().filter(is_claim) {
            code[claim.ip() as usize..claim.next_ip() as usize].fill(0x90);
        }
    };
    // mov [rdi], al; movups [rdi], xmm0; lock add [rdi], rax
    let forms =
        [&[0x88, 0x07][..], &[0x0f, 0x11, 0x07], &[0xf0, 0x48, 0x01, 0x07]].map(forms::decode);
    assert_eq!(check(&forms, 60, drop_claims).len(), forms.len());
}
