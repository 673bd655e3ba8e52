//! Lets optimized code find out once that a table has no masks, and then scan its data alone.
//!
//! The thread remembers the base register of such a table. Optimized code has it forget wherever that
//! may have changed, and so does the runtime after a signal handler.

use super::routines::RETURN_SLOT;
use super::select::Windows;
use super::table::Table;
use super::{unless_faulting, wipe};
use cfx_abi::layout::PAGE;
use cfx_abi::thread::NO_TABLE;
use cfx_emit::guards::{Probe, jump_if_any};
use cfx_emit::scratch::zero;
use cfx_emit::{Address, Emitter, emit, thread};
use iced_x86::{Code, ConditionCode, Register};

use cfx_x86::assembler::Target;
use cfx_x86::registers::Gpr;

/// Where a scanned load remembers its table. Between two points that forget, all that share it have one
/// plan.
#[derive(Clone, Copy, Debug)]
pub struct TableSlot {
    pub number: usize,
    /// The first address of the module's constants, and their length.
    pub constants: (u32, u32),
    /// Whether RSP is known to point into a stack, so that what lies below the red zone is free.
    pub may_call: bool,
}

impl TableSlot {
    /// A store within this distance of RSP reaches no table that is remembered.
    pub const FRAME_REACH: i32 = PAGE as i32;
}

fn slot_address(number: usize) -> Address {
    thread!(block.unmasked_tables).plus(8 * number)
}

/// Keeps all registers and flags.
pub fn forget_tables(e: &mut Emitter, count: usize) {
    for number in 0..count {
        emit!(e, Code::Mov_rm64_imm32, slot_address(number).data(), NO_TABLE);
    }
}

/// Chooses by whether the table is readable and has no masks. Destroys the flags.
pub fn fork_on_table(
    e: &mut Emitter,
    table: Table,
    slot: TableSlot,
    unmasked: impl FnOnce(&mut Emitter),
    otherwise: impl FnOnce(&mut Emitter),
) {
    let Some(base) = table.start.lone_register() else { return otherwise(e) };
    let (known, examined) = (e.assembler.label(), e.assembler.label());
    let jump_if = |e: &mut Emitter, condition, target| {
        emit!(e, Code::Cmp_r64_rm64, base.full(), slot_address(slot.number).data());
        e.assembler.jump_if(condition, target);
    };
    let remembered = |e: &mut Emitter| {
        e.assembler.bind(known);
        unmasked(e);
    };
    let unknown = |e: &mut Emitter| {
        e.scoped(|e| examine(e, table, base, slot, Target::Label(examined)));
        jump_if(e, ConditionCode::e, Target::Label(known));
        e.assembler.bind(examined);
        otherwise(e);
    };
    e.fork(|e, target| jump_if(e, ConditionCode::ne, target), remembered, unknown);
}

/// Remembers the table if it is one of the module's constants, or if it has no masks and only this
/// thread's stores outside its frame can change that.
fn examine(e: &mut Emitter, table: Table, base: Gpr, slot: TableSlot, unreadable: Target) {
    let (start, length) = (table.start, Windows::reach(&table.scan));
    let (depth, scratch) = (e.loans.len(), e.borrow_gpr());
    let (remember, done) = (e.assembler.label(), e.assembler.label());
    let give_up = |e: &mut Emitter, condition| {
        e.assembler.jump_if(condition, Target::Label(done));
    };
    unless_faulting(e, scratch, (depth, unreadable), |e| {
        for offset in (0..length).step_by(PAGE as usize).chain([length - 1]) {
            emit!(e, Code::Movzx_r32_rm8, scratch.sized(4), start.plus(offset).data());
        }
        if slot.may_call {
            // A mask can be written just where its data can.
            let mask = Address::at(Gpr::RSP).minus(RETURN_SLOT).mask();
            emit!(e, Code::Or_rm64_imm8, mask, 0);
        }
    });

    let (first, constant_length) = slot.constants;
    if let Some(room) = constant_length.checked_sub(length as u32) {
        let last = Address::new(Register::RIP, Register::None, 1, (first + room).into());
        emit!(e, Code::Lea_r64_m, scratch.full(), last.data());
        emit!(e, Code::Sub_r64_rm64, scratch.full(), base.full());
        emit!(e, Code::Sub_rm64_imm32, scratch.full(), start.displacement() as i32);
        emit!(e, Code::Cmp_rm64_imm32, scratch.full(), room as i32);
        e.assembler.jump_if(ConditionCode::be, Target::Label(remember));
    }

    jump_if_any(e, &Probe::of_mask(start, 8), Target::Label(done));
    emit!(e, Code::Cmp_rm8_imm8, thread!(block.alone).data(), 0);
    give_up(e, ConditionCode::e);
    let margin = 2 * TableSlot::FRAME_REACH as usize;
    emit!(e, Code::Lea_r64_m, scratch.full(), start.plus(length + margin).data());
    emit!(e, Code::Sub_r64_rm64, scratch.full(), Register::RSP);
    emit!(e, Code::Cmp_rm64_imm32, scratch.full(), (length + 2 * margin) as i32);
    give_up(e, ConditionCode::b);
    e.scoped(|e| test_masks(e, start, length, scratch));
    give_up(e, ConditionCode::ne);

    e.assembler.bind(remember);
    emit!(e, Code::Mov_rm64_r64, slot_address(slot.number).data(), base.full());
    e.assembler.bind(done);
}

/// Sets the zero flag if the bytes have no masks. Reads both halves at once.
fn test_masks(e: &mut Emitter, start: Address, length: usize, counter: Gpr) {
    let half = length.div_ceil(2).next_multiple_of(32);
    let sums = [(e.borrow_vector(), half), (e.borrow_vector(), length)];
    sums.iter().for_each(|(sum, _)| zero(e, *sum));
    emit!(e, Code::Mov_rm64_imm32, counter.full(), -(half as i32));
    let (next, or) = (e.assembler.here(), Code::VEX_Vpor_ymm_ymm_ymmm256);
    for (sum, end) in sums {
        emit!(e, or, sum.ymm(), sum.ymm(), start.plus(end).indexed_by(counter).mask());
    }
    emit!(e, Code::Add_rm64_imm8, counter.full(), 32);
    e.assembler.jump_if(ConditionCode::ne, Target::Label(next));
    let [first, second] = sums.map(|(sum, _)| sum.ymm());
    emit!(e, or, first, first, second);
    emit!(e, Code::VEX_Vptest_ymm_ymmm256, first, first);
    wipe(e, sums.map(|(sum, _)| sum));
}
