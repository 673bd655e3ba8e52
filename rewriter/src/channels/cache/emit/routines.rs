//! One unrolled selection for all look-ups that find a table and their scratch in the same registers.
//!
//! A cipher has about a hundred look-ups. With a selection of its own for each, they overflow the
//! processor's cache of decoded instructions and take half as long again. A return through a register is
//! mispredicted as often, so these are real calls, made below the red zone.

use super::select::{Selection, gather, pick};
use super::table::Table;
use crate::channels::cache::shape::{Scan, Start};
use cfx_abi::linear::RED_ZONE;
use cfx_emit::instructions::stack::unmask_slot;
use cfx_emit::{Address, Emitter, emit};
use iced_x86::{Code, Register};

use cfx_x86::assembler::{Label, Section, Target};
use cfx_x86::registers::Gpr;

/// Where a call puts its return address, as a distance below RSP.
pub const RETURN_SLOT: usize = RED_ZONE as usize + 8;

/// A loop over more windows has little to gain.
const MOST_WINDOWS: u32 = 64;

/// Keeps the search short.
const MOST_ROUTINES: usize = 64;

/// All that a routine's code depends on.
#[derive(PartialEq, Eq)]
struct Purpose {
    scan: Scan,
    unit_bits: u32,
    selection: Selection,
}

/// The latest last.
#[derive(Default)]
pub struct Routines(Vec<(Purpose, Label)>);

/// Calls a routine for the rest of a selection from a table without masks, or returns false.
pub fn select_by_routine(
    e: &mut Emitter,
    table: Table,
    selection: &Selection,
    routines: &mut Routines,
) -> bool {
    let is_suited = selection.windows.count <= MOST_WINDOWS
        && table.scan.stride >= table.scan.size
        && e.assembler.section == Section::Hot;
    let base = table.start.lone_register().filter(|base| is_suited && *base != Gpr::RSP);
    let Some(base) = base else { return false };
    let start = Start { displacement: table.start.displacement() as i32, ..Start::at(base) };
    let (scan, selection) = (Scan { start, ..table.scan }, selection.clone());
    let purpose = Purpose { scan, unit_bits: table.unit_bits, selection };

    let known = routines.0.iter().rev().take(MOST_ROUTINES).find(|it| it.0 == purpose);
    let routine = known.map(|(_, label)| *label).unwrap_or_else(|| {
        e.assembler.section = Section::Cold;
        let label = e.assembler.here();
        gather(e, table, &purpose.selection, None);
        pick(e, table, &purpose.selection);
        emit!(e, Code::Retnq);
        e.assembler.section = Section::Hot;
        routines.0.push((purpose, label));
        label
    });
    let top = Address::at(Gpr::RSP);
    unmask_slot(e, Address::of_stack(e).minus(RETURN_SLOT));
    emit!(e, Code::Lea_r64_m, Register::RSP, top.minus(RED_ZONE as usize).data());
    e.assembler.call(Target::Label(routine));
    emit!(e, Code::Lea_r64_m, Register::RSP, top.plus(RED_ZONE as usize).data());
    true
}
