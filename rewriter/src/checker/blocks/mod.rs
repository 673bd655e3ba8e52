//! Judges the optimizer: random functions go through the rewriter with profiles that say nothing true of
//! them, and run beside their originals one instruction at a time.

mod history;
mod programs;
mod rivals;
mod start;
mod subject;

use std::ops::Range;

use cfx_abi::thread::ThreadBlock;
use fastrand::Rng;

use super::machine::{Ending, Machine, ORIGINAL_TARGET};
use super::stepping::{Moment, Watch};
use crate::facts::Facts;
use crate::program::Program;
use crate::read::module::Module;
use history::Original;
use programs::Writer;
use start::Start;
use subject::{Beliefs, Subject, Tier};

const FUNCTIONS: usize = 40;
const TRIALS: usize = 4;

/// How often control went from one boundary to the next, by their tiers.
type Passages = [[usize; 3]; 3];

/// Runs a function both ways from one random state.
fn judge(
    subject: &Subject<'_, '_>,
    function: u64,
    machine: &mut Machine,
    random: &mut Rng,
    tamper: fn(&mut ThreadBlock),
) -> Result<Vec<Moment>, String> {
    let (start, instructions) = (Start::random(random), &subject.facts.program.instructions);
    let mut addresses: Vec<u64> = instructions.all.values().map(|it| it.ip()).collect();
    addresses.push(ORIGINAL_TARGET);
    addresses.sort_unstable();
    let mut run_original = |start: &Start, path: &[u64]| {
        machine.data().copy_from_slice(&start.values);
        let watch = Watch { addresses: &addresses, path, rival: None };
        let (ending, _, moments) = machine.trace(function, &start.registers, watch);
        assert_eq!(ending, Ending::AtOriginalTarget, "the original at {function:#x} faulted");
        moments
    };
    let steps = run_original(&start, &[]);
    // What a secret does by steering a branch is the timing channel's business, so these keep to the path.
    let path: Vec<u64> = steps.iter().map(|step| step.address).collect();
    let others = [(); 2].map(|()| run_original(&start.with_other_secrets(random), &path));

    let registers = start.prepare(machine, random);
    tamper(&mut machine.thread().block);
    let watch = Watch { addresses: &subject.boundaries(), path: &[], rival: None };
    let entry = Subject::entry(machine, function);
    let (ending, _, moments) = machine.trace(entry, &registers, watch);
    history::compare(subject, &start, &Original { steps, others }, &moments)?;
    if ending != Ending::AtOriginalTarget {
        let last = moments.last().map(|it| (it.address, subject.original_at(it.address)));
        return Err(format!("it ended {ending:?}, after {last:x?}"));
    }
    Ok(moments)
}

/// Hardens random functions, and returns the first fault that a trial of one finds. `tamper` may change
/// their translation.
fn for_each_function(
    seeds: Range<u64>,
    write: fn(&mut Writer<'_>, usize),
    tamper: fn(&mut [u8]),
    mut trial: impl FnMut(&Subject<'_, '_>, u64, &mut Machine, &mut Rng) -> Result<(), String>,
) -> Result<(), String> {
    let mut machine = Machine::acquire();
    for seed in seeds {
        let random = &mut Rng::with_seed(seed);
        let mut writer = Writer::new(random);
        (0..FUNCTIONS).for_each(|number| write(&mut writer, number));
        let file = subject::assemble(&writer.text);
        let module = Module::parse(&file).unwrap();
        let program = Program::of(&module, std::iter::empty());
        let (beliefs, masking) = (Beliefs::random(&program, random), subject::masking(seed));
        let facts = Facts::of(&program, &beliefs.profile, &masking);
        let subject = Subject::load(&facts, &beliefs, masking, &mut machine);
        tamper(subject.translation(&mut machine));
        for (symbol, name) in module.symbols().filter(|(_, name)| name.starts_with('f')) {
            for _ in 0..TRIALS {
                trial(&subject, symbol.st_value, &mut machine, random).map_err(|fault| {
                    let listing = subject.listing(&[name, &name.replace('f', "g")]);
                    format!("{listing}\nseed {seed}, {name}, {masking:?}: {fault}")
                })?;
            }
        }
    }
    Ok(())
}

/// `tamper` may change the thread's block before each run.
fn check(seeds: Range<u64>, tamper: fn(&mut ThreadBlock)) -> Result<(), String> {
    let (mut trials, mut passages) = (0, Passages::default());
    for_each_function(
        seeds,
        |writer, number| writer.function(number),
        |_| {},
        |subject, function, machine, random| {
            let moments = judge(subject, function, machine, random, tamper)?;
            let tiers: Vec<Tier> = moments.iter().map(|it| subject.tier(it.address)).collect();
            for pair in tiers[..tiers.len() - 1].windows(2) {
                passages[pair[0] as usize][pair[1] as usize] += 1;
            }
            trials += 1;
            Ok(())
        },
    )?;
    println!(
        "{trials} trials agreed; between the baseline, first and later versions: {passages:?}"
    );
    for (from, counts) in passages.iter().enumerate() {
        assert!(counts[from] > trials, "too little ran in tier {from}");
        assert!(counts.iter().all(|count| count * 100 > trials), "tier {from} was seldom left");
    }
    Ok(())
}

#[test]
fn the_checker_rejects_runs_that_keep_their_mask() {
    let fault = check(0..8, |block| block.generators.shared_step = 0).unwrap_err();
    assert!(fault.contains("has no fresh mask"), "{fault}");
}

#[test]
fn the_checker_rejects_runs_that_lose_a_tag() {
    let fault = check(0..8, |block| block.tags.general[0] = 0).unwrap_err();
    assert!(fault.contains("a secret is untagged"), "{fault}");
}

#[test]
fn the_checker_rejects_runs_that_invent_a_tag() {
    let fault = check(0..8, |block| block.tags.general[0] = u8::MAX).unwrap_err();
    assert!(fault.contains("a tag came from nowhere"), "{fault}");
}

#[test]
fn optimized_functions_agree_with_their_originals_at_every_boundary() {
    check(0..8, |_| {}).unwrap_or_else(|fault| panic!("{fault}"));
}

#[test]
#[ignore = "long"]
fn soak_optimized_functions() {
    check(8..120, |_| {}).unwrap_or_else(|fault| panic!("{fault}"));
}
