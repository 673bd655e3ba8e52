//! The processor features that a program is allowed to see.
//!
//! Libraries pick their code by `cpuid`. The analysis and the hardened program both filter its
//! answers through one [`Features`], so that production runs the code that was profiled.
//!
//! All that AVX-512 computes counts as secret, which would reach every string if libc used it. So the analysis
//! shows it only to libraries of cryptography, and the runtime only to modules that then used it.

use core::arch::x86_64::__cpuid_count;

const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// One register of one `cpuid` leaf that holds feature bits.
struct Word {
    leaf: u32,
    /// `None` where the leaf ignores ECX.
    subleaf: Option<u32>,
    register: usize,
    hidden: u32,
    /// The parts of AVX-512 that cfx translates. Only some modules see them.
    avx512: u32,
}

impl Word {
    const fn new(leaf: u32, subleaf: Option<u32>, register: usize) -> Self {
        Self { leaf, subleaf, register, hidden: 0, avx512: 0 }
    }
}

const fn bits(positions: &[u32]) -> u32 {
    match positions {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

pub const WORD_COUNT: usize = 10;

/// Hidden are the extensions that cfx does not translate (the rarer parts of AVX-512, AVX10, AMX, APX, MPX, CET,
/// transactions, direct stores), and the hints that make libc copy with `rep movsb`, which is slow
/// once masked.
const WORDS: [Word; WORD_COUNT] = [
    Word::new(1, None, ECX),
    Word::new(1, None, EDX),
    Word {
        hidden: bits(&[4, 9, 11, 14, 26, 27]),
        avx512: AVX512_CORE | bits(&[21, 28]),
        ..Word::new(7, Some(0), EBX)
    },
    Word {
        hidden: bits(&[7, 23, 27, 28, 29]),
        avx512: bits(&[1, 6, 11, 12, 14]),
        ..Word::new(7, Some(0), ECX)
    },
    Word { hidden: bits(&[2, 3, 4, 8, 20, 22, 23, 24, 25]), ..Word::new(7, Some(0), EDX) },
    Word {
        hidden: bits(&[3, 7, 10, 11, 12, 21]),
        avx512: bits(&[5]),
        ..Word::new(7, Some(1), EAX)
    },
    Word { hidden: bits(&[8, 19, 21]), ..Word::new(7, Some(1), EDX) },
    Word::new(0xd, Some(1), EAX),
    Word::new(0x8000_0001, None, ECX),
    Word::new(0x8000_0001, None, EDX),
];

/// F, DQ, BW and VL.
const AVX512_CORE: u32 = bits(&[16, 17, 30, 31]);

/// The extensions by which libraries choose their code: an index into [`WORDS`], a bit and a name. The
/// other bits describe the system, and may differ between machines that run the same code.
const EXTENSIONS: [(usize, u32, &str); 30] = [
    (0, 0, "SSE3"),
    (0, 1, "PCLMULQDQ"),
    (0, 9, "SSSE3"),
    (0, 12, "FMA"),
    (0, 13, "CMPXCHG16B"),
    (0, 19, "SSE4.1"),
    (0, 20, "SSE4.2"),
    (0, 22, "MOVBE"),
    (0, 23, "POPCNT"),
    (0, 25, "AES-NI"),
    (0, 26, "XSAVE"),
    (0, 28, "AVX"),
    (0, 29, "F16C"),
    (0, 30, "RDRAND"),
    (2, 3, "BMI1"),
    (2, 8, "BMI2"),
    (2, 18, "RDSEED"),
    (2, 19, "ADX"),
    (2, 29, "SHA-NI"),
    (3, 8, "GFNI"),
    (3, 9, "VAES"),
    (3, 10, "VPCLMULQDQ"),
    (5, 0, "SHA512"),
    (5, 1, "SM3"),
    (5, 2, "SM4"),
    (5, 23, "AVX-IFMA"),
    (7, 1, "XSAVEC"),
    (8, 5, "LZCNT"),
    (8, 11, "XOP"),
    (8, 16, "FMA4"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features(pub [u32; WORD_COUNT]);

impl Features {
    /// What this processor offers, less what cfx hides.
    pub fn of_this_processor() -> Self {
        // In a guest, each query leaves for the hypervisor or traps.
        let highest_leaves = [0, 0x8000_0000].map(|first| query(first, 0)[EAX]);
        Self(WORDS.map(|word| {
            let highest_leaf = highest_leaves[(word.leaf >> 31) as usize];
            let answer = query(word.leaf, word.subleaf.unwrap_or(0))[word.register];
            if word.leaf <= highest_leaf { answer & !word.hidden } else { 0 }
        }))
    }

    /// EAX, EBX, ECX and EDX as `cpuid` leaves them, with no feature beyond these.
    pub fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let mut answer = query(leaf, subleaf);
        for (word, allowed) in WORDS.iter().zip(self.0) {
            if word.leaf == leaf && word.subleaf.is_none_or(|wanted| wanted == subleaf) {
                answer[word.register] &= allowed & !word.hidden;
            }
        }
        answer
    }

    pub fn without_avx512(&self) -> Self {
        Self(core::array::from_fn(|index| self.0[index] & !WORDS[index].avx512))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(core::array::from_fn(|index| self.0[index] & other.0[index]))
    }

    /// The names of the extensions that `other` lacks.
    pub fn beyond(&self, other: &Self) -> impl Iterator<Item = &'static str> {
        let is_lacking =
            |(word, bit, _): &(usize, u32, _)| (self.0[*word] & !other.0[*word]) >> bit & 1 != 0;
        EXTENSIONS.into_iter().filter(is_lacking).map(|(_, _, name)| name)
    }

    /// Translated code itself uses both.
    pub fn has_avx2_and_bmi2(&self) -> bool {
        const NEEDED: u32 = bits(&[5, 8]);
        self.0[2] & NEEDED == NEEDED
    }

    /// Whether code that keeps whole `zmm` registers can run.
    pub fn has_avx512(&self) -> bool {
        self.0[2] & AVX512_CORE == AVX512_CORE
    }
}

fn query(leaf: u32, subleaf: u32) -> [u32; 4] {
    let answer = __cpuid_count(leaf, subleaf);
    [answer.eax, answer.ebx, answer.ecx, answer.edx]
}
