//! Refined rules for moves between general registers and memory, bitwise logic, and idioms whose
//! result is known.

use iced_x86::{ConditionCode, Mnemonic, OpKind};

use super::builder::Builder;
use crate::registers::{Cell, Place};
use crate::steps::{Step, Steps};

impl Builder<'_> {
    pub fn integer(&self) -> Option<Steps> {
        use Mnemonic::*;
        let mut steps = Steps::default();
        let width = self.width(0);
        match self.instruction.mnemonic() {
            Xor | Sub | Pxor | Vpxor | Xorps | Vxorps | Xorpd | Vxorpd | Pandn | Vpandn
            | Andnps | Vandnps | Andnpd | Vandnpd | Pcmpeqb | Vpcmpeqb | Pcmpeqw | Vpcmpeqw
            | Pcmpeqd | Vpcmpeqd | Pcmpeqq | Vpcmpeqq | Sbb | Andn
                if self.inputs_are_one_register() =>
            {
                self.read_flags(&mut steps);
                self.write(&mut steps, 0, 0);
                self.write_flags(&mut steps);
            }
            Xor | And | Or | Andn | Not | Pxor | Vpxor | Xorps | Vxorps | Xorpd | Vxorpd | Pand
            | Vpand | Andps | Vandps | Andpd | Vandpd | Pandn | Vpandn | Andnps | Vandnps
            | Andnpd | Vandnpd | Por | Vpor | Orps | Vorps | Orpd | Vorpd | Pcmpeqb | Vpcmpeqb
            | Pcmpgtb | Vpcmpgtb | Pminub | Vpminub | Pmaxub | Vpmaxub | Paddb | Vpaddb => {
                self.bitwise(&mut steps)
            }
            Mov | Movzx | Movnti => steps = self.rearrange(|byte| Some((1, byte))),
            Movsx | Movsxd => self.sign_extend(&mut steps)?,
            Movbe => steps = self.rearrange(|byte| Some((1, width - 1 - byte))),
            Bswap if width > 2 => steps = self.rearrange(|byte| Some((0, width - 1 - byte))),
            Xchg => {
                self.copy(&mut steps, 0, 0);
                self.copy(&mut steps, 1, 8);
                self.write(&mut steps, 0, 8);
                self.write(&mut steps, 1, 0);
            }
            Push => {
                self.copy(&mut steps, 0, 0);
                steps.push(Step::Write { to: Place::low(Cell::STORED, 8), at: 0 });
            }
            Pop => {
                steps.push(Step::Copy { from: Place::low(Cell::LOADED, 8), at: 0 });
                self.write(&mut steps, 0, 0);
            }
            Leave => {
                steps.push(Step::Copy { from: Place::low(Cell::LOADED, 8), at: 0 });
                steps.push(Step::Write { to: Place::low(Cell::RBP, 8), at: 0 });
            }
            // The return address is public, whatever chose the target.
            Call => steps.push(Step::Clear { to: Place::low(Cell::STORED, 64) }),
            Syscall => clear(&mut steps, &[Cell::RAX, Cell::RCX, Cell::R11]),
            Cpuid => clear(&mut steps, &[Cell::RAX, Cell::RCX, Cell::RDX, Cell::RBX]),
            Emms | Femms | Fninit => clear(&mut steps, &[Cell::X87]),
            _ if self.instruction.condition_code() != ConditionCode::None && self.is_cmov() => {
                self.copy(&mut steps, 0, 0);
                self.copy(&mut steps, 1, 0);
                self.read_flags(&mut steps);
                self.write(&mut steps, 0, 0);
            }
            _ => return None,
        }
        Some(steps)
    }

    /// The moves and the bitwise logic of AVX-512, where they have no opmask and no broadcast.
    pub fn whole_vectors(&self) -> Option<Steps> {
        use Mnemonic::*;
        let (instruction, mut steps) = (self.instruction, Steps::default());
        match instruction.mnemonic() {
            _ if instruction.has_op_mask() || instruction.is_broadcast() => return None,
            Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 | Vmovdqa32 | Vmovdqa64 | Vmovups
            | Vmovaps => steps = self.rearrange(|byte| Some((1, byte))),
            Vpxord | Vpxorq if self.inputs_are_one_register() => self.write(&mut steps, 0, 0),
            Vpxord | Vpxorq | Vpandd | Vpandq | Vpord | Vporq => self.bitwise(&mut steps),
            _ => return None,
        }
        Some(steps)
    }

    /// `rdrand` and `rdseed`, whose flags only report success.
    pub fn random(&self) -> Steps {
        let mut steps = Steps::default();
        self.write_flags(&mut steps);
        steps.push(Step::Copy { from: Place::low(Cell::LOADED, 8), at: 0 });
        self.write(&mut steps, 0, 0);
        steps
    }

    fn is_cmov(&self) -> bool {
        self.variables == 2 && self.instruction.op0_register().is_gpr()
    }

    fn inputs_are_one_register(&self) -> bool {
        let (first, second) = self.inputs();
        first != second
            && [first, second].map(|it| self.instruction.op_kind(it)) == [OpKind::Register; 2]
            && self.instruction.op_register(first) == self.instruction.op_register(second)
    }

    /// Each byte of the result comes from the same byte of the inputs.
    fn bitwise(&self, steps: &mut Steps) {
        if let Some(constant) = self.constant() {
            let deciding = match self.instruction.mnemonic() {
                Mnemonic::And => Some(0),
                Mnemonic::Or => Some(0xff),
                _ => None,
            };
            let is_decided = |byte: u32| Some((constant >> (8 * byte)) as u8) == deciding;
            self.gather(steps, |byte| (!is_decided(byte)).then_some((0, byte)));
        } else {
            let (first, second) = self.inputs();
            self.copy(steps, first, 0);
            self.copy(steps, second, 0);
        }
        self.write(steps, 0, 0);
        if self.instruction.rflags_modified() != 0 {
            steps.push(Step::Smear);
            self.write_flags(steps);
        }
    }

    fn sign_extend(&self, steps: &mut Steps) -> Option<()> {
        let from = self.source(1)?;
        let sign = Place { offset: from.offset + from.len - 1, len: 1, ..from };
        steps.push(Step::Copy { from, at: 0 });
        steps.push(Step::Spread { from: sign, at: from.len });
        self.write(steps, 0, 0);
        Some(())
    }
}

fn clear(steps: &mut Steps, cells: &[Cell]) {
    for &cell in cells {
        steps.push(Step::Clear { to: Place::low(cell, 64) });
    }
}
