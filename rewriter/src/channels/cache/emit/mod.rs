//! Accesses that touch every element of a table, so that no address depends on a secret.
//!
//! The instruction takes its general form, whose load and store become scans. Each first tests that the
//! address is one of the table's. If it is not, or if the scan faults on memory that the original might not
//! have touched, the ordinary load or store takes over and drift is raised.

mod extract;
mod load;
mod routines;
mod select;
mod store;
mod table;
mod unmasked;

use std::cell::RefCell;

use cfx_emit::guards::fork_on_sharing;
use cfx_emit::instructions::general::{Access, Memory};
use cfx_emit::instructions::{operand, stack, with_tags};
use cfx_emit::memory::{self, Value};
use cfx_emit::scratch::zero;
use cfx_emit::services::{DriftSite, report_deviation};
use cfx_emit::tags::Tag;
use cfx_emit::{Address, Emitter, Expect, Site, address, emit, thread};
use cfx_x86::assembler::Target;
use cfx_x86::effects::Effects;
use cfx_x86::forms::with_general_addressing;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::{Code, InstructionInfoFactory, Mnemonic, Register};

use super::shape::{Scan, Start};
use crate::channels::direct::access_as_secret;
use crate::channels::runs::{abandon, is_running};
pub use routines::Routines;
use table::Table;
pub use unmasked::{TableSlot, forget_tables};

/// The scan of one instruction.
#[derive(Clone, Copy)]
pub struct Scanning<'a> {
    pub scan: Scan,
    pub site: DriftSite,
    /// Where a load may remember that its table has no masks.
    pub table_slot: Option<TableSlot>,
    pub routines: &'a RefCell<Routines>,
    /// A register of the address that nothing needs once the operand is loaded.
    pub spent: Option<Gpr>,
}

impl Scanning<'_> {
    /// The site as a scan takes it. A guard or a claim would touch the very line that the scan hides.
    pub fn site_of<'a>(site: &Site<'a>) -> Site<'a> {
        Site { expect: Expect::Secret, share: None, may_be_caught: false, ..*site }
    }

    pub fn translate(&self, e: &mut Emitter, site: &Site<'_>) {
        let effects = Effects { reads: site.effects.reads | self.scan.reads(), ..site.effects };
        let instruction = &with_general_addressing(site.instruction);
        let site = &Site { effects, instruction, ..*site };
        with_tags(e, site, |e, _| match instruction.mnemonic() {
            Mnemonic::Xlatb => {
                let (address, value) = (operand::table_byte(e, instruction), e.borrow_gpr());
                self.load_gpr(e, value, address, 1);
                emit!(e, Code::Mov_r8_rm8, Register::AL, value.sized(1));
            }
            Mnemonic::Push => {
                let size = instruction.memory_size().size();
                let slot = memory::Store::new(Address::of_stack(e).minus(size), size, Tag::Secret);
                stack::push_operand(e, site, self, slot);
            }
            _ if !effects.stores => {
                Self { spent: self.spent_register(site), ..*self }.operand(e, site)
            }
            // The run's log tests for other threads.
            _ if is_running(e) => self.operand(e, site),
            // Rewriting every element would undo what other threads store meanwhile.
            _ => fork_on_sharing(
                e,
                |e| self.operand(e, site),
                |e| {
                    self.leave(e);
                    let written = address::of_operand(e, instruction);
                    let address = address::of_access(e, site, written);
                    access_as_secret(e, site, address);
                },
            ),
        });
    }

    /// For an instruction that names so many registers that too few are left for its scan.
    pub fn report(&self, e: &mut Emitter, site: &Site<'_>) {
        e.prepare_between(RegisterSet::NONE, site.live_before());
        self.leave(e);
    }

    fn operand(mut self, e: &mut Emitter, site: &Site<'_>) {
        let written = address::of_operand(e, site.instruction);
        let address = address::of_access(e, site, written);
        // The instruction runs between its load and its store.
        if site.effects.stores && self.scan.reads().overlaps(site.effects.changes) {
            self.scan.start = Start::at(table::hold_start(e, self.scan.start));
        }
        Access { site, address, size: site.instruction.memory_size().size(), memory: &self }
            .emit(e);
    }

    fn spent_register(&self, site: &Site<'_>) -> Option<Gpr> {
        let without_address = Address::at(Gpr::RSP).put_into(site.instruction);
        let effects = Effects::of(&without_address, &mut InstructionInfoFactory::new());
        let needed =
            effects.live_before(site.live_after) | self.scan.reads() | RegisterSet::gpr(Gpr::RSP);
        let registers = [site.instruction.memory_index(), site.instruction.memory_base()];
        registers
            .into_iter()
            .filter_map(Gpr::containing)
            .find(|it| !needed.overlaps(RegisterSet::gpr(*it)))
    }

    /// Emits `scan` for an address that is in the table. `scan` may jump to the target that it is given,
    /// with nothing borrowed, to have `ordinary` run in its place.
    fn scan_or(
        &self,
        e: &mut Emitter,
        address: Address,
        scan: impl FnOnce(&mut Emitter, Table, Target),
        ordinary: impl FnOnce(&mut Emitter),
    ) {
        e.scoped(|e| {
            e.borrow_flags();
            let table = table::table(e, *self, address);
            if is_running(e) {
                table::guard_offset(e, table, abandon(e));
                return scan(e, table, abandon(e));
            }
            let outside = e.assembler.label();
            let guard = |e: &mut Emitter, outside| table::guard_offset(e, table, outside);
            e.fork(
                guard,
                |e| scan(e, table, Target::Label(outside)),
                |e| {
                    e.assembler.bind(outside);
                    let held = table.start.lone_register().into_iter().chain([table.offset]);
                    let planned = self.scan.reads() | address.registers();
                    for register in held.filter(|it| !planned.overlaps(RegisterSet::gpr(*it))) {
                        e.pool.give_back(register);
                    }
                    self.leave(e);
                    ordinary(e);
                },
            );
        });
    }

    /// Every way from a scan to an access with a secret address leads through here.
    fn leave(&self, e: &mut Emitter) {
        report_deviation(e, self.site);
    }
}

impl Memory for Scanning<'_> {
    fn load_gpr(&self, e: &mut Emitter, destination: Gpr, address: Address, size: usize) {
        e.scoped(|e| {
            let value = e.borrow_vector();
            self.load_vector(e, value, address, size);
            memory::load::from_vector(e, destination, value, size);
        });
    }

    fn load_vector(&self, e: &mut Emitter, destination: Vector, address: Address, size: usize) {
        let scanning = Self { scan: Scan { size: size as u32, ..self.scan }, ..*self };
        let scan = |e: &mut Emitter, table, outside| {
            load::scan_load(e, &scanning, table, destination, outside)
        };
        scanning.scan_or(e, address, scan, |e| memory::load::vector(e, destination, address, size));
    }

    fn store(&self, e: &mut Emitter, value: Value, address: Address, size: usize) {
        let scan = |e: &mut Emitter, table, outside| {
            store::rewrite(e, table, (address, size), outside, value)
        };
        self.scan_or(e, address, scan, |e| {
            memory::Store::new(address, size, Tag::Secret).write(e, value)
        });
    }

    fn spent(&self) -> Option<Gpr> {
        self.spent
    }
}

/// Clears registers that a scan has used whole. While any high half is in use, each change between SSE
/// and AVX instructions takes hundreds of cycles, and `vzeroupper` would clear the program's own.
fn wipe(e: &mut Emitter, registers: impl IntoIterator<Item = Vector>) {
    registers.into_iter().for_each(|register| zero(e, register));
}

/// Emits `body`, from which a fault goes to `failed`, once all is given back that was borrowed since
/// there were `depth` loans. `body` must have borrowed nothing where it can fault. Destroys `scratch`.
fn unless_faulting(
    e: &mut Emitter,
    scratch: Gpr,
    (depth, failed): (usize, Target),
    body: impl FnOnce(&mut Emitter),
) {
    if is_running(e) {
        // A fault abandons the run.
        return body(e);
    }
    let on_fault = thread!(staging.on_fault).data();
    let announce = |e: &mut Emitter, faulted| {
        e.assembler.load_address(scratch.0, faulted);
        emit!(e, Code::Mov_rm64_r64, on_fault, scratch.full());
    };
    let attempt = |e: &mut Emitter| {
        body(e);
        emit!(e, Code::Mov_rm64_imm32, on_fault, 0);
    };
    e.fork(announce, attempt, |e| {
        // The scan has not wiped its registers, and high halves that are known to be zero are not restored.
        if e.known.has_no_high_halves() {
            emit!(e, Code::VEX_Vzeroupper);
        }
        e.give_back_since(depth);
        e.assembler.jump(failed);
    });
}
