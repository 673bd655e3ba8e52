//! The general form of an access to a memory operand: its value is loaded into a borrowed register, the
//! instruction runs on that register, and the register is stored back.

use iced_x86::{Code, EncodingKind, Instruction, Mnemonic, OpKind, Register};

use super::address::Address;
use super::classes::{is_plain_move, memory_operand_index};
use super::substitute::{RegisterForm, register_form};
use super::{Translator, codes};
use crate::code::registers::{Gpr, RegisterSet, Vector};
use crate::statistics::OpenReason;
use crate::treatment::Store;

/// One access by an instruction. `address` stands in for the instruction's own operand.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub instruction: &'a Instruction,
    pub address: Address,
    pub size: usize,
    pub store: Store,
}

impl Translator {
    /// The destination of a plain vector load, if a VEX instruction may write it.
    pub(super) fn loaded_vector(&self, instruction: &Instruction) -> Option<Vector> {
        let register = Vector::containing(instruction.op0_register())
            .filter(|_| is_plain_move(instruction))?;
        let keeps_high_half = instruction.encoding() == EncodingKind::Legacy;
        (!keeps_high_half || !self.live_after.overlaps(RegisterSet::high_half(register)))
            .then_some(register)
    }

    /// The translation that is right whatever the masks are.
    pub(super) fn unmasked(&mut self, access: Access<'_>) {
        let Access { instruction, address, size, store } = access;
        let stored = Some(instruction.op1_register())
            .filter(|_| self.effects.stores && is_plain_move(instruction));
        if let Some(destination) = loaded_gpr(instruction) {
            self.load_gpr(destination, address, size);
        } else if let Some(destination) = self.loaded_vector(instruction) {
            self.load_vector(destination, address, size);
        } else if let Some(value) =
            stored.and_then(Gpr::containing).filter(|_| high_byte_operand(instruction).is_none())
        {
            self.pool.spend(value);
            self.store_gpr(address, value, size, store);
        } else if let Some(value) = stored.and_then(Vector::containing) {
            self.store_vector(address, value, size, store);
        } else {
            match register_form(instruction) {
                RegisterForm::General(form, width) => self.through_gpr(access, form, width),
                RegisterForm::Vector(form, width) => self.through_vector(access, form, width),
                RegisterForm::ByteSwap => self.byte_swap(access),
                RegisterForm::BothHalves => self.broadcast_half(access),
                RegisterForm::None => self.through_staging(access),
            }
        }
    }

    fn through_gpr(&mut self, access: Access<'_>, mut form: Instruction, width: usize) {
        let spent = self.scanning.and_then(|scanning| scanning.spent);
        let value = self.overwritten_gpr(access).or(spent).unwrap_or_else(|| self.borrow_gpr());
        if self.effects.loads {
            self.load_gpr(value, access.address, access.size);
        }
        put_register(&mut form, access.instruction, value.sized(width));
        if let Some(operand) = high_byte_operand(access.instruction) {
            let high = form.op_register(operand);
            if high == Register::AH && form.mnemonic() == Mnemonic::Cmpxchg {
                return self.refuse();
            }
            let low = Register::AL + (high as u32 - Register::AH as u32);
            form.set_op_register(operand, low);
            emit!(self, Code::Xchg_rm8_r8, low, high);
            self.execute(form);
            emit!(self, Code::Xchg_rm8_r8, low, high);
        } else {
            self.execute(form);
        }
        if self.effects.stores {
            self.pool.spent = Some(value);
            self.store_gpr(access.address, value, access.size, access.store);
        }
    }

    fn through_vector(&mut self, access: Access<'_>, mut form: Instruction, width: usize) {
        let value = self.overwritten_vector().unwrap_or_else(|| self.borrow_vector());
        if self.effects.loads {
            self.load_vector(value, access.address, access.size);
        }
        put_register(&mut form, access.instruction, value.sized(width));
        self.execute(form);
        if self.effects.stores {
            self.store_vector(access.address, value, access.size, access.store);
        }
    }

    fn byte_swap(&mut self, Access { instruction, address, size, store }: Access<'_>) {
        let value = self.borrow_gpr();
        if self.effects.loads {
            self.load_gpr(value, address, size);
        } else {
            emit!(self, codes::mov(size), value.sized(size), instruction.op1_register());
        }
        match size {
            2 => self.scoped(|this| {
                this.borrow_flags();
                emit!(this, Code::Rol_rm16_imm8, value.sized(2), 8);
            }),
            4 => emit!(self, Code::Bswap_r32, value.sized(4)),
            _ => emit!(self, Code::Bswap_r64, value.full()),
        }
        if self.effects.loads {
            emit!(self, codes::mov(size), instruction.op0_register(), value.sized(size));
        } else {
            self.store_gpr(address, value, size, store);
        }
    }

    fn broadcast_half(&mut self, access: Access<'_>) {
        let destination = Vector(access.instruction.op0_register().number() as u8);
        let (xmm, ymm) = (destination.xmm(), destination.ymm());
        self.load_vector(destination, access.address, 16);
        emit!(self, Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8, ymm, ymm, xmm, 1);
    }

    /// For x87, MMX and control-word operands, which no general or vector register can stand in for.
    fn through_staging(&mut self, Access { instruction, address, size, store }: Access<'_>) {
        /// The area of `fnsave`.
        const LARGEST_OPERAND: usize = 108;
        if size == 0 || size > LARGEST_OPERAND {
            return self.refuse();
        }
        self.outcome.open = Some(OpenReason::X87Operand);
        let staged = thread!(staging.operand);
        if self.effects.loads {
            self.copy_to_staging(address, staged, size);
        }
        self.execute(staged.put_into(instruction));
        if self.effects.stores {
            self.copy_from_staging(staged, address, size, store);
        }
    }

    pub(super) fn copy_to_staging(&mut self, source: Address, staged: Address, size: usize) {
        self.scoped(|this| {
            let value = this.borrow_gpr();
            for (offset, piece) in codes::pieces(size) {
                this.load_gpr(value, source.plus(offset), piece);
                emit!(this, codes::store(piece), staged.plus(offset).data(), value.sized(piece));
            }
        });
    }

    pub(super) fn copy_from_staging(
        &mut self,
        staged: Address,
        destination: Address,
        size: usize,
        store: Store,
    ) {
        self.scoped(|this| {
            let value = this.borrow_gpr();
            for (offset, piece) in codes::pieces(size) {
                emit!(this, codes::mov(piece), value.sized(piece), staged.plus(offset).data());
                this.store_gpr(destination.plus(offset), value, piece, store);
            }
        });
    }
}

/// The destination of a plain load that overwrites a whole general register.
pub fn loaded_gpr(instruction: &Instruction) -> Option<Gpr> {
    let register = instruction.op0_register();
    // RSP must never hold a masked value: a signal or an interrupt may use it at any time.
    Gpr::containing(register)
        .filter(|gpr| is_plain_move(instruction) && register.size() >= 4 && *gpr != Gpr::RSP)
}

pub fn high_byte_operand(instruction: &Instruction) -> Option<u32> {
    (0..instruction.op_count()).find(|operand| {
        matches!(
            instruction.op_register(*operand),
            Register::AH | Register::CH | Register::DH | Register::BH
        )
    })
}

/// Puts `register` where `original` has its memory operand.
pub fn put_register(form: &mut Instruction, original: &Instruction, register: Register) {
    let operand = memory_operand_index(original).unwrap_or(0);
    form.set_op_kind(operand, OpKind::Register);
    form.set_op_register(operand, register);
    form.set_memory_base(Register::None);
    form.set_segment_prefix(Register::None);
}

/// Whether the translation writes the instruction's operand with one store, not through the staging page.
pub fn stores_in_one_piece(instruction: &Instruction) -> bool {
    instruction.is_stack_instruction()
        || is_plain_move(instruction)
        || !matches!(register_form(instruction), RegisterForm::None)
}
