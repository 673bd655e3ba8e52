//! String instructions, with all their repetitions at once.

use iced_x86::{Instruction, Mnemonic, Register, UsedMemory};

use crate::address::Address;
use crate::machine::{Machine, Store};
use crate::registers::{Cell, Registers, all_if, ones};
use crate::sightings::{Access, Sighting};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// `movs` and `stos`.
    Write,
    /// `lods`.
    Load,
    /// `cmps` and `scas`.
    Compare,
}

#[derive(Debug)]
pub struct StringOperation {
    kind: Kind,
    /// The operand at `rsi`. Without one, the accumulator takes its place.
    source: Option<Address>,
    /// The operand at `rdi`; for `lods`, which has none, that at `rsi`.
    target: Address,
    element_len: u32,
    repeated: bool,
    while_equal: bool,
}

impl StringOperation {
    pub const NEEDED_REGISTERS: u64 =
        Cell::RAX.bit() | Cell::RCX.bit() | Cell::RSI.bit() | Cell::RDI.bit();

    pub fn new(instruction: &Instruction, memory: &[UsedMemory]) -> Option<Self> {
        use Mnemonic::*;
        let kind = match instruction.mnemonic() {
            _ if !instruction.is_string_instruction() => return None,
            Movsb | Movsw | Movsd | Movsq | Stosb | Stosw | Stosd | Stosq => Kind::Write,
            Lodsb | Lodsw | Lodsd | Lodsq => Kind::Load,
            Cmpsb | Cmpsw | Cmpsd | Cmpsq | Scasb | Scasw | Scasd | Scasq => Kind::Compare,
            _ => return None,
        };
        let through = |pointer| {
            let operand = memory.iter().find(|it| it.base().full_register() == pointer)?;
            Some(Address::new(instruction, operand))
        };
        Some(Self {
            kind,
            source: through(Register::RSI),
            target: through(Register::RDI).or(through(Register::RSI))?,
            element_len: instruction.memory_size().size() as u32,
            repeated: instruction.has_rep_prefix() || instruction.has_repne_prefix(),
            while_equal: !instruction.has_repne_prefix(),
        })
    }

    pub fn apply(&self, registers: &mut Registers, machine: &mut impl Machine) {
        let rcx = self.target.truncate(machine.general(Cell::RCX.index()));
        let count = if self.repeated { rcx } else { 1 };
        let mut secret_count = self.repeated && registers.get(Cell::RCX) != 0;
        let mut elements = count;
        match self.kind {
            Kind::Write => self.write(count, registers, machine),
            Kind::Load => self.load(count, secret_count, registers, machine),
            Kind::Compare => {
                let (compared, secret) = self.compare(count, registers, machine);
                let secret = secret || secret_count;
                elements = compared;
                if count > 0 || secret {
                    registers.set_flags(secret, secret);
                }
                secret_count |= secret && self.repeated;
            }
        }
        self.report_addresses(elements, registers, machine);
        if secret_count {
            machine.sight(Sighting::SlowOperands { repetitions: elements });
        }
        let counter = if self.repeated { Cell::RCX.bit() } else { 0 };
        let advanced = self.target.registers | self.source.map_or(0, |it| it.registers) | counter;
        let accumulator = if self.kind == Kind::Load { Cell::RAX.bit() } else { 0 };
        registers.forget_origins((accumulator | counter) as u16);
        registers.known_by_bit &= !advanced;
        for cell in [Cell::RCX, Cell::RSI, Cell::RDI] {
            let is_secret = registers.get(cell) != 0;
            if advanced & cell.bit() == 0 || !secret_count && !is_secret {
                continue;
            }
            if cell != Cell::RCX && !is_secret && machine.is_writable(machine.general(cell.index()))
            {
                registers.offset_pointers |= cell.bit();
            } else {
                registers.set(cell, ones(8));
            }
        }
    }

    fn report_addresses(&self, elements: u64, registers: &Registers, machine: &mut impl Machine) {
        let Some(last) = elements.checked_sub(1) else { return };
        let access = |at: &Address| {
            let ends = [0, self.distance(last, machine)].map(|it| at.resolve_plus(machine, it));
            let (least, most) = (ends[0].min(ends[1]), ends[0].max(ends[1]));
            let first = at.access(least, registers, machine);
            let (len, reach) = (self.element_len, first.reach.saturating_add(most - least));
            Access { most, element_len: len, reach: reach.max(len.into()), index: None, ..first }
        };
        let source = self.source.as_ref().filter(|_| self.kind != Kind::Load);
        let steered = source.into_iter().chain([&self.target]);
        let steered = steered.filter(|at| registers.any_steers(at.registers));
        if let Some(access) = steered.map(access).reduce(Access::join) {
            machine.sight(Sighting::Access(access));
        }
    }

    /// How far the pointers have moved after `elements` elements.
    fn distance(&self, elements: u64, machine: &impl Machine) -> u64 {
        let bytes = elements.wrapping_mul(self.element_len.into());
        if machine.direction_flag() { bytes.wrapping_neg() } else { bytes }
    }

    /// The taint of `len` bytes of the source, `distance` from its start.
    fn source_taint(
        &self,
        distance: u64,
        len: u32,
        registers: &Registers,
        machine: &mut impl Machine,
    ) -> u64 {
        if let Some(source) = &self.source {
            let address = source.resolve_plus(machine, distance);
            return machine.load(address, len, registers.any_steers(source.registers));
        }
        let element = ones(self.element_len);
        let pattern = (registers.get(Cell::RAX) & element) * (u64::MAX / element);
        pattern.rotate_right(distance as u32 % self.element_len) & ones(len)
    }

    fn write(&self, count: u64, registers: &Registers, machine: &mut impl Machine) {
        let total = count.saturating_mul(self.element_len.into());
        let start = self.target.resolve(machine);
        let reads_own_output =
            self.source.is_some_and(|source| start.wrapping_sub(source.resolve(machine)) < total);
        let by_element = machine.direction_flag() || reads_own_output;
        let (mut done, mut readable_page) = (0, None);
        while done < total {
            let distance = if machine.direction_flag() { done.wrapping_neg() } else { done };
            let address = self.target.resolve_plus(machine, distance);
            // The instruction will fault here, however large its count.
            if readable_page.replace(address >> 12) != Some(address >> 12)
                && !machine.read(address, &mut [0])
            {
                return;
            }
            let to_line_end = (64 - address % 64).min(total - done) as u32;
            let len = if by_element { self.element_len } else { to_line_end };
            let taint = self.source_taint(distance, len, registers, machine);
            machine.store(Store { address, len, taint });
            done += u64::from(len);
        }
    }

    fn load(
        &self,
        count: u64,
        secret_count: bool,
        registers: &mut Registers,
        machine: &mut impl Machine,
    ) {
        let (len, old) = (self.element_len, registers.get(Cell::RAX));
        let written = if len == 4 { ones(8) } else { ones(len) };
        let new = count.checked_sub(1).map_or(old, |last| {
            old & !written
                | self.source_taint(self.distance(last, machine), len, registers, machine)
        });
        registers.set(Cell::RAX, new | all_if(secret_count) & written);
    }

    /// How many elements are compared, and whether any of them is secret.
    fn compare(
        &self,
        count: u64,
        registers: &Registers,
        machine: &mut impl Machine,
    ) -> (u64, bool) {
        let len = self.element_len;
        let mut secret = false;
        for element in 0..count {
            let distance = self.distance(element, machine);
            let address = self.target.resolve_plus(machine, distance);
            secret |= self.source_taint(distance, len, registers, machine) != 0;
            secret |= machine.load(address, len, registers.any_steers(self.target.registers)) != 0;

            let (mut left, mut right) = (machine.general(Cell::RAX.index()).to_le_bytes(), [0; 8]);
            let (left, right) = (&mut left[..len as usize], &mut right[..len as usize]);
            let source = self.source.map(|source| source.resolve_plus(machine, distance));
            let readable =
                machine.read(address, right) && source.is_none_or(|at| machine.read(at, left));
            if !readable || (left == right) != self.while_equal {
                return (element + 1, secret);
            }
        }
        (count, secret)
    }
}
