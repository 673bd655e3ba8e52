//! Compiles the tests for [`crate::Sighting`]s. The host makes the reports.

use super::Condition::NotZero;
use super::loan::{cell, offset_bits};
use super::{Compiler, Host, Label, TAINT};
use crate::address::Address;
use crate::registers::ones;
use crate::sightings::Watch;

impl<H: Host> Compiler<'_, H> {
    pub(super) fn jump_if_steered(&mut self, address: &Address, to: Label) {
        self.jump_if_secret(address.registers, to);
        self.jump_if_origin(offset_bits(address.registers), to);
    }

    /// On the rare path of a secret address. Whoever takes over after it must not report it again.
    pub(super) fn report_address(&mut self) {
        if !self.is_address_reported {
            self.host.report_address(self.code, self.position);
            self.is_address_reported = true;
        }
    }

    /// For an address that is neither loaded from nor stored to.
    pub(super) fn watch_prefetch(&mut self, address: &Address) {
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
        if self.rule.load.is_none() {
            self.code.mov(TAINT, 0);
        }
        self.host.report_operands(self.code, self.position);
        self.rejoin(done);
    }
}
