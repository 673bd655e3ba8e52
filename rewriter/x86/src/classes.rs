//! Sorts instructions by the kind of translation that they need.

use iced_x86::{Code, CpuidFeature, FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::avx512::{Reach, is_evex};
use crate::effects::{Effects, restores_state, saves_state};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// Hidden from `cpuid`, or unusable in a hardened process.
    Untranslatable,
    /// Has no effect that a program can see.
    Inert,
    /// Touches no memory.
    Unchanged,
    SystemCall,
    Cpuid,
    /// Waits for another thread.
    Pause,
    SegmentBase,
    Branch,
    Stack,
    String,
    Atomic,
    SaveState,
    RestoreState,
    /// Touches only the elements that a vector or an opmask selects.
    Partial,
    CacheControl,
    /// Any other instruction with one memory operand.
    MemoryOperand,
}

impl Class {
    pub fn of(instruction: &Instruction, effects: &Effects) -> Self {
        use Mnemonic as M;
        let has_memory_operand = memory_operand_index(instruction).is_some();
        let touches_memory = effects.loads || effects.stores;
        match instruction.mnemonic() {
            _ if is_untranslatable(instruction, touches_memory) => Self::Untranslatable,
            _ if is_evex(instruction) && touches_memory => {
                match Reach::of(instruction, effects.stores) {
                    Some(Reach::Selected(_)) if effects.stores => Self::Partial,
                    Some(_) => Self::MemoryOperand,
                    None => Self::Untranslatable,
                }
            }
            M::Nop | M::Reservednop | M::Endbr64 | M::Endbr32 => Self::Inert,
            M::Syscall => Self::SystemCall,
            M::Cpuid => Self::Cpuid,
            M::Pause => Self::Pause,
            M::Rdfsbase | M::Wrfsbase | M::Rdgsbase | M::Wrgsbase => Self::SegmentBase,
            // These trap with the program's own state, and push nothing.
            M::Int3 | M::Int1 | M::Ud0 | M::Ud1 | M::Ud2 => Self::Unchanged,
            _ if instruction.flow_control() != FlowControl::Next => Self::Branch,
            _ if instruction.is_stack_instruction() => Self::Stack,
            M::Leave => Self::Stack,
            _ if instruction.is_string_instruction() => Self::String,
            _ if instruction.has_lock_prefix() => Self::Atomic,
            M::Xchg | M::Cmpxchg8b | M::Cmpxchg16b if has_memory_operand => Self::Atomic,
            _ if saves_state(instruction) => Self::SaveState,
            _ if restores_state(instruction) => Self::RestoreState,
            M::Vmaskmovps
            | M::Vmaskmovpd
            | M::Vpmaskmovd
            | M::Vpmaskmovq
            | M::Maskmovdqu
            | M::Vmaskmovdqu => Self::Partial,
            _ if instruction.is_vsib() => Self::Partial,
            M::Clflush | M::Clflushopt | M::Clwb => Self::CacheControl,
            _ if !touches_memory => Self::Unchanged,
            _ if has_memory_operand => Self::MemoryOperand,
            _ => Self::Untranslatable,
        }
    }
}

fn is_untranslatable(instruction: &Instruction, touches_memory: bool) -> bool {
    use CpuidFeature as F;
    use Mnemonic as M;
    let is_hidden = |feature: &F| {
        matches!(
            feature,
            F::AVX512ER
                | F::AVX512PF
                | F::AVX512_4FMAPS
                | F::AVX512_4VNNIW
                | F::AVX512_FP16
                | F::AVX512_VP2INTERSECT
                | F::AMX_TILE
                | F::MOVDIR64B
                | F::MOVDIRI
                | F::CMPCCXADD
                | F::CLZERO
                | F::PADLOCK_ACE
                | F::PADLOCK_PHE
                | F::PADLOCK_PMM
                | F::PADLOCK_RNG
                | F::PADLOCK_GMI
        )
    };
    let sets_segment =
        instruction.op0_register().is_segment_register() && instruction.mnemonic() != M::Push;
    instruction.cpuid_features().iter().any(is_hidden)
        || sets_segment
        || touches_memory
            && (instruction.segment_prefix() == Register::GS || instruction.is_privileged())
        || matches!(
            instruction.mnemonic(),
            M::Int | M::Sysenter | M::Xbegin | M::Lfs | M::Lgs | M::Lss | M::Wrpkru
        )
}

pub fn memory_operand_index(instruction: &Instruction) -> Option<u32> {
    (0..instruction.op_count()).find(|operand| instruction.op_kind(*operand) == OpKind::Memory)
}

/// Whether the instruction moves its whole operand and does nothing else, zero-extension aside. Those of
/// AVX-512 do not count, since [`Effects`] does not know all their registers.
pub fn is_plain_move(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    if is_evex(instruction) {
        return false;
    }
    is_aligned_move(instruction)
        || matches!(
            instruction.mnemonic(),
            M::Movzx
                | M::Movnti
                | M::Movups
                | M::Movupd
                | M::Movdqu
                | M::Lddqu
                | M::Vmovups
                | M::Vmovupd
                | M::Vmovdqu
                | M::Vlddqu
        )
        || instruction.mnemonic() == M::Mov
            && !matches!(
                instruction.code(),
                Code::Mov_rm16_Sreg | Code::Mov_r32m16_Sreg | Code::Mov_r64m16_Sreg
            )
}

/// Whether the instruction is a vector move that faults unless its operand is aligned.
pub fn is_aligned_move(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    matches!(
        instruction.mnemonic(),
        M::Movaps
            | M::Movapd
            | M::Movdqa
            | M::Movntps
            | M::Movntpd
            | M::Movntdq
            | M::Movntdqa
            | M::Vmovaps
            | M::Vmovapd
            | M::Vmovdqa
            | M::Vmovdqa32
            | M::Vmovdqa64
            | M::Vmovntps
            | M::Vmovntpd
            | M::Vmovntdq
            | M::Vmovntdqa
    )
}

pub fn is_xor(instruction: &Instruction) -> bool {
    use Mnemonic::{Pxor, Vpxor, Vpxord, Vpxorq, Vxorpd, Vxorps, Xor, Xorpd, Xorps};
    [Xor, Pxor, Xorps, Xorpd, Vpxor, Vxorps, Vxorpd, Vpxord, Vpxorq]
        .contains(&instruction.mnemonic())
}

/// Whether a bit offset in a register can select a word far from the operand.
pub fn tests_distant_bit(instruction: &Instruction) -> bool {
    use Mnemonic::{Bt, Btc, Btr, Bts};
    matches!(instruction.mnemonic(), Bt | Bts | Btr | Btc)
        && instruction.op1_kind() == OpKind::Register
}

/// Whether its vector operands are taken as floating-point numbers, if only to be moved.
pub fn is_floating_point(instruction: &Instruction) -> bool {
    use iced_x86::MemorySize::{Float16, Float32, Float64};
    matches!(instruction.memory_size().element_type(), Float16 | Float32 | Float64)
}
