//! Jumps, calls and returns.
//!
//! Code pointers keep their original values, and the branch table leads from them to translated code.
//! Return addresses are translated addresses, for which the table holds a distance of zero.

use cfx_abi::module::BRANCH_TABLE_DISPLACEMENT;
use iced_x86::{Code, Instruction, OpKind, Register};

use super::address::{Address, borrows_for_address};
use super::scratch::Pool;
use super::{Request, Translator};
use crate::assembler::{Section, Target};
use crate::code::registers::Gpr;
use crate::treatment::Store;

impl Translator {
    pub(super) fn branch(&mut self, &Request { instruction, bytes, callee, .. }: &Request<'_>) {
        let target = Target::Translation(instruction.near_branch_target());
        let return_slot = Address::at(Gpr::RSP).minus(8);
        let resolved = thread!(staging.branch_target).data();
        match instruction.code() {
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => self.assembler.jump(target),
            code if code.is_jcc_short_or_near() => {
                self.assembler.jump_if(code.condition_code(), target)
            }
            code if code.is_jcx_short() || code.is_loop() || code.is_loopcc() => {
                self.assembler
                    .short_branch(bytes.split_last().map_or(&[], |(_, opcode)| opcode), target);
            }
            // The callee wants the address, not a way back: it will look for data there.
            Code::Call_rel32_64 if callee.is_some_and(|first| first.code() == Code::Pop_r64) => {
                self.scoped(|this| {
                    let address = this.borrow_gpr();
                    this.assembler.load_address(address.0, Target::Address(instruction.next_ip()));
                    this.push_gpr(address, 8, Store::Public);
                });
                self.assembler.jump(target);
            }
            Code::Call_rel32_64 => {
                self.clear_mask(return_slot, 8);
                self.assembler.call(target);
            }
            code @ (Code::Call_rm64 | Code::Jmp_rm64) => {
                let in_register = self.resolve_into_register(instruction);
                if in_register.is_none() {
                    self.resolve_target(instruction);
                }
                if code == Code::Call_rm64 {
                    self.clear_mask(return_slot, 8);
                }
                match in_register {
                    Some(register) => emit!(self, code, register.full()),
                    None => emit!(self, code, resolved),
                }
            }
            Code::Retnq if !self.pool.flags_live => self.plain_return(),
            Code::Retnq | Code::Retnq_imm16 => {
                self.unmask_if_masked(Address::at(Gpr::RSP), 8);
                self.execute(*instruction);
            }
            _ => self.refuse(),
        }
    }

    /// In optimized code: leaves the translation of an indirect branch's target in a dead register.
    fn resolve_into_register(&mut self, instruction: &Instruction) -> Option<Gpr> {
        let is_plain = !borrows_for_address(instruction) && !self.pool.flags_live;
        let translated = self.pool.dead_gpr().filter(|_| self.hints.is_some() && is_plain)?;
        self.pool.take(translated);
        let (wide, entry) = (translated.full(), |original| branch_table_entry(original).mask());
        if instruction.op0_kind() == OpKind::Register {
            emit!(self, Code::Movsxd_r64_rm32, wide, entry(instruction.op0_register()));
            emit!(self, Code::Add_r64_rm64, wide, instruction.op0_register());
        } else if let Some(original) = self.pool.dead_gpr() {
            let address = self.address_of(instruction);
            self.load_gpr(original, address, 8);
            emit!(self, Code::Movsxd_r64_rm32, wide, entry(original.full()));
            emit!(self, Code::Add_r64_rm64, wide, original.full());
        } else {
            let (address, kept) = (self.address_of(instruction), thread!(staging.branch_source));
            self.load_gpr(translated, address, 8);
            emit!(self, Code::Mov_rm64_r64, kept.data(), wide);
            emit!(self, Code::Movsxd_r64_rm32, wide, entry(wide));
            emit!(self, Code::Add_r64_rm64, wide, kept.data());
        }
        Some(translated)
    }

    /// Leaves the translation of an indirect branch's target in the staging page. The host sees where
    /// control goes in any case, so targets need no mask.
    pub(super) fn resolve_target(&mut self, instruction: &Instruction) {
        self.scoped(|this| {
            let original = if instruction.op0_kind() == OpKind::Register {
                instruction.op0_register()
            } else {
                let address = this.address_of(instruction);
                let loaded = this.borrow_gpr();
                this.load_gpr(loaded, address, 8);
                loaded.full()
            };
            let entry = branch_table_entry(original).mask();
            let (kept, resolved) =
                (thread!(staging.branch_source).data(), thread!(staging.branch_target).data());
            if this.pool.flags_live || this.pool.dead_gpr().is_some() {
                let translated = this.borrow_gpr().full();
                emit!(this, Code::Movsxd_r64_rm32, translated, entry);
                emit!(
                    this,
                    Code::Lea_r64_m,
                    translated,
                    Address::new(translated, original, 1, 0).data()
                );
                emit!(this, Code::Mov_rm64_r64, resolved, translated);
            } else {
                emit!(this, Code::Mov_rm64_r64, kept, original);
                emit!(this, Code::Movsxd_r64_rm32, original, entry);
                emit!(this, Code::Add_r64_rm64, original, kept);
                emit!(this, Code::Mov_rm64_r64, resolved, original);
                emit!(this, Code::Mov_r64_rm64, original, kept);
            }
        });
    }

    /// A return address is masked only where the program stored it itself, as `vfork` does.
    fn plain_return(&mut self) {
        let slot = Address::at(Gpr::RSP);
        let masked = self.masked_return.unwrap_or_else(|| {
            self.assembler.section = Section::Cold;
            let start = self.assembler.here();
            self.scoped(|this| {
                this.pool = Pool::all_live();
                this.unmask_in_place(slot, 8);
            });
            emit!(self, Code::Retnq);
            self.assembler.section = Section::Hot;
            start
        });
        self.masked_return = Some(masked);
        self.jump_if_masked(slot, 8, Target::Label(masked));
        emit!(self, Code::Retnq);
    }
}

fn branch_table_entry(code_pointer: Register) -> Address {
    Address::new(Register::None, code_pointer, 4, BRANCH_TABLE_DISPLACEMENT)
}
