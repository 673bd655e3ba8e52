//! Memory operands, and those of their masks.

use cfx_abi::layout::{MASK_DISPLACEMENT, PAGE};
use cfx_abi::marker::PUBLIC_PREFIX;
use cfx_x86::classes::{is_aligned_move, tests_distant_bit};
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Code, Instruction, MemoryOperand, Register};

use crate::{Emitter, Site};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    segment: Register,
    base: Register,
    index: Register,
    scale: u32,
    /// With a base of RIP, the address itself.
    displacement: i64,
    /// A power of two that the address, less its displacement, is known to be a multiple of.
    register_alignment: usize,
}

impl Address {
    pub fn new(base: Register, index: Register, scale: u32, displacement: i64) -> Self {
        let register_alignment = match (base, index) {
            (Register::RIP | Register::None, Register::None) => 8,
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

    /// Its remainder by 8, if that is known.
    pub fn position_in_granule(self) -> Option<usize> {
        (self.register_alignment >= 8).then_some(self.displacement.rem_euclid(8) as usize)
    }

    /// The top of the stack.
    pub fn of_stack(e: &Emitter) -> Self {
        let register_alignment = if e.known.has_aligned_stack() { 8 } else { 1 };
        Self { register_alignment, ..Self::at(Gpr::RSP) }
    }

    /// Computes the address into a register that is borrowed until the scope ends.
    pub fn hold(self, e: &mut Emitter) -> Gpr {
        let register = e.borrow_gpr();
        emit!(e, Code::Lea_r64_m, register.full(), self.data());
        register
    }

    /// Computes the address of a store into `register`, for rewriting the bytes beside it. They do not
    /// become secret by that, since they go back to where they came from. A prefetch shows `verify` the
    /// address as it is.
    pub fn for_neighbours(self, e: &mut Emitter, register: Gpr) {
        if !e.known.is_public(self.registers()) {
            emit!(e, Code::Prefetcht0_m8, self.data());
            e.assembler.bytes(&[PUBLIC_PREFIX]);
        }
        emit!(e, Code::Lea_r64_m, register.full(), self.data());
    }

    pub fn displacement(self) -> i64 {
        self.displacement
    }

    /// The register that the address is a constant away from.
    pub fn lone_register(self) -> Option<Gpr> {
        Gpr::containing(self.base).filter(|_| self.index == Register::None)
    }

    /// The registers whose sum it is a constant away from, if it has no scale.
    pub fn terms(self) -> Option<impl Iterator<Item = Gpr>> {
        let terms = [self.base, self.index].into_iter().filter_map(Gpr::containing);
        (self.scale == 1 || self.index == Register::None).then_some(terms)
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

/// Whether [`of_operand`] takes a register for an operand that has a displacement of 32 bits.
pub fn borrows_for_address(instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::FS || has_extreme_displacement(instruction)
}

/// Whether the masks and neighbours of an operand may be beyond the reach of a displacement.
fn has_extreme_displacement(instruction: &Instruction) -> bool {
    let distance = (instruction.memory_displacement32() as i32).unsigned_abs();
    !instruction.is_ip_rel_memory_operand() && u64::from(distance) > i32::MAX as u64 - PAGE
}

/// The instruction's memory operand with no segment, which may take a register until the scope ends.
pub fn of_operand(e: &mut Emitter, instruction: &Instruction) -> Address {
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    let displacement = match base.is_gpr32() || index.is_gpr32() {
        true => (instruction.memory_displacement32() as i32).into(),
        false => instruction.memory_displacement64() as i64,
    };
    let mut address = match (base, index) {
        (Register::RSP, Register::None) => Address::of_stack(e).plus(displacement as usize),
        _ => Address::new(base, index, instruction.memory_index_scale(), displacement),
    };
    if base != Register::RIP && i32::try_from(displacement).is_err() {
        let absolute = e.borrow_gpr();
        emit!(e, Code::Mov_r64_imm64, absolute.full(), displacement);
        address = Address::at(absolute);
    } else if has_extreme_displacement(instruction) && !instruction.is_vsib() {
        address = Address::at(address.hold(e));
    }
    if instruction.segment_prefix() == Register::FS {
        address = thread_local(e, address).of_unknown_alignment();
    }
    if is_aligned_move(instruction) { address.known_aligned() } else { address }
}

fn thread_local(e: &mut Emitter, offset: Address) -> Address {
    let thread_pointer = e.borrow_gpr();
    emit!(e, Code::Mov_r64_rm64, thread_pointer.full(), thread!(block.thread_pointer).data());
    if offset.base == Register::None && !offset.index.is_gpr32() {
        return Address { base: thread_pointer.full(), ..offset };
    }
    if offset.base.is_gpr64() && offset.base != Register::RSP && offset.index == Register::None {
        return Address { base: thread_pointer.full(), index: offset.base, scale: 1, ..offset };
    }
    Address::new(thread_pointer.full(), offset.hold(e).full(), 1, 0)
}

/// Where the access to the operand `written` falls, in terms that stay true after the instruction has run.
pub fn of_access(e: &mut Emitter, site: &Site<'_>, written: Address) -> Address {
    if tests_distant_bit(site.instruction) {
        word_holding_bit(e, written, site.instruction.op1_register())
    } else if site.effects.stores && written.registers().overlaps(site.effects.changes) {
        Address::at(written.hold(e))
    } else {
        written
    }
}

/// A bit offset in a register is signed, and may select a word far from the operand.
fn word_holding_bit(e: &mut Emitter, first_word: Address, bit_offset: Register) -> Address {
    let (size, word) = (bit_offset.size(), e.borrow_gpr());
    e.scoped(|e| {
        e.borrow_flags();
        let extend = match size {
            2 => Code::Movsx_r64_rm16,
            4 => Code::Movsxd_r64_rm32,
            _ => Code::Mov_r64_rm64,
        };
        emit!(e, extend, word.full(), bit_offset);
        emit!(e, Code::Sar_rm64_imm8, word.full(), (8 * size).ilog2());
        let selected = Address::new(first_word.hold(e).full(), word.full(), size as u32, 0);
        emit!(e, Code::Lea_r64_m, word.full(), selected.data());
    });
    Address::at(word)
}
