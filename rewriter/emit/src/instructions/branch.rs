//! Jumps, calls and returns. All keep the flags and every register that may be read at their targets.
//!
//! Code pointers keep their original values, return addresses too, and the branch table leads from them to
//! translated code. A call is a push and a jump. A real one would be predicted to return behind itself, and the
//! table leads to only one of a function's versions.

use cfx_abi::marker::{CALL_PREFIX, RETURN_PREFIX};
use cfx_abi::module::BRANCH_TABLE_DISPLACEMENT;
use cfx_x86::assembler::{JRCXZ, Target};
use cfx_x86::codes;
use cfx_x86::registers::Gpr;
use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};

use super::{announce, stack, with_tags};
use crate::address::{self, borrows_for_address};
use crate::memory::load;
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
        Code::Call_rel32_64 => {
            start_call(e, instruction);
            e.assembler.jump(target);
        }
        code @ (Code::Call_rm64 | Code::Jmp_rm64) => {
            let in_register =
                site.binding.is_none().then(|| resolve_into_register(e, instruction)).flatten();
            if in_register.is_none() && site.binding.is_none() {
                resolve_target(e, instruction);
            }
            if code == Code::Call_rm64 {
                start_call(e, instruction);
            }
            match (site.binding, in_register) {
                (Some(word), _) => e.assembler.jump_through(word),
                (_, Some(register)) => emit!(e, Code::Jmp_rm64, register.full()),
                _ => emit!(e, Code::Jmp_rm64, thread!(staging.branch_target).data()),
            }
        }
        Code::Retnq | Code::Retnq_imm16 => {
            go_back(e, instruction.stack_pointer_increment() as usize)
        }
        _ => e.refuse(),
    }
}

/// A jump must follow.
fn start_call(e: &mut Emitter, call: &Instruction) {
    e.scoped(|e| {
        let address = e.borrow_gpr();
        e.assembler.load_address(address.0, Target::Address(call.next_ip()));
        stack::push(e, address, Tag::Public);
    });
    e.assembler.bytes(&[CALL_PREFIX]);
}

/// Returns, and pops so many bytes. The address is public even if it has a mask.
pub fn go_back(e: &mut Emitter, popped: usize) {
    let (top, staged) = (Address::at(Gpr::RSP), thread!(staging.branch_target).data());
    e.scoped(|e| {
        e.borrow_exactly(Gpr::RCX);
        let ([address, distance], loaded) =
            ([(); 2].map(|()| e.borrow_vector()), e.assembler.label());
        let masked = e.aside(|e| {
            load::gpr(e, Gpr::RCX, top, 8);
            announce(e, Gpr::RCX);
            emit!(e, Code::VEX_Vmovq_xmm_rm64, address.xmm(), Register::RCX);
            e.assembler.jump(Target::Label(loaded));
        });
        emit!(e, Code::Mov_r64_rm64, Register::RCX, top.mask());
        let is_plain = e.assembler.skip_by(JRCXZ);
        e.assembler.jump(masked);
        e.assembler.land(is_plain);
        emit!(e, Code::Mov_r64_rm64, Register::RCX, top.data());
        emit!(e, codes::vector_load(8), address.xmm(), top.data());
        e.assembler.bind(loaded);
        emit!(e, Code::VEX_Vpmovsxdq_xmm_xmmm64, distance.xmm(), table_entry(Register::RCX));
        emit!(e, codes::vector_add(16), address.xmm(), address.xmm(), distance.xmm());
        emit!(e, codes::vector_scalar_store(8), staged, address.xmm());
    });
    emit!(e, Code::Lea_r64_m, Register::RSP, top.plus(popped).data());
    e.assembler.bytes(&[RETURN_PREFIX]);
    emit!(e, Code::Jmp_rm64, staged);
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
