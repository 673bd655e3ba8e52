//! Linearized programs compute what their originals do. Their profiles are made up, and call the branches
//! and divisions in the section `subject` secret.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod generator;
mod subject;

use std::ops::Range;

use cfx_formats::settings::{Channels, Level, MaskGenerator, Masking, Optimize};
use fastrand::Rng;
use subject::Subject;

const TIMING: Masking = Masking {
    channels: Channels { cache: false, timing: true },
    level: Level::Enhanced,
    masks: MaskGenerator::Weyl,
    mask_everything: false,
    optimize: Optimize::Profiled,
};

const FREESTANDING: &str = "cc -static -nostdlib -fno-stack-protector -fno-strict-aliasing -w";

fn check_random_programs(seeds: Range<u64>) {
    let (mut without_drift, mut runs) = (0, 0);
    for seed in seeds.clone() {
        let random = &mut Rng::with_seed(seed);
        let flags = [
            "-O0",
            "-O1",
            "-O2",
            "-Os",
            "-O3 -mavx2 -mbmi2",
            "-O2 -fno-if-conversion -fno-omit-frame-pointer",
        ];
        let build = format!("{FREESTANDING} {}", flags[seed as usize % flags.len()]);
        let subject = Subject::build(&generator::program(random), &build);
        let masking = Masking {
            level: random.choice([Level::Enhanced, Level::Max]).unwrap(),
            masks: random
                .choice([MaskGenerator::Weyl, MaskGenerator::Aes, MaskGenerator::Xorshift])
                .unwrap(),
            mask_everything: random.bool(),
            optimize: random.choice([Optimize::None, Optimize::Profiled]).unwrap(),
            ..TIMING
        };
        let expected = subject.run_original("");
        let all = subject.harden(&masking, || Some(generator::LONGEST_LOOP));
        assert_eq!(all.run(""), expected, "seed {seed}, {build}, {masking:?}");
        without_drift += u64::from(all.drift().is_empty());
        runs += all.closed_by("as a decoy");
        let some = subject.harden(&masking, || random.bool().then(|| random.u64(..3)));
        assert_eq!(some.run(""), expected, "some branches of seed {seed}, {build}, {masking:?}");
    }
    // An abandoned run is right too, but shows little.
    let count = seeds.count() as u64;
    println!("{without_drift} of {count} programs abandoned no run");
    assert!(2 * without_drift > count && runs as u64 > 10 * count, "{without_drift}, {runs}");
}

#[test]
fn random_programs() {
    check_random_programs(0..18);
}

#[test]
#[ignore = "takes minutes"]
fn soak_random_programs() {
    check_random_programs(18..600);
}

#[test]
fn decoys_do_no_harm() {
    let subject = Subject::build(include_str!("decoys.c"), "musl-gcc -static -O2 -Wall -Werror");
    let finishing = [
        "guarded_division",
        "divisions",
        "short_loop",
        "signals",
        "stack_of_a_thread",
        "tail_call",
    ];
    let abandoned = [
        "jump_back",
        "huge_array",
        "backward",
        "null_pointer",
        "read_only",
        "end_of_file",
        "system_call",
        "endless",
        "long_loop",
        "full_log",
        "jump_out",
        "other_thread",
        "real_fault",
        "real_overflow",
    ];
    for masking in [TIMING, Masking { optimize: Optimize::None, mask_everything: true, ..TIMING }] {
        let hardened = subject.harden(&masking, || Some(8));
        for case in finishing.into_iter().chain(abandoned) {
            assert_eq!(hardened.run(case), subject.run_original(case), "{case}, {masking:?}");
            let drift = hardened.drift();
            assert_eq!(drift.is_empty(), finishing.contains(&case), "{case}: {drift:x?}");
        }
    }
}
