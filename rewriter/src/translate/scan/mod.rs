//! Accesses that touch every element of a table, so that no address depends on a secret.
//!
//! The instruction takes its [general form](super::general), whose load and store become scans. Each first
//! tests that the address is one of the table's. If it is not, or if the scan faults on memory that the
//! original might not have touched, the ordinary load or store takes over and drift is raised.

mod extract;
mod load;
mod routines;
mod select;
mod store;
mod table;
mod unmasked;

use iced_x86::{Code, Instruction, Mnemonic};

use super::address::Address;
use super::general::Access;
use super::substitute::with_general_addressing;
use super::{DriftSite, Request, Translator};
use crate::assembler::Target;
use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet, Vector};
use crate::treatment::{Scan, Start, Store, Treatment};
pub use routines::Routines;
use table::Table;
pub use unmasked::TableSlot;

/// The scan of the instruction being translated.
#[derive(Clone, Copy)]
pub struct Scanning {
    scan: Scan,
    site: Option<DriftSite>,
    /// Whether the instruction's store goes to the table. That of a `push` does not.
    pub stores: bool,
    /// A register of the address that nothing needs once the operand is loaded.
    pub spent: Option<Gpr>,
}

impl Translator {
    pub(super) fn prepare_scan(&mut self, request: &Request<'_>, scan: Scan) -> Scanning {
        scan.registers().for_each(|register| self.pool.take(register));
        if let Some(hints) = &mut self.hints {
            hints.share = None;
        }
        let stores = self.effects.stores && !request.instruction.is_stack_instruction();
        Scanning { scan, site: request.drift_site, stores, spent: None }
    }

    pub(super) fn scanned(
        &mut self,
        instruction: &Instruction,
        treatment: Treatment,
        scanning: Scanning,
    ) {
        if instruction.mnemonic() == Mnemonic::Xlatb {
            return self.table_byte(instruction);
        }
        self.scanning = None;
        if !scanning.stores {
            let spent = self.spent_register(instruction, scanning.scan);
            self.scanned_operand(instruction, Scanning { spent, ..scanning });
        } else if self.is_linear() {
            // The run's log tests for other threads.
            self.scanned_operand(instruction, scanning);
        } else {
            // Rewriting every element would undo what other threads store meanwhile.
            let shared = |this: &mut Self| {
                this.leave_scan(scanning);
                this.memory_operand(instruction, treatment);
            };
            self.fork_on_sharing(|this| this.scanned_operand(instruction, scanning), shared);
        }
    }

    /// For an instruction that names so many registers that too few are left for its scan.
    pub(super) fn without_scan(&mut self, request: &Request<'_>, scanning: Scanning) {
        self.leave_scan(scanning);
        self.dispatch(request);
        self.outcome.lacks_scan = true;
    }

    fn scanned_operand(&mut self, original: &Instruction, mut scanning: Scanning) {
        let instruction = &with_general_addressing(original);
        let written = self.address_of(instruction);
        let address = self.accessed_address(instruction, written);
        let size = instruction.memory_size().size();
        let access = Access { instruction, address, size, store: Store::Secret };
        // The instruction runs between its load and its store.
        if scanning.stores && scanning.scan.reads().overlaps(self.effects.changes) {
            scanning.scan.start = Start::at(self.hold_start(scanning.scan.start));
        }
        self.scanning = Some(scanning);
        self.unmasked(access);
        self.scanning = None;
    }

    fn spent_register(&mut self, instruction: &Instruction, scan: Scan) -> Option<Gpr> {
        let without_address = Address::at(Gpr::RSP).put_into(instruction);
        let needed = Effects::of(&without_address, &mut self.info).live_before(self.live_after);
        let registers = [instruction.memory_index(), instruction.memory_base()];
        let is_spent = |it: &Gpr| !(needed | scan.reads()).overlaps(RegisterSet::gpr(*it));
        registers.into_iter().filter_map(Gpr::containing).find(is_spent)
    }

    /// Emits `scan` for an address that is in the table. `scan` may jump to the target that it is given,
    /// with nothing borrowed, to have `ordinary` run in its place.
    fn scan_or(
        &mut self,
        scanning: Scanning,
        address: Address,
        scan: impl FnOnce(&mut Self, Table, Target),
        ordinary: impl FnOnce(&mut Self),
    ) {
        self.scanning = None;
        self.scoped(|this| {
            this.borrow_flags();
            let table = this.table(scanning, address);
            if this.is_linear() {
                this.guard_offset(table, this.abandon());
                return scan(this, table, this.abandon());
            }
            let outside = this.assembler.label();
            let guard = |this: &mut Self, outside| this.guard_offset(table, outside);
            let inside = |this: &mut Self| scan(this, table, Target::Label(outside));
            this.fork(guard, inside, |this| {
                this.assembler.bind(outside);
                let held = table.start.lone_register().into_iter().chain([table.offset]);
                let planned = scanning.scan.reads() | address.registers();
                for register in held.filter(|it| !planned.overlaps(RegisterSet::gpr(*it))) {
                    this.pool.give_back(register);
                }
                this.leave_scan(scanning);
                ordinary(this);
            });
        });
        self.scanning = Some(scanning);
    }

    /// Clears registers that a scan has used whole. While any high half is in use, each change between SSE
    /// and AVX instructions takes hundreds of cycles, and `vzeroupper` would clear the program's own.
    fn wipe(&mut self, registers: impl IntoIterator<Item = Vector>) {
        registers.into_iter().for_each(|register| self.zero(register));
    }

    /// Every way from a scan to an access with a secret address leads through here.
    fn leave_scan(&mut self, scanning: Scanning) {
        let Some(site) = scanning.site else { return };
        self.scoped(|this| {
            this.borrow_flags();
            this.report_deviation(site);
        });
    }

    /// Emits `body`, from which a fault goes to `failed`, once all is given back that was borrowed since
    /// there were `depth` loans. `body` must have borrowed nothing where it can fault. Destroys `scratch`.
    fn unless_faulting(
        &mut self,
        scratch: Gpr,
        (depth, failed): (usize, Target),
        body: impl FnOnce(&mut Self),
    ) {
        if self.is_linear() {
            // A fault abandons the run.
            return body(self);
        }
        let on_fault = thread!(staging.on_fault).data();
        let announce = |this: &mut Self, faulted| {
            this.assembler.load_address(scratch.0, faulted);
            emit!(this, Code::Mov_rm64_r64, on_fault, scratch.full());
        };
        let attempt = |this: &mut Self| {
            body(this);
            emit!(this, Code::Mov_rm64_imm32, on_fault, 0);
        };
        self.fork(announce, attempt, |this| {
            this.give_back_since(depth);
            this.assembler.jump(failed);
        });
    }
}
