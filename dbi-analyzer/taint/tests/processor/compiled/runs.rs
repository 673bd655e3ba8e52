//! The runs of instructions to try.

use cfx_abi::marker::MERGE_PREFIX;
use cfx_taint::Rule;
use fastrand::Rng;
use goblin::elf::Elf;

use super::world::LONGEST_RUN;
use crate::forms::{LIBRARIES, decode, random_encoding};

/// Opcodes with a ModRM byte that compute, copy, select, compare or store pointers and sizes.
const POINTER_OPCODES: [&[u8]; 18] = [
    &[0x01],
    &[0x03],
    &[0x29],
    &[0x2b],
    &[0x21],
    &[0x23],
    &[0x89],
    &[0x8b],
    &[0x8d],
    &[0x8d],
    &[0x39],
    &[0x85],
    &[0x83],
    &[0xff],
    &[0xd3],
    &[0x13],
    &[0x0f, 0x42],
    &[0x0f, 0x4c],
];

/// Branches on each group of flags and on `rcx`, indirect ones, divisions and a prefetch.
const WATCHED: [&[u8]; 12] = [
    &[0x72, 4],
    &[0x75, 4],
    &[0x7e, 4],
    &[0xe1, 4],
    &[0xe3, 4],
    &[0xff, 0xe1],
    &[0xff, 0x14, 0xc1],
    &[0xf6, 0xf7],
    &[0x48, 0xf7, 0x33],
    &[0xf2, 0x0f, 0x5e, 0xc1],
    &[0xc5, 0xfc, 0x51, 0xc1],
    &[0x0f, 0x18, 0x0c, 0x01],
];

/// The code of Debian's libraries.
pub struct Runs(Vec<Vec<u8>>);

impl Runs {
    pub fn new() -> Self {
        let code = |name: &str| {
            let file = std::fs::read(format!("/usr/lib/x86_64-linux-gnu/{name}")).expect(name);
            let headers = Elf::parse(&file).expect(name).program_headers;
            let segment = headers.iter().find(|segment| segment.is_executable()).expect(name);
            file[segment.file_range()].to_vec()
        };
        Self(LIBRARIES.map(code).into())
    }

    /// Instructions that follow each other in a library, arithmetic on a few registers, or any at all.
    pub fn pick(&self, rng: &mut Rng) -> (Vec<Vec<u8>>, Vec<Rule>) {
        let library = &self.0[rng.usize(..self.0.len())];
        let mut code = &library[rng.usize(..library.len() - 4096)..];
        let (kind, len) = (rng.u8(..4), rng.usize(1..=LONGEST_RUN));
        let (mut encodings, mut rules) = (Vec::new(), Vec::<Rule>::new());
        while rules.len() < len && rules.last().is_none_or(|rule| !rule.is_urgent) {
            let mut bytes = match kind {
                1 if rng.bool() => WATCHED[rng.usize(..WATCHED.len())].to_vec(),
                0 => code[..15].to_vec(),
                1 => random_encoding(rng),
                _ => pointer_arithmetic(rng),
            };
            if kind > 1 && rng.u8(..4) == 0 {
                bytes.insert(0, MERGE_PREFIX);
            }
            let instruction = decode(&bytes);
            code = &code[usize::from(kind == 0) * instruction.len().max(1)..];
            bytes.truncate(instruction.len());
            let rule = Rule::in_hardened_code(&bytes);
            if !instruction.is_invalid() && rule.can_be_compiled() {
                encodings.push(bytes);
                rules.push(rule);
            } else if kind == 0 && code.len() < 32 {
                break;
            }
        }
        (encodings, rules)
    }
}

fn pointer_arithmetic(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![if rng.u8(..6) == 0 { 0x40 } else { 0x48 }];
    bytes.extend(POINTER_OPCODES[rng.usize(..POINTER_OPCODES.len())]);
    let mode = [0xc0, 0xc0, 0xc0, 0x40][rng.usize(..4)];
    let (register, other) = (rng.u8(..6), rng.u8(..5));
    bytes.push(mode | register << 3 | other);
    if mode != 0xc0 && other == 4 {
        bytes.push(rng.u8(..2) << 7 | rng.u8(..5) << 3 | rng.u8(..5));
    }
    // What glibc adds to a size.
    bytes.extend([23, 23]);
    bytes
}
