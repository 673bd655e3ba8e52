//! Instructions with one memory operand.
//!
//! In general the operand's value is loaded into a borrowed register, the instruction runs on that
//! register, and the register is stored back. Where no mask is expected, a test of the shadow lets the
//! original instruction run instead.

use iced_x86::{Code, EncodingKind, Instruction, Mnemonic, OpKind, Register};

use super::address::Address;
use super::classes::{is_plain_move, memory_operand_index};
use super::substitute::{RegisterForm, register_form, with_general_addressing};
use super::{Translator, codes};
use crate::code::registers::{Gpr, RegisterSet, Vector};
use crate::statistics::OpenReason;
use crate::treatment::{Store, Treatment};

/// One access by an instruction. `address` stands in for the instruction's own operand.
#[derive(Clone, Copy)]
struct Access<'a> {
    instruction: &'a Instruction,
    address: Address,
    size: usize,
    store: Store,
}

impl Translator {
    pub(super) fn memory_operand(&mut self, original: &Instruction, treatment: Treatment) {
        if original.mnemonic() == Mnemonic::Xlatb {
            return self.table_byte(original);
        }
        let instruction = &with_general_addressing(original);
        let written = self.address_of(instruction);
        let address = self.accessed_address(instruction, written);
        let size = instruction.memory_size().size();
        let access = Access { instruction, address, size, store: treatment.store };
        if treatment.is_in_copy_routine && self.effects.loads {
            self.note_masked_source(address, size);
        }
        let when_masked = match treatment.store {
            Store::SecretIfMasked => Access { store: Store::Secret, ..access },
            _ => access,
        };
        let when_shared = treatment.store_when_shared.filter(|_| self.effects.stores);
        let when_shared = when_shared.map(|store| Access { store, ..access });
        let in_general = |this: &mut Self, access| {
            this.unless_shared(when_shared, |this| this.unmasked(access));
        };
        let as_written = |this: &mut Self| this.execute(written.put_into(instruction));

        // A borrowed register in the address may need a REX prefix, which rules out AH to BH.
        let is_encodable =
            high_byte_operand(instruction).is_none() || original.segment_prefix() != Register::FS;
        let is_secret_store = self.effects.stores && treatment.store == Store::Secret;
        if is_encodable && !is_secret_store && !self.effects.loads {
            return self.overwrite(access, when_shared, as_written);
        }
        let spare = self.spare_register(access).filter(|_| self.pool.flags_live);
        let has_guard =
            if self.pool.flags_live { spare.is_some() && size <= 8 } else { size <= 16 };
        let wants_guard =
            self.can_report_drift() || !treatment.expects_masks && !self.is_cheap_load(access);
        if is_encodable && !is_secret_store && has_guard && wants_guard {
            let test =
                |this: &mut Self, masked| this.jump_if_masked_with(spare, address, size, masked);
            self.fork(test, as_written, |this| {
                this.report_drift(spare);
                in_general(this, when_masked);
            });
        } else {
            self.watch_for_drift(address, size, spare);
            in_general(self, access);
        }
    }

    /// A store that loads nothing, and is taken to be public.
    fn overwrite(
        &mut self,
        access: Access<'_>,
        when_shared: Option<Access<'_>>,
        as_written: impl Fn(&mut Self) + Copy,
    ) {
        let Access { address, size, store, .. } = access;
        let public = |this: &mut Self| {
            this.unless_shared(when_shared, |this| {
                this.clear_mask(address, size);
                as_written(this);
            });
        };
        if store == Store::SecretIfMasked && size < self.granule && !self.pool.flags_live {
            let secret = |this: &mut Self| this.unmasked(Access { store: Store::Secret, ..access });
            self.fork_on_split(address, as_written, public, secret);
        } else if when_shared.is_some() {
            self.fork_on_mask(address, size, as_written, public);
        } else {
            public(self);
        }
    }

    fn unless_shared(&mut self, when_shared: Option<Access<'_>>, alone: impl FnOnce(&mut Self)) {
        match when_shared {
            Some(access @ Access { store: Store::LikeSource, address, size, .. }) => {
                let storing =
                    |store| move |this: &mut Self| this.unmasked(Access { store, ..access });
                self.fork_on_sharing(alone, |this| {
                    this.fork_on_copy(
                        None,
                        (address, size),
                        storing(Store::Public),
                        storing(Store::Secret),
                    );
                });
            }
            Some(access) => self.fork_on_sharing(alone, |this| this.unmasked(access)),
            None => alone(self),
        }
    }

    /// Where the access falls, in terms that stay true after the instruction has run.
    pub(super) fn accessed_address(
        &mut self,
        instruction: &Instruction,
        written: Address,
    ) -> Address {
        use Mnemonic as M;
        let is_bit_string = matches!(instruction.mnemonic(), M::Bt | M::Bts | M::Btr | M::Btc);
        if is_bit_string && instruction.op1_kind() == OpKind::Register {
            self.word_holding_bit(written, instruction.op1_register())
        } else if self.effects.stores && written.registers().overlaps(self.effects.changes) {
            Address::at(self.hold_address(written))
        } else {
            written
        }
    }

    /// A bit offset in a register is signed, and may select a word far from the operand.
    fn word_holding_bit(&mut self, first_word: Address, bit_offset: Register) -> Address {
        let size = bit_offset.size();
        let word = self.borrow_gpr();
        self.scoped(|this| {
            this.borrow_flags();
            let extend = match size {
                2 => Code::Movsx_r64_rm16,
                4 => Code::Movsxd_r64_rm32,
                _ => Code::Mov_r64_rm64,
            };
            emit!(this, extend, word.full(), bit_offset);
            emit!(this, Code::Sar_rm64_imm8, word.full(), (8 * size).ilog2());
            let first = this.hold_address(first_word);
            emit!(
                this,
                Code::Lea_r64_m,
                word.full(),
                Address::new(first.full(), word.full(), size as u32, 0).data()
            );
        });
        Address::at(word)
    }

    fn table_byte(&mut self, instruction: &Instruction) {
        if instruction.memory_base() != Register::RBX
            || instruction.segment_prefix() == Register::FS
        {
            return self.refuse();
        }
        let byte = self.borrow_gpr();
        emit!(self, Code::Movzx_r32_rm8, byte.sized(4), Register::AL);
        self.load_gpr(byte, Address::new(Register::RBX, byte.full(), 1, 0), 1);
        emit!(self, Code::Mov_r8_rm8, Register::AL, byte.sized(1));
    }

    /// A register that can be destroyed before the instruction runs.
    fn spare_register(&self, access: Access<'_>) -> Option<Gpr> {
        let overwritten = Gpr::containing(access.instruction.op0_register()).filter(|register| {
            (self.effects.replaces - self.effects.reads).overlaps(RegisterSet::gpr(*register))
        });
        overwritten.or(self.pool.dead_gpr())
    }

    fn is_cheap_load(&self, access: Access<'_>) -> bool {
        loaded_gpr(access.instruction)
            .is_some_and(|register| self.loads_cheaply(register, access.address))
            || self.loaded_vector(access.instruction).is_some()
    }

    /// The destination of a plain vector load, if a VEX instruction may write it.
    fn loaded_vector(&self, instruction: &Instruction) -> Option<Vector> {
        let register = Vector::containing(instruction.op0_register())
            .filter(|_| is_plain_move(instruction))?;
        let keeps_high_half = instruction.encoding() == EncodingKind::Legacy;
        (!keeps_high_half || !self.live_after.overlaps(RegisterSet::high_half(register)))
            .then_some(register)
    }

    /// The translation that is right whatever the masks are.
    fn unmasked(&mut self, access: Access<'_>) {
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
        let value = self.borrow_gpr();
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
            self.store_gpr(access.address, value, access.size, access.store);
        }
    }

    fn through_vector(&mut self, access: Access<'_>, mut form: Instruction, width: usize) {
        let value = self.borrow_vector();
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
fn loaded_gpr(instruction: &Instruction) -> Option<Gpr> {
    let register = instruction.op0_register();
    // RSP must never hold a masked value: a signal or an interrupt may use it at any time.
    Gpr::containing(register)
        .filter(|gpr| is_plain_move(instruction) && register.size() >= 4 && *gpr != Gpr::RSP)
}

pub(super) fn high_byte_operand(instruction: &Instruction) -> Option<u32> {
    (0..instruction.op_count()).find(|operand| {
        matches!(
            instruction.op_register(*operand),
            Register::AH | Register::CH | Register::DH | Register::BH
        )
    })
}

/// Puts `register` where `original` has its memory operand.
pub(super) fn put_register(form: &mut Instruction, original: &Instruction, register: Register) {
    let operand = memory_operand_index(original).unwrap_or(0);
    form.set_op_kind(operand, OpKind::Register);
    form.set_op_register(operand, register);
    form.set_memory_base(Register::None);
    form.set_segment_prefix(Register::None);
}
