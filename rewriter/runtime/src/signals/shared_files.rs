//! Keeps masks out of shared file mappings, which other processes and the disk read as they are.
//!
//! The shadow of such a mapping is read-only. When a store to it faults, the store is skipped and the
//! mask that it was to write becomes zero, so the data that follows is stored unmasked.

use cfx_abi::xsave::{HIGH_HALVES, LOW_HALVES};

use super::context::Context;

/// Decodes the few instructions with which translated code writes masks. Returns false for any other.
pub fn skip_mask_store(context: &mut Context) -> bool {
    let start = context.rip;
    // SAFETY: only bytes of the instruction that faulted are read.
    let byte = |offset: u64| unsafe { ((start + offset) as *const u8).read() };
    let mut at = (0..15)
        .find(|offset| !matches!(byte(*offset), 0x65 | 0x66 | 0x67 | 0xf2 | 0xf3))
        .unwrap_or(0);
    let is_16_bit = (0..at).any(|offset| byte(offset) == 0x66);
    let (is_vector, extends_register) = match byte(at) {
        0xc4 | 0xc5 => (true, byte(at + 1) & 0x80 == 0),
        rex => (false, rex & 0xf4 == 0x44),
    };
    at += match byte(at) {
        0xc4 => 3,
        0xc5 => 2,
        0x40..=0x4f => 1,
        _ => 0,
    };
    let opcode = byte(at);
    let register = usize::from(byte(at + 1) >> 3 & 7) + if extends_register { 8 } else { 0 };
    let immediate = match (is_vector, opcode) {
        (false, 0xc6) => 1,
        (false, 0xc7) => 4 >> u8::from(is_16_bit),
        (false, 0x88 | 0x89) => {
            *context.general(register) = 0;
            0
        }
        (true, 0x7e | 0x7f | 0xd6 | 0x2e | 0x2f | 0x8e) => {
            // SAFETY: the kernel made the context.
            let state = unsafe { context.vector_state() };
            for halves in [LOW_HALVES, HIGH_HALVES] {
                state[halves + 16 * register..][..16].fill(0);
            }
            0
        }
        _ => return false,
    };
    context.rip += at + 1 + operand_length(byte(at + 1), || byte(at + 2)) + immediate;
    true
}

/// The length of a ModRM byte with the SIB byte and displacement that it calls for.
fn operand_length(modrm: u8, sib: impl FnOnce() -> u8) -> u64 {
    let has_sib = modrm & 7 == 4;
    let base = if has_sib { sib() } else { modrm } & 7;
    let displacement = match modrm >> 6 {
        0 if base != 5 => 0,
        1 => 1,
        _ => 4,
    };
    1 + u64::from(has_sib) + displacement
}
