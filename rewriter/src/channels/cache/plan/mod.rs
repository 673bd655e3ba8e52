//! Plans a scan for each access whose address depends on a secret.
//!
//! A plan is a guess at where the access can fall. Translated code tests each address against it, so a
//! wrong one leaves the channel open and raises drift, but computes nothing wrong.

mod extent;
mod numbers;
mod operand;
mod pointers;
mod span;
mod widening;

use std::collections::BTreeMap;

use cfx_abi::layout::PAGE;
use cfx_formats::closing::{Closing, DependenceKind};
use cfx_formats::dependence::{Dependences, SecretAccess};
use iced_x86::{Instruction, Mnemonic};

use super::shape::{Base, Scan, Start, WINDOW};
use crate::facts::Facts;
use crate::facts::definitions::Search;
use crate::program::Index;
use cfx_x86::avx512::is_avx512;
use cfx_x86::classes::Class;
use extent::{Evidence, Extent};

/// The most bytes that a scanned load reads. A signal waits for it, one step at a time.
const LARGEST_LOAD: u32 = 16 << 10;

/// A scanned store uses one mask throughout, which must not meet the same offset in two pages.
const LARGEST_STORE: u32 = PAGE as u32;

/// Why an access stays as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("no scan stands in for {0}")]
    Kind(&'static str),
    #[error("neither the code nor the profile tells which table the address lies in")]
    UnknownTable,
    #[error("its table has {length} bytes, and a scan covers at most {limit}")]
    TooLarge { length: i128, limit: u32 },
    #[error("the instruction leaves too few registers for a scan")]
    NoRegisters,
}

struct Plan {
    scan: Scan,
    evidence: Evidence,
    stores: bool,
}

/// By the address of the instruction.
#[derive(Default)]
pub struct Scans(BTreeMap<u64, Result<Plan, Obstacle>>);

impl Scans {
    pub fn plan(facts: &Facts<'_, '_>, due: &Dependences) -> Self {
        let program = facts.program;
        if due.values().all(|dependence| dependence.access.is_none()) {
            return Self::default();
        }
        let objects = widening::Objects::of(program.module);
        let plans = due.iter().filter_map(|(address, dependence)| {
            let (access, index) = (dependence.access?, program.instructions.at(*address)?);
            Some((*address, plan(facts, &objects, index, &access)))
        });
        Self(plans.collect())
    }

    pub fn at(&self, address: u64) -> Option<Scan> {
        Some(self.0.get(&address)?.as_ref().ok()?.scan)
    }

    pub fn all(&self) -> impl Iterator<Item = (u64, Scan)> {
        self.0.iter().filter_map(|(address, plan)| Some((*address, plan.as_ref().ok()?.scan)))
    }

    /// `lacks_registers` says that the translator could not write the scan.
    pub fn closing(&self, address: u64, lacks_registers: bool) -> Option<Closing> {
        let plan = self.0.get(&address)?.as_ref();
        let plan = if lacks_registers { Err(&Obstacle::NoRegisters) } else { plan };
        Some(Closing {
            address,
            kind: DependenceKind::Address,
            is_closed: plan.is_ok(),
            detail: plan.map_or_else(Obstacle::to_string, Plan::describe),
        })
    }
}

impl Plan {
    fn describe(&self) -> String {
        let extent = match self.evidence {
            Evidence::Code => "the range that the code allows",
            Evidence::Profile => "a guarded range from the profile",
        };
        let condition = if self.stores { ", while the process has one thread" } else { "" };
        format!("a scan of {} bytes, {extent}{condition}", self.scan.length())
    }
}

fn plan(
    facts: &Facts<'_, '_>,
    objects: &widening::Objects,
    index: Index,
    access: &SecretAccess,
) -> Result<Plan, Obstacle> {
    let mut search = Search::new(facts);
    let (instruction, effects) = (search.instruction(index), search.effects(index));
    let class = Class::of(instruction, &effects);
    if let Some(kind) = unscannable(instruction, class) {
        return Err(Obstacle::Kind(kind));
    }
    let stores = effects.stores && class == Class::MemoryOperand;
    let mut obstacle = Obstacle::UnknownTable;
    for extent in extent::candidates(&mut search, objects, index, access, stores) {
        match fit(&extent, instruction.memory_size().size() as u32, stores) {
            Ok(scan) => return Ok(Plan { scan, evidence: extent.evidence, stores }),
            Err(reason) => obstacle = reason,
        }
    }
    Err(obstacle)
}

#[cfg(test)]
pub fn is_scannable(instruction: &Instruction, effects: &cfx_x86::effects::Effects) -> bool {
    unscannable(instruction, Class::of(instruction, effects)).is_none()
}

fn unscannable(instruction: &Instruction, class: Class) -> Option<&'static str> {
    let size = instruction.memory_size().size();
    let is_narrow = instruction.memory_base().is_gpr32() || instruction.memory_index().is_gpr32();
    Some(match class {
        _ if is_avx512(instruction) => "an instruction of AVX-512",
        Class::Atomic => "an atomic instruction",
        Class::String => "a string instruction",
        Class::Partial => "a gather or a masked move",
        Class::Branch => "an indirect branch, whose target shows in any case",
        Class::MemoryOperand | Class::Stack if is_narrow => "an address of 32 bits",
        Class::MemoryOperand if !size.is_power_of_two() || size > WINDOW as usize => {
            "an x87 operand of this size"
        }
        Class::MemoryOperand => return None,
        Class::Stack if instruction.mnemonic() == Mnemonic::Push && size > 0 => return None,
        _ => "an instruction of this kind",
    })
}

fn fit(extent: &Extent, size: u32, stores: bool) -> Result<Scan, Obstacle> {
    /// Keeps every displacement of a scan within 32 bits.
    const WIDEST: i128 = 1 << 24;
    const FURTHEST: i128 = i32::MAX as i128 - 2 * WIDEST;
    let Extent { start, offsets, .. } = *extent;
    let stride = 1 << offsets.fixed_bits.min(WIDEST.ilog2());
    // The largest elements take two passes, and those that may straddle two windows twice as many.
    let limit = match (stores, stride < size) {
        (true, _) => LARGEST_STORE / size.div_ceil(WINDOW / 2),
        (false, true) => LARGEST_LOAD / size.div_ceil(WINDOW / 2) / 2,
        (false, false) => LARGEST_LOAD,
    };
    let too_large = Obstacle::TooLarge { length: offsets.width() + i128::from(size), limit };
    if offsets.width() >= WIDEST {
        return Err(too_large);
    }
    if offsets.least.abs() > FURTHEST {
        return Err(Obstacle::UnknownTable);
    }
    let scan = Scan {
        start: Start { displacement: offsets.least as i32, ..start },
        last: offsets.width() as u32,
        stride,
        size,
    };
    let length = if stores { scan.length() } else { scan.loaded() };
    if length <= limit { Ok(scan) } else { Err(too_large) }
}
