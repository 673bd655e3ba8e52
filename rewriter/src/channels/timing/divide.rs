//! Division a bit at a time, which takes the same steps for all operands and cannot trap.

use crate::channels::cache::Scanning;
use crate::channels::runs::fork::fail_if;
use crate::channels::runs::{guard, is_running};
use cfx_emit::instructions::general::{Access, Direct, Memory};
use cfx_emit::instructions::with_tags;
use cfx_emit::tags::Tag;
use cfx_emit::{Address, Emitter, Site, address, emit};
use cfx_x86::codes;
use cfx_x86::effects::Effects;
use cfx_x86::registers::RegisterSet;
use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, OpKind, Register};

use cfx_x86::assembler::{Label, Target};
use cfx_x86::registers::Gpr;

pub fn is_division(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv)
}

/// Where the original traps, it runs as written instead. In a linearized run the path fails.
pub fn divide(e: &mut Emitter, site: &Site<'_>, scanning: Option<&Scanning<'_>>) {
    let scanned = scanning.map_or(RegisterSet::NONE, |it| it.scan.reads());
    let site =
        &Site { effects: Effects { reads: site.effects.reads | scanned, ..site.effects }, ..*site };
    with_tags(e, site, |e, _| {
        let (instruction, traps) = (site.instruction, e.assembler.label());
        let direct = Direct::of(site, Address::at(Gpr::RSP), 0, Tag::Secret);
        let memory = scanning.map_or(&direct as &dyn Memory, |scanning| scanning);
        e.scoped(|e| divide_or(e, instruction, memory, traps));
        if !is_running(e) {
            let done = e.assembler.here();
            e.aside(|e| {
                e.assembler.bind(traps);
                e.scoped(|e| match instruction.op0_kind() {
                    OpKind::Register => site.execute(e, *instruction),
                    _ => {
                        let (address, size) =
                            (address::of_operand(e, instruction), instruction.memory_size().size());
                        Access { site, address, size, memory }.emit(e);
                    }
                });
                e.assembler.jump(Target::Label(done));
            });
        }
    });
}

fn divide_or(e: &mut Emitter, instruction: &Instruction, memory: &dyn Memory, traps: Label) {
    let is_signed = instruction.mnemonic() == Mnemonic::Idiv;
    let size = match instruction.op0_kind() {
        OpKind::Register => instruction.op0_register().size(),
        _ => instruction.memory_size().size(),
    };
    let bits = 8 * size as i32;
    let [divisor, high, low, carry, trial, count] = [(); 6].map(|()| e.borrow_gpr());
    load_divisor(e, instruction, memory, divisor, size);
    load_dividend(e, high, low, size);
    // The dividend's low half is at the top of `low`, and the quotient comes in at the bottom.
    for register in [divisor, high].into_iter().filter(|_| size < 8) {
        let extend = if is_signed { Code::Sar_rm64_imm8 } else { Code::Shr_rm64_imm8 };
        emit!(e, Code::Shl_rm64_imm8, register.full(), 64 - bits);
        emit!(e, extend, register.full(), 64 - bits);
    }
    emit!(e, Code::Shl_rm64_imm8, low.full(), 64 - bits);
    let signs = is_signed.then(|| {
        let [of_remainder, of_quotient] = [high, divisor].map(|value| sign_of(e, value));
        emit!(e, Code::Xor_r64_rm64, high.full(), of_remainder.full());
        negate_if(e, low, of_remainder);
        emit!(e, Code::Sbb_r64_rm64, high.full(), of_remainder.full());
        negate_if(e, divisor, of_quotient);
        emit!(e, Code::Xor_r64_rm64, of_quotient.full(), of_remainder.full());
        (of_remainder, of_quotient)
    });
    emit!(e, Code::Cmp_r64_rm64, high.full(), divisor.full());
    overflows_if(e, ConditionCode::ae, [carry, trial], traps);

    emit!(e, Code::Mov_r32_imm32, count.sized(4), bits);
    let again = e.assembler.here();
    emit!(e, Code::Add_r64_rm64, low.full(), low.full());
    emit!(e, Code::Adc_r64_rm64, high.full(), high.full());
    emit!(e, Code::Sbb_r64_rm64, carry.full(), carry.full());
    emit!(e, Code::Mov_r64_rm64, trial.full(), high.full());
    emit!(e, Code::Sub_r64_rm64, trial.full(), divisor.full());
    emit!(e, Code::Sbb_rm64_imm8, carry.full(), 0);
    emit!(e, Code::Cmovae_r64_rm64, high.full(), trial.full());
    emit!(e, Code::Sbb_rm64_imm8, low.full(), -1);
    emit!(e, Code::Sub_rm32_imm8, count.sized(4), 1);
    e.assembler.jump_if(ConditionCode::ne, Target::Label(again));

    if let Some((of_remainder, of_quotient)) = signs {
        emit!(e, Code::Mov_r64_imm64, trial.full(), i64::MAX >> (64 - bits));
        emit!(e, Code::Sub_r64_rm64, trial.full(), of_quotient.full());
        emit!(e, Code::Cmp_r64_rm64, low.full(), trial.full());
        overflows_if(e, ConditionCode::a, [carry, trial], traps);
        negate_if(e, low, of_quotient);
        negate_if(e, high, of_remainder);
    }
    if size == 1 {
        emit!(e, Code::Shl_rm32_imm8, high.sized(4), 8);
        emit!(e, Code::Mov_r8_rm8, high.sized(1), low.sized(1));
        emit!(e, Code::Mov_r16_rm16, Register::AX, high.sized(2));
    } else {
        emit!(e, codes::mov(size), Gpr::RAX.sized(size), low.sized(size));
        emit!(e, codes::mov(size), Gpr::RDX.sized(size), high.sized(size));
    }
}

/// The bytes above `size` are arbitrary.
fn load_divisor(
    e: &mut Emitter,
    instruction: &Instruction,
    memory: &dyn Memory,
    divisor: Gpr,
    size: usize,
) {
    let register = instruction.op0_register();
    if let Some(source) = Gpr::containing(register) {
        emit!(e, Code::Mov_r64_rm64, divisor.full(), source.full());
        if cfx_x86::forms::high_byte_operand(instruction).is_some() {
            emit!(e, Code::Shr_rm64_imm8, divisor.full(), 8);
        }
    } else {
        e.scoped(|e| {
            let address = address::of_operand(e, instruction);
            memory.load_gpr(e, divisor, address, size);
        });
    }
}

fn load_dividend(e: &mut Emitter, high: Gpr, low: Gpr, size: usize) {
    emit!(e, Code::Mov_r64_rm64, low.full(), Register::RAX);
    if size == 1 {
        emit!(e, Code::VEX_Rorx_r64_rm64_imm8, high.full(), Register::RAX, 8);
    } else {
        emit!(e, Code::Mov_r64_rm64, high.full(), Register::RDX);
    }
}

/// All ones for a negative value, and else zero.
fn sign_of(e: &mut Emitter, value: Gpr) -> Gpr {
    let sign = e.borrow_gpr();
    emit!(e, Code::Mov_r64_rm64, sign.full(), value.full());
    emit!(e, Code::Sar_rm64_imm8, sign.full(), 63);
    sign
}

fn negate_if(e: &mut Emitter, value: Gpr, sign: Gpr) {
    emit!(e, Code::Xor_r64_rm64, value.full(), sign.full());
    emit!(e, Code::Sub_r64_rm64, value.full(), sign.full());
}

fn overflows_if(e: &mut Emitter, condition: ConditionCode, scratch: [Gpr; 2], traps: Label) {
    if is_running(e) {
        fail_if(e, condition, scratch);
    } else {
        let way_out = e.way_out(Target::Label(traps));
        guard(e, condition, way_out);
    }
}
