//! For an instruction with a memory operand, the one that does the same with a register in its place.

use iced_x86::{Code, Instruction, Mnemonic, OpCodeOperandKind, OpKind, Register};

use crate::classes::memory_operand_index;

pub enum RegisterForm {
    /// An instruction that takes a general register of this many bytes.
    General(Instruction, usize),
    /// An instruction that takes a vector register of this many bytes.
    Vector(Instruction, usize),
    /// `movbe`
    ByteSwap,
    /// A shuffle of one register's 16-byte lanes, which takes that register as its last two operands.
    Lanes(Instruction),
    /// `vbroadcasti128`
    BothHalves,
    /// `cmpxchg8b` and `cmpxchg16b`
    Pair,
    None,
}

pub fn register_form(instruction: &Instruction) -> RegisterForm {
    use OpCodeOperandKind as K;
    let mut form = *instruction;
    form.set_code(register_code(instruction.code()));
    match instruction.mnemonic() {
        Mnemonic::Cmpxchg8b | Mnemonic::Cmpxchg16b => return RegisterForm::Pair,
        Mnemonic::Movbe => return RegisterForm::ByteSwap,
        Mnemonic::Vbroadcasti128 | Mnemonic::Vbroadcastf128 => return RegisterForm::BothHalves,
        Mnemonic::Vbroadcasti32x4
        | Mnemonic::Vbroadcastf32x4
        | Mnemonic::Vbroadcasti32x8
        | Mnemonic::Vbroadcastf32x8
        | Mnemonic::Vbroadcasti64x2
        | Mnemonic::Vbroadcastf64x2
        | Mnemonic::Vbroadcasti64x4
        | Mnemonic::Vbroadcastf64x4 => return RegisterForm::Lanes(repeating_lanes(instruction)),
        // These keep the upper elements of a register, and zero them with memory.
        Mnemonic::Vmovss | Mnemonic::Vmovsd if instruction.op_mask() != Register::None => {
            return RegisterForm::None;
        }
        // The top two bits select a lane of a register, and are ignored with memory.
        Mnemonic::Insertps | Mnemonic::Vinsertps => {
            form.set_immediate8(instruction.immediate8() & 0x3f)
        }
        _ => {}
    }
    match memory_operand_index(instruction).map(|operand| form.op_code().op_kind(operand)) {
        Some(K::r8_or_mem) => RegisterForm::General(form, 1),
        Some(K::r16_or_mem) => RegisterForm::General(form, 2),
        Some(K::r32_or_mem | K::r32_rm | K::r32_reg) => RegisterForm::General(form, 4),
        Some(K::r64_or_mem | K::r64_rm | K::r64_reg) => RegisterForm::General(form, 8),
        Some(K::xmm_or_mem | K::xmm_rm | K::xmm_reg) => RegisterForm::Vector(form, 16),
        Some(K::ymm_or_mem) => RegisterForm::Vector(form, 32),
        Some(K::zmm_or_mem) => RegisterForm::Vector(form, 64),
        _ => RegisterForm::None,
    }
}

fn repeating_lanes(broadcast: &Instruction) -> Instruction {
    let (memory, destination) = (broadcast.memory_size(), broadcast.op0_register());
    let code = match (memory.element_size(), destination.is_zmm()) {
        (4, false) => Code::EVEX_Vshufi32x4_ymm_k1z_ymm_ymmm256b32_imm8,
        (4, true) => Code::EVEX_Vshufi32x4_zmm_k1z_zmm_zmmm512b32_imm8,
        (_, false) => Code::EVEX_Vshufi64x2_ymm_k1z_ymm_ymmm256b64_imm8,
        (_, true) => Code::EVEX_Vshufi64x2_zmm_k1z_zmm_zmmm512b64_imm8,
    };
    let lanes = if memory.size() == 16 { 0 } else { 0x44 };
    let shuffle = Instruction::with4(code, destination, destination, destination, lanes);
    let mut shuffle = shuffle.unwrap_or_default();
    shuffle.set_op_mask(broadcast.op_mask());
    shuffle.set_zeroing_masking(broadcast.zeroing_masking());
    shuffle
}

/// Covers the codes that have no register form, and those whose register form does something else.
fn register_code(code: Code) -> Code {
    use Code as C;
    match code {
        C::Lddqu_xmm_m128 | C::Movntdqa_xmm_m128 => C::Movdqu_xmm_xmmm128,
        C::Movss_xmm_xmmm32 => C::Movd_xmm_rm32,
        C::Movsd_xmm_xmmm64 => C::Movq_xmm_xmmm64,
        C::Movlps_xmm_m64 | C::Movlpd_xmm_m64 => C::Movsd_xmm_xmmm64,
        C::Movhps_xmm_m64 | C::Movhpd_xmm_m64 => C::Movlhps_xmm_xmm,
        C::Movss_xmmm32_xmm | C::Movntss_m32_xmm => C::Movd_rm32_xmm,
        C::Movsd_xmmm64_xmm
        | C::Movntsd_m64_xmm
        | C::Movq_xmmm64_xmm
        | C::Movlps_m64_xmm
        | C::Movlpd_m64_xmm => C::Movq_rm64_xmm,
        C::Movhps_m64_xmm | C::Movhpd_m64_xmm | C::VEX_Vmovhps_m64_xmm | C::VEX_Vmovhpd_m64_xmm => {
            C::Movhlps_xmm_xmm
        }
        C::VEX_Vmovss_xmm_m32 => C::VEX_Vmovd_xmm_rm32,
        C::VEX_Vmovsd_xmm_m64 => C::VEX_Vmovq_xmm_xmmm64,
        C::VEX_Vmovlps_xmm_xmm_m64 | C::VEX_Vmovlpd_xmm_xmm_m64 => C::VEX_Vmovsd_xmm_xmm_xmm,
        C::VEX_Vmovhps_xmm_xmm_m64 | C::VEX_Vmovhpd_xmm_xmm_m64 => C::VEX_Vmovlhps_xmm_xmm_xmm,
        C::VEX_Vmovss_m32_xmm => C::VEX_Vmovd_rm32_xmm,
        C::VEX_Vmovsd_m64_xmm
        | C::VEX_Vmovq_xmmm64_xmm
        | C::VEX_Vmovlps_m64_xmm
        | C::VEX_Vmovlpd_m64_xmm => C::VEX_Vmovq_rm64_xmm,
        C::VEX_Vbroadcastss_xmm_m32 => C::VEX_Vpbroadcastd_xmm_xmmm32,
        C::VEX_Vbroadcastss_ymm_m32 => C::VEX_Vpbroadcastd_ymm_xmmm32,
        C::VEX_Vbroadcastsd_ymm_m64 => C::VEX_Vpbroadcastq_ymm_xmmm64,
        C::EVEX_Vmovss_xmm_k1z_m32 => C::EVEX_Vmovd_xmm_rm32,
        C::EVEX_Vmovsd_xmm_k1z_m64 => C::EVEX_Vmovq_xmm_xmmm64,
        C::EVEX_Vmovlps_xmm_xmm_m64 | C::EVEX_Vmovlpd_xmm_xmm_m64 => C::EVEX_Vmovsd_xmm_k1z_xmm_xmm,
        C::EVEX_Vmovhps_xmm_xmm_m64 | C::EVEX_Vmovhpd_xmm_xmm_m64 => C::EVEX_Vmovlhps_xmm_xmm_xmm,
        C::EVEX_Vmovss_m32_k1_xmm => C::EVEX_Vmovd_rm32_xmm,
        C::EVEX_Vmovsd_m64_k1_xmm
        | C::EVEX_Vmovq_xmmm64_xmm
        | C::EVEX_Vmovlps_m64_xmm
        | C::EVEX_Vmovlpd_m64_xmm => C::EVEX_Vmovq_rm64_xmm,
        C::EVEX_Vmovntdq_m128_xmm | C::EVEX_Vmovntps_m128_xmm | C::EVEX_Vmovntpd_m128_xmm => {
            C::EVEX_Vmovdqu64_xmmm128_k1z_xmm
        }
        C::EVEX_Vmovntdq_m256_ymm | C::EVEX_Vmovntps_m256_ymm | C::EVEX_Vmovntpd_m256_ymm => {
            C::EVEX_Vmovdqu64_ymmm256_k1z_ymm
        }
        C::EVEX_Vmovntdq_m512_zmm | C::EVEX_Vmovntps_m512_zmm | C::EVEX_Vmovntpd_m512_zmm => {
            C::EVEX_Vmovdqu64_zmmm512_k1z_zmm
        }
        C::EVEX_Vmovntdqa_xmm_m128 => C::EVEX_Vmovdqu64_xmm_k1z_xmmm128,
        C::EVEX_Vmovntdqa_ymm_m256 => C::EVEX_Vmovdqu64_ymm_k1z_ymmm256,
        C::EVEX_Vmovntdqa_zmm_m512 => C::EVEX_Vmovdqu64_zmm_k1z_zmmm512,
        C::VEX_Kmovb_kr_km8 => C::VEX_Kmovb_kr_r32,
        C::VEX_Kmovw_kr_km16 => C::VEX_Kmovw_kr_r32,
        C::VEX_Kmovd_kr_km32 => C::VEX_Kmovd_kr_r32,
        C::VEX_Kmovq_kr_km64 => C::VEX_Kmovq_kr_r64,
        C::VEX_Kmovb_m8_kr => C::VEX_Kmovb_r32_kr,
        C::VEX_Kmovw_m16_kr => C::VEX_Kmovw_r32_kr,
        C::VEX_Kmovd_m32_kr => C::VEX_Kmovd_r32_kr,
        C::VEX_Kmovq_m64_kr => C::VEX_Kmovq_r64_kr,
        other => other,
    }
}

/// The same instruction in an encoding that takes any address, where it has one that takes only a constant.
pub fn with_general_addressing(instruction: &Instruction) -> Instruction {
    let mut general = *instruction;
    general.set_code(match instruction.code() {
        Code::Mov_AL_moffs8 => Code::Mov_r8_rm8,
        Code::Mov_AX_moffs16 => Code::Mov_r16_rm16,
        Code::Mov_EAX_moffs32 => Code::Mov_r32_rm32,
        Code::Mov_RAX_moffs64 => Code::Mov_r64_rm64,
        Code::Mov_moffs8_AL => Code::Mov_rm8_r8,
        Code::Mov_moffs16_AX => Code::Mov_rm16_r16,
        Code::Mov_moffs32_EAX => Code::Mov_rm32_r32,
        Code::Mov_moffs64_RAX => Code::Mov_rm64_r64,
        other => other,
    });
    general
}

pub fn high_byte_operand(instruction: &Instruction) -> Option<u32> {
    (0..instruction.op_count()).find(|operand| {
        matches!(
            instruction.op_register(*operand),
            Register::AH | Register::CH | Register::DH | Register::BH
        )
    })
}

/// Puts `register` where `original` has its memory operand.
pub fn put_register(form: &mut Instruction, original: &Instruction, register: Register) {
    let operand = memory_operand_index(original).unwrap_or(0);
    form.set_op_kind(operand, OpKind::Register);
    form.set_op_register(operand, register);
    form.set_is_broadcast(false);
    form.set_has_lock_prefix(false);
    form.set_has_xacquire_prefix(false);
    form.set_has_xrelease_prefix(false);
    form.set_memory_base(Register::None);
    form.set_segment_prefix(Register::None);
}
