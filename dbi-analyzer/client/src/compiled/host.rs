//! The process as the compiler of one segment sees it.

use core::mem::offset_of;

use cfx_journal::records::Site;
use cfx_taint::compile::Condition::{Above, Below};
use cfx_taint::compile::{ACCESS_LENS, Assembler, Errand, Host, Label, TAINT, at};
use iced_x86::MemoryOperand;
use iced_x86::Register::{self, EAX, RAX, RCX};

use super::handover::{ADDRESS_IS_REPORTED, STORE_IS_LEFT};
use super::{Routines, callout, loads, stores};
use crate::code::segment::Segment;
use crate::thread::{Slots, segment_base_operand, slot_operand};

pub struct SegmentHost<'a> {
    pub segment: &'static Segment,
    pub routines: &'a Routines,
}

impl SegmentHost<'_> {
    /// Points `rax` at the rule's entry in the journal.
    fn name_site(&self, code: &mut Assembler, position: usize) {
        let site = self.segment.site(&self.segment.operations[position]);
        code.constant(RAX, core::ptr::from_ref(site) as u64);
    }

    fn stop(&self, code: &mut Assembler, stop: u64) {
        code.constant(RCX, stop);
        code.jump_to(self.routines.give_up);
    }
}

fn for_len(routines: &[u64; ACCESS_LENS.len()], len: u32) -> u64 {
    routines[len.ilog2() as usize]
}

impl Host for SegmentHost<'_> {
    fn instruction_address(&self, position: usize) -> u64 {
        self.segment.operations[position].address
    }

    fn general(&self, position: usize, number: usize) -> MemoryOperand {
        let capture = self.segment.operations[position].slot_of(number);
        slot_operand(offset_of!(Slots, captures) + 8 * capture)
    }

    fn segment_base(&self, segment: Register) -> MemoryOperand {
        segment_base_operand(segment)
    }

    fn give_up(&self, code: &mut Assembler, position: usize, is_address_reported: bool) {
        let reported = if is_address_reported { ADDRESS_IS_REPORTED } else { 0 };
        self.stop(code, (position as u64 + 1) | reported);
    }

    fn send(&self, code: &mut Assembler, position: usize, errand: Errand) {
        callout::send(code, position, errand);
    }

    fn load(&self, code: &mut Assembler, _: usize, len: u32, give_up: Label) {
        loads::load(code, len, give_up);
    }

    fn look_up(&self, code: &mut Assembler, len: u32, give_up: Label) {
        code.call(for_len(&self.routines.look_up, len));
        code.jump_if(Below, give_up);
    }

    fn count_load(&self, code: &mut Assembler, position: usize) {
        self.name_site(code, position);
        stores::count_unless_zero(code, at(RAX, offset_of!(Site, secret_loads) as i64), TAINT);
    }

    fn store(&self, code: &mut Assembler, position: usize, len: u32) {
        let left = code.label();
        self.name_site(code, position);
        code.call(for_len(&self.routines.store, len));
        code.jump_if(Below, left);
        if self.segment.operations[position].is_spill {
            stores::note_unused_mask(code, len);
        }
        code.begin_rare_path(left);
        self.stop(code, STORE_IS_LEFT | u64::from(len));
        code.end_rare_path();
    }

    fn is_writable(&self, code: &mut Assembler, give_up: Label) {
        code.call(self.routines.is_writable);
        code.cmp(EAX, loads::WRITABLE);
        code.jump_if(Above, give_up);
    }
}
