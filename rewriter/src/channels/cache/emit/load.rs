//! Scanned loads.

use cfx_emit::{Emitter, emit};
use cfx_x86::assembler::Target;
use cfx_x86::registers::Vector;
use iced_x86::Code;

use super::Scanning;
use super::select::{Source, Windows, select};
use super::table::Table;
use super::unmasked::fork_on_table;

/// Leaves the element in the low bytes of `value`, or goes `outside`.
pub fn scan_load(
    e: &mut Emitter,
    scanning: &Scanning<'_>,
    table: Table,
    value: Vector,
    outside: Target,
) {
    let carefully = |e: &mut Emitter| {
        load_element(e, table, value, Source::Anything { failed: (e.loans.len(), outside) });
    };
    match scanning.table_slot {
        Some(slot) => {
            let source = Source::Unmasked { routines: slot.may_call.then_some(scanning.routines) };
            fork_on_table(e, table, slot, |e| load_element(e, table, value, source), carefully);
        }
        None => carefully(e),
    }
}

fn load_element(e: &mut Emitter, table: Table, value: Vector, source: Source<'_>) {
    let Some(scan) = Windows::first_half(&table.scan) else {
        return e.scoped(|e| select(e, table, value, source));
    };
    let low = Table { scan, is_offset_spent: false, ..table };
    let high = Table { start: low.start.plus(scan.size as usize), ..low };
    e.scoped(|e| {
        let half = e.borrow_vector();
        load_element(e, low, value, source);
        load_element(e, high, half, source);
        let (whole, insert) = (value.ymm(), Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8);
        emit!(e, insert, whole, whole, half.xmm(), 1);
    });
}
