//! Makes the program's `gs:` operands reach the base that it asked for.
//!
//! DynamoRIO itself adds [`crate::thread::ThreadView::gs_base`] to an operand made of registers and a
//! displacement. The other forms are rewritten here.

use core::mem::offset_of;

use cfx_taint::Cell;
use dynamorio_sys::{self as dr, opnd_t};

use super::ir::{self, Block, GS_PREFIX, Instruction};
use crate::thread::{self, Slots, slot};

/// The registers that hold something else while the instruction executes. After a fault, the signal
/// handler must be shown their true values.
pub fn clobbered_registers(instruction: Instruction) -> u16 {
    if !has_gs_prefix(instruction) {
        return 0;
    }
    if stores_through_rdi(instruction) {
        return 1 << Cell::RDI.index();
    }
    // SAFETY: the instruction is valid and has the operands that are asked for.
    unsafe {
        // DynamoRIO borrows the destination of a plain load.
        let raw = instruction.raw();
        if dr::instr_num_srcs(raw) != 1 || dr::instr_num_dsts(raw) != 1 {
            return 0;
        }
        let destination = dr::instr_get_dst(raw, 0);
        let is_part = |&number: &usize| dr::opnd_uses_reg(destination, ir::general_id(number)) != 0;
        let register = (0..16).find(is_part).filter(|_| dr::opnd_is_reg(destination) != 0);
        register.map_or(0, |number| 1 << number)
    }
}

pub fn redirect(block: &Block, instruction: Instruction) {
    if !has_gs_prefix(instruction) {
        return;
    }
    if stores_through_rdi(instruction) {
        return displace_rdi(block, instruction);
    }
    let raw = instruction.raw();
    // SAFETY: the instruction is valid, and each operand is replaced by one of its own size.
    unsafe {
        for position in 0..dr::instr_num_srcs(raw) as u32 {
            if let Some(operand) = with_fixed_address(dr::instr_get_src(raw, position)) {
                dr::instr_set_src(raw, position, operand);
            }
        }
        for position in 0..dr::instr_num_dsts(raw) as u32 {
            if let Some(operand) = with_fixed_address(dr::instr_get_dst(raw, position)) {
                dr::instr_set_dst(raw, position, operand);
            }
        }
    }
}

fn has_gs_prefix(instruction: Instruction) -> bool {
    let is_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    instruction.bytes.iter().take_while(is_prefix).any(|&byte| byte == GS_PREFIX)
}

fn stores_through_rdi(instruction: Instruction) -> bool {
    matches!(instruction.opcode(), dr::OP_maskmovdqu | dr::OP_vmaskmovdqu | dr::OP_maskmovq)
}

/// The plain equivalent of `gs:[rip + displacement]` or `gs:[64-bit address]`.
fn with_fixed_address(operand: opnd_t) -> Option<opnd_t> {
    // SAFETY: these only inspect and build values.
    unsafe {
        let is_fixed = dr::opnd_is_rel_addr(operand) != 0
            || dr::opnd_is_abs_addr(operand) != 0 && dr::opnd_is_base_disp(operand) == 0;
        (is_fixed && u32::from(dr::opnd_get_segment(operand)) == dr::DR_SEG_GS).then(|| {
            let address = dr::opnd_get_addr(operand).wrapping_byte_add(thread::gs_base() as usize);
            dr::opnd_create_rel_addr(address, dr::opnd_get_size(operand))
        })
    }
}

/// `maskmovdqu` can address memory only as `[rdi]`, so `rdi` itself moves for the while.
fn displace_rdi(block: &Block, instruction: Instruction) {
    let (rax, rdi) = (Cell::RAX.index(), Cell::RDI.index());
    let [saved_rax, saved_rdi] = [0, 8].map(|at| slot(offset_of!(Slots, spare) + at));
    let (base, index) = (ir::general_id(rdi), ir::general_id(rax));
    // SAFETY: these build values, and replace the first destination by one of the same size.
    let (gs_base, sum) = unsafe {
        let size = dr::opnd_get_size(dr::instr_get_dst(instruction.raw(), 0));
        let plain = dr::opnd_create_far_base_disp(dr::DR_SEG_DS as _, base, 0, 0, 0, size);
        dr::instr_set_dst(instruction.raw(), 0, plain);
        (
            dr::opnd_create_immed_int(thread::gs_base() as i64, dr::OPSZ_8 as _),
            dr::opnd_create_base_disp(base, index, 1, 0, dr::OPSZ_0 as _),
        )
    };
    block.store(instruction, saved_rax, rax);
    block.store(instruction, saved_rdi, rdi);
    block.insert(Some(instruction), dr::OP_mov_imm, ir::general(rax), gs_base);
    block.insert(Some(instruction), dr::OP_lea, ir::general(rdi), sum);
    block.load(Some(instruction), rax, saved_rax);
    block.load(block.after(instruction), rdi, saved_rdi);
}
