//! A secret branch within a run.

use super::station::{FrameShape, StationCode, deposit, reset_iterations};
use super::workshop::{Work, load_pair, store_pair, workshop};
use super::{abandon_if, between_instructions};
use crate::channels::runs::set_if;
use cfx_abi::linear::{CALL, FRAMES, Frame};
use cfx_emit::memory::masks;
use cfx_emit::{Address, Emitter, emit};
use iced_x86::{Code, ConditionCode};

use cfx_x86::assembler::Target;
use cfx_x86::registers::{Gpr, RegisterSet};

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

/// Goes on at its end, for the way that does not wait.
pub fn fork_run(e: &mut Emitter, fork: &Fork<'_>) {
    let station = fork.station;
    let live = fork.live_after | station.frame.left_in_place;
    let decide = |e: &mut Emitter, real| set_if(e, fork.waits_if, real);
    workshop(e, live, station.saved, decide, |e, work| {
        let Work { frame, real, mask, temp, .. } = work;
        open_frame(e, &station.frame, work);
        if let Some(LoopTest { number, bound }) = fork.loop_test {
            let iterations = field!(frame, Frame, iterations).plus(4 * number).data();
            let within = e.assembler.label();
            emit!(e, Code::Mov_r32_rm32, temp.sized(4), iterations);
            emit!(e, Code::Add_rm32_imm8, temp.sized(4), 1);
            emit!(e, Code::Mov_rm32_r32, iterations, temp.sized(4));
            emit!(e, Code::Cmp_rm32_imm32, temp.sized(4), bound);
            e.assembler.jump_if(ConditionCode::be, Target::Label(within));
            emit!(e, Code::Test_rm32_r32, real.sized(4), real.sized(4));
            fail_if(e, ConditionCode::e, [real, temp]);
            e.leave(Target::Label(station.arrival));
            e.assembler.bind(within);
        }
        load_pair(e, temp, state!(real));
        emit!(e, Code::And_r32_rm32, real.sized(4), temp.sized(4));
        emit!(e, Code::Xor_r32_rm32, temp.sized(4), real.sized(4));
        masks::fresh(e, mask);
        store_pair(e, state!(real), temp, mask);
        deposit(e, station, fork.differing, work);
    });
}

/// Leaves the frame of this call in [`Work::frame`].
fn open_frame(e: &mut Emitter, shape: &FrameShape, Work { frame, temp, .. }: Work) {
    let is_open = e.assembler.label();
    emit!(e, Code::Mov_r64_rm64, frame.full(), state!(frame).data());
    emit!(e, Code::Mov_r32_rm32, temp.sized(4), state!(awaited).data());
    emit!(e, Code::Cmp_rm32_imm32, temp.sized(4), CALL);
    e.assembler.jump_if(ConditionCode::b, Target::Label(is_open));
    emit!(e, Code::Sub_rm64_imm32, frame.full(), shape.size());
    emit!(e, Code::Cmp_rm32_imm32, frame.sized(4), FRAMES.start as u32);
    abandon_if(e, ConditionCode::b);
    emit!(e, Code::Mov_rm32_r32, field!(frame, Frame, awaited).data(), temp.sized(4));
    emit!(e, Code::Mov_rm64_r64, state!(frame).data(), frame.full());
    emit!(e, Code::Mov_rm64_imm32, field!(frame, Frame, occupied).data(), 0);
    (0..shape.loop_tests).for_each(|test| reset_iterations(e, frame, test));

    let lowest = Address::at(Gpr::RSP).minus((shape.red_zone + shape.growth) as usize);
    emit!(e, Code::Mov_r64_rm64, temp.full(), state!(floor).data());
    emit!(e, Code::Mov_rm64_r64, field!(frame, Frame, floor).data(), temp.full());
    emit!(e, Code::Lea_r64_m, temp.full(), lowest.data());
    emit!(e, Code::Cmp_r64_rm64, temp.full(), state!(floor).data());
    emit!(e, Code::Cmova_r64_rm64, temp.full(), state!(floor).data());
    emit!(e, Code::Mov_rm64_r64, state!(floor).data(), temp.full());
    e.assembler.bind(is_open);
}

/// For a secret branch that no path follows where `condition` holds. Goes on at its end.
pub fn forbid(e: &mut Emitter, condition: ConditionCode, live_after: RegisterSet) {
    between_instructions(e, live_after);
    e.scoped(|e| {
        let scratch = [(); 2].map(|()| e.borrow_gpr());
        fail_if(e, condition, scratch);
    });
}

/// Has the run abandoned at its end if `condition` holds and this is the real path. Destroys the two
/// registers, and the flags unless they are live.
pub fn fail_if(e: &mut Emitter, condition: ConditionCode, [fails, temp]: [Gpr; 2]) {
    set_if(e, condition, fails);
    e.scoped(|e| {
        e.borrow_flags();
        load_pair(e, temp, state!(real));
        emit!(e, Code::And_r32_rm32, fails.sized(4), temp.sized(4));
        load_pair(e, temp, state!(failed));
        emit!(e, Code::Or_r32_rm32, fails.sized(4), temp.sized(4));
        masks::fresh(e, temp);
        store_pair(e, state!(failed), fails, temp);
    });
}
