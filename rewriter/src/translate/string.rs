//! String instructions, as loops over their elements. Copies and fills go in [bursts](super::burst) where
//! they can.
//!
//! Each turn gives back all that it borrowed and goes to the translation's start, where a signal can be
//! delivered as it would be between two repetitions.

use iced_x86::{Code, ConditionCode, Instruction, OpKind, Register};

use super::address::Address;
use super::{Translator, codes};
use crate::assembler::{JRCXZ, Target};
use crate::code::registers::Gpr;
use crate::treatment::{Store, Treatment};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Load,
    Fill,
    Copy,
    Scan,
    Compare,
}

impl Operation {
    /// `None` for port input and output, and for 32-bit addresses.
    fn of(instruction: &Instruction) -> Option<Self> {
        use OpKind::{MemoryESRDI as Rdi, MemorySegRSI as Rsi, Register as Accumulator};
        match (instruction.op0_kind(), instruction.op1_kind()) {
            _ if instruction.segment_prefix() == Register::FS => None,
            (Accumulator, Rsi) => Some(Self::Load),
            (Rdi, Accumulator) => Some(Self::Fill),
            (Rdi, Rsi) => Some(Self::Copy),
            (Accumulator, Rdi) => Some(Self::Scan),
            (Rsi, Rdi) => Some(Self::Compare),
            _ => None,
        }
    }

    fn compares(self) -> bool {
        matches!(self, Self::Scan | Self::Compare)
    }

    fn pointers(self) -> &'static [Gpr] {
        match self {
            Self::Load => &[Gpr::RSI],
            Self::Fill | Self::Scan => &[Gpr::RDI],
            Self::Copy | Self::Compare => &[Gpr::RSI, Gpr::RDI],
        }
    }
}

impl Translator {
    pub(super) fn string(&mut self, instruction: &Instruction, treatment: Treatment) {
        let Some(operation) = Operation::of(instruction) else {
            return self.refuse();
        };
        let size = instruction.memory_size().size();
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        if !repeats {
            return self.step(operation, size, treatment);
        }
        let (again, done) = (self.assembler.here(), self.assembler.label());
        self.assembler.short_branch(&[JRCXZ], Target::Label(done));
        if matches!(operation, Operation::Fill | Operation::Copy) {
            self.scoped(|this| this.burst(operation == Operation::Copy, size, treatment));
            self.assembler.short_branch(&[JRCXZ], Target::Label(done));
        }
        self.scoped(|this| this.step(operation, size, treatment));
        emit!(self, Code::Lea_r64_m, Register::RCX, Address::at(Gpr::RCX).minus(1).data());
        match (operation.compares(), instruction.has_repne_prefix()) {
            (false, _) => self.assembler.jump(Target::Label(again)),
            (true, false) => self.assembler.jump_if(ConditionCode::e, Target::Label(again)),
            (true, true) => self.assembler.jump_if(ConditionCode::ne, Target::Label(again)),
        }
        self.assembler.bind(done);
    }

    fn step(&mut self, operation: Operation, size: usize, treatment: Treatment) {
        // Comparisons overwrite every flag.
        self.pool.flags_live &= !operation.compares();
        self.watch_for_drift(Address::at(operation.pointers()[0]), size, self.pool.dead_gpr());
        self.borrow_flags();
        let value = self.borrow_gpr();
        let element = |store| move |this: &mut Self| this.element(operation, value, size, store);
        match treatment.store_when_shared.filter(|_| self.effects.stores) {
            Some(shared) => self.fork_on_sharing(element(treatment.store), element(shared)),
            None => self.scoped(element(treatment.store)),
        }
        for pointer in operation.pointers() {
            self.advance(*pointer, size, value);
        }
    }

    fn element(&mut self, operation: Operation, value: Gpr, size: usize, store: Store) {
        let (source, destination) = (Address::at(Gpr::RSI), Address::at(Gpr::RDI));
        match operation {
            Operation::Load => {
                self.load_gpr(value, source, size);
                emit!(self, codes::mov(size), Gpr::RAX.sized(size), value.sized(size));
            }
            Operation::Fill => self.store_gpr(destination, Gpr::RAX, size, store),
            Operation::Copy => self.copy_element(value, size, store),
            Operation::Scan | Operation::Compare => {
                let left = if operation == Operation::Scan { Gpr::RAX } else { self.borrow_gpr() };
                if operation == Operation::Compare {
                    self.load_gpr(left, source, size);
                }
                self.load_gpr(value, destination, size);
                emit!(self, codes::cmp(size), left.sized(size), value.sized(size));
            }
        }
    }

    /// Copies from RSI to RDI by way of `value`.
    pub(super) fn copy_element(&mut self, value: Gpr, size: usize, store: Store) {
        let (source, destination) = (Address::at(Gpr::RSI), Address::at(Gpr::RDI));
        self.load_gpr(value, source, size);
        let copy = |this: &mut Self, store| this.store_gpr(destination, value, size, store);
        match store {
            Store::SecretIfMasked => self.fork(
                |this, masked| this.jump_if_granule_masked(source, size, masked),
                |this| copy(this, Store::Public),
                |this| copy(this, Store::Secret),
            ),
            Store::LikeSource => {
                self.store_like_source(Some(source), (destination, size), copy);
            }
            Store::LikeSourceUnwidened => {
                let unwidened = |this: &mut Self, store| match store {
                    Store::Secret if size < this.granule => copy(this, Store::KeepMask),
                    Store::Secret => this.fork_on_alignment(
                        destination,
                        this.granule,
                        |this| copy(this, Store::Secret),
                        |this| copy(this, Store::KeepMask),
                    ),
                    _ => copy(this, store),
                };
                self.store_like_source(Some(source), (destination, size), unwidened);
            }
            _ => copy(self, store),
        }
    }

    /// Steps `pointer` as the direction flag says, by a `lods` whose result is dropped.
    fn advance(&mut self, pointer: Gpr, size: usize, spare: Gpr) {
        let lods = match size {
            1 => Instruction::with_lodsb,
            2 => Instruction::with_lodsw,
            4 => Instruction::with_lodsd,
            _ => Instruction::with_lodsq,
        };
        self.swapped(spare, Gpr::RAX, |this, now| {
            this.swapped(now(pointer), Gpr::RSI, |this, _| {
                this.assembler.emit(lods(64, Register::None, iced_x86::RepPrefixKind::None));
            });
        });
    }
}
