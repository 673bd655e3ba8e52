//! Shortens branches through the words that the loader binds to symbols.

use std::collections::HashMap;

use iced_x86::{Code, Instruction, Mnemonic, OpKind};

use crate::code::registers::{Gpr, RegisterSet};
use crate::code::{Listing, direct_target};

/// A bound word, and the address that it is expected to hold.
#[derive(Clone, Copy)]
pub struct Binding {
    pub word: u64,
    pub function: u64,
}

pub struct Bindings<'a, 'file> {
    listing: &'a Listing<'file>,
    own: HashMap<u64, u64>,
}

impl<'a, 'file> Bindings<'a, 'file> {
    pub fn of(listing: &'a Listing<'file>) -> Self {
        Self { listing, own: listing.module.own_bindings().collect() }
    }

    /// What may stand for instruction `index`, and the binding that this takes for granted.
    pub fn shorten(&self, index: usize) -> (Instruction, Option<Binding>) {
        let original = self.listing.instructions.all[index];
        let is_bound = self.listing.marks(index).is_bound;
        let Some(bound) = self.through_stub(&original).or(is_bound.then_some(original)) else {
            return (original, None);
        };
        // Testing the word takes these.
        let needed = RegisterSet::gpr(Gpr::R11) | RegisterSet::FLAGS;
        let can_test = !self.listing.optimized_live_after(index).overlaps(needed);
        match self.own_binding(&bound).filter(|_| can_test) {
            Some(binding) => (direct_form(bound, binding.function), Some(binding)),
            None => (bound, None),
        }
    }

    /// For a direct call or jump to a stub that only jumps through a bound word: the same through that word.
    fn through_stub(&self, branch: &Instruction) -> Option<Instruction> {
        let instructions = &self.listing.instructions;
        let mut stub = instructions.at(direct_target(branch)?)?;
        if instructions.all[stub].mnemonic() == Mnemonic::Endbr64 {
            stub = instructions.at(instructions.all[stub].next_ip())?;
        }
        let mut jump = instructions.all[stub];
        let is_stub = jump.code() == Code::Jmp_rm64 && self.listing.marks(stub).is_bound;
        jump.set_code(match branch.code() {
            Code::Call_rel32_64 if is_stub => Code::Call_rm64,
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 if is_stub => Code::Jmp_rm64,
            _ => return None,
        });
        jump.set_has_repne_prefix(false);
        jump.set_next_ip(branch.next_ip());
        Some(jump)
    }

    fn own_binding(&self, bound: &Instruction) -> Option<Binding> {
        let word = bound.ip_rel_memory_address();
        let function = *self.own.get(&word)?;
        let is_plain = matches!(bound.code(), Code::Call_rm64 | Code::Jmp_rm64)
            && self.listing.instructions.at(function).is_some();
        is_plain.then_some(Binding { word, function })
    }
}

fn direct_form(mut bound: Instruction, function: u64) -> Instruction {
    let is_call = bound.code() == Code::Call_rm64;
    bound.set_code(if is_call { Code::Call_rel32_64 } else { Code::Jmp_rel32_64 });
    bound.set_op0_kind(OpKind::NearBranch64);
    bound.set_memory_base(iced_x86::Register::None);
    bound.set_near_branch64(function);
    bound
}
