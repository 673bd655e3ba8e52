//! Copies that are masked only if their source was: those from the frame, and under threads those of copy
//! routines.
//!
//! A masked store rewrites the bytes beside it, which may be another thread's. So public data must not
//! become masked just because the same `memcpy` also copies secrets.
//!
//! A copy routine may load its first bytes long before it stores them. Its loads therefore leave a note
//! in the staging page, which holds until it returns.

use iced_x86::{Code, ConditionCode, Register};

use super::Translator;
use super::address::Address;
use super::general::Access;
use crate::assembler::Target;
use crate::code::registers::Gpr;
use crate::treatment::Store;

impl Translator {
    pub(super) fn note_masked_source(&mut self, source: Address, size: usize) {
        let note = |this: &mut Self| {
            this.borrow_flags();
            let test = |this: &mut Self, masked| this.jump_if_granule_masked(source, size, masked);
            let set = |this: &mut Self| {
                emit!(this, Code::Mov_rm32_imm32, thread!(staging.copies_masked_data).data(), 1);
            };
            this.fork(test, |_| {}, set);
        };
        self.scoped(|this| this.fork_on_sharing(|_| {}, note));
    }

    pub(super) fn end_copy(&mut self) {
        emit!(self, Code::Mov_rm32_imm32, thread!(staging.copies_masked_data).data(), 0);
    }

    /// Emits `store` in each form that [`Store::LikeSource`] may take. Without a `source`, the routine's note
    /// says whether that is masked.
    pub(super) fn store_like_source(
        &mut self,
        source: Option<Address>,
        (destination, size): (Address, usize),
        store: impl Fn(&mut Self, Store),
    ) {
        self.borrow_flags();
        let spare = self.borrow_gpr();
        self.pool.give_back(spare);
        let is_secret = |this: &mut Self, secret| match source {
            Some(source) => this.jump_if_granule_masked(source, size, secret),
            None => {
                emit!(this, Code::Cmp_rm32_imm8, thread!(staging.copies_masked_data).data(), 0);
                this.assembler.jump_if(ConditionCode::ne, secret);
            }
        };
        // Clearing part of a mask would narrow it, and a fresh one would rewrite the neighbours.
        let splits = |this: &mut Self, splits| {
            for edge in [destination, destination.plus(size)] {
                this.jump_if_inside_masked_granule(edge, spare, splits);
            }
        };
        let public = |this: &mut Self| {
            this.fork(
                splits,
                |this| store(this, Store::Public),
                |this| store(this, Store::KeepMask),
            );
        };
        self.fork(is_secret, public, |this| store(this, Store::Secret));
    }

    /// Masks a copy of the slot at `offset` from RSP if that is masked, and if no widening is needed.
    pub(super) fn copy_from_frame(
        &mut self,
        offset: i32,
        access: Access<'_>,
        public: impl FnOnce(&mut Self),
    ) {
        let source = Address::new(Register::RSP, Register::None, 1, offset.into());
        let secret = |this: &mut Self| this.unmasked(Access { store: Store::Secret, ..access });
        let unwidened = |this: &mut Self| this.unmasked(Access { store: Store::Public, ..access });
        self.fork_on_mask(source, access.size, public, |this| {
            this.fork_on_alignment(access.address, this.granule, secret, unwidened);
        });
    }

    /// One mask byte is zero once in 256 times, so a narrow element is judged with its neighbours.
    pub(super) fn jump_if_granule_masked(&mut self, address: Address, size: usize, target: Target) {
        self.jump_if_masked(address, size.max(4), target);
        if size < 4 {
            self.jump_if_masked(address.minus(4), 4, target);
        }
    }

    /// Destroys `spare` and the flags.
    fn jump_if_inside_masked_granule(&mut self, edge: Address, spare: Gpr, target: Target) {
        let between_granules = self.assembler.label();
        emit!(self, Code::Lea_r64_m, spare.full(), edge.data());
        emit!(self, Code::Test_rm8_imm8, spare.sized(1), self.granule as i32 - 1);
        self.assembler.jump_if(ConditionCode::e, Target::Label(between_granules));
        emit!(self, Code::And_rm64_imm8, spare.full(), -(self.granule as i32));
        self.jump_if_masked(Address::at(spare), self.granule, target);
        self.assembler.bind(between_granules);
    }
}
