//! What is known of each instruction, from the code around it and from the profile.

mod avx512;
pub mod dataflow;
pub mod definitions;
mod liveness;
mod published;

use std::collections::HashMap;

use cfx_emit::tags::Flow;
use cfx_formats::profile::{ModuleProfile, Site};
use cfx_formats::settings::Masking;
use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet};
use cranelift_entity::{EntitySet, PrimaryMap};
use iced_x86::{Instruction, InstructionInfoFactory};

use crate::program::{FunctionId, Index, Program};

pub struct Facts<'a, 'file> {
    pub program: &'a Program<'file>,
    pub profile: &'a ModuleProfile,
    /// Whether its instructions of AVX-512 are translated.
    pub has_avx512: bool,
    live_after: PrimaryMap<Index, RegisterSet>,
    /// The same, but that a branch needs no tags.
    tags_needed: PrimaryMap<Index, RegisterSet>,
    profiled: EntitySet<FunctionId>,
    size_arguments: HashMap<Index, &'static [Gpr]>,
}

impl<'a, 'file> Facts<'a, 'file> {
    pub fn of(program: &'a Program<'file>, profile: &'a ModuleProfile, masking: &Masking) -> Self {
        let reads = |index: Index| program.effects[index].reads;
        let reads_tags = |index: Index| match program.instruction(index).is_jcc_short_or_near() {
            true => RegisterSet::NONE,
            false => reads(index),
        };
        let mut profiled = EntitySet::new();
        profiled.extend(profile.sites.keys().map(|address| program.functions.containing(*address)));
        let (live_after, tags_needed) =
            (liveness::live_after(program, reads), liveness::live_after(program, reads_tags));
        let size_arguments = published::size_arguments(program);
        let has_avx512 = avx512::is_wanted(program, profile, masking);
        Self { program, profile, has_avx512, live_after, tags_needed, profiled, size_arguments }
    }

    pub fn effects(&self, index: Index) -> Effects {
        self.program.effects[index]
    }

    /// What may be read after the instruction: for a branch or call, at its target.
    pub fn live_after(&self, index: Index) -> RegisterSet {
        self.live_after[index]
    }

    pub fn live_before(&self, index: Index) -> RegisterSet {
        self.effects(index).live_before(self.live_after(index))
            | liveness::read_by_landing_pad(self.program, index)
    }

    /// The registers whose tags may matter after the instruction.
    pub fn tags_needed_after(&self, index: Index) -> RegisterSet {
        self.tags_needed[index]
    }

    pub fn tags_needed_before(&self, index: Index) -> RegisterSet {
        match self.program.instruction(index).is_jcc_short_or_near() {
            true => self.tags_needed[index],
            false => {
                self.effects(index).live_before(self.tags_needed[index])
                    | liveness::read_by_landing_pad(self.program, index)
            }
        }
    }

    /// How tags flow through `instruction`, which is the one at `index` or stands for it.
    pub fn flow(
        &self,
        index: Index,
        instruction: &Instruction,
        info: &mut InstructionInfoFactory,
    ) -> Flow {
        let mut flow = Flow::of(instruction, &self.effects(index), self.tags_needed[index], info);
        published::apply(self, index, &mut flow);
        flow
    }

    /// What the profile saw of it. It lists only instructions that touch memory.
    pub fn site(&self, index: Index) -> Option<&'a Site> {
        self.profile.sites.get(&self.program.address(index))
    }

    /// Whether the profile saw any of its function.
    pub fn is_profiled(&self, index: Index) -> bool {
        self.profiled.contains(self.program.function_of(index))
    }
}
