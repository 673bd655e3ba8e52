//! Recognises the stores that put a register aside under the thread's unused mask.

use core::mem::offset_of;

use cfx_abi::thread::ThreadBlock;
use iced_x86::{Code, Decoder, DecoderOptions, Mnemonic, OpKind, Register};

use super::ir::Instruction;
use crate::platform::read_bytes;

/// Where that mask is in a thread's area.
pub const UNUSED_MASK: usize = offset_of!(ThreadBlock, generators.wide);

/// The lengths of `xor`, `vpxor` and `vpxorq` with an operand at a constant offset from FS.
const XOR_LENGTHS: [usize; 4] = [9, 10, 11, 12];

/// Whether `instruction` stores a register that the one before it has XORed with that mask. The bytes are
/// read from memory, since a block may start between the two.
pub fn is_spill(instruction: Instruction) -> bool {
    let decode = |bytes| Decoder::new(64, bytes, DecoderOptions::NONE).decode();
    let store = decode(instruction.bytes);
    let is_move = store.code() == Code::Mov_rm64_r64
        || matches!(
            store.mnemonic(),
            Mnemonic::Vmovdqa | Mnemonic::Vmovdqu | Mnemonic::Vmovdqa64 | Mnemonic::Vmovdqu64
        );
    let mut before = [0; XOR_LENGTHS[3]];
    if !is_move
        || store.op0_kind() != OpKind::Memory
        || !read_bytes(instruction.address.wrapping_sub(before.len() as u64), &mut before)
    {
        return false;
    }
    XOR_LENGTHS.into_iter().any(|len| {
        let xor = decode(&before[before.len() - len..]);
        xor.len() == len
            && matches!(xor.mnemonic(), Mnemonic::Xor | Mnemonic::Vpxor | Mnemonic::Vpxorq)
            && xor.op0_register() == store.op1_register()
            && xor.segment_prefix() == Register::FS
            && [xor.memory_base(), xor.memory_index()] == [Register::None; 2]
            && xor.memory_displacement64() == UNUSED_MASK as u64
    })
}
