//! One instruction of a trace, as the passes see it.

use iced_x86::{Instruction, InstructionInfoFactory};

use super::bindings::{Binding, Bindings};
use super::tables::Stretches;
use crate::code::Listing;
use crate::code::effects::{Effects, has_plain_effects};
use crate::code::registers::RegisterSet;
use crate::translate::{Address, Class, Hints};
use crate::treatment::{Store, Treatment, Treatments};

#[derive(Clone)]
pub struct Step {
    /// The position in the listing of the instruction that it stands for.
    pub index: usize,
    pub instruction: Instruction,
    pub effects: Effects,
    pub class: Class,
    pub live_after: RegisterSet,
    pub treatment: Treatment,
    pub hints: Hints,
    /// The address of the original instruction before which the program's state is as before this step.
    /// Only at such a boundary can a signal be delivered, or the baseline translation take over.
    pub boundary: Option<u64>,
    /// Whether a fault in it must find the registers as the original has them.
    pub is_pinned: bool,
    /// Addresses that must be those of granules, or the baseline translation takes over before this step.
    pub must_be_aligned: Vec<Address>,
    /// The same for a word whose contents the instruction takes for granted.
    pub must_be_bound: Option<Binding>,
}

impl Step {
    pub fn of(
        index: usize,
        listing: &Listing<'_>,
        treatments: &Treatments<'_, '_>,
        bindings: &Bindings<'_, '_>,
        stretches: &Stretches,
        info: &mut InstructionInfoFactory,
    ) -> Self {
        let (instruction, must_be_bound) = bindings.shorten(index);
        let mut effects = Effects::of(&instruction, info);
        let (class, treatment) = (Class::of(&instruction, &effects), treatments.of(index));
        effects.reads |= treatment.scan.map_or(RegisterSet::NONE, |scan| scan.reads());
        let reads_constant = class == Class::MemoryOperand
            && !effects.stores
            && instruction.is_ip_rel_memory_operand()
            && !instruction.has_segment_prefix()
            && is_constant(listing, instruction.ip_rel_memory_address(), &instruction);
        Self {
            index,
            instruction,
            effects,
            class,
            live_after: listing.optimized_live_after(index),
            treatment,
            hints: Hints {
                is_unmasked: reads_constant,
                table_slot: stretches.slot(index),
                ..Hints::default()
            },
            boundary: Some(listing.instructions.all[index].ip()),
            // Reporting drift starts the instruction again, in the baseline translation.
            is_pinned: listing.marks(index).is_guarded
                || treatment.reports_drift && effects.loads
                || stretches.forgotten_before(index) > 0,
            must_be_aligned: Vec::new(),
            must_be_bound,
        }
    }

    pub fn live_before(&self) -> RegisterSet {
        let live = self.effects.live_before(self.live_after);
        if self.is_pinned { live | RegisterSet::CALLEE_SAVED } else { live }
    }

    pub fn needs_flags_kept(&self) -> bool {
        self.live_before().overlaps(RegisterSet::FLAGS)
    }

    pub fn touches_memory(&self) -> bool {
        self.effects.loads || self.effects.stores
    }

    /// Whether other code runs during it, so that nothing known before it holds afterwards.
    pub fn is_barrier(&self) -> bool {
        match self.class {
            Class::Unchanged | Class::MemoryOperand | Class::Stack => false,
            Class::Inert => {
                self.effects.reads.overlaps(RegisterSet::GPRS) && self.instruction.len() == 7
            }
            Class::Branch => self.touches_memory(),
            _ => true,
        }
    }

    pub fn has_plain_effects(&self) -> bool {
        has_plain_effects(&self.instruction)
    }

    pub fn stores_secret(&self) -> bool {
        self.effects.stores && self.treatment.store == Store::Secret
    }
}

fn is_constant(listing: &Listing<'_>, address: u64, instruction: &Instruction) -> bool {
    let constants = listing.module.constants();
    let end = address.saturating_add(instruction.memory_size().size() as u64);
    constants.start <= address && end <= constants.end
}
