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
    /// Emits `call` so that no code which may borrow the registers `kept` is entered until it returns.
    pub fn cautiously<T>(&mut self, kept: RegisterSet, call: impl FnOnce(&mut Self) -> T) -> T {
        let counts = [thread!(block.cautious_calls), thread!(block.calls_keeping_vectors)];
        let counts = || counts.iter().take(1 + usize::from(kept.overlaps(RegisterSet::VECTORS)));
        self.keeping_everything(|this| {
            counts().for_each(|it| emit!(this, Code::Inc_rm64, it.data()))
        });
        let result = call(self);
        // A call may return twice, so a count stops at zero.
        self.keeping_everything(|this| {
            for count in counts() {
                emit!(this, Code::Sub_rm64_imm8, count.data(), 1);
                emit!(this, Code::Adc_rm64_imm8, count.data(), 0);
            }
        });
        result
    }

    fn keeping_everything(&mut self, body: impl FnOnce(&mut Self)) {
        self.pool = Pool::all_live();
        self.pool.flags_live = true;
        self.scoped(|this| {
            this.borrow_flags();
            body(this);
        });
    }

    /// Destroys the flags.
    pub fn leave_if_cautious(&mut self, exit: Target) {
        emit!(self, Code::Cmp_rm64_imm8, thread!(block.cautious_calls).data(), 0);
        self.assembler.jump_if(ConditionCode::ne, exit);
    }

    /// Goes on only if the module's word at `word` holds the address of its `function`. A masked word fails
    /// the test, but for a chance of 2⁻⁶⁴. Destroys `r11` and the flags.
    pub fn leave_unless_bound(&mut self, word: u64, function: u64, exit: Target) {
        let word = Address::new(Register::RIP, Register::None, 1, word as i64);
        self.assembler.load_address(Gpr::R11.0, Target::Address(function));
        emit!(self, Code::Cmp_r64_rm64, Register::R11, word.data());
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
