//! Recognizes stores that copy memory.

use std::collections::HashSet;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet, Vector};
use crate::code::{Listing, direct_target, falls_through};
use crate::translate::is_plain_move;

/// How far before a store to look for the load of the value that it may copy.
const COPY_DISTANCE: usize = 64;

/// How many instructions to search for a proof that it does.
const PROOF_BUDGET: usize = 512;

/// Whether instruction `index` is a `movs`, or stores a register that a load sets shortly before it.
pub fn looks_like_copy(listing: &Listing<'_>, index: usize) -> bool {
    let store = &listing.instructions.all[index];
    let Some(value) = stored_register(store).map(Register::full_register) else {
        return is_string_copy(store);
    };
    let mut earlier = listing.instructions.all[..index].iter().rev().take(COPY_DISTANCE);
    let source = earlier.find(|instruction| instruction.op0_register().full_register() == value);
    source.is_some_and(|source| moves_data(source, 1))
}

/// The offset from RSP of the slot from which instruction `index` seems to copy a vector.
pub fn frame_source(listing: &Listing<'_>, index: usize) -> Option<i32> {
    let store = &listing.instructions.all[index];
    let value = Vector::containing(store.op1_register()).filter(|_| is_plain_move(store))?;
    let mut earlier = listing.instructions.all[..index].iter().rev().take(COPY_DISTANCE);
    let load = earlier.find(|instruction| {
        Vector::containing(instruction.op0_register()) == Some(value)
            || instruction.op0_register() == Register::RSP
            || instruction.is_stack_instruction()
            || !falls_through(instruction)
    })?;
    let is_from_frame =
        (load.memory_base(), load.memory_index()) == (Register::RSP, Register::None);
    (is_plain_move(load) && is_from_frame && load.op0_register() == store.op1_register())
        .then(|| load.memory_displacement32() as i32)
}

pub fn is_string_copy(instruction: &Instruction) -> bool {
    (instruction.op0_kind(), instruction.op1_kind()) == (OpKind::MemoryESRDI, OpKind::MemorySegRSI)
}

/// Follows a module's direct jumps backward.
pub struct CopyProver<'a, 'file> {
    listing: &'a Listing<'file>,
    /// Pairs of a target's address and a jump's index, sorted.
    jumps: Vec<(u64, usize)>,
    info: InstructionInfoFactory,
}

impl<'a, 'file> CopyProver<'a, 'file> {
    pub fn new(listing: &'a Listing<'file>) -> Self {
        let code = listing.instructions.all[..listing.instructions.swept].iter().enumerate();
        let jumps = code.filter(|(_, instruction)| !instruction.is_call_near());
        let mut jumps: Vec<_> =
            jumps.filter_map(|(index, jump)| Some((direct_target(jump)?, index))).collect();
        jumps.sort_unstable();
        Self { listing, jumps, info: InstructionInfoFactory::new() }
    }

    /// Whether instruction `index` stores, outside the frame, nothing but what was loaded from outside it.
    pub fn only_copies(&mut self, index: usize) -> bool {
        let instruction = &self.listing.instructions.all[index];
        uses_frame(instruction)
            || is_string_copy(instruction)
            || !Effects::of(instruction, &mut self.info).stores
            || stored_register(instruction).is_some_and(|value| self.is_loaded(value, index))
    }

    /// Whether a load is the last to set `value` on every path to instruction `index`.
    fn is_loaded(&mut self, value: Register, index: usize) -> bool {
        let all = &self.listing.instructions.all;
        let general = Gpr::containing(value).map(RegisterSet::gpr);
        let Some(part) = general.or(Vector::containing(value).map(RegisterSet::low_half)) else {
            return false;
        };
        let function = |index: usize| self.listing.functions.containing(all[index].ip());
        let (mut pending, mut seen) = (vec![index], HashSet::new());
        while let Some(at) = pending.pop() {
            // At a function's start the register holds an argument.
            if at == 0 || function(at - 1) != function(at) || seen.len() > PROOF_BUDGET {
                return false;
            }
            let first = self.jumps.partition_point(|(target, _)| *target < all[at].ip());
            let jumps =
                self.jumps[first..].iter().take_while(|(target, _)| *target == all[at].ip());
            let before = Some(at - 1).filter(|before| falls_through(&all[*before]));
            let mut sources = jumps.map(|(_, jump)| *jump).chain(before).peekable();
            // Nothing leads to padding. To anything else, an indirect jump does.
            if sources.peek().is_none() && all[at].mnemonic() != Mnemonic::Nop {
                return false;
            }
            for source in sources.filter(|source| seen.insert(*source)) {
                let setter = &all[source];
                if !Effects::of(setter, &mut self.info).changes.overlaps(part) {
                    pending.push(source);
                } else if !moves_data(setter, 1) || setter.op0_register().size() < value.size() {
                    return false;
                }
            }
        }
        true
    }
}

pub fn uses_frame(instruction: &Instruction) -> bool {
    instruction.is_stack_instruction() || instruction.memory_base() == Register::RSP
}

fn stored_register(store: &Instruction) -> Option<Register> {
    (moves_data(store, 0) && store.op1_kind() == OpKind::Register).then(|| store.op1_register())
}

fn moves_data(instruction: &Instruction, operand: u32) -> bool {
    is_plain_move(instruction)
        && instruction.op_kind(operand) == OpKind::Memory
        && !uses_frame(instruction)
}
