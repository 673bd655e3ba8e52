//! Chooses the translation of an instruction with one memory operand.
//!
//! Where no mask is expected, a test of the shadow lets the original instruction run. Otherwise the access
//! takes the [general form](super::general).

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::Translator;
use super::address::{Address, borrows_for_address};
use super::general::{Access, high_byte_operand, loaded_gpr};
use super::substitute::with_general_addressing;
use crate::code::registers::{Gpr, RegisterSet};
use crate::treatment::{Store, Treatment};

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
        if self.load_directly(access, written) {
            return;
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
            high_byte_operand(instruction).is_none() || !borrows_for_address(original);
        let is_secret_store = self.effects.stores && treatment.store == Store::Secret;
        if is_encodable && !is_secret_store && !self.effects.loads {
            let public = |this: &mut Self| this.overwrite(access, when_shared, as_written);
            return match treatment.frame_source {
                Some(offset) => self.copy_from_frame(offset, access, public),
                None => public(self),
            };
        }
        let spare = self.spare_register(access).filter(|_| self.pool.flags_live);
        let has_guard =
            if self.pool.flags_live { spare.is_some() && size <= 8 } else { size <= 16 };
        let wants_guard =
            self.can_report_drift() || !treatment.expects_masks && !self.is_cheap_load(access);
        if is_encodable && !is_secret_store && has_guard && wants_guard {
            // One mask byte is zero once in 256 times, and an update that saw none would draw none again.
            let is_narrow_update = self.effects.stores && size < 4;
            let (near, width) =
                if is_narrow_update { (address.minus(3), 8) } else { (address, size) };
            let test =
                |this: &mut Self, masked| this.jump_if_masked_with(spare, near, width, masked);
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
                let store = |this: &mut Self, store| this.unmasked(Access { store, ..access });
                self.fork_on_sharing(alone, |this| {
                    this.store_like_source(None, (address, size), store)
                });
            }
            Some(access @ Access { store: Store::KeepMaskOffStack, address, .. }) => {
                let store =
                    |store| move |this: &mut Self| this.unmasked(Access { store, ..access });
                self.fork_on_sharing(alone, |this| {
                    this.fork_on_stack(address, store(Store::KeepMask), store(Store::Secret));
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

    pub(super) fn table_byte(&mut self, instruction: &Instruction) {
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
    pub(super) fn spare_register(&self, access: Access<'_>) -> Option<Gpr> {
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
}
