//! Where paths wait, merge and go on.

use super::log::settle;
use super::run::{end_run, go_on_after_run};
use super::workshop::{Transfer, Work, load_pair, store_pair, transfer, workshop};
use super::{abandon_if, between_instructions};
use crate::channels::runs::{abandon, guard};
use cfx_emit::memory::masks;
use cfx_emit::tags::{Knowledge, Secrecy, Slots, store_known};
use cfx_emit::{Address, Emitter, emit};
use std::mem::offset_of;

use cfx_abi::linear::{Frame, NO_FRAME, Station};
use iced_x86::{Code, ConditionCode, Register};

use cfx_x86::assembler::{Label, Target};
use cfx_x86::registers::{Gpr, RegisterSet};

#[derive(Clone, Copy)]
pub struct FrameShape {
    pub stations: usize,
    pub loop_tests: usize,
    pub red_zone: u64,
    /// How far the stack pointer may sink while paths wait.
    pub growth: u64,
    /// The registers that waiting paths count on, and do not save.
    pub left_in_place: RegisterSet,
}

impl FrameShape {
    pub(super) fn size(&self) -> i32 {
        (size_of::<Frame>() + self.stations * size_of::<Station>()) as i32
    }
}

pub struct StationCode {
    pub frame: FrameShape,
    /// From 1, in the order in which paths go on.
    pub number: u32,
    pub live: RegisterSet,
    pub saved: RegisterSet,
    /// What is secret if the run ends here.
    pub results: Slots,
    /// The loop tests that send paths here.
    pub loop_tests: Vec<usize>,
    /// For a path that comes to it.
    pub arrival: Label,
    /// For one that finds paths waiting here and none before, or some before.
    pub merge: Label,
    pub suspension: Label,
    /// Lets those that wait here go on.
    pub resumption: Label,
    /// The code after the station, in the linearized copy.
    pub onward: Label,
}

impl StationCode {
    fn place(&self, frame: Gpr, field: usize) -> Address {
        let start = size_of::<Frame>() + (self.number as usize - 1) * size_of::<Station>();
        Address::in_thread_at(frame).plus(start + field)
    }
}

/// Goes on at its end if no path waits here or before.
pub fn arrive(e: &mut Emitter, station: &StationCode) {
    e.assembler.bind(station.arrival);
    between_instructions(e, station.live | station.frame.left_in_place);
    e.scoped(|e| {
        e.borrow_flags();
        emit!(e, Code::Cmp_rm32_imm8, state!(awaited).data(), station.number as i32);
        e.leave_if(ConditionCode::e, Target::Label(station.merge));
        if station.number > 1 {
            e.leave_if(ConditionCode::b, Target::Label(station.suspension));
        }
    });
}

/// Leaves a path with the predicate [`Work::real`] waiting. Those that wait already differ from it only
/// in the registers `differing`.
pub fn deposit(e: &mut Emitter, station: &StationCode, differing: RegisterSet, work: Work) {
    let Work { frame, real, mask, temp, .. } = work;
    let place = |field| station.place(frame, field);
    let (later, done) = (e.assembler.label(), e.assembler.label());
    let (predicate, registers) = (offset_of!(Station, real), offset_of!(Station, registers));
    emit!(e, Code::Mov_r64_rm64, temp.full(), field!(frame, Frame, occupied).data());
    emit!(e, Code::Bts_rm64_imm8, temp.full(), station.number);
    e.assembler.jump_if(ConditionCode::b, Target::Label(later));

    set_occupied(e, temp, work);
    if station.frame.growth > 0 {
        let lowest = Address::at(Gpr::RSP).minus(station.frame.red_zone as usize);
        emit!(e, Code::Lea_r64_m, temp.full(), lowest.data());
        emit!(e, Code::Cmp_r64_rm64, temp.full(), state!(floor).data());
        abandon_if(e, ConditionCode::b);
    }
    emit!(e, Code::Mov_rm64_r64, place(offset_of!(Station, stack)).data(), Register::RSP);
    emit!(e, Code::Mov_r64_rm64, temp.full(), state!(log).data());
    emit!(e, Code::Mov_rm64_r64, place(offset_of!(Station, mark)).data(), temp.full());
    transfer(e, Transfer::Save, station.saved, place(registers), work);
    e.assembler.jump(Target::Label(done));

    e.assembler.bind(later);
    expect_stack(e, station, frame);
    transfer(e, Transfer::Accumulate, station.saved & differing, place(registers), work);
    load_pair(e, temp, place(predicate));
    emit!(e, Code::Or_r32_rm32, real.sized(4), temp.sized(4));
    e.assembler.bind(done);
    store_pair(e, place(predicate), real, mask);
}

/// `earlier` are the stations before this one at which paths may be waiting.
pub fn suspend(e: &mut Emitter, station: &StationCode, earlier: &[StationCode]) {
    e.assembler.bind(station.suspension);
    at_station(e, station, |e, work| {
        load_pair(e, work.real, state!(real));
        masks::fresh(e, work.mask);
        deposit(e, station, station.saved, work);
    });
    for (position, next) in earlier.iter().enumerate() {
        if position + 1 == earlier.len() {
            e.assembler.jump(Target::Label(next.resumption));
        } else {
            emit!(e, Code::Cmp_rm32_imm8, state!(awaited).data(), next.number as i32);
            e.assembler.jump_if(ConditionCode::e, Target::Label(next.resumption));
        }
    }
}

pub fn resume(e: &mut Emitter, station: &StationCode) {
    e.assembler.bind(station.resumption);
    at_station(e, station, |e, work| {
        let place = |field| station.place(work.frame, field);
        settle(e, place(offset_of!(Station, mark)), work);
        emit!(e, Code::Mov_r64_rm64, Register::RSP, place(offset_of!(Station, stack)).data());
        transfer(e, Transfer::Restore, station.saved, place(offset_of!(Station, registers)), work);
        load_pair(e, work.real, place(offset_of!(Station, real)));
        go_on_from(e, station, work);
        set_occupied(e, work.temp, work);
    });
    e.assembler.jump(Target::Label(station.onward));
}

/// `outside` is the code after the station for when the run has ended.
pub fn merge_paths(e: &mut Emitter, station: &StationCode, outside: Target) {
    let (last, has_signal) = (e.assembler.label(), e.assembler.label());
    let onward = Target::Label(station.onward);
    e.assembler.bind(station.merge);
    at_station(e, station, |e, work| {
        let Work { frame, real, temp, .. } = work;
        let place = |field| station.place(frame, field);
        expect_stack(e, station, frame);
        settle(e, place(offset_of!(Station, mark)), work);
        load_pair(e, real, place(offset_of!(Station, real)));
        transfer(e, Transfer::Select, station.saved, place(offset_of!(Station, registers)), work);
        load_pair(e, temp, state!(real));
        emit!(e, Code::Or_r32_rm32, real.sized(4), temp.sized(4));
        go_on_from(e, station, work);
        if (station.number as usize) < station.frame.stations {
            emit!(e, Code::Test_rm64_r64, temp.full(), temp.full());
            e.assembler.jump_if(ConditionCode::e, Target::Label(last));
            set_occupied(e, temp, work);
            e.leave(onward);
        }

        e.assembler.bind(last);
        emit!(e, Code::Mov_r64_rm64, temp.full(), field!(frame, Frame, floor).data());
        emit!(e, Code::Mov_rm64_r64, state!(floor).data(), temp.full());
        emit!(e, Code::Mov_r32_rm32, temp.sized(4), field!(frame, Frame, awaited).data());
        emit!(e, Code::Mov_rm32_r32, state!(awaited).data(), temp.sized(4));
        emit!(e, Code::Add_rm64_imm32, frame.full(), station.frame.size());
        emit!(e, Code::Mov_rm64_r64, state!(frame).data(), frame.full());
        emit!(e, Code::Cmp_rm32_imm32, temp.sized(4), NO_FRAME);
        e.leave_if(ConditionCode::ne, onward);
        load_pair(e, temp, state!(failed));
        let failure = e.way_out(abandon(e));
        guard(e, ConditionCode::ne, failure);
        let in_run = std::mem::replace(&mut e.known, Knowledge::nothing(false));
        e.known.set(station.results, Secrecy::Secret);
        store_known(e, station.results);
        e.known = in_run;
        end_run(e, has_signal);
    });
    go_on_after_run(e, has_signal, outside);
}

fn at_station(e: &mut Emitter, station: &StationCode, body: impl FnOnce(&mut Emitter, Work)) {
    let live = station.live | station.frame.left_in_place;
    workshop(
        e,
        live,
        station.saved,
        |_, _| {},
        |e, work| {
            emit!(e, Code::Mov_r64_rm64, work.frame.full(), state!(frame).data());
            body(e, work);
        },
    );
}

fn expect_stack(e: &mut Emitter, station: &StationCode, frame: Gpr) {
    let stack = station.place(frame, offset_of!(Station, stack));
    emit!(e, Code::Cmp_r64_rm64, Register::RSP, stack.data());
    abandon_if(e, ConditionCode::ne);
}

/// Makes [`Work::real`] the running path's predicate, and leaves the other occupied stations in
/// [`Work::temp`].
fn go_on_from(e: &mut Emitter, station: &StationCode, work: Work) {
    let Work { frame, real, mask, temp, .. } = work;
    masks::fresh(e, mask);
    store_pair(e, state!(real), real, mask);
    station.loop_tests.iter().for_each(|test| reset_iterations(e, frame, *test));
    emit!(e, Code::Mov_r64_rm64, temp.full(), field!(frame, Frame, occupied).data());
    emit!(e, Code::Btr_rm64_imm8, temp.full(), station.number);
}

pub fn reset_iterations(e: &mut Emitter, frame: Gpr, test: usize) {
    emit!(e, Code::Mov_rm32_imm32, field!(frame, Frame, iterations).plus(4 * test).data(), 0);
}

/// Destroys `stations`, which is not zero.
fn set_occupied(e: &mut Emitter, stations: Gpr, work: Work) {
    emit!(e, Code::Mov_rm64_r64, field!(work.frame, Frame, occupied).data(), stations.full());
    emit!(e, Code::Tzcnt_r64_rm64, stations.full(), stations.full());
    emit!(e, Code::Mov_rm32_r32, state!(awaited).data(), stations.sized(4));
}
