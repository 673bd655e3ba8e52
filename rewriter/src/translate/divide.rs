//! Division a bit at a time, which takes the same steps for all operands and cannot trap.

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, OpKind, Register};

use super::{Translator, codes};
use crate::assembler::{Label, Section, Target};
use crate::code::registers::Gpr;

impl Translator {
    /// Where the original traps, `as_written` runs instead. In a linearized run the path fails.
    pub(super) fn divide(&mut self, instruction: &Instruction, as_written: impl FnOnce(&mut Self)) {
        let traps = self.assembler.label();
        self.scoped(|this| this.divide_or(instruction, traps));
        if !self.is_linear() {
            let done = self.assembler.here();
            self.assembler.section = Section::Cold;
            self.assembler.bind(traps);
            self.scoped(as_written);
            self.assembler.jump(Target::Label(done));
            self.assembler.section = Section::Hot;
        }
    }

    fn divide_or(&mut self, instruction: &Instruction, traps: Label) {
        let is_signed = instruction.mnemonic() == Mnemonic::Idiv;
        let size = match instruction.op0_kind() {
            OpKind::Register => instruction.op0_register().size(),
            _ => instruction.memory_size().size(),
        };
        let bits = 8 * size as i32;
        // The load itself comes after spills, and so cannot report.
        if instruction.op0_kind() == OpKind::Memory && self.can_report_drift() {
            self.scoped(|this| {
                let address = this.address_of(instruction);
                this.watch_for_drift(address, size, None);
            });
        }
        let [divisor, high, low, carry, trial, count] = [(); 6].map(|()| self.borrow_gpr());
        self.load_divisor(instruction, divisor, size);
        self.load_dividend(high, low, size);
        // The dividend's low half is at the top of `low`, and the quotient comes in at the bottom.
        for register in [divisor, high].into_iter().filter(|_| size < 8) {
            let extend = if is_signed { Code::Sar_rm64_imm8 } else { Code::Shr_rm64_imm8 };
            emit!(self, Code::Shl_rm64_imm8, register.full(), 64 - bits);
            emit!(self, extend, register.full(), 64 - bits);
        }
        emit!(self, Code::Shl_rm64_imm8, low.full(), 64 - bits);
        let signs = is_signed.then(|| {
            let [of_remainder, of_quotient] = [high, divisor].map(|value| self.sign_of(value));
            emit!(self, Code::Xor_r64_rm64, high.full(), of_remainder.full());
            self.negate_if(low, of_remainder);
            emit!(self, Code::Sbb_r64_rm64, high.full(), of_remainder.full());
            self.negate_if(divisor, of_quotient);
            emit!(self, Code::Xor_r64_rm64, of_quotient.full(), of_remainder.full());
            (of_remainder, of_quotient)
        });
        emit!(self, Code::Cmp_r64_rm64, high.full(), divisor.full());
        self.overflows_if(ConditionCode::ae, [carry, trial], traps);

        emit!(self, Code::Mov_r32_imm32, count.sized(4), bits);
        let again = self.assembler.here();
        emit!(self, Code::Add_r64_rm64, low.full(), low.full());
        emit!(self, Code::Adc_r64_rm64, high.full(), high.full());
        emit!(self, Code::Sbb_r64_rm64, carry.full(), carry.full());
        emit!(self, Code::Mov_r64_rm64, trial.full(), high.full());
        emit!(self, Code::Sub_r64_rm64, trial.full(), divisor.full());
        emit!(self, Code::Sbb_rm64_imm8, carry.full(), 0);
        emit!(self, Code::Cmovae_r64_rm64, high.full(), trial.full());
        emit!(self, Code::Sbb_rm64_imm8, low.full(), -1);
        emit!(self, Code::Sub_rm32_imm8, count.sized(4), 1);
        self.assembler.jump_if(ConditionCode::ne, Target::Label(again));

        if let Some((of_remainder, of_quotient)) = signs {
            emit!(self, Code::Mov_r64_imm64, trial.full(), i64::MAX >> (64 - bits));
            emit!(self, Code::Sub_r64_rm64, trial.full(), of_quotient.full());
            emit!(self, Code::Cmp_r64_rm64, low.full(), trial.full());
            self.overflows_if(ConditionCode::a, [carry, trial], traps);
            self.negate_if(low, of_quotient);
            self.negate_if(high, of_remainder);
        }
        if size == 1 {
            emit!(self, Code::Shl_rm32_imm8, high.sized(4), 8);
            emit!(self, Code::Mov_r8_rm8, high.sized(1), low.sized(1));
            emit!(self, Code::Mov_r16_rm16, Register::AX, high.sized(2));
        } else {
            emit!(self, codes::mov(size), Gpr::RAX.sized(size), low.sized(size));
            emit!(self, codes::mov(size), Gpr::RDX.sized(size), high.sized(size));
        }
    }

    /// The bytes above `size` are arbitrary.
    fn load_divisor(&mut self, instruction: &Instruction, divisor: Gpr, size: usize) {
        let register = instruction.op0_register();
        if let Some(source) = Gpr::containing(register) {
            emit!(self, Code::Mov_r64_rm64, divisor.full(), source.full());
            if super::general::high_byte_operand(instruction).is_some() {
                emit!(self, Code::Shr_rm64_imm8, divisor.full(), 8);
            }
        } else {
            self.scoped(|this| {
                let address = this.address_of(instruction);
                this.load_gpr(divisor, address, size);
            });
        }
    }

    fn load_dividend(&mut self, high: Gpr, low: Gpr, size: usize) {
        emit!(self, Code::Mov_r64_rm64, low.full(), Register::RAX);
        if size == 1 {
            emit!(self, Code::VEX_Rorx_r64_rm64_imm8, high.full(), Register::RAX, 8);
        } else {
            emit!(self, Code::Mov_r64_rm64, high.full(), Register::RDX);
        }
    }

    /// All ones for a negative value, and else zero.
    fn sign_of(&mut self, value: Gpr) -> Gpr {
        let sign = self.borrow_gpr();
        emit!(self, Code::Mov_r64_rm64, sign.full(), value.full());
        emit!(self, Code::Sar_rm64_imm8, sign.full(), 63);
        sign
    }

    fn negate_if(&mut self, value: Gpr, sign: Gpr) {
        emit!(self, Code::Xor_r64_rm64, value.full(), sign.full());
        emit!(self, Code::Sub_r64_rm64, value.full(), sign.full());
    }

    fn overflows_if(&mut self, condition: ConditionCode, scratch: [Gpr; 2], traps: Label) {
        if self.is_linear() {
            self.fail_if(condition, scratch);
        } else {
            let way_out = self.way_out(Target::Label(traps));
            self.assembler.guard(condition, way_out);
        }
    }
}
