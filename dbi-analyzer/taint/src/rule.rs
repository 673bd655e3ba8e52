//! What one instruction does to taint, in the form in which it is kept between executions.

use alloc::boxed::Box;
use alloc::vec::Vec;

use crate::address::Address;
use crate::comparison::Comparison;
use crate::lanes::BitRule;
use crate::masked::{Gather, MaskedMove};
use crate::merge::Merge;
use crate::pointers::PointerRule;
use crate::registers::Place;
use crate::sightings::Watch;
use crate::sizes::SizeCheck;
use crate::steps::Steps;
use crate::strings::StringOperation;

/// A rule does not depend on its instruction's address, so equal bytes can share one.
#[derive(Debug)]
pub struct Rule {
    pub(crate) action: Action,
    pub(crate) load: Option<Address>,
    pub(crate) store: Option<Address>,
    /// The operand whose address a secret could decide, unless the action reports that by itself.
    pub(crate) steerable: Option<Address>,
    /// The set of registers that `steerable` is computed from.
    pub(crate) address_registers: u64,
    pub(crate) watch: Option<Watch>,
    pub(crate) comparison: Option<Comparison>,
    pub(crate) pointer: Option<PointerRule>,
    pub(crate) bits: Option<BitRule>,
    pub(crate) size_check: Option<SizeCheck>,
    /// The set of registers that `size_check` looks at.
    pub(crate) size_registers: u64,
    /// For steps that touch no memory, the set of cells that they name. While [`crate::Registers::any_steers`]
    /// denies these, the rule does nothing.
    pub concerns: Option<u64>,
    /// The general registers whose values the rule needs, as bits by register number.
    pub needed_registers: u16,
    /// The general registers that the instruction may change.
    pub changed_registers: u16,
    pub touches_memory: bool,
    /// Whether the rule must be applied just before its instruction, because that writes memory or the
    /// rule needs more than general registers. Other rules can wait, in order, for the next urgent one.
    pub is_urgent: bool,
    /// Whether the store is part of a locked read-modify-write.
    pub is_atomic: bool,
}

#[derive(Debug)]
pub(crate) enum Action {
    Steps(Steps),
    Shift(Box<VariableShift>),
    String(Box<StringOperation>),
    MaskedMove(MaskedMove),
    Gather(Gather),
    Merge(Merge),
    /// `xsave` and its kin, which take their components from `eax`, or else `fxsave`.
    SaveState {
        extended: bool,
    },
    RestoreState {
        extended: bool,
    },
    /// The steps treat the random number as the loaded operand.
    Random(Steps),
    Classify {
        secret: bool,
    },
}

/// A shift or rotation by a register, which moves whole bytes for some counts.
#[derive(Debug)]
pub(crate) struct VariableShift {
    pub count: Place,
    pub count_mask: u64,
    /// For the public counts 0, 8, 16 and so on.
    pub by_bytes: Vec<Steps>,
    pub otherwise: Steps,
}
