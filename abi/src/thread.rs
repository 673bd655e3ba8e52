//! The start of a thread's area, which translated code reaches as `fs:[offset]`.

use crate::layout::THREAD_BLOCK_SIZE;
use crate::tags::Tags;

/// The vector registers from this number up are *reserved*: translated code uses them as scratch, and the
/// program's values of them are in [`ThreadBlock::homes`].
pub const FIRST_RESERVED: usize = 12;
pub const RESERVED_COUNT: usize = 16 - FIRST_RESERVED;

/// The words of a `zmm` register. Only modules with AVX-512 use more than the first four.
pub type VectorWords = [u64; 8];

/// The most vector registers that the translation of one instruction borrows at once.
pub const SPILL_SLOTS: usize = 12;

/// How many groups of stores may be under way at once, each with a mask of its own. Nearby groups take
/// different slots, so that no draw waits for the one before.
pub const SHARED_MASKS: usize = 64;

/// With one budget, each block of slow code would wait for the count of the last.
pub const SLOW_BUDGETS: usize = 13;

/// How many tables a thread can know to have no masks.
pub const TABLE_SLOTS: usize = 16;

/// In an empty one of those slots. No displacement leads from there to memory that can be read.
pub const NO_TABLE: i32 = i32::MIN;

#[repr(C)]
pub struct ThreadPages {
    pub block: ThreadBlock,
    pub staging: Staging,
}

const _: () = assert!(core::mem::offset_of!(ThreadPages, staging) as u64 == THREAD_BLOCK_SIZE);

/// Never holds a secret unmasked.
#[repr(C, align(4096))]
pub struct ThreadBlock {
    pub generators: Generators,
    /// Live only within the translation of one instruction.
    pub spills: [Spill; SPILL_SLOTS],
    /// The program's values of the reserved registers, but for those that are `resident`.
    pub homes: [Spill; RESERVED_COUNT],
    /// [`crate::tags::TAG_BITS`] in each word.
    pub tag_bits: VectorWords,
    /// Exact between two instructions of the baseline translation, and wherever the runtime is entered.
    /// Optimized code knows tags that it has not yet stored here.
    pub tags: Tags,
    /// A bit for each reserved register, from the first, in which optimized code holds the program's value.
    /// Zero wherever the runtime is entered by its gate.
    pub resident: u32,
    /// Slow code takes one for each instruction that it runs, from the budget that its site's number picks.
    /// Below zero, it asks for [`Service::Drift`].
    pub slow_budgets: [i32; SLOW_BUDGETS],
    /// The program's registers while the runtime runs.
    pub saved: SavedRegisters,
    /// The base registers of tables that optimized code scans without their masks.
    pub unmasked_tables: [i64; TABLE_SLOTS],
    /// What the program believes its FS base to be.
    pub thread_pointer: u64,
    /// Where translated code jumps for a [`Service`].
    pub gate: u64,
    /// The same for code that keeps whole `zmm` registers.
    pub avx512_gate: u64,
    /// All ones until the process starts a thread or maps writable shared memory, and zero from then on.
    pub alone: u64,
    /// Not zero once the process has mapped a shared file that it can write. Its masks cannot be written.
    pub has_shared_files: u64,
    /// The `MXCSR_MASK` field of this processor's `fxsave` area.
    pub mxcsr_mask: u64,
    pub linear: crate::linear::State,
}

/// Seeded with random bytes. Then the states of Weyl sequences get all their tag bits set, and the steps get
/// theirs cleared and are made odd. A sum with its tag bits set again is thus the next of 2⁵⁶ masks.
#[repr(C, align(64))]
pub struct Generators {
    /// Eight Weyl sequences. Unlike the other states this always holds a mask that is still unused, so
    /// that a register can be masked before there is one to spare. An instruction that stores a secret in
    /// a thread's area, other than beside a nonce, directly follows an XOR with it: `verify` demands that.
    pub wide: VectorWords,
    pub wide_step: VectorWords,
    pub aes: [u64; 2],
    pub aes_key: [u64; 2],
    pub xorshift: [u64; 2],
    pub weyl: u64,
    /// The masks that optimized code is using, each for a group of stores to different addresses. With Weyl
    /// masks, each is also the state of a sequence.
    pub shared: [u64; SHARED_MASKS],
    /// A vector addition reads 16 bytes here, so a constant follows: beside a spilled secret, the masks
    /// would count as secret to `verify`, and so would all that they are applied to.
    pub shared_step: u64,
    pub weyl_step: u64,
}

/// A vector register. Each word is `masked` XOR `mask`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Spill {
    pub masked: VectorWords,
    pub mask: VectorWords,
}

/// Each vector is masked by `mask`, and general register `n` by `mask[n % 2]`.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct SavedRegisters {
    pub mask: VectorWords,
    pub vectors: [VectorWords; 16],
    /// In the processor's numbering.
    pub general: [u64; 16],
    /// The status flags as `lahf` and `seto al` leave them, masked by `mask[0]`.
    pub flags: u64,
    /// Not zero if the vectors are whole `zmm` registers. The runtime leaves the other sixteen alone.
    pub has_avx512: u64,
}

/// Where in [`Staging::operand`] the operand starts.
pub const STAGED_OPERAND: usize = 8;

/// Unmasked values on their way to the processor or the runtime. Live only within the translation of
/// one instruction.
#[repr(C, align(64))]
pub struct Staging {
    /// An `xsave` area for the x87 state alone.
    pub x87_state: [u8; 576],
    /// The operand of an instruction that has no register form, from [`STAGED_OPERAND`] on. Fresh bytes lie
    /// before it and after it, so that no block repeats in which it takes eight bytes or fewer.
    pub operand: [u8; 128],
    /// Where the routine that is running goes back to.
    pub link: u64,
    /// Addresses of code. The host sees where control goes in any case.
    pub branch_source: u64,
    pub branch_target: u64,
    /// A [`Service`], and where the program goes on after it.
    pub service: u64,
    pub resume: u64,
    /// Unless it is zero, where a fault goes, with the registers as they are. The runtime then clears it.
    pub on_fault: u64,
    /// For [`Service::Drift`] and [`Service::Deviation`], a position in the origins of the module that `resume` is in.
    pub drift_site: u32,
}

/// What translated code asks of the runtime. Arguments and results are in the registers that the
/// original instruction uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    SystemCall,
    Cpuid,
    /// Let the next thread in line run.
    Pause,
    Classify,
    /// Count a sample of slow code at `drift_site`, fill its budget again, and go on at that site's start.
    Drift,
    /// Record that a channel was not closed at `drift_site`, set its flag, and go on at `resume`. The flag
    /// of site `n` is the mask of the `n`th byte of the module's translated code.
    Deviation,
    /// Map the space for linearized runs, and deliver any signal that has waited for one to end.
    BetweenRuns,
    /// Stop with a message: the instruction at `resume` has no translation.
    Untranslated,
}

impl Service {
    pub fn from_number(number: u64) -> Self {
        [
            Self::SystemCall,
            Self::Cpuid,
            Self::Pause,
            Self::Classify,
            Self::Drift,
            Self::Deviation,
            Self::BetweenRuns,
        ]
        .into_iter()
        .find(|service| *service as u64 == number)
        .unwrap_or(Self::Untranslated)
    }
}

/// The length of the `jmp fs:[gate]` that ends just before `resume`. Running it again restarts a
/// system call.
pub const GATE_JUMP_LENGTH: u64 = 8;
