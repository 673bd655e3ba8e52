//! The usual part of a forward `rep movs` or `rep stos`, eight bytes at a time.
//!
//! A burst does as many elements as it can, perhaps none, and leaves the registers as that many
//! repetitions would. What it leaves goes an element at a time.

use iced_x86::{Code, ConditionCode, Instruction, Register, RepPrefixKind};

use super::address::Address;
use super::{Translator, codes};
use crate::assembler::Target;
use crate::code::registers::Gpr;
use crate::treatment::{Store, Treatment};

const WORD: usize = 8;

/// A signal waits while the runtime single-steps through the rest of a burst.
const MOST_WORDS: usize = 32;

const SOURCE: Gpr = Gpr::RSI;
const DESTINATION: Gpr = Gpr::RDI;

#[derive(Clone, Copy)]
struct Burst {
    is_copy: bool,
    /// Of an element.
    size: usize,
    /// Holds the word that a fill stores, and is scratch for a copy.
    value: Gpr,
    end: Target,
}

impl Translator {
    pub(super) fn burst(&mut self, is_copy: bool, size: usize, treatment: Treatment) {
        self.borrow_flags();
        let (value, end) = (self.borrow_gpr(), self.assembler.label());
        let burst = Burst { is_copy, size, value, end: Target::Label(end) };
        let pointers: &[Gpr] = if is_copy { &[SOURCE, DESTINATION] } else { &[DESTINATION] };
        let per_word = (WORD / size) as i32;
        // All that the burst keeps is borrowed before its first jump to the end.
        let spare = if is_copy || size == WORD { value } else { self.borrow_gpr() };
        if spare != value {
            self.pool.give_back(spare);
        }
        self.end_unless_usual(burst);
        if !is_copy {
            self.scoped(|this| this.repeat_accumulator(value, size));
        }

        let next_word = self.assembler.here();
        // A fault has to find every earlier element done, so no word of several crosses a page.
        for pointer in pointers.iter().filter(|_| size < WORD) {
            emit!(self, Code::Lea_r64_m, spare.full(), Address::at(*pointer).plus(WORD).data());
            emit!(self, Code::Test_rm32_imm32, spare.sized(4), 0xff8);
            self.assembler.jump_if(ConditionCode::e, burst.end);
        }
        let word = |store| move |this: &mut Self| this.word(burst, store);
        match treatment.store_when_shared {
            Some(shared) => self.fork_on_sharing(word(treatment.store), word(shared)),
            None => self.scoped(word(treatment.store)),
        }
        for pointer in pointers {
            emit!(self, Code::Add_rm64_imm8, pointer.full(), WORD as i32);
        }
        emit!(self, Code::Sub_rm64_imm8, Register::RCX, per_word);
        // Ends where the words that are left are a multiple of the most, as none is.
        emit!(self, Code::Test_rm32_imm32, Register::ECX, (MOST_WORDS as i32 - 1) * per_word);
        self.assembler.jump_if(ConditionCode::ne, Target::Label(next_word));
        self.assembler.bind(end);
    }

    /// The usual case has a word to do, goes forward, and does not load what the same word stores.
    fn end_unless_usual(&mut self, Burst { is_copy, size, value, end }: Burst) {
        let (spare, destination) = (value.full(), DESTINATION.full());
        if size < WORD {
            emit!(self, Code::Cmp_rm64_imm8, Register::RCX, (WORD / size) as i32);
            self.assembler.jump_if(ConditionCode::b, end);
        }
        if size < WORD && is_copy {
            emit!(self, Code::Mov_r64_rm64, spare, destination);
            emit!(self, Code::Sub_r64_rm64, spare, SOURCE.full());
            emit!(self, Code::Cmp_rm64_imm8, spare, WORD as i32);
            self.assembler.jump_if(ConditionCode::b, end);
        }
        // Reads the direction flag without `pushf`, by stepping from an aligned address in this very code.
        emit!(self, Code::Mov_r64_rm64, spare, destination);
        let here = self.assembler.here();
        self.assembler.load_address(DESTINATION.0, Target::Label(here));
        emit!(self, Code::And_rm64_imm8, destination, -4);
        self.assembler.emit(Instruction::with_scasb(64, RepPrefixKind::None));
        emit!(self, Code::Test_rm8_imm8, Register::DIL, 2);
        emit!(self, Code::Mov_r64_rm64, destination, spare);
        self.assembler.jump_if(ConditionCode::ne, end);
    }

    /// Fills `word` with copies of the element in the accumulator.
    fn repeat_accumulator(&mut self, word: Gpr, size: usize) {
        emit!(self, codes::mov_zero_extended(size), word.widened(size), Gpr::RAX.sized(size));
        if size < WORD {
            let ones = self.borrow_gpr().full();
            emit!(self, Code::Mov_r64_imm64, ones, u64::MAX / (u64::MAX >> (64 - 8 * size)));
            emit!(self, Code::Imul_r64_rm64, word.full(), ones);
        }
    }

    /// Where no mask is in the way, only the data is stored.
    fn word(&mut self, Burst { is_copy, size, value, end }: Burst, store: Store) {
        let (source, destination) = (Address::at(SOURCE), Address::at(DESTINATION));
        let in_full = |this: &mut Self| match is_copy {
            true => this.copy_element(value, WORD, store),
            false => this.store_gpr(destination, value, WORD, store),
        };
        // Narrow elements whose own masks decide are judged one by one, each with its neighbours.
        let is_judged = size < WORD && !matches!(store, Store::Public | Store::Secret);
        let needs_clear_source = is_copy && (is_judged || self.drift_site.is_some());
        if needs_clear_source {
            let margin = if size < 4 { 4 } else { 0 };
            self.jump_if_masked(source.minus(margin), WORD + 2 * margin, end);
        }
        if store == Store::Secret {
            return in_full(self);
        }
        let meets_mask = |this: &mut Self, masked| {
            if is_copy && !needs_clear_source {
                this.jump_if_masked(source, WORD, masked);
            }
            this.jump_if_masked(destination, WORD, masked);
        };
        let plain = |this: &mut Self| {
            if is_copy {
                emit!(this, Code::Mov_r64_rm64, value.full(), source.data());
            }
            emit!(this, Code::Mov_rm64_r64, destination.data(), value.full());
        };
        self.fork(meets_mask, plain, in_full);
    }
}
