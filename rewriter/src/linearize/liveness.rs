//! The liveness that one copy of the code goes by.

use iced_x86::InstructionInfoFactory;

use crate::code::Listing;
use crate::code::effects::Effects;
use crate::code::registers::RegisterSet;

#[derive(Clone, Copy)]
pub struct Liveness<'a, 'file> {
    pub listing: &'a Listing<'file>,
    /// The registers of which the code may assume what optimized code does.
    pub assumed: RegisterSet,
}

impl Liveness<'_, '_> {
    pub fn after(&self, index: usize) -> RegisterSet {
        (self.listing.live_after(index) - self.assumed) | self.listing.optimized_live_after(index)
    }

    pub fn before(&self, index: usize) -> RegisterSet {
        self.effects(index).live_before(self.after(index))
    }

    pub fn effects(&self, index: usize) -> Effects {
        Effects::of(&self.listing.instructions.all[index], &mut InstructionInfoFactory::new())
    }
}
