//! What one instruction reads and writes.

use iced_x86::{
    CpuidFeature, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use crate::registers::{Gpr, RegisterSet, Vector};

#[derive(Clone, Copy, Debug, Default)]
pub struct Effects {
    pub reads: RegisterSet,
    /// May change, in whole or in part.
    pub changes: RegisterSet,
    /// Always overwritten whole.
    pub replaces: RegisterSet,
    pub loads: bool,
    pub stores: bool,
}

impl Effects {
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let info = factory.info(instruction);
        let flags_changed = RegisterSet::flags(instruction.rflags_modified());
        let mut effects = Self {
            reads: RegisterSet::flags(instruction.rflags_read()),
            changes: flags_changed,
            replaces: if may_keep_flags(instruction) { RegisterSet::NONE } else { flags_changed },
            loads: info.used_memory().iter().any(|memory| is_read(memory.access())),
            stores: info.used_memory().iter().any(|memory| is_write(memory.access())),
        };
        for used in info.used_registers() {
            let (register, access) = (used.register(), used.access());
            let part = part_of(register);
            if is_read(access) {
                effects.reads |= part;
            }
            if is_write(access) {
                effects.changes |= part;
            }
            if access == OpAccess::Write && register.size() >= 4 {
                effects.replaces |= part;
            }
        }
        effects.corrected_for(instruction)
    }

    /// Where iced's view differs from what matters here.
    fn corrected_for(self, instruction: &Instruction) -> Self {
        use Mnemonic as M;
        let gprs = |numbers: &[u8]| {
            numbers
                .iter()
                .fold(RegisterSet::NONE, |set, number| set | RegisterSet::gpr(Gpr(*number)))
        };
        let only = |reads, changes| Self { reads, changes, replaces: changes, ..self };
        match instruction.mnemonic() {
            M::Syscall => only(gprs(&[0, 7, 6, 2, 10, 8, 9]), gprs(&[0, 1, 11])),
            M::Vzeroupper => only(RegisterSet::NONE, RegisterSet::HIGH_HALVES),
            // A marker takes its arguments in these.
            M::Nop if instruction.len() == 7 && instruction.memory_displacement64() != 0 => {
                only(gprs(&[7, 6]), RegisterSet::NONE)
            }
            // iced takes its destination for a pure output.
            M::Insertq => Self { reads: self.reads | part_of(instruction.op0_register()), ..self },
            M::Cpuid => Self { reads: self.reads | RegisterSet::gpr(Gpr::RCX), ..self },
            _ if saves_state(instruction) => {
                Self { reads: self.reads | RegisterSet::VECTORS, ..self }
            }
            _ if restores_state(instruction) => {
                Self { changes: self.changes | RegisterSet::VECTORS, ..self }
            }
            _ => self,
        }
    }

    pub fn live_before(&self, live_after: RegisterSet) -> RegisterSet {
        (live_after - self.replaces) | self.reads
    }
}

/// Whether [`Effects`] tells all that it depends on and does: no x87 state, rounding mode or exception.
pub fn has_plain_effects(instruction: &Instruction) -> bool {
    use CpuidFeature as F;
    use Mnemonic as M;
    let is_integer = |feature: &F| {
        matches!(
            feature,
            F::INTEL8086
                | F::INTEL186
                | F::INTEL286
                | F::INTEL386
                | F::INTEL486
                | F::X64
                | F::CMOV
                | F::BMI1
                | F::BMI2
                | F::ADX
                | F::MOVBE
                | F::POPCNT
                | F::LZCNT
                | F::MULTIBYTENOP
        )
    };
    let is_special = instruction.is_privileged()
        || matches!(instruction.mnemonic(), M::Div | M::Idiv | M::Cld | M::Std | M::Wait);
    crate::classes::is_plain_move(instruction)
        || !is_special && instruction.cpuid_features().iter().all(is_integer)
}

pub fn saves_state(instruction: &Instruction) -> bool {
    use Mnemonic::{Fxsave, Fxsave64, Xsave, Xsave64, Xsavec, Xsavec64, Xsaveopt, Xsaveopt64};
    [Fxsave, Fxsave64, Xsave, Xsave64, Xsavec, Xsavec64, Xsaveopt, Xsaveopt64]
        .contains(&instruction.mnemonic())
}

pub fn restores_state(instruction: &Instruction) -> bool {
    use Mnemonic::{Fxrstor, Fxrstor64, Xrstor, Xrstor64};
    [Fxrstor, Fxrstor64, Xrstor, Xrstor64].contains(&instruction.mnemonic())
}

pub fn is_read(access: OpAccess) -> bool {
    matches!(
        access,
        OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite
    )
}

pub fn is_write(access: OpAccess) -> bool {
    matches!(
        access,
        OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite
    )
}

fn part_of(register: Register) -> RegisterSet {
    match (Gpr::containing(register), Vector::containing(register)) {
        (Some(gpr), _) => RegisterSet::gpr(gpr),
        (_, Some(vector)) if register.is_xmm() => RegisterSet::low_half(vector),
        (_, Some(vector)) => RegisterSet::vector(vector),
        _ => RegisterSet::NONE,
    }
}

/// A count of zero, in `cl` or in `rcx`, leaves the flags as they were.
pub fn may_keep_flags(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    let last = instruction.op_count().saturating_sub(1);
    match instruction.mnemonic() {
        M::Shl
        | M::Sal
        | M::Shr
        | M::Sar
        | M::Rol
        | M::Ror
        | M::Rcl
        | M::Rcr
        | M::Shld
        | M::Shrd => instruction.op_kind(last) == OpKind::Register,
        _ => instruction.is_string_instruction(),
    }
}

/// Whether it uses the x87 or MMX registers. The control word is none of them.
pub fn uses_x87(instruction: &Instruction) -> bool {
    use CpuidFeature::{FPU, FPU287, FPU387, MMX};
    let has_mmx = (0..instruction.op_count()).any(|at| instruction.op_register(at).is_mm());
    let is_x87 =
        instruction.cpuid_features().iter().any(|it| matches!(it, FPU | FPU287 | FPU387 | MMX));
    has_mmx || is_x87 && !matches!(instruction.mnemonic(), Mnemonic::Fldcw | Mnemonic::Fnstcw)
}

/// Whether it names a `ymm` or a `zmm` register.
pub fn is_wide(instruction: &Instruction) -> bool {
    let operands = (0..instruction.op_count()).map(|at| instruction.op_register(at));
    operands.chain([instruction.memory_index()]).any(|it| it.is_ymm() || it.is_zmm())
}
