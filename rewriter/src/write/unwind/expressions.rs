//! Adapts the DWARF expressions in unwind rules.

use cfx_abi::layout::SHADOW_BASE;
use cfx_x86::registers::Vector;
use gimli::constants::{
    DW_OP_bregx, DW_OP_const8u, DW_OP_consts, DW_OP_deref, DW_OP_dup, DW_OP_plus,
    DW_OP_plus_uconst, DW_OP_swap, DW_OP_xor,
};
use gimli::{EndianSlice, LittleEndian, Operation, X86_64, leb128};

use super::frames::ENCODING;
use crate::read::unwind::Bytes;

/// Whether the result depends on the instruction pointer, as the frame's address does in a PLT.
pub fn reads_instruction_pointer(expression: &[u8]) -> bool {
    operations(expression).is_some_and(|all| {
        all.iter().any(|(operation, _)| instruction_pointer_offset(operation).is_some())
    })
}

/// The expression as it holds for the instruction that was at `original`, wherever that is now. Only
/// the address's low bits can matter, and loading keeps those.
pub fn at(expression: &[u8], original: u64) -> Vec<u8> {
    replaced(expression, |operation| {
        let address = original.wrapping_add_signed(instruction_pointer_offset(operation)?);
        Some([&[DW_OP_const8u.0][..], &address.to_le_bytes()].concat())
    })
}

/// The expression for a reader outside the process, to whom memory is masked.
pub fn unmasking(expression: &[u8]) -> Vec<u8> {
    replaced(expression, |operation| {
        matches!(operation, Operation::Deref { size: 8, space: false, .. }).then(unmasked_load)
    })
}

/// Replaces the address on top of the stack with the value there.
pub fn unmasked_load() -> Vec<u8> {
    let mut bytes = vec![DW_OP_dup.0, DW_OP_deref.0, DW_OP_swap.0, DW_OP_plus_uconst.0];
    // A vector takes every write.
    let _ = leb128::write::unsigned(&mut bytes, SHADOW_BASE);
    bytes.extend([DW_OP_deref.0, DW_OP_xor.0]);
    bytes
}

/// The first eight bytes of a vector register.
pub fn first_lane(register: Vector) -> [u8; 3] {
    [DW_OP_bregx.0, X86_64::XMM0.0 as u8 + register.0, 0]
}

pub fn plus(offset: i32) -> Vec<u8> {
    let mut bytes = vec![DW_OP_consts.0];
    let _ = leb128::write::signed(&mut bytes, offset.into());
    bytes.push(DW_OP_plus.0);
    bytes
}

fn instruction_pointer_offset(operation: &Operation<Bytes<'_>>) -> Option<i64> {
    match *operation {
        Operation::RegisterOffset { register: X86_64::RA, offset, .. } => Some(offset),
        _ => None,
    }
}

fn replaced(
    expression: &[u8],
    replacement: impl Fn(&Operation<Bytes<'_>>) -> Option<Vec<u8>>,
) -> Vec<u8> {
    let Some(operations) = operations(expression) else { return expression.to_vec() };
    let pieces = operations.into_iter();
    pieces.flat_map(|(operation, bytes)| replacement(&operation).unwrap_or(bytes.into())).collect()
}

/// Each operation with its bytes. `None` if there is a branch, which a change of length would break.
fn operations(expression: &[u8]) -> Option<Vec<(Operation<Bytes<'_>>, &[u8])>> {
    let (mut reader, mut all) = (EndianSlice::new(expression, LittleEndian), Vec::new());
    while !reader.is_empty() {
        let rest = reader.slice();
        let operation = Operation::parse(&mut reader, ENCODING).ok()?;
        if matches!(operation, Operation::Bra { .. } | Operation::Skip { .. }) {
            return None;
        }
        all.push((operation, &rest[..rest.len() - reader.len()]));
    }
    Some(all)
}
