//! How a run starts, ends and is abandoned.

use super::between_instructions;
use super::log::undo_everything;
use super::workshop::{Transfer, Work, transfer, workshop};
use cfx_emit::memory::masks;
use cfx_emit::services::{DriftSite, call_runtime, report_deviation};
use cfx_emit::{Emitter, emit, thread};
use std::mem::offset_of;

use cfx_abi::linear::{FRAMES, FUEL, LOG, NO_FRAME, Pair, REST_SLOTS, Rest};
use cfx_abi::thread::Service;
use iced_x86::{Code, ConditionCode, MemoryOperand, Register};

use cfx_x86::assembler::{Label, Section, Target};
use cfx_x86::registers::RegisterSet;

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

pub fn start_run(e: &mut Emitter, start: &RunStart) {
    let again = e.assembler.here();
    let [abandoned, deviation, plain, has_no_space] = [(); 4].map(|()| e.assembler.label());
    let saved = start.saved | RegisterSet::FLAGS;
    workshop(
        e,
        start.live_after,
        saved,
        |_, _| {},
        |e, work| {
            emit!(e, Code::Cmp_rm32_imm8, state!(has_space).data(), 0);
            e.leave_if(ConditionCode::e, Target::Label(has_no_space));
            leave_if_resting(e, start, plain);
            reset_state(e, abandoned, work);
            masks::fresh(e, work.mask);
            transfer(e, Transfer::Save, saved, state!(registers), work);
        },
    );
    e.assembler.jump(Target::Label(start.fork));
    serve_between_runs(e, has_no_space, Target::Label(again));

    let has_signal = e.assembler.label();
    e.assembler.bind(abandoned);
    workshop(
        e,
        start.live_after,
        saved,
        |_, _| {},
        |e, work| {
            undo_everything(e, work);
            emit!(e, Code::Mov_r64_rm64, Register::RSP, state!(stack).data());
            transfer(e, Transfer::Restore, saved, state!(registers), work);
            start_rest(e, start, work);
            end_run(e, has_signal);
        },
    );
    go_on_after_run(e, has_signal, Target::Label(deviation));

    e.assembler.bind(deviation);
    between_instructions(e, RegisterSet::ALL);
    report_deviation(e, start.site);
    e.assembler.bind(plain);
    let waits = e.assembler.label();
    e.assembler.jump_if(start.waits_if, Target::Label(waits));
    e.assembler.jump(Target::Translation(start.other_way));
    e.assembler.bind(waits);
    if start.loop_bound.is_some() {
        emit!(e, Code::Mov_rm32_imm32, start.rest(offset_of!(Rest, branch)), 0);
    }
    e.assembler.jump(Target::Translation(start.waiting_way));
}

fn start_rest(e: &mut Emitter, start: &RunStart, Work { temp, .. }: Work) {
    let executions = temp.sized(4);
    emit!(e, Code::Mov_r32_imm32, executions, FUEL);
    emit!(e, Code::Sub_r32_rm32, executions, state!(fuel).data());
    emit!(e, Code::Shr_rm32_imm8, executions, FUEL_FOR_A_REST.ilog2());
    emit!(e, Code::Add_rm32_imm32, executions, start.loop_bound.unwrap_or(0));
    emit!(e, Code::Mov_rm32_r32, start.rest(offset_of!(Rest, executions)), executions);
    emit!(e, Code::Mov_rm32_imm32, start.rest(offset_of!(Rest, branch)), start.name());
}

fn leave_if_resting(e: &mut Emitter, start: &RunStart, plain: Label) {
    let (is_awake, branch) = (e.assembler.label(), start.rest(offset_of!(Rest, branch)));
    emit!(e, Code::Cmp_rm32_imm32, branch, start.name());
    e.assembler.jump_if(ConditionCode::ne, Target::Label(is_awake));
    emit!(e, Code::Sub_rm32_imm8, start.rest(offset_of!(Rest, executions)), 1);
    e.leave_if(ConditionCode::ae, Target::Label(plain));
    emit!(e, Code::Mov_rm32_imm32, branch, 0);
    e.assembler.bind(is_awake);
}

fn reset_state(e: &mut Emitter, abandoned: Label, Work { temp, .. }: Work) {
    // First, so that no signal's handler starts a run of its own meanwhile.
    emit!(e, Code::Mov_rm32_imm32, state!(awaited).data(), NO_FRAME);
    e.assembler.load_address(temp.0, Target::Label(abandoned));
    emit!(e, Code::Mov_rm64_r64, thread!(staging.on_fault).data(), temp.full());
    for (place, offset) in [(state!(frame), FRAMES.end), (state!(log), LOG.start)] {
        emit!(e, Code::Mov_r32_imm32, temp.sized(4), offset as u32);
        emit!(e, Code::Mov_rm64_r64, place.data(), temp.full());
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
        .for_each(|(place, value)| emit!(e, Code::Mov_rm64_imm32, place.data(), value));
    emit!(e, Code::Mov_rm32_imm32, state!(fuel).data(), FUEL);
    emit!(e, Code::Mov_rm64_r64, state!(stack).data(), Register::RSP);
}

/// Comes last in a workshop: from here on a handler may start another run.
pub fn end_run(e: &mut Emitter, has_signal: Label) {
    emit!(e, Code::Mov_rm64_imm32, thread!(staging.on_fault).data(), 0);
    emit!(e, Code::Mov_rm32_imm32, state!(awaited).data(), 0);
    emit!(e, Code::Cmp_rm32_imm8, state!(signal_waits).data(), 0);
    e.leave_if(ConditionCode::ne, Target::Label(has_signal));
}

pub fn go_on_after_run(e: &mut Emitter, has_signal: Label, target: Target) {
    e.assembler.jump(target);
    serve_between_runs(e, has_signal, target);
}

fn serve_between_runs(e: &mut Emitter, start: Label, onward: Target) {
    e.assembler.section = Section::Cold;
    e.assembler.bind(start);
    between_instructions(e, RegisterSet::ALL);
    call_runtime(e, Service::BetweenRuns, None);
    e.assembler.jump(onward);
    e.assembler.section = Section::Hot;
}
