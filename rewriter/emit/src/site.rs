//! One instruction, and what its translation may go by.

use cfx_x86::assembler::Target;
use cfx_x86::effects::Effects;
use cfx_x86::registers::RegisterSet;
use iced_x86::Instruction;

use crate::Emitter;
use crate::memory::MaskShare;
use crate::tags::Flow;

/// What a load is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expect {
    /// Its tags are computed at run time.
    Anything,
    /// A guard leaves by the site's exit if the operand has a mask, or its address a tag.
    NoMask,
    /// The same if either has a tag.
    NoTag,
    /// The operand is known to have no mask, and its address no tag.
    Unmasked,
    /// It counts as secret, whatever its tags.
    Secret,
}

#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub instruction: &'a Instruction,
    pub bytes: &'a [u8],
    pub effects: Effects,
    pub flow: &'a Flow,
    pub live_after: RegisterSet,
    /// The registers whose tags may matter afterwards.
    pub tags_needed: RegisterSet,
    /// Where a direct branch goes.
    pub target: Target,
    /// For a branch through a bound word, the one in which the runtime keeps its [translation](cfx_abi::module::Bound).
    pub binding: Option<Target>,
    pub expect: Expect,
    /// Takes over before the instruction, with the emitter's knowledge as it is there.
    pub exit: Option<Target>,
    /// Whether it is compiled for speed and not for size, and what it learns of tags is kept afterwards.
    pub is_optimized: bool,
    /// Whether a public value that it stores is likely to find a mask there.
    pub meets_masks: bool,
    /// Whether a fault must find its destination as it was.
    pub may_be_caught: bool,
    pub share: Option<MaskShare>,
    /// Registers that nearby instructions use.
    pub busy: RegisterSet,
}

impl<'a> Site<'a> {
    /// One that assumes nothing.
    pub fn new(
        (instruction, bytes): (&'a Instruction, &'a [u8]),
        effects: Effects,
        flow: &'a Flow,
        live_after: RegisterSet,
    ) -> Self {
        Self {
            instruction,
            bytes,
            effects,
            flow,
            live_after,
            tags_needed: live_after,
            binding: None,
            target: Target::Translation(instruction.near_branch_target()),
            expect: Expect::Anything,
            exit: None,
            is_optimized: false,
            meets_masks: false,
            may_be_caught: true,
            share: None,
            busy: RegisterSet::NONE,
        }
    }

    pub fn live_before(&self) -> RegisterSet {
        self.effects.live_before(self.live_after)
    }

    /// Emits the instruction that does the original's work. From here on the flags are its results.
    pub fn execute(&self, e: &mut Emitter, instruction: Instruction) {
        e.assembler.emit(Ok(instruction));
        e.pool.flags_live = self.live_after.overlaps(RegisterSet::FLAGS);
    }
}
