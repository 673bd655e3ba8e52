//! Where an instruction's memory operand lies.

use iced_x86::{CodeSize, Instruction, Mnemonic, OpAccess, Register, UsedMemory};

use crate::machine::Machine;
use crate::pointers::Term;
use crate::registers::{Cell, Place, Registers, ones};

#[derive(Clone, Copy, Debug)]
pub struct Address {
    pub displacement: u64,
    /// The set of general registers that the address is computed from.
    pub registers: u64,
    /// How many bytes are accessed.
    pub len: u32,
    pub base: Option<Place>,
    pub index: Option<Place>,
    /// The register operand of `bt` and its kin, which reaches beyond the addressed word.
    pub bit_offset: Option<Place>,
    pub scale: u8,
    pub segment: Register,
    pub relative_to_instruction: bool,
    pub wraps_at_32_bits: bool,
}

impl Address {
    /// `instruction` was decoded at address 0. The index of a gather is left out.
    pub fn new(instruction: &Instruction, memory: &UsedMemory) -> Self {
        let general = |register: Register| Place::of(register).filter(|_| register.is_gpr());
        let (base, index) = (general(memory.base()), general(memory.index()));
        let bit_offset = match instruction.mnemonic() {
            Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts => {
                general(instruction.op1_register())
            }
            _ => None,
        };
        let parts = [base, index, bit_offset].into_iter().flatten();
        Self {
            displacement: memory.displacement(),
            registers: parts.fold(0, |set, place| set | place.cell.bit()),
            len: memory.memory_size().size() as u32,
            base,
            index,
            bit_offset,
            scale: memory.scale() as u8,
            segment: memory.segment(),
            relative_to_instruction: instruction.is_ip_rel_memory_operand() && base.is_none(),
            wraps_at_32_bits: memory.address_size() == CodeSize::Code32,
        }
    }

    /// The operand of an instruction that does not access it, as `lea` and `prefetcht0` do not.
    pub fn named_by(instruction: &Instruction) -> Self {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let size =
            if base.is_gpr32() || index.is_gpr32() { CodeSize::Code32 } else { CodeSize::Code64 };
        let (scale, len) = (instruction.memory_index_scale(), instruction.memory_size());
        let memory = UsedMemory::new2(
            instruction.memory_segment(),
            base,
            index,
            scale,
            instruction.memory_displacement64(),
            len,
            OpAccess::NoMemAccess,
            size,
            0,
        );
        Self::new(instruction, &memory)
    }

    /// The stack pointer is always public.
    pub fn may_be_secret(&self) -> bool {
        self.registers & !Cell::RSP.bit() != 0
    }

    pub fn is_sum(&self) -> bool {
        self.base.is_some() && self.index.is_some()
    }

    /// See [`crate::pointers`]. Asks for the values of registers only if [`Self::is_sum`].
    pub fn is_offset_pointer(&self, registers: &Registers, machine: &impl Machine) -> bool {
        if self.wraps_at_32_bits || self.bit_offset.is_some() {
            return false;
        }
        let (Some(base), Some(index)) = (self.base, self.index) else {
            return self.base.is_some() && registers.offset_pointers & self.registers != 0;
        };
        let [base, index] = [base, index].map(|it| Term::of_register(it.cell, registers, machine));
        base.moves_by(index, machine) || self.scale == 1 && index.moves_by(base, machine)
    }

    /// Joins the words that `enter` copies or pushes, each of which lies below the last.
    pub fn extend_down(self, next: Self) -> Self {
        Self { len: self.len + next.len, ..next }
    }

    #[inline]
    pub fn resolve(&self, machine: &impl Machine) -> u64 {
        self.resolve_plus(machine, 0)
    }

    #[inline]
    pub fn resolve_plus(&self, machine: &impl Machine, extra: u64) -> u64 {
        let mut address = self.displacement.wrapping_add(extra);
        if let Some(base) = self.base {
            address = address.wrapping_add(machine.general(base.cell.index()));
        } else if self.relative_to_instruction {
            address = address.wrapping_add(machine.instruction_address());
        }
        if let Some(index) = self.index {
            let value = machine.general(index.cell.index()) & ones(u32::from(index.len) * 8);
            address = address.wrapping_add(value.wrapping_mul(self.scale.into()));
        }
        if let Some(offset) = self.bit_offset {
            let unused = 64 - offset.len * 8;
            let bits = (machine.general(offset.cell.index()) << unused) as i64 >> unused;
            address = address.wrapping_add_signed(bits >> 3 & -i64::from(offset.len));
        }
        address = self.truncate(address);
        match self.segment {
            Register::FS => address.wrapping_add(machine.fs_base()),
            Register::GS => address.wrapping_add(machine.gs_base()),
            _ => address,
        }
    }

    /// Cuts a value down to the instruction's address size.
    #[inline]
    pub fn truncate(&self, value: u64) -> u64 {
        if self.wraps_at_32_bits { value & u64::from(u32::MAX) } else { value }
    }
}
