//! The ways into optimized code and out of it. They stand between two instructions, where the baseline
//! translation can take over at no cost.

use iced_x86::{Code, ConditionCode, Register};

use super::Translator;
use super::address::Address;
use super::scratch::Pool;
use crate::assembler::{JRCXZ, Section, Target};
use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet};

impl Translator {
    /// Emits `call` so that no optimized code is entered until it returns.
    pub fn cautiously<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        self.replace_cautious_frame(None, Some(Register::RSP));
        let result = call(self);
        self.replace_cautious_frame(Some(Register::RSP), None);
        result
    }

    /// Only the outermost cautious call changes the word. `None` stands for zero.
    fn replace_cautious_frame(&mut self, old: Option<Register>, new: Option<Register>) {
        let (frame, done) = (thread!(block.cautious_frame).data(), self.assembler.label());
        self.pool = Pool::all_live();
        self.pool.flags_live = true;
        self.scoped(|this| {
            this.borrow_flags();
            match old {
                Some(old) => emit!(this, Code::Cmp_rm64_r64, frame, old),
                None => emit!(this, Code::Cmp_rm64_imm8, frame, 0),
            }
            this.assembler.jump_if(ConditionCode::ne, Target::Label(done));
            match new {
                Some(new) => emit!(this, Code::Mov_rm64_r64, frame, new),
                None => emit!(this, Code::Mov_rm64_imm32, frame, 0),
            }
            this.assembler.bind(done);
        });
    }

    /// Destroys the flags.
    pub fn leave_if_cautious(&mut self, exit: Target) {
        emit!(self, Code::Cmp_rm64_imm8, thread!(block.cautious_frame).data(), 0);
        self.assembler.jump_if(ConditionCode::ne, exit);
    }

    /// Goes on only if `address` is a multiple of `alignment`, which is 4 or 8.
    pub fn leave_unless_aligned(
        &mut self,
        address: Address,
        alignment: usize,
        live: RegisterSet,
        exit: Target,
    ) {
        let effects = Effects { reads: address.registers(), ..Effects::default() };
        self.pool = Pool::around(&effects, live);
        let tested = address.aligned_with(alignment);
        if !self.pool.flags_live && tested.or(self.pool.dead_gpr()).is_some() {
            let tested = tested.unwrap_or_else(|| self.hold_address(address));
            emit!(self, Code::Test_rm8_imm8, tested.sized(1), alignment as i32 - 1);
            return self.assembler.jump_if(ConditionCode::ne, exit);
        }
        // Only `jrcxz` branches without the flags. Each way out gives back what was borrowed.
        let (misaligned, before) = (self.assembler.label(), self.pool);
        self.scoped(|this| {
            let low_bits = this.hold_address(address);
            for scale in [8, 32 / alignment as u32] {
                let scaled = Address::new(Register::None, low_bits.full(), scale, 0);
                emit!(this, Code::Lea_r32_m, low_bits.sized(4), scaled.data());
            }
            emit!(this, Code::Movzx_r32_rm8, low_bits.sized(4), low_bits.sized(1));
            this.swapped(low_bits, Gpr::RCX, |this, _| {
                const JUMP_LENGTH: u8 = 5;
                this.assembler.bytes(&[JRCXZ, JUMP_LENGTH]);
                this.assembler.jump(Target::Label(misaligned));
            });
            this.assembler.section = Section::Cold;
            this.assembler.bind(misaligned);
            if low_bits != Gpr::RCX {
                emit!(this, Code::Xchg_rm64_r64, low_bits.full(), Register::RCX);
            }
            this.give_all_back();
            this.assembler.jump(exit);
            this.assembler.section = Section::Hot;
        });
        self.pool = before;
    }
}
