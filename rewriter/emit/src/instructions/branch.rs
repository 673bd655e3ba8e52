//! Jumps, calls and returns. All keep the flags and every register that may be read at their targets.
//!
//! Code pointers keep their original values, and the branch table leads from them to translated code.
//! Return addresses are translated addresses, for which the table holds a distance of zero. They are
//! public, so a `ret` has no guard: one that meets a mask faults, and the runtime sees to it.

use cfx_abi::module::BRANCH_TABLE_DISPLACEMENT;
use cfx_abi::tags::GRANULE;
use cfx_x86::assembler::Target;
use cfx_x86::registers::Gpr;
use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};

use super::{stack, with_tags};
use crate::address::{self, borrows_for_address};
use crate::guards::jump_unless_aligned;
use crate::memory::{clear_mask, load};
use crate::tags::Tag;
use crate::{Address, Emitter, Site};

pub(super) fn translate(e: &mut Emitter, site: &Site<'_>) {
    let Site { instruction, target, .. } = *site;
    match instruction.code() {
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => e.assembler.jump(target),
        code if code.is_jcc_short_or_near() => e.assembler.jump_if(code.condition_code(), target),
        code if code.is_jcx_short() || code.is_loop() || code.is_loopcc() => {
            with_tags(e, site, |_, _| {});
            let opcode = site.bytes.split_last().map_or(&[][..], |(_, opcode)| opcode);
            e.assembler.short_branch(opcode, target);
        }
        // The callee wants the address, not a way back: it will look for data there.
        Code::Call_rel32_64 if site.callee.is_some_and(|first| first.code() == Code::Pop_r64) => {
            e.scoped(|e| {
                let address = e.borrow_gpr();
                e.assembler.load_address(address.0, Target::Address(instruction.next_ip()));
                stack::push(e, address, Tag::Public);
            });
            e.assembler.jump(target);
        }
        Code::Call_rel32_64 => call(e, |e| e.assembler.call(target), |e| e.assembler.jump(target)),
        code @ (Code::Call_rm64 | Code::Jmp_rm64) => {
            let in_register =
                site.binding.is_none().then(|| resolve_into_register(e, instruction)).flatten();
            if in_register.is_none() && site.binding.is_none() {
                resolve_target(e, instruction);
            }
            let go = |e: &mut Emitter, code| match (site.binding, in_register) {
                (Some(word), _) => e.assembler.branch_through(code == Code::Call_rm64, word),
                (_, Some(register)) => emit!(e, code, register.full()),
                _ => emit!(e, code, thread!(staging.branch_target).data()),
            };
            match code {
                Code::Call_rm64 => call(e, |e| go(e, code), |e| go(e, Code::Jmp_rm64)),
                _ => go(e, code),
            }
        }
        Code::Retnq => emit!(e, Code::Retnq),
        Code::Retnq_imm16 => emit!(e, Code::Retnq_imm16, u32::from(instruction.immediate16())),
        _ => e.refuse(),
    }
}

/// A return address that is not aligned shares its granules, so a secret beside it may come to mask only its
/// low bytes, and `ret` would then go astray without a fault. Such an address is pushed as a secret: with
/// its top bit flipped it is sure to fault.
fn call(e: &mut Emitter, call: impl FnOnce(&mut Emitter), jump: impl FnOnce(&mut Emitter)) {
    let (slot, back) = (Address::of_stack(e).minus(8), e.assembler.label());
    if !slot.is_known_multiple_of(GRANULE) {
        let misaligned = e.aside(|e| {
            e.scoped(|e| {
                let address = e.borrow_gpr();
                e.assembler.load_address(address.0, Target::Label(back));
                stack::push(e, address, Tag::Secret);
            });
            jump(e);
        });
        jump_unless_aligned(e, slot, GRANULE, misaligned);
    }
    clear_mask(e, slot, GRANULE);
    call(e);
    e.assembler.bind(back);
}

/// Leaves the translation of an indirect branch's target in a dead register, if there is one.
fn resolve_into_register(e: &mut Emitter, instruction: &Instruction) -> Option<Gpr> {
    let translated = e.pool.dead_gpr().filter(|_| !borrows_for_address(instruction))?;
    e.pool.take(translated);
    e.scoped(|e| {
        let original = original_target(e, instruction);
        look_up(e, translated, original);
    });
    Some(translated)
}

/// Leaves it in the staging page. The host sees where control goes in any case, so targets need no mask.
pub fn resolve_target(e: &mut Emitter, instruction: &Instruction) {
    let staged = thread!(staging.branch_target).data();
    e.scoped(|e| {
        let original = original_target(e, instruction);
        let translated = e.borrow_gpr();
        look_up(e, translated, original);
        emit!(e, Code::Mov_rm64_r64, staged, translated.full());
    });
}

/// May take registers until the scope ends.
fn original_target(e: &mut Emitter, instruction: &Instruction) -> Register {
    if instruction.op0_kind() == OpKind::Register {
        return instruction.op0_register();
    }
    let (address, loaded) = (address::of_operand(e, instruction), e.borrow_gpr());
    load::gpr(e, loaded, address, 8);
    loaded.full()
}

fn table_entry(original: Register) -> MemoryOperand {
    Address::new(Register::None, original, 4, BRANCH_TABLE_DISPLACEMENT).mask()
}

fn look_up(e: &mut Emitter, translated: Gpr, original: Register) {
    emit!(e, Code::Movsxd_r64_rm32, translated.full(), table_entry(original));
    emit!(
        e,
        Code::Lea_r64_m,
        translated.full(),
        Address::new(original, translated.full(), 1, 0).data()
    );
}
