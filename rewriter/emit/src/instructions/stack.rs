//! Instructions that push and pop.

use cfx_abi::linear::RED_ZONE;
use cfx_abi::marker::PUBLIC_PREFIX;
use cfx_x86::codes;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Code, Mnemonic, OpKind, Register};

use super::general::{Direct, Memory};
use crate::memory::{Store, Value, load};
use crate::scratch::Loan;
use crate::tags::Tag;
use crate::{Address, Emitter, Site, address};

/// The flags that `lahf` gives, where RFLAGS has them.
const LOW_STATUS_FLAGS: i32 = 0xd5;
const OVERFLOW_FLAG: i32 = 11;

pub(super) fn translate(e: &mut Emitter, site: &Site<'_>, is_unmasked: bool) {
    let (instruction, top) = (site.instruction, Address::of_stack(e));
    let size = instruction.stack_pointer_increment().unsigned_abs() as usize;
    let tag = site.flow.stored.map_or(Tag::Public, |slot| Tag::of(e, slot, size.min(8)));
    let slot = Direct::of(site, top.minus(size), size, tag);
    let as_written = |e: &mut Emitter| site.execute(e, *instruction);
    let has_operand = instruction.op_count() > 0 && instruction.op0_kind() == OpKind::Memory;
    match instruction.mnemonic() {
        Mnemonic::Push if has_operand => push_operand(e, site, &slot, slot.store),
        Mnemonic::Push => slot.store.unless_plain(e, false, as_written, |e| {
            let value = Gpr::containing(instruction.op0_register()).unwrap_or_else(|| {
                let value = e.borrow_gpr();
                match instruction.try_immediate(0) {
                    Ok(constant) => emit!(e, Code::Mov_r64_imm64, value.full(), constant),
                    Err(_) => {
                        emit!(e, Code::Mov_r32m16_Sreg, value.sized(4), instruction.op0_register())
                    }
                }
                value
            });
            slot.store.rewrite(e, Value::General(value));
            set_stack_pointer(e, slot.store.address);
        }),
        Mnemonic::Pushf | Mnemonic::Pushfq => {
            slot.store.unless_plain(e, false, as_written, |e| push_flags(e, slot.store))
        }
        _ if is_unmasked && !has_operand => as_written(e),
        Mnemonic::Pop => pop(e, site, size, tag),
        Mnemonic::Popf | Mnemonic::Popfq => pop_flags(e, site, size),
        _ if instruction.code() == Code::Leaveq => {
            emit!(e, Code::Mov_r64_rm64, Register::RSP, Register::RBP);
            load::gpr(e, Gpr::RBP, Address::at(Gpr::RSP), 8);
            set_stack_pointer(e, top.plus(8));
        }
        _ if instruction.code() == Code::Enterq_imm16_imm8 && instruction.immediate8_2nd() == 0 => {
            push(e, Gpr::RBP, tag);
            emit!(e, Code::Mov_r64_rm64, Register::RBP, Register::RSP);
            set_stack_pointer(e, top.minus(instruction.immediate16().into()));
        }
        _ => e.refuse(),
    }
}

/// `source` gives the operand, and `slot` takes it.
pub fn push_operand(e: &mut Emitter, site: &Site<'_>, source: &dyn Memory, slot: Store) {
    let (address, value) = (address::of_operand(e, site.instruction), e.borrow_gpr());
    source.load_gpr(e, value, address, slot.size);
    slot.write(e, Value::General(value));
    set_stack_pointer(e, slot.address);
}

pub fn push(e: &mut Emitter, value: Gpr, tag: Tag) {
    let slot = Address::of_stack(e).minus(8);
    let store = Store::new(slot, 8, tag);
    store.unless_plain(
        e,
        false,
        |e| emit!(e, Code::Push_r64, value.full()),
        |e| {
            store.rewrite(e, Value::General(value));
            set_stack_pointer(e, slot);
        },
    );
}

/// Makes the word at `slot` ready for the processor to store something public there.
pub fn unmask_slot(e: &mut Emitter, slot: Address) {
    let store = Store::new(slot, 8, Tag::Public);
    store.unless_plain(
        e,
        false,
        |_| {},
        |e| {
            store.rewrite(e, Value::General(Gpr::RSP));
            // A slot that is not aligned may share its granules with secrets, whose masks are then narrower.
            emit!(e, Code::Mov_rm64_imm32, slot.mask(), 0);
        },
    );
}

fn pop(e: &mut Emitter, site: &Site<'_>, size: usize, tag: Tag) {
    let (top, register) = (Address::at(Gpr::RSP), Gpr::containing(site.instruction.op0_register()));
    if let Some(destination) = register.filter(|register| size == 8 && *register != Gpr::RSP) {
        load::gpr(e, destination, top, 8);
        return set_stack_pointer(e, top.plus(8));
    }
    let value = e.borrow_gpr();
    load::gpr(e, value, top, size);
    // A destination that uses RSP sees it after the increment.
    set_stack_pointer(e, top.plus(size));
    if let Some(destination) = register {
        emit!(e, codes::mov(size), destination.sized(size), value.sized(size));
    } else {
        let destination = address::of_operand(e, site.instruction);
        Store::new(destination, size, tag).write(e, Value::General(value));
    }
}

/// Borrows the flags, and returns the register that holds them as `lahf` and `seto al` leave them.
fn hold_flags(e: &mut Emitter) -> Gpr {
    e.pool.flags_live = true;
    e.borrow_flags();
    let Some(Loan::Flags(holder)) = e.loans.last() else { unreachable!("they were just borrowed") };
    *holder
}

/// Runs `body` with the stack pointer below the red zone, and an unmasked word under that.
fn below_red_zone(e: &mut Emitter, body: impl FnOnce(&mut Emitter)) {
    let (top, distance) = (Address::at(Gpr::RSP), RED_ZONE as usize);
    set_stack_pointer(e, top.minus(distance));
    unmask_slot(e, top.minus(8));
    body(e);
    set_stack_pointer(e, top.plus(distance));
}

/// The processor stores only the control flags. The status flags join them in a register.
fn push_flags(e: &mut Emitter, slot: Store) {
    let status = hold_flags(e);
    let (all, part) = (e.borrow_gpr(), e.borrow_gpr());
    below_red_zone(e, |e| {
        emit!(e, Code::Mov_r32_imm32, all.sized(4), 1);
        emit!(e, Code::Add_rm32_imm8, all.sized(4), 0);
        emit!(e, Code::Pushfq);
        emit!(e, Code::Pop_r64, all.full());
    });
    for (rotation, bits) in [(8, LOW_STATUS_FLAGS), (32 - OVERFLOW_FLAG, 1 << OVERFLOW_FLAG)] {
        emit!(e, Code::VEX_Rorx_r32_rm32_imm8, part.sized(4), status.sized(4), rotation);
        emit!(e, Code::And_rm32_imm32, part.sized(4), bits);
        emit!(e, Code::Or_r32_rm32, all.sized(4), part.sized(4));
    }
    slot.rewrite(e, Value::General(all));
    set_stack_pointer(e, slot.address);
}

/// The inverse. The control flags steer the processor, and so are no secret.
fn pop_flags(e: &mut Emitter, site: &Site<'_>, size: usize) {
    let status = hold_flags(e);
    let (all, top) = (e.borrow_gpr(), Address::at(Gpr::RSP));
    load::gpr(e, all, top, size);
    emit!(e, Code::VEX_Rorx_r32_rm32_imm8, status.sized(4), all.sized(4), 24);
    emit!(e, Code::Bt_rm32_imm8, all.sized(4), OVERFLOW_FLAG);
    emit!(e, Code::Setb_rm8, status.sized(1));
    emit!(e, Code::And_rm64_imm32, all.full(), !(LOW_STATUS_FLAGS | 1 << OVERFLOW_FLAG));
    e.assembler.bytes(&[PUBLIC_PREFIX]);
    emit!(e, Code::Lea_r64_m, all.full(), Address::at(all).data());
    below_red_zone(e, |e| {
        emit!(e, if size == 8 { Code::Push_r64 } else { Code::Push_r16 }, all.sized(size));
        Site { live_after: RegisterSet::NONE, ..*site }.execute(e, *site.instruction);
    });
    set_stack_pointer(e, top.plus(size));
}

fn set_stack_pointer(e: &mut Emitter, address: Address) {
    emit!(e, Code::Lea_r64_m, Register::RSP, address.data());
}
