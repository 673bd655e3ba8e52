//! Compiles the rules of [`crate::pointers`] and [`crate::sizes`].

use iced_x86::Register::{EAX, ECX, EDX, RAX, RCX};

use super::Condition::{Above, NotAbove, NotZero, Zero};
use super::loan::{cell, last_tested, masked_bits, offset_bits, origin_bits};
use super::pruning::Variants;
use super::{ADDRESS, Compiler, Host, Label, ORIGINS, TAINT, assembler, at};
use crate::address::Address;
use crate::pointers::{Arithmetic, Operand, Outcome, PointerRule, SMALL};
use crate::registers::Cell;
use crate::sizes::{MUSL_LIMITS, SizeCheck};

pub fn register(operand: Operand) -> Option<Cell> {
    if let Operand::Register(cell) = operand { Some(cell) } else { None }
}

fn set_of(operand: Operand) -> u64 {
    register(operand).map_or(0, Cell::bit)
}

/// For an operand that is no constant.
fn taint_of(operand: Operand) -> assembler::Operand {
    register(operand).map_or(TAINT.into(), |it| cell(it).into())
}

/// The terms of an address that can be an offset pointer by their values.
fn terms(address: &Address) -> Option<[Operand; 2]> {
    let terms = [address.base?, address.index?].map(|it| Operand::Register(it.cell));
    (!address.wraps_at_32_bits).then_some(terms)
}

impl<H: Host> Compiler<'_, H> {
    /// Like [`Self::finish`], for the outcome that the rule gives.
    pub(super) fn compute_pointer(&mut self, rule: PointerRule, variants: &Variants) {
        use Arithmetic::*;
        let output = register(rule.output);
        let is_simple_lea = |address: Address| !address.is_sum() && !address.wraps_at_32_bits;
        match (rule.arithmetic, output) {
            (Mask, Some(output)) => {
                self.finish(variants, Outcome::AsComputed);
                self.code.cmp(cell(output), 1);
                self.code.sbb(EAX, EAX);
                self.code.or(ORIGINS, masked_bits(output.bit()));
                self.code.and(EAX, masked_bits(output.bit()));
                self.code.xor(ORIGINS, EAX);
                self.plain &= !masked_bits(output.bit());
            }
            (Mask | Add([_, Operand::Constant]) | Subtract([_, Operand::Constant]), None) => {
                self.finish(variants, Outcome::AsComputed);
            }
            (Add([_, Operand::Constant]) | Subtract([_, Operand::Constant]), Some(output)) => {
                self.inherit(offset_bits(rule.inputs), output, variants);
            }
            (Copy, Some(output)) if rule.inputs.is_power_of_two() => {
                self.inherit(origin_bits(rule.inputs), output, variants);
            }
            (Lea(address), Some(output)) if is_simple_lea(address) => {
                let base = address.base.map_or(0, |it| it.cell.bit());
                self.inherit(offset_bits(base), output, variants);
            }
            _ => self.decide(rule, variants),
        }
    }

    /// The output gets these origins of one input.
    fn inherit(&mut self, bits: i32, output: Cell, variants: &Variants) {
        let bits = bits & !self.plain;
        let left = output.index() as i32 - bits.trailing_zeros() as i32 % 16;
        if bits == 0 {
            return self.finish(variants, Outcome::AsComputed);
        }
        if left == 0 {
            self.forget_origins(origin_bits(output.bit()) & !bits);
            return self.run(variants);
        }
        // No such rule stores, so its steps leave `rdx` alone.
        self.code.mov(EDX, ORIGINS);
        self.code.and(EDX, bits);
        self.code.shift_left(EDX.full_register(), left);
        self.finish(variants, Outcome::AsComputed);
        self.code.or(ORIGINS, EDX);
        self.plain &= !bits.rotate_left(left as u32 % 32);
    }

    fn decide(&mut self, rule: PointerRule, variants: &Variants) {
        let [rare, usual, offset, other, done] = self.labels();
        let offsets = offset_bits(rule.inputs);
        let (watched, sum) = match rule.arithmetic {
            Arithmetic::Add(terms) | Arithmetic::Subtract(terms) => (offsets, Some(terms)),
            Arithmetic::Lea(address) => (offsets, terms(&address)),
            Arithmetic::Copy => (origin_bits(rule.inputs), None),
            Arithmetic::Subtract32 | Arithmetic::Mask => (offsets, None),
        };
        if sum.is_none() && watched & !self.plain == 0 {
            return self.finish(variants, Outcome::AsComputed);
        }
        self.jump_if_origin(watched, rare);
        if let Some([left, right]) = sum {
            // Two secrets make no offset pointer, and nor do two public values.
            self.code.cmp(taint_of(left), 1);
            self.code.sbb(ECX, ECX);
            self.code.cmp(taint_of(right), 1);
            self.code.adc(ECX, 0);
            self.code.jump_if(NotZero, rare);
        }

        self.code.begin_rare_path(rare);
        let other_outcome = self.branch_on_outcome(rule, [usual, offset, other]);
        self.code.jump(usual);
        let (before, mut after) = (self.plain, -1);
        for (label, outcome) in [(offset, Some(Outcome::OffsetPointer)), (other, other_outcome)] {
            let Some(outcome) = outcome else { continue };
            self.code.bind(label);
            self.finish(variants, outcome);
            self.code.jump(done);
            after &= core::mem::replace(&mut self.plain, before);
        }
        self.code.end_rare_path();

        self.code.bind(usual);
        self.finish(variants, Outcome::AsComputed);
        self.code.bind(done);
        self.plain &= after;
    }

    /// Falls through for the usual outcome too. Returns the outcome that `other` stands for.
    fn branch_on_outcome(&mut self, rule: PointerRule, labels: [Label; 3]) -> Option<Outcome> {
        let [usual, offset, other] = labels;
        match rule.arithmetic {
            Arithmetic::Add([left, right]) => {
                self.jump_if_moves(left, right, offset);
                self.jump_if_moves(right, left, offset);
                None
            }
            Arithmetic::Subtract([left, right]) => {
                let [from_pointer, moved] = self.labels();
                self.jump_if_origin(offset_bits(set_of(right)), other);
                self.jump_if_origin(offset_bits(rule.inputs), from_pointer);
                self.jump_if_moves(left, right, moved);
                self.code.jump(usual);
                self.code.bind(from_pointer);
                self.test_writable(right);
                self.code.jump_if(Zero, other);
                self.jump_if_moves(left, right, offset);
                self.code.jump(usual);
                self.code.bind(moved);
                self.test_writable(right);
                self.code.jump_if(NotZero, offset);
                Some(Outcome::Distance(8))
            }
            Arithmetic::Lea(address) => {
                self.jump_if_offset_pointer(&address, offset);
                None
            }
            Arithmetic::Copy => {
                self.jump_if_origin(masked_bits(rule.inputs), other);
                self.jump_if_secret(rule.inputs, usual);
                if self.rule.load.is_some() {
                    self.code.test(TAINT, TAINT);
                    self.code.jump_if(NotZero, usual);
                }
                self.code.jump(offset);
                Some(Outcome::Masked)
            }
            Arithmetic::Subtract32 => {
                self.code.jump(other);
                Some(Outcome::Distance(4))
            }
            Arithmetic::Mask => None,
        }
    }

    /// See [`Address::is_offset_pointer`].
    pub(super) fn jump_if_offset_pointer(&mut self, address: &Address, to: Label) {
        if let Some([base, index]) = terms(address) {
            self.jump_if_moves(base, index, to);
            if address.scale == 1 {
                self.jump_if_moves(index, base, to);
            }
        } else if address.base.is_some() && !address.wraps_at_32_bits {
            self.jump_if_origin(offset_bits(address.registers), to);
        }
    }

    /// See [`crate::pointers::Term::moves_by`].
    fn jump_if_moves(&mut self, pointer: Operand, offset: Operand, to: Label) {
        let [public, no] = self.labels();
        self.code.cmp(taint_of(offset), 0);
        self.code.jump_if(Zero, public);
        self.code.cmp(taint_of(pointer), 0);
        self.code.jump_if(NotZero, no);
        self.jump_if_origin(masked_bits(set_of(offset)), no);
        self.code.constant(RCX, SMALL);
        self.fetch(offset);
        self.code.add(RAX, RCX);
        self.code.add(RCX, RCX);
        self.code.cmp(RAX, RCX);
        self.code.jump_if(Above, no);
        self.jump_if_origin(offset_bits(set_of(pointer)), to);
        self.test_writable(pointer);
        self.code.jump_if(Zero, to);
        self.code.bind(public);
        self.jump_if_origin(offset_bits(set_of(pointer)), to);
        self.code.bind(no);
    }

    fn fetch(&mut self, operand: Operand) {
        self.code.mov(RAX, register(operand).map_or(at(ADDRESS, 0), |it| self.value(it)));
    }

    fn test_writable(&mut self, operand: Operand) {
        let give_up = self.give_up();
        self.fetch(operand);
        self.host.is_writable(self.code, give_up);
    }

    /// Gives up where a size may become public.
    pub(super) fn check_size(&mut self, check: SizeCheck) {
        let [secret, done] = self.labels();
        self.jump_if_secret(check.registers(), secret);
        self.code.bind(done);
        self.code.begin_rare_path(secret);
        match check {
            SizeCheck::Sign(tested) => {
                self.code.mov(RAX, self.value(tested));
                self.code.mov(last_tested(), RAX);
            }
            SizeCheck::Pad(request) => {
                let give_up = self.give_up();
                self.code.mov(RAX, self.value(request));
                self.code.cmp(RAX, last_tested());
                self.code.jump_if(Zero, give_up);
            }
            SizeCheck::Compare(sides) => {
                let give_up = self.give_up();
                for side in sides {
                    self.code.constant(RAX, *MUSL_LIMITS.end());
                    self.code.sub(RAX, self.value(side));
                    self.code.cmp(RAX, (MUSL_LIMITS.end() - MUSL_LIMITS.start()) as i32);
                    self.code.jump_if(NotAbove, give_up);
                }
            }
        }
        self.rejoin(done);
    }
}
