//! One unrolled selection for all look-ups that find a table and their scratch in the same registers.
//!
//! A cipher has about a hundred look-ups. With a selection of its own for each, they overflow the
//! processor's cache of decoded instructions and take half as long again. A return through a register is
//! mispredicted as often, so these are real calls, made below the red zone.

use cfx_abi::linear::RED_ZONE;
use iced_x86::{Code, Register};

use super::Table;
use super::select::Selection;
use crate::assembler::{Label, Section, Target};
use crate::code::registers::Gpr;
use crate::translate::{Address, Translator};
use crate::treatment::{Scan, Start};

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

impl Translator {
    /// Calls a routine for the rest of a selection from a table without masks, or returns false.
    pub(super) fn select_by_routine(&mut self, table: Table, selection: &Selection) -> bool {
        let is_suited = selection.windows.count <= MOST_WINDOWS
            && table.scan.stride >= table.scan.size
            && self.assembler.section == Section::Hot;
        let base = table.start.lone_register().filter(|base| is_suited && *base != Gpr::RSP);
        let Some(base) = base else { return false };
        let start = Start { displacement: table.start.displacement() as i32, ..Start::at(base) };
        let (scan, selection) = (Scan { start, ..table.scan }, selection.clone());
        let purpose = Purpose { scan, unit_bits: table.unit_bits, selection };

        let known = self.routines.0.iter().rev().take(MOST_ROUTINES).find(|it| it.0 == purpose);
        let routine = known.map(|(_, label)| *label).unwrap_or_else(|| {
            self.assembler.section = Section::Cold;
            let label = self.assembler.here();
            self.gather(table, &purpose.selection, None);
            self.pick(table, &purpose.selection);
            emit!(self, Code::Retnq);
            self.assembler.section = Section::Hot;
            self.routines.0.push((purpose, label));
            label
        });
        let top = Address::at(Gpr::RSP);
        emit!(self, Code::Lea_r64_m, Register::RSP, top.minus(RED_ZONE as usize).data());
        self.assembler.call(Target::Label(routine));
        emit!(self, Code::Lea_r64_m, Register::RSP, top.plus(RED_ZONE as usize).data());
        true
    }
}
