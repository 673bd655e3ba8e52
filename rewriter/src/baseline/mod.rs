//! Translates each instruction on its own.
//!
//! The baseline assumes nothing: it computes every tag at run time, and control may enter at any instruction.
//! So it is right and protected on every path, and optimized code can leave for it anywhere. It is slow, and
//! counts how much of it runs.

mod code;
mod overrides;

use cfx_abi::thread::SHARED_MASKS;
use cfx_emit::services::{self, DriftSite};
use cfx_emit::tags::{Slots, store_known};
use cfx_emit::{Emitter, Site};
use cfx_formats::settings::{Masking, Optimize};
use cfx_x86::assembler::Target;
use cfx_x86::flow::goes_on;
use cfx_x86::registers::RegisterSet;
use cranelift_entity::EntityRef;
use iced_x86::InstructionInfoFactory;

use crate::facts::Facts;
use crate::program::Index;
pub use code::{Boundary, Code};
pub use overrides::{Overrides, Replacement};

/// How drift at an instruction is reported. `base` is the address of the baseline.
pub fn drift_site(index: Index, base: u64) -> DriftSite {
    DriftSite::of(index.index(), base)
}

/// Which of the thread's sequences an instruction draws its masks from. Neighbours take different ones.
pub fn sequence_of(index: Index) -> usize {
    index.index() % SHARED_MASKS
}

pub struct Baseline<'a, 'file> {
    pub facts: &'a Facts<'a, 'file>,
    pub masking: &'a Masking,
    /// Where the code will be.
    pub base: u64,
    /// Whether optimized code can be entered at an instruction.
    pub has_faster: &'a dyn Fn(Index) -> bool,
}

impl Baseline<'_, '_> {
    /// The first hot pieces are one for each instruction, in order. Returns those that have no translation.
    pub fn write(&self, code: &mut Code, overrides: &dyn Overrides) -> Vec<Index> {
        let (facts, program) = (self.facts, self.facts.program);
        let (mut untranslated, mut info, mut sample) =
            (Vec::new(), InstructionInfoFactory::new(), None);
        for block in program.blocks.values() {
            let can_count = |index: &Index| !facts.live_before(*index).overlaps(RegisterSet::FLAGS);
            let counted =
                block.iter().find(can_count).filter(|_| self.masking.optimize != Optimize::None);
            for index in block.iter() {
                overrides.mark_entry(&mut code.emitter, index);
                let (known, tags_needed) = (code.emitter.known, facts.tags_needed_before(index));
                code.piece(program.address(index), Some(Boundary { known, tags_needed }), |e| {
                    e.sequence = sequence_of(index);
                    if counted == Some(index) {
                        let sample =
                            *sample.get_or_insert_with(|| e.aside(services::sample_slow_code));
                        services::count_slow_code(
                            e,
                            block.len(),
                            drift_site(index, self.base),
                            |e| e.assembler.jump(sample),
                        );
                    }
                    untranslated.extend(
                        (!self.instruction(e, index, overrides, &mut info)).then_some(index),
                    );
                });
            }
        }
        debug_assert_eq!(code.hot_pieces(), program.instructions.all.len());
        untranslated
    }

    fn instruction(
        &self,
        e: &mut Emitter,
        index: Index,
        overrides: &dyn Overrides,
        info: &mut InstructionInfoFactory,
    ) -> bool {
        let (facts, program) = (self.facts, self.facts.program);
        let instruction = program.instruction(index);
        debug_assert_eq!(e.known, e.known.forgotten());
        if let Some(replacement) = overrides.replacement(index) {
            overrides.replace(e, index);
            if let Replacement::Choice { join, .. } = replacement {
                store_known(e, Slots::REGISTERS);
                e.known = e.known.forgotten();
                e.assembler.jump(Target::Translation(program.address(join)));
            }
            return true;
        }
        let flow = facts.flow(index, instruction, info);
        let site = Site {
            tags_needed: facts.tags_needed_after(index),
            ..Site::new(
                (instruction, program.bytes_of(instruction)),
                facts.effects(index),
                &flow,
                facts.live_after(index),
            )
        };
        let is_translated = overrides.translate(e, index, &site);
        let follows = program.instructions.at(instruction.next_ip()) == Some(index.next());
        if goes_on(instruction) && (!follows || (self.has_faster)(index.next())) {
            e.assembler.jump(Target::Translation(instruction.next_ip()));
        }
        is_translated
    }
}
