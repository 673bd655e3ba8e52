//! A program with a made-up profile, and its hardened code in the machine.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;
use std::process::Command;

use cfx_abi::module::{Origin, branch_table_entry};
use cfx_formats::profile::{ModuleProfile, Site, sha256_hex};
use cfx_formats::settings::{MaskGenerator, Masking, Optimize};
use cranelift_entity::SecondaryMap;
use fastrand::Rng;
use goblin::elf::Elf;
use iced_x86::UsedMemory;

use super::programs::BUFFERS;
use crate::checker::machine::{MODULE, Machine, ORIGINAL_TARGET};
use crate::facts::Facts;
use crate::program::{FunctionId, Index, Program};
use crate::read::module::bytes_at;
use crate::read::origins::header;

const EXECUTIONS: u64 = 1000;

pub fn assemble(text: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("blocks.s"), folder.path().join("blocks"));
    std::fs::write(&source, text).unwrap();
    let place = format!(
        "-Wl,-Ttext-segment={MODULE:#x},-e,{MODULE:#x},-z,noexecstack,--defsym=buffers={BUFFERS:#x}"
    );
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

/// Any eight seeds in a row give each setting a turn.
pub fn masking(seed: u64) -> Masking {
    use MaskGenerator::{Aes, Rdrand, Weyl, Xorshift};
    Masking {
        masks: [Weyl, Weyl, Aes, Weyl, Xorshift, Weyl, Rdrand][seed as usize % 7],
        mask_everything: seed % 8 == 7,
        optimize: if seed % 4 == 1 { Optimize::All } else { Optimize::Profiled },
        ..Masking::default()
    }
}

/// What a profile says of each function, drawn with no regard to what that will meet.
pub struct Beliefs {
    pub profile: ModuleProfile,
    /// Whether a function's secret sites are said to meet nothing else, so that it
    /// may take what they load for secret.
    is_always_secret: SecondaryMap<FunctionId, bool>,
}

impl Beliefs {
    pub fn random(program: &Program<'_>, random: &mut Rng) -> Self {
        let mut profile =
            ModuleProfile { sha256: sha256_hex(program.module.file), ..Default::default() };
        let mut is_always_secret = SecondaryMap::new();
        // One busy site without secrets makes them rare in the module, which then gets clean versions.
        let has_few_secrets = random.bool();
        let all: Vec<Index> = program.instructions.swept.iter().collect();
        for code in
            all.chunk_by(|one, next| program.function_of(*one) == program.function_of(*next))
        {
            if random.u8(..8) == 0 {
                profile.drift.insert(program.address(code[0]));
            }
            // In tenths of its sites.
            let seen = random.choice([0, 7, 10, 10, 10, 10, 10, 10]).unwrap();
            let secret = random.choice([0, 1, 2, 5, 9, 10]).unwrap();
            let is_always = random.u8(..3) == 0;
            is_always_secret[program.function_of(code[0])] = is_always;
            let touches_memory =
                |it: &&Index| program.effects[**it].loads || program.effects[**it].stores;
            for index in code.iter().filter(touches_memory) {
                let count = if is_always { EXECUTIONS } else { EXECUTIONS / 2 };
                let [secret_loads, secret_stores] =
                    [(); 2].map(|()| if random.u8(..10) < secret { count } else { 0 });
                let site =
                    Site { executions: EXECUTIONS, secret_loads, secret_stores, ..Site::default() };
                if random.u8(..10) < seen {
                    profile.sites.insert(program.address(*index), site);
                }
            }
        }
        if has_few_secrets {
            profile.sites.insert(0, Site { executions: u32::MAX.into(), ..Site::default() });
        }
        Self { profile, is_always_secret }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    Baseline,
    FirstVersion,
    LaterVersion,
}

pub struct Subject<'a, 'file> {
    pub facts: &'a Facts<'a, 'file>,
    pub masking: Masking,
    /// Where its translation is.
    pub code: Range<u64>,
    /// Each instruction there that uses masks, once a checker has asked.
    pub mask_accesses: OnceCell<HashMap<u64, UsedMemory>>,
    beliefs: &'a Beliefs,
    /// Sorted. The first is where a call returns to, which stands for itself.
    boundaries: Vec<(Origin, Tier)>,
}

impl<'a, 'file> Subject<'a, 'file> {
    pub fn load(
        facts: &'a Facts<'a, 'file>,
        beliefs: &'a Beliefs,
        masking: Masking,
        machine: &mut Machine,
    ) -> Self {
        let program = facts.program;
        let file = crate::rewrite(program.module.file, Some(facts.profile), &masking).unwrap().elf;
        let segments = Elf::parse(&file).unwrap().program_headers;
        let header = header(&file, &segments).unwrap();
        let at = |address| bytes_at(&file, &segments, address).unwrap();
        machine.place(header.original_start, at(header.original_start));
        machine.place(header.address, at(header.address));
        let length = 4 * (header.original_end - header.original_start) as usize;
        let table = &at(header.address + header.branch_table_offset)[..length];
        machine.bytes(branch_table_entry(header.original_start), length).copy_from_slice(table);

        machine.bytes(branch_table_entry(ORIGINAL_TARGET), 4).fill(0);

        let origins = &at(header.origins_address)[..header.origin_count as usize * Origin::SIZE];
        machine.place_origins(header.origins_address, origins);

        let end = ORIGINAL_TARGET as u32;
        let end = Origin { translated: end, original: end, is_boundary: true };
        let (mut boundaries, mut first_seen) = (vec![(end, Tier::Baseline)], HashMap::new());
        for number in 0..header.origin_count as u32 {
            let origin = Origin::numbered(origins, number).unwrap();
            // A function's other versions go over the same instructions, and mostly follow its first.
            let tier = match origin.original {
                _ if !origin.is_boundary => continue,
                _ if (number as usize) < program.instructions.all.len() => Tier::Baseline,
                // An instruction may have boundaries for the way into its trace, and for that from the last.
                original if *first_seen.entry(original).or_insert(number) + 3 < number => {
                    Tier::LaterVersion
                }
                _ => Tier::FirstVersion,
            };
            boundaries.push((origin, tier));
        }
        let code = boundaries[1].0.translated.into()..header.end;
        Self { facts, masking, code, mask_accesses: OnceCell::new(), beliefs, boundaries }
    }

    pub fn translation<'m>(&self, machine: &'m mut Machine) -> &'m mut [u8] {
        machine.bytes(self.code.start, (self.code.end - self.code.start) as usize)
    }

    /// Where the branch table leads from a function.
    pub fn entry(machine: &mut Machine, function: u64) -> u64 {
        let distance = machine.bytes(branch_table_entry(function), 4).try_into().unwrap();
        function + u64::from(u32::from_le_bytes(distance))
    }

    pub fn boundaries(&self) -> Vec<u64> {
        self.boundaries.iter().map(|(origin, _)| origin.translated.into()).collect()
    }

    fn boundary(&self, address: u64) -> (Origin, Tier) {
        self.boundaries[self.boundaries.partition_point(|it| u64::from(it.0.translated) < address)]
    }

    pub fn original_at(&self, boundary: u64) -> u64 {
        self.boundary(boundary).0.original.into()
    }

    /// The instruction of the last boundary up to `address`.
    pub fn original_around(&self, address: u64) -> u64 {
        let after = self.boundaries.partition_point(|it| u64::from(it.0.translated) <= address);
        self.boundaries[after - 1].0.original.into()
    }

    pub fn tier(&self, boundary: u64) -> Tier {
        self.boundary(boundary).1
    }

    /// Whether the code for an instruction may make tags though it meets none.
    pub fn presumes_secrets(&self, index: Index) -> bool {
        self.masking.mask_everything
            || self.beliefs.is_always_secret[self.facts.program.function_of(index)]
    }

    /// What the passes made of the functions with these names.
    pub fn listing(&self, names: &[&str]) -> String {
        let module = self.facts.program.module;
        let listing = crate::listing(module.file, self.facts.profile, &self.masking).unwrap();
        let named = module.symbols().filter(|(_, name)| names.contains(name));
        let starts: Vec<String> =
            named.map(|(symbol, _)| format!("{:x},", symbol.st_value)).collect();
        listing
            .split("function ")
            .filter(|it| starts.iter().any(|start| it.starts_with(start)))
            .collect()
    }
}
