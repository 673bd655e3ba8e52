//! Prepares each block of the program as DynamoRIO first meets it.

mod gs_operands;
pub mod ir;
pub mod mappings;
pub mod segment;
pub mod spills;
pub mod trampoline;

use alloc::vec::Vec;
use core::ffi::c_void;
use core::mem::offset_of;

use dynamorio_sys as dr;

use self::ir::{Block, Instruction};
use self::segment::{Ending, Planner, Transfer};
use crate::thread::{Slots, slot};

pub fn start() {
    mappings::start();
    segment::start();
    trampoline::start();
    // SAFETY: the callback has the type that is asked for.
    unsafe { dr::dr_register_bb_event(Some(on_block)) };
}

pub fn after_fork() {
    mappings::after_fork();
    segment::after_fork();
}

/// DynamoRIO builds a block again to trace a fault back to its instruction. That copy never runs, and
/// only its layout has to match.
extern "C" fn on_block(
    context: *mut c_void,
    _tag: *mut c_void,
    list: *mut dr::instrlist_t,
    _for_trace: dr::bool_,
    is_copy: dr::bool_,
) -> dr::dr_emit_flags_t {
    // SAFETY: both come from this event.
    let block = unsafe { Block::new(context, list) };
    let instructions: Vec<Instruction> = block.instructions().collect();
    if instructions.first().is_some_and(|first| mappings::must_fault(first.address)) {
        instructions.into_iter().for_each(|instruction| block.replace(instruction, dr::OP_hlt));
        return dr::dr_emit_flags_t::DR_EMIT_DEFAULT;
    }
    let mut planner = Planner::default();
    let mut first = 0;
    for (position, &instruction) in instructions.iter().enumerate() {
        let clobbered = gs_operands::clobbered_registers(instruction);
        planner.add(instruction, clobbered, |register, capture| {
            let to = slot(offset_of!(Slots, captures) + 8 * capture);
            block.store(instruction, to, register);
        });
        let ending = Ending::of(instruction);
        if planner.is_full() || ending != Ending::Plain || position + 1 == instructions.len() {
            let planned = core::mem::take(&mut planner);
            let segment =
                (is_copy == 0).then(|| planned.publish(ending, Transfer::of(instruction)));
            let number = segment.map_or(0, |it| it.number);
            block.store_constant(instructions[first], slot(offset_of!(Slots, segment)), number);
            trampoline::insert_call(&block, instruction, segment.map(|it| it.entry));
            first = position + 1;
        }
        match ending {
            Ending::Cpuid => block.replace(instruction, dr::OP_nop),
            _ => gs_operands::redirect(&block, instruction),
        }
    }
    dr::dr_emit_flags_t::DR_EMIT_DEFAULT
}
