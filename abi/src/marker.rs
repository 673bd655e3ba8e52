//! Instruction encodings that mean something to cfx and nothing to the processor.

/// `cfx_classify`: a seven-byte `nop` that makes the `rsi` bytes at `rdi` secret.
pub const CLASSIFY: [u8; 7] = [0x0f, 0x1f, 0x80, 0x01, b'x', b'f', b'c'];

/// `cfx_declassify`: a seven-byte `nop` that makes the `rsi` bytes at `rdi` public.
pub const DECLASSIFY: [u8; 7] = [0x0f, 0x1f, 0x80, 0x02, b'x', b'f', b'c'];

/// The first byte (a DS prefix) of an `rdrand` that draws a mask, and so is no source of secrets.
pub const MASK_RDRAND_PREFIX: u8 = 0x3e;

/// The first byte (a DS prefix) of a conditional jump that tests whether a secret has left what the profile
/// saw. It shows something of the secret only when it is taken, and then drift is raised.
pub const GUARD_PREFIX: u8 = 0x3e;

/// The first byte (a DS prefix) of a `cmovcc r64, r64` or a `vpblendvb` between registers that merges two
/// paths. A byte that is public and equal on both is public afterwards, whatever the condition.
pub const MERGE_PREFIX: u8 = 0x3e;

/// The first byte (a DS prefix) of a `lea r64, m` whose result is public by one of the rules in the threat
/// model, whatever it is computed from.
pub const PUBLIC_PREFIX: u8 = 0x3e;

/// The first byte (a BND prefix) of a jump that stands for a call, whose return address has just been pushed.
pub const CALL_PREFIX: u8 = 0xf2;

/// The first byte (a DS prefix) of a jump that stands for a return, whose address has just been popped.
pub const RETURN_PREFIX: u8 = 0x3e;

/// The first half of an eight-byte `nop` just before the translation of an instruction that has a
/// linearized copy. The second half is the distance from the one to the other.
pub const HAS_LINEAR_COPY: [u8; 4] = [0x0f, 0x1f, 0x84, 0xd6];

/// A `nop` after each call in linearized code, by which a return knows that it stays there.
pub const LINEAR_RETURN: [u8; 4] = [0x0f, 0x1f, 0x43, 0xd6];

/// A `nop` between two repetitions of a string instruction. It is a boundary, as the instruction's start is.
pub const REPETITION: [u8; 4] = [0x0f, 0x1f, 0x42, 0xd6];

/// What the verifier answers, in place of 0, when the runtime sets the GS base. DynamoRIO cannot
/// single-step, and the runtime has to know. Instead of a trap, the verifier sends a [tick](crate::tick) after the
/// next direct jump.
pub const GS_BASE_EMULATED: u64 = 1;
