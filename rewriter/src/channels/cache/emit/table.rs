//! Takes an address apart into the start of its table and an offset, and tests that offset.

use super::Scanning;
use crate::channels::cache::shape::{Base, Scan, Start};
use crate::channels::runs::fork::fail_if;
use crate::channels::runs::{guard, is_running};
use cfx_emit::memory::load;
use cfx_emit::{Address, Emitter, emit, thread};
use iced_x86::{Code, ConditionCode, Register};

use cfx_x86::assembler::Target;
use cfx_x86::registers::Gpr;

/// An address, as a public start and a secret offset.
#[derive(Clone, Copy)]
pub struct Table {
    pub scan: Scan,
    /// One register and a displacement.
    pub start: Address,
    /// Counts units of two to the power `unit_bits` bytes, which are no larger than the stride.
    pub offset: Gpr,
    pub unit_bits: u32,
    pub is_offset_spent: bool,
}

/// Computes the address of the first element into a register that is borrowed until the scope ends.
pub fn hold_start(e: &mut Emitter, start: Start) -> Gpr {
    let held = e.borrow_gpr();
    let mut address = start_in_registers(start);
    match start.base {
        Base::Zero | Base::Register(_) => {}
        Base::Module => {
            let module = Address::new(Register::RIP, Register::None, 1, 0);
            emit!(e, Code::Lea_r64_m, held.full(), module.data());
            address = start_in_registers(Start { base: Base::Register(held), ..start });
        }
        Base::Slot(frame, offset) => {
            load::gpr(e, held, Address::at(frame).plus(offset as usize), 8);
            address = start_in_registers(Start { base: Base::Register(held), ..start });
        }
    }
    emit!(e, Code::Lea_r64_m, held.full(), address.data());
    if start.is_thread_local {
        e.scoped(|e| {
            e.borrow_flags();
            emit!(e, Code::Add_r64_rm64, held.full(), thread!(block.thread_pointer).data());
        });
    }
    held
}

/// Takes registers until the scope ends, and destroys the flags.
pub fn table(
    e: &mut Emitter,
    Scanning { mut scan, spent, .. }: Scanning<'_>,
    address: Address,
) -> Table {
    let is_in_registers =
        matches!(scan.start.base, Base::Zero | Base::Register(_)) && !scan.start.is_thread_local;
    let planned = is_in_registers.then(|| start_in_registers(scan.start));
    let start = (planned.filter(|planned| planned.lone_register().is_some()))
        .unwrap_or_else(|| Address::at(hold_start(e, scan.start)));
    let (offset, unit, is_offset_spent) = match planned.and_then(|it| address.offset_from(it)) {
        Some((offset, unit)) => (offset, unit, spent == Some(offset)),
        None => {
            let offset = address.hold(e);
            let base = start.lone_register().unwrap_or(offset);
            emit!(e, Code::Sub_r64_rm64, offset.full(), base.full());
            if start.displacement() != 0 {
                emit!(e, Code::Sub_rm64_imm32, offset.full(), start.displacement() as i32);
            }
            (offset, 1, true)
        }
    };
    scan.stride = scan.stride.max(unit);
    Table { scan, start, offset, unit_bits: unit.ilog2(), is_offset_spent }
}

pub fn guard_offset(
    e: &mut Emitter,
    Table { scan, offset, unit_bits, .. }: Table,
    outside: Target,
) {
    emit!(e, Code::Cmp_rm64_imm32, offset.full(), (scan.last >> unit_bits) as i32);
    leave_table_if(e, ConditionCode::a, outside);
    let between_elements = (scan.stride >> unit_bits) - 1;
    if between_elements != 0 {
        emit!(e, Code::Test_rm32_imm32, offset.sized(4), between_elements);
        leave_table_if(e, ConditionCode::ne, outside);
    }
}

/// A linearized run must not branch on a secret. It scans on, to a wrong value that only a decoy keeps.
fn leave_table_if(e: &mut Emitter, condition: ConditionCode, outside: Target) {
    if !is_running(e) {
        return guard(e, condition, outside);
    }
    e.scoped(|e| {
        let scratch = [(); 2].map(|()| e.borrow_gpr());
        fail_if(e, condition, scratch);
    });
}

/// The part of `start` that an operand can express as it is.
fn start_in_registers(start: Start) -> Address {
    let base = if let Base::Register(base) = start.base { base.full() } else { Register::None };
    let (index, scale) = start.index.map_or((Register::None, 1), |(it, by)| (it.full(), by));
    Address::new(base, index, scale, start.displacement.into())
}
