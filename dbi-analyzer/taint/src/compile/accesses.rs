//! Compiles what a rule does with its memory operands, short of the steps.

use iced_x86::Register::{self, RAX};
use iced_x86::{Code, MemoryOperand};

use super::{ACCESS_LENS, ADDRESS, Compiler, Host};
use crate::address::Address;

pub fn is_plain(address: &Address) -> bool {
    ACCESS_LENS.contains(&address.len)
        && address.bit_offset.is_none()
        && !address.wraps_at_32_bits
        && address.index.is_none_or(|index| index.len == 8)
}

impl<H: Host> Compiler<'_, H> {
    /// Sets [`ADDRESS`], and changes only `rax` besides.
    pub(super) fn resolve(&mut self, address: &Address) {
        let mut displacement = address.displacement;
        if address.relative_to_instruction {
            displacement = displacement.wrapping_add(self.host.instruction_address(self.position));
        }
        match (address.base, i32::try_from(displacement as i64)) {
            (Some(base), Ok(displacement)) => {
                self.code.mov(ADDRESS, self.value(base.cell));
                if displacement != 0 {
                    self.code.add(ADDRESS, displacement);
                }
            }
            (base, _) => {
                self.code.constant(ADDRESS, displacement);
                if let Some(base) = base {
                    self.code.add(ADDRESS, self.value(base.cell));
                }
            }
        }
        if let Some(index) = address.index {
            self.code.mov(RAX, self.value(index.cell));
            let sum = MemoryOperand::with_base_index_scale(ADDRESS, RAX, address.scale.into());
            self.code.two(Code::Lea_r64_m, ADDRESS, sum);
        }
        if matches!(address.segment, Register::FS | Register::GS) {
            self.code.add(ADDRESS, self.host.segment_base(address.segment));
        }
    }

    pub(super) fn load(&mut self, from: &Address) {
        self.resolve(from);
        let give_up = self.give_up();
        self.host.load(self.code, self.position, from.len, give_up);
        if from.may_be_secret() {
            let [steered, done] = self.labels();
            self.jump_if_steered(from, steered);
            self.code.bind(done);
            self.code.begin_rare_path(steered);
            self.host.look_up(self.code, from.len, give_up);
            self.report_address();
            self.rejoin(done);
        }
    }
}
