//! Answers `cpuid` for the program: see [`cfx_abi::cpuid`].

use cfx_abi::layout::PAGE;

use crate::code::mappings;
use crate::platform::read_bytes;
use crate::process::process;

/// The opcode of `aesenc`, and how often it is in a library that has a cipher of its own.
const AES_ROUND: [u8; 3] = [0x0f, 0x38, 0xdc];
const LEAST_ROUNDS: usize = 8;

const AVX512_LEAF: u32 = 7;

/// For the instruction at `address`.
pub fn answer(address: u64, leaf: u32, subleaf: u32) -> [u32; 4] {
    let features = process().features;
    // A hardened program's runtime decides for itself.
    let shows_avx512 = leaf == AVX512_LEAF
        && features.has_avx512()
        && (process().is_hardened || is_in_cryptography(address));
    if shows_avx512 { features } else { features.without_avx512() }.cpuid(leaf, subleaf)
}

fn is_in_cryptography(address: u64) -> bool {
    let rounds = |start: u64| {
        let mut page = [0; PAGE as usize];
        let code = if read_bytes(start, &mut page) { &page[..] } else { &[] };
        code.windows(AES_ROUND.len()).filter(|bytes| *bytes == AES_ROUND).count()
    };
    mappings::library_code(address)
        .is_some_and(|code| code.step_by(PAGE as usize).map(rounds).sum::<usize>() >= LEAST_ROUNDS)
}
