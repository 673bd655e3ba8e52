//! Accesses that touch every element of a table, so that no address depends on a secret.
//!
//! The instruction takes its [general form](super::general), whose load and store become scans. Each first
//! tests that the address is one of the table's. If it is not, or if the scan faults on memory that the
//! original might not have touched, the ordinary load or store takes over and drift is raised.

mod extract;
mod load;
mod select;
mod store;
mod unmasked;

use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, Register};

use super::address::Address;
use super::general::Access;
use super::substitute::with_general_addressing;
use super::{DriftSite, Request, Translator};
use crate::assembler::Target;
use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet};
use crate::treatment::{Base, Scan, Start, Store, Treatment};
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

/// An address, as a public start and a secret offset.
#[derive(Clone, Copy)]
struct Table {
    scan: Scan,
    /// One register and a displacement.
    start: Address,
    /// Counts units of two to the power `unit_bits` bytes, which are no larger than the stride.
    offset: Gpr,
    unit_bits: u32,
    is_offset_spent: bool,
}

impl Translator {
    pub(super) fn prepare_scan(&mut self, request: &Request<'_>, scan: Scan) -> Scanning {
        scan.registers().for_each(|register| self.pool.take(register));
        if let Some(hints) = &mut self.hints {
            hints.run = None;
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

    fn scanned_operand(&mut self, original: &Instruction, mut scanning: Scanning) {
        let instruction = &with_general_addressing(original);
        let written = self.address_of(instruction);
        let address = self.accessed_address(instruction, written);
        let size = instruction.memory_size().size();
        let access = Access { instruction, address, size, store: Store::Secret };
        // The instruction runs between its load and its store.
        if scanning.stores && scanning.scan.reads().overlaps(self.effects.changes) {
            let start = self.scan_start(&scanning.scan);
            scanning.scan.start = Start::at(self.hold_address(start));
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

    /// The public address of the first element. May take registers until the scope ends.
    fn scan_start(&mut self, scan: &Scan) -> Address {
        let start = scan.start;
        let (index, scale) = start.index.map_or((Register::None, 1), |(it, by)| (it.full(), by));
        let base = match start.base {
            Base::Zero => Register::None,
            Base::Module if start.index.is_none() => Register::RIP,
            Base::Module => {
                self.hold_address(Address::new(Register::RIP, Register::None, 1, 0)).full()
            }
            Base::Register(register) => register.full(),
            Base::Slot(frame, offset) => {
                let pointer = self.borrow_gpr();
                self.load_gpr(pointer, Address::at(frame).plus(offset as usize), 8);
                pointer.full()
            }
        };
        let mut address = Address::new(base, index, scale, start.displacement.into());
        if start.is_thread_local && base == Register::RIP {
            address = Address::at(self.hold_address(address));
        }
        if start.is_thread_local { self.thread_local(address) } else { address }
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
                this.leave_scan(scanning);
                ordinary(this);
            });
        });
        self.scanning = Some(scanning);
    }

    /// Takes registers until the scope ends, and destroys the flags.
    fn table(&mut self, Scanning { mut scan, spent, .. }: Scanning, address: Address) -> Table {
        let planned = self.scan_start(&scan);
        let start = match planned.lone_register() {
            Some(_) => planned,
            None => Address::at(self.hold_address(planned)),
        };
        let (offset, unit, is_offset_spent) = match address.offset_from(planned) {
            Some((offset, unit)) => (offset, unit, spent == Some(offset)),
            None => {
                let offset = self.hold_address(address);
                let base = start.lone_register().unwrap_or(offset);
                emit!(self, Code::Sub_r64_rm64, offset.full(), base.full());
                if start.displacement() != 0 {
                    emit!(self, Code::Sub_rm64_imm32, offset.full(), start.displacement() as i32);
                }
                (offset, 1, true)
            }
        };
        scan.stride = scan.stride.max(unit);
        Table { scan, start, offset, unit_bits: unit.ilog2(), is_offset_spent }
    }

    fn guard_offset(&mut self, Table { scan, offset, unit_bits, .. }: Table, outside: Target) {
        emit!(self, Code::Cmp_rm64_imm32, offset.full(), (scan.last >> unit_bits) as i32);
        self.leave_table_if(ConditionCode::a, outside);
        let between_elements = (scan.stride >> unit_bits) - 1;
        if between_elements != 0 {
            emit!(self, Code::Test_rm32_imm32, offset.sized(4), between_elements);
            self.leave_table_if(ConditionCode::ne, outside);
        }
    }

    /// A linearized run must not branch on a secret. It scans on, to a wrong value that only a decoy keeps.
    fn leave_table_if(&mut self, condition: ConditionCode, outside: Target) {
        if !self.is_linear() {
            return self.assembler.guard(condition, outside);
        }
        self.scoped(|this| {
            let scratch = [(); 2].map(|()| this.borrow_gpr());
            this.fail_if(condition, scratch);
        });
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
