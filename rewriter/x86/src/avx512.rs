//! The instructions of AVX-512, and how they reach their memory operands.

use iced_x86::{CpuidFeature, EncodingKind, Instruction, Mnemonic, Register};

use crate::forms::{RegisterForm, register_form};

pub fn is_evex(instruction: &Instruction) -> bool {
    instruction.encoding() == EncodingKind::EVEX
}

/// Those that work on opmask registers alone are not [EVEX](is_evex).
pub fn is_avx512(instruction: &Instruction) -> bool {
    use CpuidFeature::{AVX512BW, AVX512DQ, AVX512F};
    is_evex(instruction)
        || instruction.cpuid_features().iter().any(|it| matches!(it, AVX512F | AVX512BW | AVX512DQ))
}

/// Whether it moves a whole vector, or those elements of one that its opmask selects.
pub fn is_move(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    is_evex(instruction)
        && matches!(
            instruction.mnemonic(),
            M::Vmovdqu8
                | M::Vmovdqu16
                | M::Vmovdqu32
                | M::Vmovdqu64
                | M::Vmovdqa32
                | M::Vmovdqa64
                | M::Vmovups
                | M::Vmovupd
                | M::Vmovaps
                | M::Vmovapd
                | M::Vmovntdq
                | M::Vmovntdqa
                | M::Vmovntps
                | M::Vmovntpd
        )
}

/// Which part of its memory operand an instruction touches. No other part may fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Whole,
    /// The elements of so many bytes that its opmask selects.
    Selected(usize),
}

impl Reach {
    /// `None` if the instruction has no translation.
    pub fn of(instruction: &Instruction, stores: bool) -> Option<Self> {
        let has_form = !matches!(register_form(instruction), RegisterForm::None);
        if instruction.is_vsib() || !has_form {
            None
        } else if instruction.op_mask() == Register::None {
            Some(Self::Whole)
        } else if is_move(instruction) || !stores && is_element_wise(instruction) {
            let memory = instruction.memory_size();
            Some(if memory.is_broadcast() {
                return None;
            } else {
                Self::Selected(memory.element_size())
            })
        } else {
            // A module's own data is there to be read.
            (!stores && (instruction.is_ip_rel_memory_operand() || mixes_elements(instruction)))
                .then_some(Self::Whole)
        }
    }
}

/// Whether each element of the result comes from the same one of the operand.
fn is_element_wise(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    !instruction.is_ip_rel_memory_operand()
        && matches!(
            instruction.mnemonic(),
            Vpxord
                | Vpxorq
                | Vpandd
                | Vpandq
                | Vpandnd
                | Vpandnq
                | Vpord
                | Vporq
                | Vpternlogd
                | Vpternlogq
                | Vpaddb
                | Vpaddw
                | Vpaddd
                | Vpaddq
                | Vpsubb
                | Vpsubw
                | Vpsubd
                | Vpsubq
                | Vpblendmb
                | Vpblendmw
                | Vpblendmd
                | Vpblendmq
                | Vpcmpb
                | Vpcmpub
                | Vpcmpw
                | Vpcmpuw
                | Vpcmpd
                | Vpcmpud
                | Vpcmpq
                | Vpcmpuq
                | Vpcmpeqb
                | Vpcmpeqw
                | Vpcmpeqd
                | Vpcmpeqq
        )
}

/// These read all of their operand, whatever the opmask.
fn mixes_elements(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Vpshufb
            | Vpshufd
            | Vpalignr
            | Valignd
            | Valignq
            | Vpermb
            | Vpermw
            | Vpermd
            | Vpermq
            | Vpermi2b
            | Vpermi2w
            | Vpermi2d
            | Vpermi2q
            | Vpermt2b
            | Vpermt2w
            | Vpermt2d
            | Vpermt2q
            | Vshufi32x4
            | Vshufi64x2
            | Vinserti32x4
            | Vinserti64x2
            | Vinserti32x8
            | Vinserti64x4
    )
}
