//! What the optimizer has found out about an instruction from those around it.

use super::TableSlot;
use crate::code::registers::RegisterSet;

#[derive(Clone, Copy, Debug, Default)]
pub struct Hints {
    /// Its memory operand, or the slot that it pushes, has no mask.
    pub is_unmasked: bool,
    /// For a push: first clear the masks of this many bytes, for it and the pushes that follow.
    pub clears_below_stack: usize,
    /// For a secret store. One that is narrower than a granule is alone in its group.
    pub share: Option<MaskShare>,
    /// For a scanned load that may remember that its table has no masks.
    pub table_slot: Option<TableSlot>,
    /// Registers that nearby instructions use.
    pub busy: RegisterSet,
}

/// A store that shares its mask with others, none of which goes to the same address.
#[derive(Clone, Copy, Debug)]
pub struct MaskShare {
    /// Which of the thread's shared masks it uses.
    pub slot: usize,
    /// Whether it starts its group, and so draws that mask.
    pub draws: bool,
    /// Whether its address is known to be that of a granule.
    pub is_aligned: bool,
}
