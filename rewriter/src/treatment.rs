//! The one place that decides how each instruction is treated.
//!
//! Every choice here is right on every path. A wrong guess costs time, or leaves a store unmasked.

use std::collections::{BTreeMap, HashSet};

use cfx_formats::profile::Site;
use cfx_formats::settings::{Level, Masking};
use iced_x86::{Code, Instruction, OpKind, Register};

use crate::code::{Listing, direct_target};
use crate::translate::is_plain_move;

/// How far before a store to look for the load of the value that it copies.
const COPY_DISTANCE: usize = 64;

/// A push that ran less often than this is cheap to mask, and was not seen enough to be trusted.
const TELLING_EXECUTIONS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Zero the mask.
    Public,
    /// Draw a fresh mask.
    Secret,
    /// As `Public`, but a store that meets a mask in what it loads, or in a granule that it would
    /// split, draws a fresh one.
    LikeSource,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Treatment {
    /// Whether loads are likely to meet a mask. If not, unmasking may be moved off the usual path.
    pub expects_masks: bool,
    pub store: Store,
}

pub struct Treatments<'a, 'file> {
    listing: &'a Listing<'file>,
    sites: &'a BTreeMap<u64, Site>,
    masking: &'a Masking,
    /// Functions that touched a secret, and those that they jump into.
    handles_secrets: HashSet<usize>,
    /// The same for functions that copied a secret, as long as they call nothing, like `memcpy`.
    copies_secrets: HashSet<usize>,
}

impl<'a, 'file> Treatments<'a, 'file> {
    pub fn new(
        listing: &'a Listing<'file>,
        sites: &'a BTreeMap<u64, Site>,
        masking: &'a Masking,
    ) -> Self {
        let secret_sites =
            || sites.iter().filter(|(_, site)| site.secret_loads > 0 || site.secret_stores > 0);
        let touched: HashSet<usize> =
            secret_sites().map(|(address, _)| function_of(listing, *address)).collect();
        let copies = secret_sites().filter_map(|(address, _)| listing.instructions.at(*address));
        let copies = copies.filter(|index| is_copy(listing, *index));
        let copied = copies.map(|index| function_of(listing, listing.instructions.all[index].ip()));

        let handles_secrets = with_jump_targets(listing, touched);
        let mut copies_secrets = with_jump_targets(listing, copied.collect());
        for instruction in &listing.instructions.all[..listing.instructions.swept] {
            if instruction.is_call_near() || instruction.is_call_near_indirect() {
                copies_secrets.remove(&function_of(listing, instruction.ip()));
            }
        }
        Self { listing, sites, masking, handles_secrets, copies_secrets }
    }

    pub fn site(&self, instruction: &Instruction) -> Option<&Site> {
        self.sites.get(&instruction.ip())
    }

    /// Whether the profile saw this site store a secret, or split a granule that held one.
    pub fn saw_secret_store(&self, site: &Site) -> bool {
        let splits = match self.masking.level {
            Level::Fast => 0,
            Level::Enhanced => site.splits32,
            Level::Max => site.splits64,
        };
        site.secret_stores > 0 || splits > 0
    }

    pub fn of(&self, index: usize) -> Treatment {
        if self.masking.mask_everything {
            return Treatment { expects_masks: true, store: Store::Secret };
        }
        let instruction = &self.listing.instructions.all[index];
        let function = function_of(self.listing, instruction.ip());
        let site = self.site(instruction);
        let is_secret = match site {
            Some(site) if self.saw_secret_store(site) => true,
            // A prologue saves its callers' registers, and a few runs say little about all callers.
            _ if instruction.code() == Code::Push_r64 && !self.handles_secrets.is_empty() => {
                site.is_none_or(|site| site.executions < TELLING_EXECUTIONS)
            }
            // Which path of a copy routine runs depends on the length, not on what is copied.
            Some(_) => self.copies_secrets.contains(&function) && is_copy(self.listing, index),
            None => self.handles_secrets.contains(&function),
        };
        let store = if is_secret { Store::Secret } else { Store::LikeSource };
        Treatment { expects_masks: site.is_some_and(|site| site.secret_loads > 0), store }
    }
}

/// Compilers split functions, and hand-written ones share their tails.
fn with_jump_targets(listing: &Listing<'_>, functions: HashSet<usize>) -> HashSet<usize> {
    let jumps = listing.instructions.all[..listing.instructions.swept]
        .iter()
        .filter(|it| !it.is_call_near());
    let targets = jumps.filter_map(|jump| {
        direct_target(jump).filter(|_| functions.contains(&function_of(listing, jump.ip())))
    });
    targets.map(|target| function_of(listing, target)).chain(functions.iter().copied()).collect()
}

fn function_of(listing: &Listing<'_>, address: u64) -> usize {
    listing.functions.containing(address)
}

/// Whether instruction `index` stores a register that was last set by a load, the stack aside.
fn is_copy(listing: &Listing<'_>, index: usize) -> bool {
    let moves_data = |instruction: &Instruction, operand: u32| {
        is_plain_move(instruction)
            && instruction.op_kind(operand) == OpKind::Memory
            && instruction.memory_base() != Register::RSP
    };
    let store = &listing.instructions.all[index];
    if !moves_data(store, 0) || store.op1_kind() != OpKind::Register {
        return false;
    }
    let value = store.op1_register().full_register();
    let mut earlier = listing.instructions.all[..index].iter().rev().take(COPY_DISTANCE);
    let source = earlier.find(|instruction| {
        instruction.op0_kind() == OpKind::Register
            && instruction.op0_register().full_register() == value
    });
    source.is_some_and(|source| moves_data(source, 1))
}
