//! Memory operands, and those of their masks.

use cfx_abi::layout::{MASK_DISPLACEMENT, PAGE};
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use super::Translator;
use super::classes::is_aligned_move;
use crate::code::registers::{Gpr, RegisterSet};

#[derive(Clone, Copy, Debug)]
pub struct Address {
    segment: Register,
    base: Register,
    index: Register,
    scale: u32,
    /// With a base of RIP, the address itself.
    displacement: i64,
    /// A power of two that the address, less its displacement, is taken to be a multiple of. For a
    /// store of whole granules, a wrong value narrows a mask but computes nothing wrong.
    register_alignment: usize,
}

impl Address {
    pub fn new(base: Register, index: Register, scale: u32, displacement: i64) -> Self {
        let register_alignment = match (base, index) {
            (Register::RSP | Register::RIP | Register::None, Register::None) => 8,
            _ => 1,
        };
        Self { segment: Register::None, base, index, scale, displacement, register_alignment }
    }

    pub fn at(base: Gpr) -> Self {
        Self::new(base.full(), Register::None, 1, 0)
    }

    pub fn in_thread(offset: usize) -> Self {
        Self {
            segment: Register::FS,
            ..Self::new(Register::None, Register::None, 1, offset as i64)
        }
    }

    /// At the offset in the thread's area that `offset` holds.
    pub fn in_thread_at(offset: Gpr) -> Self {
        Self { segment: Register::FS, ..Self::at(offset) }
    }

    /// The distance from the stack pointer, if that is fixed.
    pub fn stack_offset(self) -> Option<i64> {
        (self.base == Register::RSP && self.index == Register::None).then_some(self.displacement)
    }

    pub fn plus(self, offset: usize) -> Self {
        Self { displacement: self.displacement.wrapping_add(offset as i64), ..self }
    }

    pub fn minus(self, offset: usize) -> Self {
        self.plus(offset.wrapping_neg())
    }

    /// For an operand that the processor requires to be aligned.
    pub fn known_aligned(self) -> Self {
        if self.displacement % 8 == 0 { Self { register_alignment: 8, ..self } } else { self }
    }

    pub fn of_unknown_alignment(self) -> Self {
        Self { register_alignment: 1, ..self }
    }

    pub fn is_known_multiple_of(self, alignment: usize) -> bool {
        self.register_alignment >= alignment && self.displacement % alignment as i64 == 0
    }

    /// The register whose low bits alone say whether the address is a multiple of `alignment`.
    pub fn aligned_with(self, alignment: usize) -> Option<Gpr> {
        let index_is_multiple = self.index == Register::None || self.scale as usize >= alignment;
        Gpr::containing(self.base)
            .filter(|_| index_is_multiple && self.displacement % alignment as i64 == 0)
    }

    /// An operand whose low six bits are those of eight times the address, if there is one.
    pub fn low_bits_times_eight(self) -> Option<Self> {
        let base = Gpr::containing(self.base).filter(|base| *base != Gpr::RSP)?;
        let scaled = Self::new(Register::None, base.full(), 8, 8 * (self.displacement & 7));
        (self.index == Register::None).then_some(scaled)
    }

    pub fn displacement(self) -> i64 {
        self.displacement
    }

    /// The register that the address is a constant away from.
    pub fn lone_register(self) -> Option<Gpr> {
        Gpr::containing(self.base).filter(|_| self.index == Register::None)
    }

    /// For an address that has no index.
    pub fn indexed_by(self, index: Gpr) -> Self {
        Self { index: index.full(), scale: 1, ..self }.of_unknown_alignment()
    }

    /// The register and the scale by which alone the address differs from `start`.
    pub fn offset_from(self, start: Self) -> Option<(Gpr, u32)> {
        let none = Register::None;
        let (offset, scale) = match (start.base, start.index, start.scale) {
            _ if self.displacement != start.displacement => return None,
            (base, index, _) if (base, index) == (self.base, none) => (self.index, self.scale),
            (base, index, _) if (base, index, 1) == (self.index, none, self.scale) => {
                (self.base, 1)
            }
            rest if rest == (none, self.index, self.scale) => (self.base, 1),
            _ => return None,
        };
        let is_usable = |it: &Gpr| offset.is_gpr64() && *it != Gpr::RSP && !start.uses(*it);
        Some((Gpr::containing(offset).filter(is_usable)?, scale))
    }

    pub fn registers(self) -> RegisterSet {
        let registers = [self.base, self.index].into_iter().filter_map(Gpr::containing);
        registers.fold(RegisterSet::NONE, |set, register| set | RegisterSet::gpr(register))
    }

    pub fn uses(self, register: Gpr) -> bool {
        self.registers().overlaps(RegisterSet::gpr(register))
    }

    pub fn data(self) -> MemoryOperand {
        let displacement_size = match self.base {
            Register::None if self.index.is_gpr32() => 4,
            Register::None | Register::RIP => 8,
            _ => u32::from(self.displacement != 0),
        };
        MemoryOperand::new(
            self.base,
            self.index,
            self.scale,
            self.displacement,
            displacement_size,
            false,
            self.segment,
        )
    }

    pub fn shadow(self) -> Self {
        Self { segment: Register::GS, ..self.plus(MASK_DISPLACEMENT as usize) }
    }

    pub fn mask(self) -> MemoryOperand {
        self.shadow().data()
    }

    /// The same instruction, with this as its memory operand.
    pub fn put_into(self, instruction: &Instruction) -> Instruction {
        let operand = self.data();
        let mut instruction = *instruction;
        instruction.set_segment_prefix(operand.segment_prefix);
        instruction.set_memory_base(operand.base);
        instruction.set_memory_index(operand.index);
        instruction.set_memory_index_scale(operand.scale);
        instruction.set_memory_displacement64(operand.displacement as u64);
        instruction.set_memory_displ_size(operand.displ_size);
        instruction
    }
}

/// Whether [`Translator::address_of`] takes a register for an operand that has a displacement of 32 bits.
pub fn borrows_for_address(instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::FS || has_extreme_displacement(instruction)
}

/// Whether the masks and neighbours of an operand may be beyond the reach of a displacement.
fn has_extreme_displacement(instruction: &Instruction) -> bool {
    let distance = (instruction.memory_displacement32() as i32).unsigned_abs();
    !instruction.is_ip_rel_memory_operand() && u64::from(distance) > i32::MAX as u64 - PAGE
}

impl Translator {
    /// The instruction's memory operand with no segment, which may take a register until the scope ends.
    pub(super) fn address_of(&mut self, instruction: &Instruction) -> Address {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let displacement = match base.is_gpr32() || index.is_gpr32() {
            true => (instruction.memory_displacement32() as i32).into(),
            false => instruction.memory_displacement64() as i64,
        };
        let mut address = Address::new(base, index, instruction.memory_index_scale(), displacement);
        if base != Register::RIP && i32::try_from(displacement).is_err() {
            let absolute = self.borrow_gpr();
            emit!(self, Code::Mov_r64_imm64, absolute.full(), displacement);
            address = Address::at(absolute);
        } else if has_extreme_displacement(instruction) && !instruction.is_vsib() {
            address = Address::at(self.hold_address(address));
        }
        if instruction.segment_prefix() == Register::FS {
            address = self.thread_local(address).of_unknown_alignment();
        }
        if is_aligned_move(instruction) { address.known_aligned() } else { address }
    }

    fn thread_local(&mut self, offset: Address) -> Address {
        let thread_pointer = self.borrow_gpr();
        emit!(
            self,
            Code::Mov_r64_rm64,
            thread_pointer.full(),
            thread!(block.thread_pointer).data()
        );
        if offset.base == Register::None && !offset.index.is_gpr32() {
            return Address { base: thread_pointer.full(), ..offset };
        }
        if offset.base.is_gpr64() && offset.base != Register::RSP && offset.index == Register::None
        {
            return Address { base: thread_pointer.full(), index: offset.base, scale: 1, ..offset };
        }
        Address::new(thread_pointer.full(), self.hold_address(offset).full(), 1, 0)
    }

    /// Computes the address into a register that is borrowed until the scope ends.
    pub(super) fn hold_address(&mut self, address: Address) -> Gpr {
        let register = self.borrow_gpr();
        emit!(self, Code::Lea_r64_m, register.full(), address.data());
        register
    }
}
