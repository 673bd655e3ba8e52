//! What compiled code only tests for, and has the interpreter do in the middle of a run.

use super::Condition::NotZero;
use super::loan::{cell, offset_bits};
use super::pruning::Variants;
use super::{Compiler, Host, Label, TAINT};
use crate::address::Address;
use crate::comparison::Comparison;
use crate::conditions;
use crate::machine::Machine;
use crate::registers::{Cell, Registers, ones};
use crate::rule::Rule;
use crate::sightings::Watch;
use crate::steps::Step;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Errand {
    ReportAddress,
    ReportOperands,
    RefineConditions,
}

impl Rule {
    /// `registers` are lent, so no errand may look at their summaries. `origins` is as in
    /// [`super::Loan`], and `loaded` counts only if the rule has a load.
    pub fn run_errand(
        &self,
        errand: Errand,
        (loaded, origins): (u64, u32),
        registers: &mut Registers,
        machine: &mut impl Machine,
    ) {
        let loaded = if self.load.is_some() { loaded } else { 0 };
        registers.learn_origins(origins);
        match (errand, &self.comparison) {
            (Errand::ReportAddress, _) => self.report_address(registers, machine),
            (Errand::ReportOperands, _) => self.report_operands(loaded, registers, machine),
            (Errand::RefineConditions, Some(comparison)) => {
                let secret =
                    comparison.secret_conditions(self.load.as_ref(), loaded, registers, machine);
                comparison.conclude(secret, registers);
            }
            (Errand::RefineConditions, None) => {}
        }
    }
}

impl<H: Host> Compiler<'_, H> {
    pub(super) fn jump_if_steered(&mut self, address: &Address, to: Label) {
        self.jump_if_secret(address.registers, to);
        self.jump_if_origin(offset_bits(address.registers), to);
    }

    /// On the rare path of a secret address. Whoever takes over after it must not report it again.
    pub(super) fn report_address(&mut self) {
        if !self.is_address_reported {
            self.host.send(self.code, self.position, Errand::ReportAddress);
            self.is_address_reported = true;
        }
    }

    /// For an address that is not loaded from.
    pub(super) fn watch_address(&mut self, address: &Address) {
        if self.is_address_reported {
            return;
        }
        let [steered, done] = self.labels();
        self.jump_if_steered(address, steered);
        self.code.bind(done);
        self.code.begin_rare_path(steered);
        self.report_address();
        self.rejoin(done);
    }

    /// The rule must not give up afterwards.
    pub(super) fn watch_operands(&mut self, watch: &Watch) {
        let [secret, done] = self.labels();
        for place in &watch.places {
            self.code.test(cell(place.cell), (ones(place.len.into()) << place.offset) as i32);
            self.code.jump_if(NotZero, secret);
        }
        self.jump_if_origin(offset_bits(watch.cells()), secret);
        if self.rule.load.is_some() {
            self.code.test(TAINT, TAINT);
            self.code.jump_if(NotZero, secret);
        }
        self.code.bind(done);
        self.code.begin_rare_path(secret);
        self.host.send(self.code, self.position, Errand::ReportOperands);
        self.rejoin(done);
    }

    /// After the steps. Constant-time code overwrites the conditions of its secret comparisons unread.
    pub(super) fn refine_conditions(&mut self, comparison: &Comparison, variants: &Variants) {
        let sets_them = |step: &Step| matches!(step, Step::Write { to: conditions::ALL, .. });
        // Compiled code is refused where a register is known by bits.
        if comparison.is_incidental || !variants.otherwise.iter().any(sets_them) {
            return;
        }
        let [secret, done] = self.labels();
        self.jump_if_secret(Cell::CONDITIONS.bit(), secret);
        self.jump_if_origin(offset_bits(comparison.pointers()), secret);
        self.code.bind(done);
        self.code.begin_rare_path(secret);
        self.host.send(self.code, self.position, Errand::RefineConditions);
        self.rejoin(done);
    }
}
