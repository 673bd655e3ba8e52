//! Emits the wide way through a loop over bytes.

use cfx_abi::tags::GRANULE;
use cfx_emit::tags::Flow;
use cfx_emit::{Address, Emitter, Site, emit, instructions, thread};
use cfx_x86::assembler::Target;
use cfx_x86::effects::Effects;
use cfx_x86::registers::RegisterSet;
use iced_x86::{Code, ConditionCode, Encoder, IcedError, Instruction, InstructionInfoFactory};

use super::{Count, Gathering, Stream};
use crate::tier::ir::Step;

impl Gathering {
    /// At the head of the loop, which starts with `steps`. Goes to `narrow` with nothing changed that is live,
    /// or leaves all as it is before the loop's jump.
    pub fn write(&self, e: &mut Emitter, steps: &[Step], narrow: Target) {
        self.test(e, narrow);
        let lane = self.lane.full();
        let run = |e: &mut Emitter, instruction: Result<Instruction, IcedError>| {
            self.translate(e, instruction, steps[0].live_before())
        };
        let mut is_descending = false;
        for (number, stream) in self.streams.iter().enumerate() {
            let Stream { code, lowest, stores, .. } = *stream;
            let is_turned =
                std::mem::replace(&mut is_descending, stream.is_descending) != stream.is_descending;
            if is_turned && number > 0 && code != Code::Mov_r64_rm64 {
                run(e, Instruction::with1(Code::Bswap_r64, lane));
            }
            run(
                e,
                match stores {
                    true => Instruction::with2(code, lowest.data(), lane),
                    false => Instruction::with2(code, lane, lowest.data()),
                },
            );
        }
        match (self.keeps_lane, is_descending) {
            (true, true) => run(
                e,
                Instruction::with2(Code::Movzx_r32_rm8, self.lane.sized(4), self.lane.sized(1)),
            ),
            (true, false) => run(e, Instruction::with2(Code::Shr_rm64_imm8, lane, 56)),
            (false, _) => {}
        }
        for &(register, growth) in &self.growths {
            let grown = Address::at(register).plus(growth as usize);
            run(e, Instruction::with2(Code::Lea_r64_m, register.full(), grown.data()));
        }
        for step in self.counting.iter().map(|at| &steps[*at]) {
            self.translate(e, Ok(step.instruction), step.live_after);
        }
    }

    fn test(&self, e: &mut Emitter, narrow: Target) {
        let scratch = self.lane.full();
        let subtract = |e: &mut Emitter, one: Address, other: Address| {
            emit!(e, Code::Lea_r64_m, scratch, one.minus(other.displacement() as usize).data());
            for term in other.terms().expect("the plan has no scaled index") {
                emit!(e, Code::Sub_r64_rm64, scratch, term.full());
            }
        };
        emit!(e, Code::Cmp_rm8_imm8, thread!(block.alone).data(), 0);
        e.assembler.jump_if(ConditionCode::e, narrow);
        if let Some(Count { larger, smaller, least }) = self.count {
            subtract(e, larger, smaller);
            emit!(e, Code::Cmp_rm64_imm32, scratch, least);
            e.assembler.jump_if(ConditionCode::be, narrow);
        }
        for (number, one) in self.streams.iter().enumerate() {
            for other in self.streams[..number].iter().filter(|other| one.stores || other.stores) {
                subtract(e, one.lowest.plus(GRANULE - 1), other.lowest);
                // The very same bytes, in the same order, each meet the same instructions as they would alone.
                let is_same = (one.is_descending == other.is_descending).then(|| {
                    emit!(e, Code::Cmp_rm64_imm8, scratch, GRANULE as i32 - 1);
                    e.assembler.skip(Some(ConditionCode::e))
                });
                emit!(e, Code::Cmp_rm64_imm8, scratch, 2 * (GRANULE as i32 - 1));
                e.assembler.jump_if(ConditionCode::be, narrow);
                is_same.into_iter().for_each(|skip| e.assembler.land(skip));
            }
        }
    }

    fn translate(
        &self,
        e: &mut Emitter,
        instruction: Result<Instruction, IcedError>,
        live: RegisterSet,
    ) {
        let (mut encoder, mut info) = (Encoder::new(64), InstructionInfoFactory::new());
        let Some(instruction) = instruction.ok().filter(|it| encoder.encode(it, 0).is_ok()) else {
            return e.refuse();
        };
        let (effects, live) =
            (Effects::of(&instruction, &mut info), live | RegisterSet::gpr(self.lane));
        // These are eight bytes, even if they look like a pointer.
        let flow =
            Flow { may_load_pointer: false, ..Flow::of(&instruction, &effects, live, &mut info) };
        let bytes = encoder.take_buffer();
        let site = Site::new((&instruction, &bytes), effects, &flow, live);
        if !instructions::translate(e, &Site { expect: self.expect, is_optimized: true, ..site }) {
            e.refuse();
        }
    }
}
