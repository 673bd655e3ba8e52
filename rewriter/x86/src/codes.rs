//! Instruction codes by operand size in bytes.

use iced_x86::{Code, ConditionCode};

macro_rules! by_size {
    ($($(#[$doc:meta])* $name:ident: $byte:ident $word:ident $dword:ident $qword:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(size: usize) -> Code {
            match size {
                1 => Code::$byte,
                2 => Code::$word,
                4 => Code::$dword,
                _ => Code::$qword,
            }
        }
    )*};
}

by_size! {
    mov: Mov_r8_rm8 Mov_r16_rm16 Mov_r32_rm32 Mov_r64_rm64;
    /// Into a register of at least four bytes.
    mov_zero_extended: Movzx_r32_rm8 Movzx_r32_rm16 Mov_r32_rm32 Mov_r64_rm64;
    store: Mov_rm8_r8 Mov_rm16_r16 Mov_rm32_r32 Mov_rm64_r64;
    store_immediate: Mov_rm8_imm8 Mov_rm16_imm16 Mov_rm32_imm32 Mov_rm64_imm32;
    or: Or_r8_rm8 Or_r16_rm16 Or_r32_rm32 Or_r64_rm64;
    xor: Xor_r8_rm8 Xor_r16_rm16 Xor_r32_rm32 Xor_r64_rm64;
    cmp: Cmp_r8_rm8 Cmp_r16_rm16 Cmp_r32_rm32 Cmp_r64_rm64;
    cmp_immediate: Cmp_rm8_imm8 Cmp_rm16_imm8 Cmp_rm32_imm8 Cmp_rm64_imm8;
    test_immediate: Test_rm8_imm8 Test_rm16_imm16 Test_rm32_imm32 Test_rm64_imm32;
    and_immediate: And_rm8_imm8 And_rm16_imm16 And_rm32_imm32 And_rm64_imm32;
    or_immediate: Or_rm8_imm8 Or_rm16_imm16 Or_rm32_imm32 Or_rm64_imm32;
    /// From memory into the low bytes of a vector register.
    vector_scalar_load: VEX_Vpbroadcastb_xmm_xmmm8 VEX_Vpbroadcastw_xmm_xmmm16 VEX_Vmovd_xmm_rm32 VEX_Vmovq_xmm_rm64;
    vector_scalar_store: INVALID INVALID VEX_Vmovd_rm32_xmm VEX_Vmovq_xmmm64_xmm;
    insert: VEX_Vpinsrb_xmm_xmm_r32m8_imm8 VEX_Vpinsrw_xmm_xmm_r32m16_imm8 VEX_Vpinsrd_xmm_xmm_rm32_imm8 VEX_Vpinsrq_xmm_xmm_rm64_imm8;
    /// Into a register of at least four bytes.
    extract: VEX_Vpextrb_r32m8_xmm_imm8 VEX_Vpextrw_r32m16_xmm_imm8 VEX_Vpextrd_rm32_xmm_imm8 VEX_Vpextrq_rm64_xmm_imm8;
}

/// `first` is the code for `ConditionCode::o`. iced lists conditions in the processor's order, and has
/// `forms` codes in a row for each.
fn by_condition(first: Code, forms: usize, condition: ConditionCode) -> Code {
    let distance = forms * (condition as usize - ConditionCode::o as usize);
    Code::try_from(first as usize + distance).unwrap_or_default()
}

pub fn set_if(condition: ConditionCode) -> Code {
    by_condition(Code::Seto_rm8, 1, condition)
}

/// Between whole registers.
pub fn move_if(condition: ConditionCode) -> Code {
    by_condition(Code::Cmovo_r64_rm64, 3, condition)
}

macro_rules! by_vector_size {
    ($($(#[$doc:meta])* $name:ident: $xmm:ident $ymm:ident $zmm:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(size: usize) -> Code {
            match size {
                ..=16 => Code::$xmm,
                17..=32 => Code::$ymm,
                _ => Code::$zmm,
            }
        }
    )*};
}

by_vector_size! {
    vector_move: VEX_Vmovdqu_xmm_xmmm128 VEX_Vmovdqu_ymm_ymmm256 EVEX_Vmovdqu64_zmm_k1z_zmmm512;
    vector_store: VEX_Vmovdqu_xmmm128_xmm VEX_Vmovdqu_ymmm256_ymm EVEX_Vmovdqu64_zmmm512_k1z_zmm;
    vector_xor: VEX_Vpxor_xmm_xmm_xmmm128 VEX_Vpxor_ymm_ymm_ymmm256 EVEX_Vpxorq_zmm_k1z_zmm_zmmm512b64;
    vector_add: VEX_Vpaddq_xmm_xmm_xmmm128 VEX_Vpaddq_ymm_ymm_ymmm256 EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64;
    vector_or: VEX_Vpor_xmm_xmm_xmmm128 VEX_Vpor_ymm_ymm_ymmm256 EVEX_Vporq_zmm_k1z_zmm_zmmm512b64;
    /// Into all the words of 64 bits.
    vector_broadcast: VEX_Vpbroadcastq_xmm_xmmm64 VEX_Vpbroadcastq_ymm_xmmm64 EVEX_Vpbroadcastq_zmm_k1z_xmmm64;
    /// These take any of the 32 registers, and an opmask.
    evex_move8: EVEX_Vmovdqu8_xmm_k1z_xmmm128 EVEX_Vmovdqu8_ymm_k1z_ymmm256 EVEX_Vmovdqu8_zmm_k1z_zmmm512;
    evex_move16: EVEX_Vmovdqu16_xmm_k1z_xmmm128 EVEX_Vmovdqu16_ymm_k1z_ymmm256 EVEX_Vmovdqu16_zmm_k1z_zmmm512;
    evex_move32: EVEX_Vmovdqu32_xmm_k1z_xmmm128 EVEX_Vmovdqu32_ymm_k1z_ymmm256 EVEX_Vmovdqu32_zmm_k1z_zmmm512;
    evex_move64: EVEX_Vmovdqu64_xmm_k1z_xmmm128 EVEX_Vmovdqu64_ymm_k1z_ymmm256 EVEX_Vmovdqu64_zmm_k1z_zmmm512;
    evex_xor: EVEX_Vpxorq_xmm_k1z_xmm_xmmm128b64 EVEX_Vpxorq_ymm_k1z_ymm_ymmm256b64 EVEX_Vpxorq_zmm_k1z_zmm_zmmm512b64;
    evex_align_words: EVEX_Valignq_xmm_k1z_xmm_xmmm128b64_imm8 EVEX_Valignq_ymm_k1z_ymm_ymmm256b64_imm8 EVEX_Valignq_zmm_k1z_zmm_zmmm512b64_imm8;
    evex_broadcast32: EVEX_Vpbroadcastd_xmm_k1z_xmmm32 EVEX_Vpbroadcastd_ymm_k1z_xmmm32 EVEX_Vpbroadcastd_zmm_k1z_xmmm32;
}

pub fn vector_load(size: usize) -> Code {
    if size < 16 { vector_scalar_load(size) } else { vector_move(size) }
}

/// Under an opmask, it moves elements of so many bytes.
pub fn evex_move(element: usize, size: usize) -> Code {
    match element {
        1 => evex_move8(size),
        2 => evex_move16(size),
        4 => evex_move32(size),
        _ => evex_move64(size),
    }
}

/// Cuts `size` bytes into pieces that fit a general register: each one's offset and size.
pub fn pieces(size: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut offset = 0;
    core::iter::from_fn(move || {
        let piece = [8, 4, 2, 1].into_iter().find(|piece| offset + piece <= size)?;
        offset += piece;
        Some((offset - piece, piece))
    })
}
