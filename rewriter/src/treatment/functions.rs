//! What the code and the profile say about each function.

use std::collections::BTreeMap;

use cfx_formats::profile::Site;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::copies::{CopyProver, looks_like_copy};
use crate::code::{Listing, direct_target, is_call};

#[derive(Clone, Copy, Default)]
pub struct Function {
    pub is_profiled: bool,
    /// It touched a secret, or one that did jumps into it. Its unprofiled stores are masked.
    pub handles_secrets: bool,
    /// The same for copying a secret, as long as it calls nothing, like `memcpy`.
    pub copies_secrets: bool,
    /// Data that drifted may reach it, so all its stores are masked.
    pub may_get_drift: bool,
    /// So are those of the functions that it calls, and more drift in it would say nothing new.
    pub follows_drift: bool,
    /// It has an atomic instruction, a fence or a spin loop, so its plain stores may be atomic too.
    pub synchronizes: bool,
    /// It stores nothing else outside its frame, and is one that copies secrets or jumps into one.
    pub is_copy_routine: bool,
    calls: bool,
    /// The lowest offset from RSP whose address it takes.
    escaping_frame: Option<i64>,
}

impl Function {
    /// Whether the operand is a frame slot that no other thread knows of.
    pub fn is_private_slot(&self, instruction: &Instruction) -> bool {
        instruction.is_stack_instruction()
            || instruction.memory_base() == Register::RSP
                && self.escaping_frame.is_none_or(|escaping| {
                    instruction.memory_index() == Register::None
                        && (instruction.memory_displacement64() as i64) < escaping
                })
    }
}

/// One entry for each function of the listing, by its number.
pub fn survey(listing: &Listing<'_>, sites: &BTreeMap<u64, Site>) -> Vec<Function> {
    let number = |address| listing.functions.containing(address);
    let mut functions = vec![Function::default(); number(u64::MAX) + 1];
    for (address, site) in sites {
        let function = &mut functions[number(*address)];
        function.is_profiled = true;
        if site.secret_loads > 0 || site.secret_stores > 0 {
            function.handles_secrets = true;
            function.copies_secrets |= listing
                .instructions
                .at(*address)
                .is_some_and(|index| looks_like_copy(listing, index));
        }
    }

    let code = &listing.instructions.all[..listing.instructions.swept];
    for instruction in code {
        let function = &mut functions[number(instruction.ip())];
        function.calls |= is_call(instruction);
        function.synchronizes |= synchronizes(instruction);
        if let Some(offset) = frame_address_taken(instruction) {
            function.escaping_frame = Some(function.escaping_frame.unwrap_or(offset).min(offset));
        }
    }

    // Compilers split functions, and hand-written ones share their tails.
    let jumps: Vec<(usize, usize)> = code
        .iter()
        .filter(|instruction| !instruction.is_call_near())
        .filter_map(|jump| Some((number(jump.ip()), number(direct_target(jump)?))))
        .filter(|(from, to)| from != to)
        .collect();
    let observed = functions.clone();
    for &(from, to) in &jumps {
        functions[to].handles_secrets |= observed[from].handles_secrets;
        functions[to].copies_secrets |= observed[from].copies_secrets;
    }
    for function in &mut functions {
        function.copies_secrets &= !function.calls;
    }
    find_copy_routines(listing, &jumps, &mut functions);
    functions
}

fn find_copy_routines(listing: &Listing<'_>, jumps: &[(usize, usize)], functions: &mut [Function]) {
    if !functions.iter().any(|function| function.copies_secrets) {
        return;
    }
    for function in functions.iter_mut() {
        function.is_copy_routine = function.copies_secrets;
    }
    // What such a function loads before its jump may be stored after it.
    for &(from, to) in jumps {
        functions[from].is_copy_routine |= functions[to].copies_secrets && !functions[from].calls;
    }
    let mut prover = CopyProver::new(listing);
    let code = &listing.instructions.all[..listing.instructions.swept];
    for (index, instruction) in code.iter().enumerate() {
        let function = &mut functions[listing.functions.containing(instruction.ip())];
        function.is_copy_routine = function.is_copy_routine && prover.only_copies(index);
    }
}

fn synchronizes(instruction: &Instruction) -> bool {
    instruction.has_lock_prefix()
        || matches!(instruction.mnemonic(), Mnemonic::Pause | Mnemonic::Mfence)
        || instruction.mnemonic() == Mnemonic::Xchg && instruction.op0_kind() == OpKind::Memory
}

fn frame_address_taken(instruction: &Instruction) -> Option<i64> {
    match instruction.mnemonic() {
        _ if instruction.op0_register() == Register::RSP => None,
        Mnemonic::Lea if instruction.memory_base() == Register::RSP => {
            Some(instruction.memory_displacement64() as i64)
        }
        _ if instruction.op1_register() == Register::RSP => Some(0),
        _ => None,
    }
}
