//! Seeded mutations of real and tiny files, and files built to be costly.

use std::ops::Range;
use std::process::Command;
use std::time::Duration;
use std::{fs, panic};

use cfx_rewriter::{Error, inspect, program_address};
use fastrand::Rng;
use goblin::elf::Elf;

use crate::meter::{self, Measured};

/// What a small file can ask for: padding, and tables for the gaps between its code segments.
const FIXED_MEMORY: usize = 160 << 20;
const MEMORY_PER_BYTE: usize = 1000;

fn built(command: &str, source: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("source"), source).unwrap();
    let mut shell = Command::new("sh");
    shell.arg("-c").arg(format!("{command} source -o built")).current_dir(folder.path());
    assert!(shell.status().unwrap().success(), "{command}");
    fs::read(folder.path().join("built")).unwrap()
}

fn tiny(assembly: &str) -> Vec<u8> {
    let source = format!(".globl _start\n_start:\n{assembly}\n.section .note.GNU-stack\n");
    built("cc -nostdlib -static -Wl,-z,noseparate-code -x assembler", &source)
}

fn seeds() -> Vec<Vec<u8>> {
    let throwing = include_str!("../programs/exceptions.cc");
    let library = "__thread int calls; int count(int step) { return calls += step; }";
    vec![
        tiny(".cfi_startproc; push %rbp; .cfi_def_cfa %rbp, 16; call _start; ret; .cfi_endproc"),
        built("cc -shared -fPIC -fuse-ld=lld -Wl,--hash-style=both,-rpath,/a:/b -x c", library),
        built("c++ -O2 -rdynamic -x c++", throwing),
        fs::read("/usr/bin/true").unwrap(),
    ]
}

/// The headers and each section. Unwind and exception tables come several times, to be chosen more often.
fn regions(file: &[u8]) -> Vec<Range<usize>> {
    let elf = Elf::parse(file).unwrap();
    let (segments, sections) = (elf.header.e_phoff as usize, elf.header.e_shoff as usize);
    let segments = segments..segments + 56 * elf.program_headers.len();
    let mut regions = vec![16..64, segments.clone(), segments, sections..file.len()];
    for section in &elf.section_headers {
        let name = elf.shdr_strtab.get_at(section.sh_name).unwrap();
        let weight =
            if [".eh_frame", ".gcc_except_table", ".dynamic"].contains(&name) { 4 } else { 1 };
        let range = section.file_range().filter(|range| !range.is_empty());
        regions.extend(std::iter::repeat_n(range, weight).flatten());
    }
    regions
}

fn mutate(file: &mut [u8], region: &Range<usize>, random: &mut Rng) {
    let size = 1 << random.usize(..4);
    let at = random.usize(region.clone()) / size * size;
    let other = random.usize(region.clone()) / size * size;
    let word = |at: usize| file.get(at..).and_then(|it| it.first_chunk().copied());
    let (old, elsewhere) = (word(at).map_or(0, u64::from_le_bytes), word(other));
    let power = 1_u64 << random.usize(..8 * size);
    let new = match random.usize(..7) {
        0 => 0,
        1 => u64::MAX - random.u64(..9),
        2 => power - random.u64(..2),
        3 => old ^ power,
        4 => old.wrapping_add_signed(random.i64(-32..32)),
        5 => elsewhere.map_or(0, u64::from_le_bytes),
        _ => random.u64(..),
    };
    file[at..].iter_mut().zip(&new.to_le_bytes()[..size]).for_each(|(old, new)| *old = *new);
}

fn bounded(file: &[u8]) -> Measured {
    let measured = meter::rewritten(file);
    let memory = measured.memory;
    assert!(memory < FIXED_MEMORY + MEMORY_PER_BYTE * file.len(), "{memory} bytes were allocated");
    measured
}

fn fuzz(cases: Range<u64>) {
    meter::stop_a_hang();
    let seeds: Vec<_> = seeds().into_iter().map(|file| (regions(&file), file)).collect();
    let (mut refused, mut slowest, mut largest, mut failures) = (0, Duration::ZERO, 0, Vec::new());
    for case in cases.clone() {
        let mut random = Rng::with_seed(case);
        // The smaller seeds cost less, and so come more often.
        let (regions, seed) = &seeds[random.usize(..seeds.len()).min(random.usize(..seeds.len()))];
        let mut file = seed.clone();
        for _ in 0..random.usize(1..4) {
            let region = &regions[random.usize(..regions.len())];
            (0..random.usize(1..5)).for_each(|_| mutate(&mut file, region, &mut random));
        }
        let checked = panic::catch_unwind(move || {
            let measured = bounded(&file);
            assert!(measured.outcome.is_err() || inspect(&file).is_ok());
            if let Ok(hardened) = &measured.outcome {
                look_up_in_damaged(hardened.elf.clone(), &mut random);
            }
            measured
        });
        match checked {
            Ok(Measured { outcome, memory, time }) => {
                refused += usize::from(outcome.is_err());
                (slowest, largest) = (slowest.max(time), largest.max(memory));
            }
            Err(_) => failures.push(case),
        }
    }
    let count = cases.count();
    println!("{count} cases, {refused} refused; at most {slowest:?} and {} MB", largest >> 20);
    assert!(failures.is_empty(), "cases {failures:?} panicked");
    assert!((count / 20..count / 2).contains(&refused), "the mutations are too mild or too harsh");
}

/// `cfxctl locate` and `verify` read hardened files.
fn look_up_in_damaged(mut hardened: Vec<u8>, random: &mut Rng) {
    let Some(header) = hardened.windows(7).position(|bytes| bytes == b"cfxcode") else { return };
    let segments = u64::from_le_bytes(*hardened[32..].first_chunk().unwrap()) as usize;
    for region in [header + 8..header + 80, segments..segments + 3 * 56] {
        mutate(&mut hardened, &region, random);
        program_address(&hardened, header as u64 + random.u64(..1000));
    }
}

#[test]
fn damaged_files_cause_no_panic_or_runaway() {
    fuzz(0..3000);
}

#[test]
#[ignore = "takes minutes"]
fn soak_damaged_files() {
    fuzz(3000..100_000);
}

#[test]
fn what_many_places_share_is_not_paid_for_by_each() {
    let one_long_jump_table = ".rept 20000; lea table(%rip), %rax; .endr
        table: .rept 4096; .long _start - table; .endr";
    let one_long_exception_table = ".rept 3000
        .cfi_startproc; .cfi_personality 3, _start; .cfi_lsda 3, table; call _start; .cfi_endproc
        .endr
        .section .rodata; table: .byte 0xff, 0xff, 1; .uleb128 400000; .fill 100000, 4, 0x01000100";
    for assembly in [one_long_jump_table, one_long_exception_table] {
        assert!(bounded(&tiny(assembly)).outcome.is_ok());
    }
}

#[test]
fn data_in_the_code_segment_is_not_translated() {
    let with_data =
        |size| tiny(&format!("lea 1f(%rip), %rax; ret; .section .rodata; 1: .skip {size}"));
    let [small, large] = [1, 1 << 20].map(|size| bounded(&with_data(size)).outcome.unwrap());
    assert_eq!(large.statistics.instructions, small.statistics.instructions);
    assert!(large.elf.len() < small.elf.len() + (2 << 20));
}

#[test]
fn limits_are_named() {
    let apart = built(
        "cc -nostdlib -static -Wl,--section-start=.far=0x10000000 -x assembler",
        ".globl _start; _start: ret; .section .far, \"ax\"; ret; .section .note.GNU-stack\n",
    );
    let folders = format!(
        "cc -shared -Wl,-rpath,{} -x c",
        (0..2000).map(|it| format!("/{it}:")).collect::<String>()
    );
    let huge = tiny("ret; .bss; .skip 0x70000000");
    for (file, limit) in [(apart, "apart"), (built(&folders, ""), "folders"), (huge, "1.5 GiB")] {
        let refusal = inspect(&file).unwrap_err();
        assert!(matches!(refusal, Error::TooLarge(cause) if cause.contains(limit)), "{refusal}");
    }
}
