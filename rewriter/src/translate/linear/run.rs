//! How a run starts, ends and is abandoned.

use std::mem::offset_of;

use cfx_abi::linear::{FRAMES, FUEL, LOG, NO_FRAME, Pair, REST_SLOTS, Rest};
use cfx_abi::thread::Service;
use iced_x86::{Code, ConditionCode, MemoryOperand, Register};

use super::workshop::{Transfer, Work};
use crate::assembler::{Label, Section, Target};
use crate::code::registers::RegisterSet;
use crate::translate::scratch::Pool;
use crate::translate::{DriftSite, Translator};

/// For each such amount of fuel that an abandoned run has burnt, its branch is once taken without a run.
const FUEL_FOR_A_REST: u32 = 1024;

/// A secret branch, met outside a run.
pub struct RunStart {
    pub site: DriftSite,
    pub live_after: RegisterSet,
    /// The live registers that the run may have changed when it is abandoned.
    pub saved: RegisterSet,
    pub loop_bound: Option<u32>,
    /// For the branch in the linearized copy, and as an ordinary one.
    pub fork: Label,
    pub waits_if: ConditionCode,
    pub waiting_way: u64,
    pub other_way: u64,
    /// Reports drift, and then branches as the original does.
    pub deviation: Label,
}

impl RunStart {
    /// Never zero.
    fn name(&self) -> u32 {
        self.site.number + 1
    }

    fn rest(&self, field: usize) -> MemoryOperand {
        state!(rests).plus(self.name() as usize % REST_SLOTS * size_of::<Rest>() + field).data()
    }
}

impl Translator {
    /// For the baseline translation, which also runs where optimized code may not. Goes on at its end if a
    /// run may start.
    pub fn deviate_if_cautious(&mut self, deviation: Label) {
        self.between_instructions(RegisterSet::ALL);
        self.scoped(|this| {
            this.borrow_flags();
            emit!(this, Code::Cmp_rm64_imm8, thread!(block.calls_keeping_vectors).data(), 0);
            this.leave_if(ConditionCode::ne, Target::Label(deviation));
        });
    }

    pub fn start_run(&mut self, start: &RunStart) {
        let again = self.assembler.here();
        let [abandoned, plain, has_no_space] = [(); 3].map(|()| self.assembler.label());
        let saved = start.saved | RegisterSet::FLAGS;
        self.workshop(
            start.live_after,
            saved,
            |_, _| {},
            |this, work| {
                emit!(this, Code::Cmp_rm32_imm8, state!(has_space).data(), 0);
                this.leave_if(ConditionCode::e, Target::Label(has_no_space));
                this.leave_if_resting(start, plain);
                this.reset_state(abandoned, work);
                this.fresh_mask(work.mask, 8);
                this.transfer(Transfer::Save, saved, state!(registers), work);
            },
        );
        self.assembler.jump(Target::Label(start.fork));
        self.serve_between_runs(has_no_space, Target::Label(again));

        let has_signal = self.assembler.label();
        self.assembler.bind(abandoned);
        self.workshop(
            start.live_after,
            saved,
            |_, _| {},
            |this, work| {
                this.undo_everything(work);
                emit!(this, Code::Mov_r64_rm64, Register::RSP, state!(stack).data());
                this.transfer(Transfer::Restore, saved, state!(registers), work);
                this.start_rest(start, work);
                this.end_run(has_signal);
            },
        );
        self.go_on_after_run(has_signal, Target::Label(start.deviation));

        self.assembler.bind(start.deviation);
        self.between_instructions(RegisterSet::ALL);
        self.scoped(|this| {
            this.borrow_flags();
            this.report_deviation(start.site);
        });
        self.assembler.bind(plain);
        let waits = self.assembler.label();
        self.assembler.jump_if(start.waits_if, Target::Label(waits));
        self.assembler.jump(Target::Translation(start.other_way));
        self.assembler.bind(waits);
        if start.loop_bound.is_some() {
            emit!(self, Code::Mov_rm32_imm32, start.rest(offset_of!(Rest, branch)), 0);
        }
        self.assembler.jump(Target::Translation(start.waiting_way));
    }

    fn start_rest(&mut self, start: &RunStart, Work { temp, .. }: Work) {
        let executions = temp.sized(4);
        emit!(self, Code::Mov_r32_imm32, executions, FUEL);
        emit!(self, Code::Sub_r32_rm32, executions, state!(fuel).data());
        emit!(self, Code::Shr_rm32_imm8, executions, FUEL_FOR_A_REST.ilog2());
        emit!(self, Code::Add_rm32_imm32, executions, start.loop_bound.unwrap_or(0));
        emit!(self, Code::Mov_rm32_r32, start.rest(offset_of!(Rest, executions)), executions);
        emit!(self, Code::Mov_rm32_imm32, start.rest(offset_of!(Rest, branch)), start.name());
    }

    fn leave_if_resting(&mut self, start: &RunStart, plain: Label) {
        let (is_awake, branch) = (self.assembler.label(), start.rest(offset_of!(Rest, branch)));
        emit!(self, Code::Cmp_rm32_imm32, branch, start.name());
        self.assembler.jump_if(ConditionCode::ne, Target::Label(is_awake));
        emit!(self, Code::Sub_rm32_imm8, start.rest(offset_of!(Rest, executions)), 1);
        self.leave_if(ConditionCode::ae, Target::Label(plain));
        emit!(self, Code::Mov_rm32_imm32, branch, 0);
        self.assembler.bind(is_awake);
    }

    fn reset_state(&mut self, abandoned: Label, Work { temp, .. }: Work) {
        // First, so that no signal's handler starts a run of its own meanwhile.
        emit!(self, Code::Mov_rm32_imm32, state!(awaited).data(), NO_FRAME);
        self.assembler.load_address(temp.0, Target::Label(abandoned));
        emit!(self, Code::Mov_rm64_r64, thread!(staging.on_fault).data(), temp.full());
        for (place, offset) in [(state!(frame), FRAMES.end), (state!(log), LOG.start)] {
            emit!(self, Code::Mov_r32_imm32, temp.sized(4), offset as u32);
            emit!(self, Code::Mov_rm64_r64, place.data(), temp.full());
        }
        let (mask, masked) = (offset_of!(Pair, mask), offset_of!(Pair, masked));
        let words = [
            (state!(real).plus(mask), 0),
            (state!(real).plus(masked), 1),
            (state!(failed).plus(mask), 0),
            (state!(failed).plus(masked), 0),
            (state!(unsettled), 0),
            (state!(floor), -1),
        ];
        words
            .into_iter()
            .for_each(|(place, value)| emit!(self, Code::Mov_rm64_imm32, place.data(), value));
        emit!(self, Code::Mov_rm32_imm32, state!(fuel).data(), FUEL);
        emit!(self, Code::Mov_rm64_r64, state!(stack).data(), Register::RSP);
    }

    /// Comes last in a workshop: from here on a handler may start another run.
    pub(super) fn end_run(&mut self, has_signal: Label) {
        emit!(self, Code::Mov_rm64_imm32, thread!(staging.on_fault).data(), 0);
        emit!(self, Code::Mov_rm32_imm32, state!(awaited).data(), 0);
        emit!(self, Code::Cmp_rm32_imm8, state!(signal_waits).data(), 0);
        self.leave_if(ConditionCode::ne, Target::Label(has_signal));
    }

    pub(super) fn go_on_after_run(&mut self, has_signal: Label, target: Target) {
        self.assembler.jump(target);
        self.serve_between_runs(has_signal, target);
    }

    fn serve_between_runs(&mut self, start: Label, onward: Target) {
        self.assembler.section = Section::Cold;
        self.assembler.bind(start);
        self.pool = Pool::all_live();
        self.call_runtime(Service::BetweenRuns, None);
        self.assembler.jump(onward);
        self.assembler.section = Section::Hot;
    }
}
