//! The processor's `xsave` area, as far as AVX. The standard and compacted formats agree up to there.

// Component bits.
pub const X87: u8 = 1;
pub const SSE: u8 = 2;
pub const AVX: u8 = 4;
/// Its three components, whose offsets depend on the processor.
pub const AVX512: u8 = 0xe0;

// Offsets. `fxsave` writes those below the header.
pub const MXCSR: usize = 24;
pub const MXCSR_MASK: usize = 28;
pub const X87_REGISTERS: usize = 32;
pub const LOW_HALVES: usize = 160;
/// The header starts with the components that the area holds.
pub const HEADER: usize = 512;
pub const HIGH_HALVES: usize = 576;
