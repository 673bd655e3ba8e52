//! Lets another thread give the whole window new masks and tags, wherever a function may wait for a page.
//!
//! A page may be lost at any boundary, and at no other place. Optimized code leaves boundaries out where it
//! relies on an earlier guard, so it must have claimed all its pages by then.

use std::collections::HashMap;
use std::ops::Range;

use cfx_x86::registers::RegisterSet;
use fastrand::Rng;
use iced_x86::{Code, Decoder, Instruction, Mnemonic, Register, UsedMemory};

use super::for_each_function;
use super::programs::Writer;
use super::start::Start;
use super::subject::Subject;
use crate::checker::machine::{Ending, Machine, WINDOW_SIZE};
use crate::checker::rivals::{mask_accesses, touch, waits};
use crate::checker::state::{self, random_masks, xor};
use crate::checker::stepping::{Moment, Rival, Watch};

/// Of one run. Those between a guard and its load come first.
const MOST_WAITS: usize = 4;

/// The positions of the moments at which the run may wait, the latest in their stretches first.
fn waits_in(
    subject: &Subject<'_, '_>,
    accesses: &HashMap<u64, UsedMemory>,
    moments: &[Moment],
) -> Vec<usize> {
    let boundaries = subject.boundaries();
    let (mut found, mut start) = (Vec::new(), 0);
    for stretch in moments.chunk_by(|_, next| boundaries.binary_search(&next.address).is_err()) {
        let touches = stretch.iter().map(|it| touch(accesses.get(&it.address)?, &it.registers));
        found.extend(waits(&Vec::from_iter(touches)).into_iter().map(|at| (at, start + at)));
        start += stretch.len();
    }
    found.sort_by_key(|(in_stretch, _)| std::cmp::Reverse(*in_stretch));
    found.into_iter().map(|(_, position)| position).collect()
}

/// Returns how many interleavings ended as the run does alone.
fn judge(
    subject: &Subject<'_, '_>,
    function: u64,
    machine: &mut Machine,
    random: &mut Rng,
) -> Result<usize, String> {
    let (start, seed) = (Start::random(random), random.u64(..));
    let accesses = subject
        .mask_accesses
        .get_or_init(|| mask_accesses(subject.translation(machine), subject.code.start));
    let mut addresses = subject.boundaries();
    addresses.extend(accesses.keys());
    addresses.sort_unstable();
    addresses.dedup();
    let mut run = |rival: Option<Rival<'_>>| {
        let registers = start.prepare(machine, &mut Rng::with_seed(seed));
        let (entry, watch) =
            (Subject::entry(machine, function), Watch { addresses: &addresses, path: &[], rival });
        let (ending, mut registers, moments) = machine.trace(entry, &registers, watch);
        state::fetch_from_home(&machine.thread().block, &mut registers, RegisterSet::NONE);
        let masks = machine.masks().to_vec();
        (ending, registers, xor(machine.data(), &masks), moments)
    };
    let (_, expected, values, moments) = run(None);
    // `pushf` shows whether the run is stepped.
    let instructions = &subject.facts.program.instructions;
    let is_unfit = |moment: &Moment| {
        let index = instructions.at(subject.original_around(moment.address));
        index.is_some_and(|it| instructions.all[it].mnemonic() == Mnemonic::Pushfq)
    };
    if moments.iter().any(is_unfit) {
        return Ok(0);
    }
    let mut waits = waits_in(subject, accesses, &moments);
    waits.truncate(4 * MOST_WAITS);
    let waits = random.choose_multiple(waits, MOST_WAITS);
    for &moment in &waits {
        let masks = random_masks(random.u8(1..4), random);
        let rival = Rival { moment, kept: &[true; WINDOW_SIZE], values: &[], masks: &masks };
        let (ending, registers, actual, _) = run(Some(rival));
        let fault = (ending != Ending::AtOriginalTarget)
            .then(|| format!("it ended {ending:?}"))
            .or_else(|| state::register_difference(&expected, &registers, RegisterSet::ALL, 0))
            .or_else(|| (values != actual).then(|| "a value differs".into()));
        if let Some(fault) = fault {
            let at = subject.original_around(moments[moment].address);
            return Err(format!("{fault} after a wait at {at:#x}"));
        }
    }
    Ok(waits.len())
}

fn check(
    seeds: Range<u64>,
    write: fn(&mut Writer<'_>, usize),
    tamper: fn(&mut [u8]),
) -> Result<(), String> {
    let mut interleavings = 0;
    for_each_function(seeds, write, tamper, |subject, function, machine, random| {
        judge(subject, function, machine, random).map(|count| interleavings += count)
    })?;
    println!("{interleavings} interleavings agreed");
    assert!(interleavings > 100);
    Ok(())
}

#[test]
fn no_function_relies_on_a_guard_that_it_passed_before_it_waited() {
    check(0..1, |writer, number| writer.function(number), |_| {})
        .unwrap_or_else(|fault| panic!("{fault}"));
}

#[test]
#[ignore = "long"]
fn soak_rivals_of_optimized_functions() {
    check(1..40, |writer, number| writer.function(number), |_| {})
        .unwrap_or_else(|fault| panic!("{fault}"));
}

#[test]
fn the_checker_rejects_functions_that_claim_no_page() {
    let drop_claims = |code: &mut [u8]| {
        let instructions = Vec::from_iter(Decoder::new(64, code, 0));
        let is_claim = |[one, next]: &&[Instruction; 2]| {
            one.code() == Code::Cmp_rm8_imm8
                && one.segment_prefix() == Register::GS
                && !next.is_jcc_short_or_near()
        };
        for [claim, _] in instructions.array_windows().filter(is_claim) {
            code[claim.ip() as usize..claim.next_ip() as usize].fill(0x90);
        }
    };
    let hoists = |writer: &mut Writer<'_>, number| {
        let loads = "add rax, rbx; mov rcx, [rsi]; mov [rsi + 8], ecx; mov r8, [rsi + 16]; ret";
        writer.text += &format!(".type f{number}, @function\nf{number}: {loads}\n");
    };
    check(0..2, hoists, |_| {}).unwrap();
    let fault = check(0..2, hoists, drop_claims).unwrap_err();
    assert!(fault.contains("after a wait"), "{fault}");
}
