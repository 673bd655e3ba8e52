//! Scanned loads.

use iced_x86::Code;

use super::select::{Source, Windows};
use super::{Scanning, Table};
use crate::assembler::Target;
use crate::code::registers::Vector;
use crate::translate::{Address, Translator};
use crate::treatment::Scan;

impl Translator {
    /// As [`Self::load_vector`].
    pub(in crate::translate) fn scan_load(
        &mut self,
        scanning: Scanning,
        value: Vector,
        address: Address,
        size: usize,
    ) {
        let scanning = Scanning { scan: Scan { size: size as u32, ..scanning.scan }, ..scanning };
        let scan = |this: &mut Self, table: Table, outside: Target| {
            let carefully = |this: &mut Self| {
                let source = Source::Anything { failed: (this.undo.len(), outside) };
                this.load_element(table, value, source);
            };
            match this.hints.and_then(|hints| hints.table_slot) {
                Some(slot) => {
                    let source = Source::Unmasked { may_call: slot.may_call };
                    let quickly = |this: &mut Self| this.load_element(table, value, source);
                    this.fork_on_table(table, slot, quickly, carefully);
                }
                None => carefully(this),
            }
        };
        self.scan_or(scanning, address, scan, |this| this.load_vector(value, address, size));
    }

    fn load_element(&mut self, table: Table, value: Vector, source: Source) {
        let Some(scan) = Windows::first_half(&table.scan) else {
            return self.scoped(|this| this.select(table, value, source));
        };
        let low = Table { scan, is_offset_spent: false, ..table };
        let high = Table { start: low.start.plus(scan.size as usize), ..low };
        self.scoped(|this| {
            let half = this.borrow_vector();
            this.load_element(low, value, source);
            this.load_element(high, half, source);
            let (whole, insert) = (value.ymm(), Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8);
            emit!(this, insert, whole, whole, half.xmm(), 1);
        });
    }
}
