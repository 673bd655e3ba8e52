//! A secret branch within a run.

use cfx_abi::linear::{CALL, FRAMES, Frame};
use iced_x86::{Code, ConditionCode};

use super::station::{FrameShape, StationCode};
use super::workshop::Work;
use crate::assembler::Target;
use crate::code::registers::{Gpr, RegisterSet};
use crate::translate::Translator;
use crate::translate::address::Address;

pub struct Fork<'a> {
    /// Holds if the real path takes the way that has to wait.
    pub waits_if: ConditionCode,
    pub station: &'a StationCode,
    /// The registers in which it may differ from the paths that wait there already.
    pub differing: RegisterSet,
    pub live_after: RegisterSet,
    pub loop_test: Option<LoopTest>,
}

/// The way that waits leaves a loop.
#[derive(Clone, Copy)]
pub struct LoopTest {
    /// Among those of its region.
    pub number: usize,
    /// How often it sends a path round again.
    pub bound: u32,
}

impl Translator {
    /// Goes on at its end, for the way that does not wait.
    pub fn fork_run(&mut self, fork: &Fork<'_>) {
        let station = fork.station;
        let live = fork.live_after | station.frame.left_in_place;
        let decide = |this: &mut Self, real| this.set_if(fork.waits_if, real);
        self.workshop(live, station.saved, decide, |this, work| {
            let Work { frame, real, mask, temp, .. } = work;
            this.open_frame(&station.frame, work);
            if let Some(LoopTest { number, bound }) = fork.loop_test {
                let iterations = field!(frame, Frame, iterations).plus(4 * number).data();
                let within = this.assembler.label();
                emit!(this, Code::Mov_r32_rm32, temp.sized(4), iterations);
                emit!(this, Code::Add_rm32_imm8, temp.sized(4), 1);
                emit!(this, Code::Mov_rm32_r32, iterations, temp.sized(4));
                emit!(this, Code::Cmp_rm32_imm32, temp.sized(4), bound);
                this.assembler.jump_if(ConditionCode::be, Target::Label(within));
                emit!(this, Code::Test_rm32_r32, real.sized(4), real.sized(4));
                this.fail_if(ConditionCode::e, [real, temp]);
                this.leave(Target::Label(station.arrival));
                this.assembler.bind(within);
            }
            this.load_pair(temp, state!(real));
            emit!(this, Code::And_r32_rm32, real.sized(4), temp.sized(4));
            emit!(this, Code::Xor_r32_rm32, temp.sized(4), real.sized(4));
            this.fresh_mask(mask, 8);
            this.store_pair(state!(real), temp, mask);
            this.deposit(station, fork.differing, work);
        });
    }

    /// Leaves the frame of this call in [`Work::frame`].
    fn open_frame(&mut self, shape: &FrameShape, Work { frame, temp, .. }: Work) {
        let is_open = self.assembler.label();
        emit!(self, Code::Mov_r64_rm64, frame.full(), state!(frame).data());
        emit!(self, Code::Mov_r32_rm32, temp.sized(4), state!(awaited).data());
        emit!(self, Code::Cmp_rm32_imm32, temp.sized(4), CALL);
        self.assembler.jump_if(ConditionCode::b, Target::Label(is_open));
        emit!(self, Code::Sub_rm64_imm32, frame.full(), shape.size());
        emit!(self, Code::Cmp_rm32_imm32, frame.sized(4), FRAMES.start as u32);
        self.abandon_if(ConditionCode::b);
        emit!(self, Code::Mov_rm32_r32, field!(frame, Frame, awaited).data(), temp.sized(4));
        emit!(self, Code::Mov_rm64_r64, state!(frame).data(), frame.full());
        emit!(self, Code::Mov_rm64_imm32, field!(frame, Frame, occupied).data(), 0);
        (0..shape.loop_tests).for_each(|test| self.reset_iterations(frame, test));

        let lowest = Address::at(Gpr::RSP).minus((shape.red_zone + shape.growth) as usize);
        emit!(self, Code::Mov_r64_rm64, temp.full(), state!(floor).data());
        emit!(self, Code::Mov_rm64_r64, field!(frame, Frame, floor).data(), temp.full());
        emit!(self, Code::Lea_r64_m, temp.full(), lowest.data());
        emit!(self, Code::Cmp_r64_rm64, temp.full(), state!(floor).data());
        emit!(self, Code::Cmova_r64_rm64, temp.full(), state!(floor).data());
        emit!(self, Code::Mov_rm64_r64, state!(floor).data(), temp.full());
        self.assembler.bind(is_open);
    }

    /// For a secret branch that no path follows where `condition` holds. Goes on at its end.
    pub fn forbid(&mut self, condition: ConditionCode, live_after: RegisterSet) {
        self.between_instructions(live_after);
        self.scoped(|this| {
            let scratch = [(); 2].map(|()| this.borrow_gpr());
            this.fail_if(condition, scratch);
        });
    }

    /// Has the run abandoned at its end if `condition` holds and this is the real path. Destroys the two
    /// registers, and the flags unless they are live.
    pub(in crate::translate) fn fail_if(
        &mut self,
        condition: ConditionCode,
        [fails, temp]: [Gpr; 2],
    ) {
        self.set_if(condition, fails);
        self.scoped(|this| {
            this.borrow_flags();
            this.load_pair(temp, state!(real));
            emit!(this, Code::And_r32_rm32, fails.sized(4), temp.sized(4));
            this.load_pair(temp, state!(failed));
            emit!(this, Code::Or_r32_rm32, fails.sized(4), temp.sized(4));
            this.fresh_mask(temp, 8);
            this.store_pair(state!(failed), fails, temp);
        });
    }
}
