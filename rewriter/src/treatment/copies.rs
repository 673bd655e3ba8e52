//! Recognizes stores that copy memory.

use iced_x86::{Instruction, OpKind, Register};

use crate::code::Listing;
use crate::translate::is_plain_move;

/// How far before a store to look for the load of the value that it copies.
const COPY_DISTANCE: usize = 256;

/// Whether instruction `index` is a `movs`, or stores a register that was last set by a load, the stack
/// aside.
pub fn is_copy(listing: &Listing<'_>, index: usize) -> bool {
    let moves_data = |instruction: &Instruction, operand: u32| {
        is_plain_move(instruction)
            && instruction.op_kind(operand) == OpKind::Memory
            && instruction.memory_base() != Register::RSP
    };
    let store = &listing.instructions.all[index];
    if (store.op0_kind(), store.op1_kind()) == (OpKind::MemoryESRDI, OpKind::MemorySegRSI) {
        return true;
    }
    if !moves_data(store, 0) || store.op1_kind() != OpKind::Register {
        return false;
    }
    let value = store.op1_register().full_register();
    let mut earlier = listing.instructions.all[..index].iter().rev().take(COPY_DISTANCE);
    let source = earlier.find(|instruction| {
        instruction.op0_kind() == OpKind::Register
            && instruction.op0_register().full_register() == value
    });
    source.is_some_and(|source| moves_data(source, 1))
}
