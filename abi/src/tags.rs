//! Which bytes are secret.
//!
//! In memory, the top bit of a byte's mask is its *tag*. Masks are drawn for whole *granules*: either no
//! byte of a granule is tagged and its mask is zero, or the other 56 bits of its mask were fresh when one of
//! its secret bytes was last written or overwritten. Tags are no secret: they follow from the program's
//! control flow and addresses.

/// The aligned bytes that share a mask.
pub const GRANULE: usize = 8;

/// The tags in a granule's mask.
pub const TAG_BITS: u64 = 0x8080_8080_8080_8080;

/// The tags of a thread's registers: a bit for each byte, the lowest first. A register that is never read
/// again may have any tags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(32))]
pub struct Tags {
    /// In the processor's numbering. The stack pointer is always public, and its place is not zero if any
    /// status flag is secret.
    pub general: [u8; 16],
    /// The low half and the high half of each.
    pub vectors: [[u16; 2]; 16],
    /// Those of a memory operand, within the translation of one instruction.
    pub operand: u32,
    /// Not zero if any bit of that opmask register is secret. The other registers of AVX-512 always are.
    pub opmasks: [u8; 8],
    /// Not zero once the x87 or MMX registers have held a secret.
    pub x87: u8,
    /// No tag, but kept like one: zero only while the high half of every vector register is zero.
    pub high_halves: u8,
}

impl Tags {
    /// Right for any state of the registers.
    pub const ALL_SECRET: Self = Self {
        general: [u8::MAX; 16],
        vectors: [[u16::MAX; 2]; 16],
        operand: u32::MAX,
        opmasks: [u8::MAX; 8],
        x87: u8::MAX,
        high_halves: u8::MAX,
    };
}

/// How the thread's tags at a boundary give those of all its registers, dead ones included. Each field has a
/// bit for each byte of [`Tags`]. A byte that is in neither is secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Correction {
    pub public: u128,
    pub as_stored: u128,
}

impl Correction {
    pub fn apply(self, tags: &mut [u8]) {
        for (byte, at) in tags.iter_mut().zip(0..u128::BITS) {
            if self.as_stored >> at & 1 == 0 {
                *byte = if self.public >> at & 1 == 0 { u8::MAX } else { 0 };
            }
        }
    }
}

const _: () = assert!(size_of::<Tags>() <= u128::BITS as usize);
