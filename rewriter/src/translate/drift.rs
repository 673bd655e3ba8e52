//! Reports unprofiled loads that meet a mask, each once.
//!
//! Every instruction has a flag, a byte in the shadow of the module's translated code. While it is zero,
//! a load that meets a mask asks the runtime, which records the event, sets the flag and starts the
//! instruction again.

use cfx_abi::thread::Service;
use iced_x86::{Code, Register};

use super::Translator;
use super::address::Address;
use super::scratch::Pool;
use crate::assembler::{Label, Section, Target};
use crate::code::registers::Gpr;

/// The instruction being translated, if it reports drift.
#[derive(Clone, Copy)]
pub struct DriftSite {
    /// Its position in the module's origins.
    pub number: u32,
    /// The address whose mask is its flag.
    pub flag: u64,
}

impl DriftSite {
    /// For the instruction at `index` in a listing whose translation starts at `base`.
    pub fn of(index: usize, base: u64) -> Self {
        Self { number: index as u32, flag: base + index as u64 }
    }
}

impl Translator {
    /// Whether the instruction reports drift, and has so far borrowed nothing that starting it again would lose.
    pub(super) fn can_report_drift(&self) -> bool {
        self.drift_site.is_some() && self.undo.is_empty()
    }

    /// For the start of a rare path. Destroys `spare`, or without one the flags.
    pub(super) fn report_drift(&mut self, spare: Option<Gpr>) {
        let Some(site) = self.drift_site.filter(|_| self.can_report_drift()) else {
            return;
        };
        let flag = Address::new(Register::RIP, Register::None, 1, site.flag as i64);
        let reported = self.assembler.label();
        self.jump_if_masked_with(spare, flag, 1, Target::Label(reported));
        emit!(self, Code::Mov_rm32_imm32, thread!(staging.drift_site).data(), site.number);
        let entry = self.drift_entry.expect("`prepare_for_drift` comes before each site");
        self.assembler.jump(Target::Label(entry));
        self.assembler.bind(reported);
    }

    /// Reports that a guard of `site` has failed, unless that is known, and goes on. Keeps the registers
    /// and destroys the flags.
    pub(super) fn report_deviation(&mut self, site: DriftSite) {
        let flag = Address::new(Register::RIP, Register::None, 1, site.flag as i64);
        let reported = self.assembler.label();
        self.jump_if_masked(flag, 1, Target::Label(reported));
        emit!(self, Code::Mov_rm32_imm32, thread!(staging.drift_site).data(), site.number);
        self.call_runtime(Service::Deviation, None);
        self.assembler.bind(reported);
    }

    /// Reports a mask on the operand, for an instruction whose translation does not test for one. Where
    /// that would take a spill, the function's other loads have to do.
    pub(super) fn watch_for_drift(&mut self, address: Address, size: usize, spare: Option<Gpr>) {
        if !self.can_report_drift() || self.pool.flags_live && spare.is_none() {
            return;
        }
        let spare = spare.filter(|_| self.pool.flags_live);
        let piece = 1 << size.clamp(1, 8).ilog2();
        let ends = if size > piece { &[0, size - piece][..] } else { &[0] };
        let test = |this: &mut Self, masked| {
            for offset in ends {
                this.jump_if_masked_with(spare, address.plus(*offset), piece, masked);
            }
        };
        self.fork(test, |_| {}, |this| this.report_drift(spare));
    }

    /// Emits the module's one way into the runtime, which never comes back to it.
    pub(super) fn prepare_for_drift(&mut self) -> Label {
        self.assembler.section = Section::Cold;
        let entry = self.assembler.here();
        self.scoped(|this| {
            this.pool = Pool::all_live();
            this.call_runtime(Service::Drift, None);
        });
        self.assembler.section = Section::Hot;
        entry
    }
}
