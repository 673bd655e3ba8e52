//! Finds the operands that decide a branch or a latency.

use alloc::vec::Vec;

use iced_x86::{Code, Mnemonic};

use super::builder::Builder;
use super::may_read;
use crate::conditions;
use crate::registers::{Cell, Place};
use crate::sightings::{Condition, Counter, Steered, Watch};

impl Builder<'_> {
    pub fn watch(&self, is_guard: bool) -> Option<Watch> {
        let code = self.instruction.code();
        if code.is_jcc_short_or_near() || code.is_jcx_short() || code.is_loop() || code.is_loopcc()
        {
            return Some(self.branch(is_guard && code.is_jcc_short_or_near()));
        }
        if matches!(code, Code::Jmp_rm64 | Code::Call_rm64) {
            let places = self.register(0).into_iter().collect();
            return Some(Watch { places, steered: Steered::Jump });
        }
        Some(Watch { places: self.slow_operands()?, steered: Steered::Latency })
    }

    fn branch(&self, is_guard: bool) -> Watch {
        let instruction = self.instruction;
        let count = self.read_registers().next();
        let counter = count.map(|count| match instruction.is_jcx_short() {
            true => Counter::IsZero(count.len),
            false => Counter::IsNotOne(count.len),
        });
        Watch {
            places: conditions::place_of(instruction.condition_code())
                .into_iter()
                .chain(count)
                .collect(),
            steered: Steered::Branch {
                condition: Condition { flags: instruction.condition_code(), counter },
                target: instruction.near_branch_target(),
                next: instruction.next_ip(),
                is_guard,
            },
        }
    }

    fn slow_operands(&self) -> Option<Vec<Place>> {
        use Mnemonic::*;
        let (first, second) = self.inputs();
        // The rest of a scalar's register is only passed on.
        let len = self.instruction.memory_size().size() as u8;
        let vector = |operand| Some(Place { len, ..self.register(operand)? });
        Some(match self.instruction.mnemonic() {
            Div | Idiv => {
                let dividend = match len {
                    1 => [Some(Place::low(Cell::RAX, 2)), None],
                    _ => [Cell::RAX, Cell::RDX].map(|cell| Some(Place::low(cell, len))),
                };
                dividend.into_iter().chain([self.register(0)]).flatten().collect()
            }
            Divss | Divsd | Divps | Divpd | Vdivss | Vdivsd | Vdivps | Vdivpd => {
                [first, second].into_iter().filter_map(vector).collect()
            }
            Sqrtss | Sqrtsd | Sqrtps | Sqrtpd | Vsqrtss | Vsqrtsd | Vsqrtps | Vsqrtpd => {
                vector(second).into_iter().collect()
            }
            Fdiv | Fdivp | Fdivr | Fdivrp | Fidiv | Fidivr | Fsqrt | Fprem | Fprem1 | Fscale
            | Fsin | Fcos | Fsincos | Fptan | Fpatan | F2xm1 | Fyl2x | Fyl2xp1 => {
                [Place::low(Cell::X87, 1)].into()
            }
            _ => return None,
        })
    }

    fn register(&self, operand: u32) -> Option<Place> {
        self.source(operand).filter(|_| !self.is_memory(operand))
    }

    fn read_registers(&self) -> impl Iterator<Item = Place> {
        let read = self.info.used_registers().iter().filter(|used| may_read(used.access()));
        read.filter_map(|used| Place::of(used.register()))
    }
}
