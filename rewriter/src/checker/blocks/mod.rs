//! Judges the optimizer: whole functions go through the rewriter, and run beside their originals one
//! instruction at a time.

mod history;
mod programs;

use std::process::Command;

use cfx_abi::module::{Header, Origin, branch_table_entry};
use cfx_abi::thread::ThreadBlock;
use cfx_formats::profile::{ModuleProfile, Site, sha256_hex};
use cfx_formats::settings::{Level, MaskGenerator, Masking, Optimize};
use fastrand::Rng;
use goblin::elf::Elf;

use super::judge::{first_difference, xor};
use super::machine::{Ending, MODULE, Machine, ORIGINAL_TARGET, Registers, WINDOW, WINDOW_SIZE};
use super::trial::{random_bytes, random_masks, random_registers};
use crate::code::Listing;
use crate::code::registers::{Gpr, RegisterSet};
use crate::elf::input::{Module, bytes_at};
use crate::elf::origins::header;
use crate::treatment::Treatments;
use programs::{INDEX, POINTERS, Writer};

const FUNCTIONS: usize = 40;
const STACK: u64 = WINDOW + 0x200;

/// An assembled program, with its hardened code in the machine.
pub struct Subject<'a> {
    pub listing: Listing<'a>,
    pub profile: ModuleProfile,
    pub masking: Masking,
    pub boundaries: Vec<Origin>,
    /// Under threads, the stores of a copy routine follow their source instead of the profile.
    pub in_copy_routines: Vec<u64>,
}

fn assemble(text: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("blocks.s"), folder.path().join("blocks"));
    std::fs::write(&source, text).unwrap();
    let place = format!("-Wl,-Ttext-segment={MODULE:#x},-e,{MODULE:#x},-z,noexecstack");
    let mut cc = Command::new("cc");
    let output = cc
        .args(["-nostdlib", "-static", &place, "-o"])
        .arg(&program)
        .arg(&source)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    std::fs::read(program).unwrap()
}

impl<'a> Subject<'a> {
    fn load(module: &'a Module<'a>, machine: &mut Machine, random: &mut Rng) -> Self {
        use MaskGenerator::{Aes, Rdrand, Weyl, Xorshift};
        let listing = Listing::of(module, std::iter::empty());
        let secret_share = random.u8(4..11);
        let site = |address| {
            let mut often = || u64::from(random.u8(..10) < secret_share);
            let (secret_loads, secret_stores, secret_overwrites) = (often(), often(), often());
            (
                address,
                Site {
                    executions: 999,
                    secret_loads,
                    secret_stores,
                    secret_overwrites,
                    ..Site::default()
                },
            )
        };
        let sites = listing.instructions.all.iter().map(|it| it.ip()).map(site).collect();
        let profile =
            ModuleProfile { sha256: sha256_hex(module.file), sites, ..Default::default() };
        let masking = Masking {
            channels: Default::default(),
            level: random
                .choice([Level::Fast, Level::Enhanced, Level::Enhanced, Level::Max])
                .unwrap(),
            masks: random.choice([Weyl, Weyl, Weyl, Aes, Xorshift, Rdrand]).unwrap(),
            mask_everything: false,
            optimize: Optimize::Profiled,
        };
        let file = crate::rewrite(module.file, Some(&profile), &masking).unwrap().elf;

        let segments = Elf::parse(&file).unwrap().program_headers;
        let Header { address, original_start, original_end, .. } =
            header(&file, &segments).unwrap();
        let header = header(&file, &segments).unwrap();
        let at = |address| bytes_at(&file, &segments, address).unwrap();
        machine.place(original_start, at(original_start));
        machine.place(address, at(address));
        let table = &at(address + header.branch_table_offset)
            [..4 * (original_end - original_start) as usize];
        machine.bytes(branch_table_entry(original_start), table.len()).copy_from_slice(table);
        let origins = (0..header.origin_count as u32)
            .map(|it| Origin::numbered(at(header.origins_address), it));
        let boundaries = origins.flatten().filter(|origin| origin.is_boundary).collect();
        let treatments = Treatments::new(&listing, &profile, &masking);
        let code = listing.instructions.all.iter().enumerate();
        let copying = code.filter(|(index, _)| treatments.of(*index).is_in_copy_routine);
        let in_copy_routines = copying.map(|(_, it)| it.ip()).collect();
        Self { listing, profile, masking, boundaries, in_copy_routines }
    }

    /// Runs a function both ways from one random state, and returns how many of the boundaries that it
    /// passed were in optimized code.
    fn judge(
        &self,
        function: u64,
        machine: &mut Machine,
        random: &mut Rng,
        tamper: fn(&mut ThreadBlock),
    ) -> Result<usize, String> {
        let (registers, values) = random_state(random);
        let originals: Vec<u64> = self.profile.sites.keys().copied().collect();
        machine.data().copy_from_slice(&values);
        let (ending, expected, expected_history) = machine.trace(function, &registers, &originals);
        assert_eq!(ending, Ending::AtOriginalTarget, "the original faulted");
        let expected_values = machine.data().to_vec();

        let masks = random_masks(random);
        machine.data().copy_from_slice(&xor(&values, &masks));
        machine.masks().copy_from_slice(&masks);
        random.fill(machine.thread_block_bytes());
        let is_alone = random.bool();
        let block = &mut machine.thread().block;
        (block.alone, block.cautious_calls) = (if is_alone { u64::MAX } else { 0 }, 0);
        tamper(block);
        let distance = machine.bytes(branch_table_entry(function), 4).try_into().unwrap();
        let entry = function + u64::from(u32::from_le_bytes(distance));
        let watched: Vec<u64> = self.boundaries.iter().map(|it| it.translated.into()).collect();
        let registers = Registers { fs_base: Machine::THREAD, ..registers };
        let (ending, actual, history) = machine.trace(entry, &registers, &watched);

        history::compare(self, is_alone, &expected_history, &history)?;
        let masks = machine.masks().to_vec();
        let is_promised = |part: RegisterSet| !RegisterSet::VOLATILE.overlaps(part);
        let differs = |number: &usize| {
            is_promised(RegisterSet::gpr(Gpr(*number as u8)))
                && expected.general[*number] != actual.general[*number]
                || *number < 8 && expected.vectors[*number][..2] != actual.vectors[*number][..2]
        };
        if ending != Ending::AtOriginalTarget || machine.thread().block.cautious_calls != 0 {
            Err(format!("it ended {ending:?}, or stayed cautious"))
        } else if let Some(number) = (0..16).find(differs) {
            Err(format!("a register with the number {number} differs at the end"))
        } else if let Some(at) = value_difference(&expected_values, &xor(machine.data(), &masks)) {
            Err(format!("the value at {at:#x} differs at the end"))
        } else {
            let baseline_end = self.boundaries[self.listing.instructions.all.len() - 1].translated;
            Ok(history.iter().filter(|moment| moment.address > baseline_end.into()).count())
        }
    }
}

/// Leaves out the stack below the first frame, where return addresses differ.
fn value_difference(expected: &[u8], actual: &[u8]) -> Option<usize> {
    let start = (STACK - WINDOW) as usize;
    first_difference(&expected[start..], &actual[start..]).map(|at| start + at)
}

fn random_state(random: &mut Rng) -> (Registers, Vec<u8>) {
    // Where all values are alike, a mask that is used twice makes a block repeat.
    let common = (random.u8(..4) == 0).then(|| random.u8(..));
    let mut registers = random_registers(common, random);
    let mut values =
        common.map_or_else(|| random_bytes(WINDOW_SIZE, random), |it| vec![it; WINDOW_SIZE]);
    values[(STACK - WINDOW) as usize..][..8].copy_from_slice(&ORIGINAL_TARGET.to_le_bytes());
    let (spread, alignment) =
        (random.choice([8, 40, 0x200]).unwrap(), random.choice([1, 4, 8, 8, 8]).unwrap());
    for pointer in POINTERS {
        registers.general[usize::from(pointer.0)] =
            WINDOW + 0x900 + random.u64(..spread) / alignment * alignment;
    }
    registers.general[usize::from(INDEX.0)] = random.u64(..9);
    registers.general[usize::from(Gpr::RSP.0)] = STACK;
    (registers, values)
}

/// Returns the first fault. `tamper` may change the thread's block before each run.
fn check(seeds: std::ops::Range<u64>, tamper: fn(&mut ThreadBlock)) -> Result<(), String> {
    let mut machine = Machine::acquire();
    let (mut trials, mut optimized_boundaries) = (0, 0);
    for seed in seeds {
        let mut random = Rng::with_seed(seed);
        let mut writer = Writer::new(&mut random);
        (0..FUNCTIONS).for_each(|number| writer.function(number));
        let text = writer.text;
        let file = assemble(&text);
        let module = Module::parse(&file).unwrap();
        let subject = Subject::load(&module, &mut machine, &mut random);
        for (symbol, name) in module.symbols().filter(|(_, name)| name.starts_with('f')) {
            let explain = |fault| {
                let number = format!("{},", &name[1..]);
                let source: String =
                    text.split(".type ").filter(|it| it[1..].starts_with(&number)).collect();
                format!(
                    "seed {seed}, {name} at {:#x}, {:?}: {fault}\n{source}",
                    symbol.st_value, subject.masking
                )
            };
            for _ in 0..3 {
                trials += 1;
                optimized_boundaries += subject
                    .judge(symbol.st_value, &mut machine, &mut random, tamper)
                    .map_err(explain)?;
            }
        }
    }
    println!("{trials} trials agreed, at {optimized_boundaries} boundaries in optimized code");
    assert!(optimized_boundaries > 10 * trials, "too little optimized code ran");
    Ok(())
}

#[test]
fn the_checker_rejects_runs_that_keep_their_mask() {
    let fault = check(0..8, |block| block.generators.shared_step = 0).unwrap_err();
    assert!(fault.contains("has no fresh mask"), "{fault}");
}

#[test]
fn optimized_functions_agree_with_their_originals_at_every_boundary() {
    check(0..8, |_| {}).unwrap_or_else(|fault| panic!("{fault}"));
}

#[test]
#[ignore = "long"]
fn soak_optimized_functions() {
    check(8..300, |_| {}).unwrap_or_else(|fault| panic!("{fault}"));
}
