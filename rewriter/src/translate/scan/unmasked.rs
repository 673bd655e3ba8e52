//! Lets optimized code find out once that a table has no masks, and then scan its data alone.
//!
//! The thread remembers the base register of such a table. [`crate::optimize`] has it forget wherever that
//! may have changed, and so does the runtime after a signal handler.

use cfx_abi::layout::PAGE;
use cfx_abi::thread::NO_TABLE;
use iced_x86::{Code, ConditionCode, Register};

use super::Table;
use super::routines::RETURN_SLOT;
use super::select::Windows;
use crate::assembler::Target;
use crate::code::registers::Gpr;
use crate::translate::{Address, Translator};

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

impl Translator {
    /// Keeps all registers and flags.
    pub fn forget_tables(&mut self, count: usize) {
        for number in 0..count {
            emit!(self, Code::Mov_rm64_imm32, slot_address(number).data(), NO_TABLE);
        }
    }

    /// Chooses by whether the table is readable and has no masks. Destroys the flags.
    pub(super) fn fork_on_table(
        &mut self,
        table: Table,
        slot: TableSlot,
        unmasked: impl FnOnce(&mut Self),
        otherwise: impl FnOnce(&mut Self),
    ) {
        let Some(base) = table.start.lone_register() else { return otherwise(self) };
        let (known, examined) = (self.assembler.label(), self.assembler.label());
        let jump_if = |this: &mut Self, condition, target| {
            emit!(this, Code::Cmp_r64_rm64, base.full(), slot_address(slot.number).data());
            this.assembler.jump_if(condition, target);
        };
        let remembered = |this: &mut Self| {
            this.assembler.bind(known);
            unmasked(this);
        };
        let unknown = |this: &mut Self| {
            this.scoped(|this| this.examine(table, base, slot, Target::Label(examined)));
            jump_if(this, ConditionCode::e, Target::Label(known));
            this.assembler.bind(examined);
            otherwise(this);
        };
        self.fork(|this, target| jump_if(this, ConditionCode::ne, target), remembered, unknown);
    }

    /// Remembers the table if it is one of the module's constants, or if it has no masks and only this
    /// thread's stores outside its frame can change that.
    fn examine(&mut self, table: Table, base: Gpr, slot: TableSlot, unreadable: Target) {
        let (start, length) = (table.start, Windows::reach(&table.scan));
        let (depth, scratch) = (self.undo.len(), self.borrow_gpr());
        let (remember, done) = (self.assembler.label(), self.assembler.label());
        let give_up = |this: &mut Self, condition| {
            this.assembler.jump_if(condition, Target::Label(done));
        };
        self.unless_faulting(scratch, (depth, unreadable), |this| {
            for offset in (0..length).step_by(PAGE as usize).chain([length - 1]) {
                emit!(this, Code::Movzx_r32_rm8, scratch.sized(4), start.plus(offset).data());
            }
            if slot.may_call {
                emit!(
                    this,
                    Code::Mov_rm64_imm32,
                    Address::at(Gpr::RSP).minus(RETURN_SLOT).data(),
                    0
                );
            }
        });

        let (first, constant_length) = slot.constants;
        if let Some(room) = constant_length.checked_sub(length as u32) {
            let last = Address::new(Register::RIP, Register::None, 1, (first + room).into());
            emit!(self, Code::Lea_r64_m, scratch.full(), last.data());
            emit!(self, Code::Sub_r64_rm64, scratch.full(), base.full());
            emit!(self, Code::Sub_rm64_imm32, scratch.full(), start.displacement() as i32);
            emit!(self, Code::Cmp_rm64_imm32, scratch.full(), room as i32);
            self.assembler.jump_if(ConditionCode::be, Target::Label(remember));
        }

        self.jump_if_masked(start, 8, Target::Label(done));
        emit!(self, Code::Cmp_rm8_imm8, thread!(block.alone).data(), 0);
        give_up(self, ConditionCode::e);
        let margin = 2 * TableSlot::FRAME_REACH as usize;
        emit!(self, Code::Lea_r64_m, scratch.full(), start.plus(length + margin).data());
        emit!(self, Code::Sub_r64_rm64, scratch.full(), Register::RSP);
        emit!(self, Code::Cmp_rm64_imm32, scratch.full(), (length + 2 * margin) as i32);
        give_up(self, ConditionCode::b);
        self.scoped(|this| this.test_masks(start, length, scratch));
        give_up(self, ConditionCode::ne);

        self.assembler.bind(remember);
        emit!(self, Code::Mov_rm64_r64, slot_address(slot.number).data(), base.full());
        self.assembler.bind(done);
    }

    /// Sets the zero flag if the bytes have no masks. Reads both halves at once.
    fn test_masks(&mut self, start: Address, length: usize, counter: Gpr) {
        let half = length.div_ceil(2).next_multiple_of(32);
        let sums = [(self.borrow_vector(), half), (self.borrow_vector(), length)];
        sums.iter().for_each(|(sum, _)| self.zero(*sum));
        emit!(self, Code::Mov_rm64_imm32, counter.full(), -(half as i32));
        let (next, or) = (self.assembler.here(), Code::VEX_Vpor_ymm_ymm_ymmm256);
        for (sum, end) in sums {
            emit!(self, or, sum.ymm(), sum.ymm(), start.plus(end).indexed_by(counter).mask());
        }
        emit!(self, Code::Add_rm64_imm8, counter.full(), 32);
        self.assembler.jump_if(ConditionCode::ne, Target::Label(next));
        let [first, second] = sums.map(|(sum, _)| sum.ymm());
        emit!(self, or, first, first, second);
        emit!(self, Code::VEX_Vptest_ymm_ymmm256, first, first);
        self.wipe(sums.map(|(sum, _)| sum));
    }
}
