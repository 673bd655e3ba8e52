//! Where paths wait, merge and go on.

use std::mem::offset_of;

use cfx_abi::linear::{Frame, NO_FRAME, Station};
use iced_x86::{Code, ConditionCode, Register};

use super::workshop::{Transfer, Work};
use crate::assembler::{Label, Target};
use crate::code::registers::{Gpr, RegisterSet};
use crate::translate::Translator;
use crate::translate::address::Address;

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

impl Translator {
    /// Goes on at its end if no path waits here or before.
    pub fn arrive(&mut self, station: &StationCode) {
        self.assembler.bind(station.arrival);
        self.between_instructions(station.live | station.frame.left_in_place);
        self.scoped(|this| {
            this.borrow_flags();
            emit!(this, Code::Cmp_rm32_imm8, state!(awaited).data(), station.number as i32);
            this.leave_if(ConditionCode::e, Target::Label(station.merge));
            if station.number > 1 {
                this.leave_if(ConditionCode::b, Target::Label(station.suspension));
            }
        });
    }

    /// Leaves a path with the predicate [`Work::real`] waiting. Those that wait already differ from it only
    /// in the registers `differing`.
    pub(super) fn deposit(&mut self, station: &StationCode, differing: RegisterSet, work: Work) {
        let Work { frame, real, mask, temp, .. } = work;
        let place = |field| station.place(frame, field);
        let (later, done) = (self.assembler.label(), self.assembler.label());
        let (predicate, registers) = (offset_of!(Station, real), offset_of!(Station, registers));
        emit!(self, Code::Mov_r64_rm64, temp.full(), field!(frame, Frame, occupied).data());
        emit!(self, Code::Bts_rm64_imm8, temp.full(), station.number);
        self.assembler.jump_if(ConditionCode::b, Target::Label(later));

        self.set_occupied(temp, work);
        if station.frame.growth > 0 {
            let lowest = Address::at(Gpr::RSP).minus(station.frame.red_zone as usize);
            emit!(self, Code::Lea_r64_m, temp.full(), lowest.data());
            emit!(self, Code::Cmp_r64_rm64, temp.full(), state!(floor).data());
            self.abandon_if(ConditionCode::b);
        }
        emit!(self, Code::Mov_rm64_r64, place(offset_of!(Station, stack)).data(), Register::RSP);
        emit!(self, Code::Mov_r64_rm64, temp.full(), state!(log).data());
        emit!(self, Code::Mov_rm64_r64, place(offset_of!(Station, mark)).data(), temp.full());
        self.transfer(Transfer::Save, station.saved, place(registers), work);
        self.assembler.jump(Target::Label(done));

        self.assembler.bind(later);
        self.expect_stack(station, frame);
        self.transfer(Transfer::Accumulate, station.saved & differing, place(registers), work);
        self.load_pair(temp, place(predicate));
        emit!(self, Code::Or_r32_rm32, real.sized(4), temp.sized(4));
        self.assembler.bind(done);
        self.store_pair(place(predicate), real, mask);
    }

    /// `earlier` are the stations before this one at which paths may be waiting.
    pub fn suspend(&mut self, station: &StationCode, earlier: &[StationCode]) {
        self.assembler.bind(station.suspension);
        self.at_station(station, |this, work| {
            this.load_pair(work.real, state!(real));
            this.fresh_mask(work.mask, 8);
            this.deposit(station, station.saved, work);
        });
        for (position, next) in earlier.iter().enumerate() {
            if position + 1 == earlier.len() {
                self.assembler.jump(Target::Label(next.resumption));
            } else {
                emit!(self, Code::Cmp_rm32_imm8, state!(awaited).data(), next.number as i32);
                self.assembler.jump_if(ConditionCode::e, Target::Label(next.resumption));
            }
        }
    }

    pub fn resume(&mut self, station: &StationCode) {
        self.assembler.bind(station.resumption);
        self.at_station(station, |this, work| {
            let place = |field| station.place(work.frame, field);
            this.settle(place(offset_of!(Station, mark)), work);
            emit!(
                this,
                Code::Mov_r64_rm64,
                Register::RSP,
                place(offset_of!(Station, stack)).data()
            );
            this.transfer(
                Transfer::Restore,
                station.saved,
                place(offset_of!(Station, registers)),
                work,
            );
            this.load_pair(work.real, place(offset_of!(Station, real)));
            this.go_on_from(station, work);
            this.set_occupied(work.temp, work);
        });
        self.assembler.jump(Target::Label(station.onward));
    }

    /// `outside` is the code after the station for when the run has ended.
    pub fn merge_paths(&mut self, station: &StationCode, outside: Target) {
        let (last, has_signal) = (self.assembler.label(), self.assembler.label());
        let onward = Target::Label(station.onward);
        self.assembler.bind(station.merge);
        self.at_station(station, |this, work| {
            let Work { frame, real, temp, .. } = work;
            let place = |field| station.place(frame, field);
            this.expect_stack(station, frame);
            this.settle(place(offset_of!(Station, mark)), work);
            this.load_pair(real, place(offset_of!(Station, real)));
            this.transfer(
                Transfer::Select,
                station.saved,
                place(offset_of!(Station, registers)),
                work,
            );
            this.load_pair(temp, state!(real));
            emit!(this, Code::Or_r32_rm32, real.sized(4), temp.sized(4));
            this.go_on_from(station, work);
            if (station.number as usize) < station.frame.stations {
                emit!(this, Code::Test_rm64_r64, temp.full(), temp.full());
                this.assembler.jump_if(ConditionCode::e, Target::Label(last));
                this.set_occupied(temp, work);
                this.leave(onward);
            }

            this.assembler.bind(last);
            emit!(this, Code::Mov_r64_rm64, temp.full(), field!(frame, Frame, floor).data());
            emit!(this, Code::Mov_rm64_r64, state!(floor).data(), temp.full());
            emit!(this, Code::Mov_r32_rm32, temp.sized(4), field!(frame, Frame, awaited).data());
            emit!(this, Code::Mov_rm32_r32, state!(awaited).data(), temp.sized(4));
            emit!(this, Code::Add_rm64_imm32, frame.full(), station.frame.size());
            emit!(this, Code::Mov_rm64_r64, state!(frame).data(), frame.full());
            emit!(this, Code::Cmp_rm32_imm32, temp.sized(4), NO_FRAME);
            this.leave_if(ConditionCode::ne, onward);
            this.load_pair(temp, state!(failed));
            let failure = this.way_out(this.abandon());
            this.assembler.guard(ConditionCode::ne, failure);
            this.end_run(has_signal);
        });
        self.go_on_after_run(has_signal, outside);
    }

    fn at_station(&mut self, station: &StationCode, body: impl FnOnce(&mut Self, Work)) {
        let live = station.live | station.frame.left_in_place;
        self.workshop(
            live,
            station.saved,
            |_, _| {},
            |this, work| {
                emit!(this, Code::Mov_r64_rm64, work.frame.full(), state!(frame).data());
                body(this, work);
            },
        );
    }

    fn expect_stack(&mut self, station: &StationCode, frame: Gpr) {
        let stack = station.place(frame, offset_of!(Station, stack));
        emit!(self, Code::Cmp_r64_rm64, Register::RSP, stack.data());
        self.abandon_if(ConditionCode::ne);
    }

    /// Makes [`Work::real`] the running path's predicate, and leaves the other occupied stations in
    /// [`Work::temp`].
    fn go_on_from(&mut self, station: &StationCode, work: Work) {
        let Work { frame, real, mask, temp, .. } = work;
        self.fresh_mask(mask, 8);
        self.store_pair(state!(real), real, mask);
        station.loop_tests.iter().for_each(|test| self.reset_iterations(frame, *test));
        emit!(self, Code::Mov_r64_rm64, temp.full(), field!(frame, Frame, occupied).data());
        emit!(self, Code::Btr_rm64_imm8, temp.full(), station.number);
    }

    pub(super) fn reset_iterations(&mut self, frame: Gpr, test: usize) {
        emit!(
            self,
            Code::Mov_rm32_imm32,
            field!(frame, Frame, iterations).plus(4 * test).data(),
            0
        );
    }

    /// Destroys `stations`, which is not zero.
    fn set_occupied(&mut self, stations: Gpr, work: Work) {
        emit!(
            self,
            Code::Mov_rm64_r64,
            field!(work.frame, Frame, occupied).data(),
            stations.full()
        );
        emit!(self, Code::Tzcnt_r64_rm64, stations.full(), stations.full());
        emit!(self, Code::Mov_rm32_r32, state!(awaited).data(), stations.sized(4));
    }
}
