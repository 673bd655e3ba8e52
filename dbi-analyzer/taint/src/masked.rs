//! Vector accesses that reach only the elements whose mask has its top bit set.

use iced_x86::{Instruction, Mnemonic, OpKind, Register, UsedMemory};

use crate::address::Address;
use crate::machine::{Machine, Store};
use crate::registers::{Cell, Registers, all_if, ones};
use crate::sightings::{Access, Sighting};

#[derive(Debug)]
struct Mask {
    register: usize,
    element_len: u32,
    elements: u32,
}

struct Element {
    offset: u32,
    selected: bool,
    secretly_selected: bool,
}

impl Mask {
    fn elements<M: Machine>(
        &self,
        registers: &Registers,
        machine: &M,
    ) -> impl Iterator<Item = Element> + use<M> {
        let (value, len) = (machine.vector(self.register), self.element_len);
        let taint = registers.get(Cell::vector(self.register));
        (0..self.elements).map(move |number| {
            let top = (number + 1) * len - 1;
            Element {
                offset: number * len,
                selected: value[top as usize] & 0x80 != 0,
                secretly_selected: taint >> top & 1 != 0,
            }
        })
    }
}

#[derive(Debug)]
pub struct MaskedMove {
    mask: Mask,
    data: Cell,
    is_store: bool,
}

impl MaskedMove {
    pub fn new(instruction: &Instruction) -> Option<Self> {
        let is_store = instruction.op0_kind() != OpKind::Register;
        let (element_len, mask, data) = match instruction.mnemonic() {
            Mnemonic::Maskmovdqu | Mnemonic::Vmaskmovdqu => (1, 2, 1),
            Mnemonic::Vmaskmovps | Mnemonic::Vpmaskmovd => (4, 1, if is_store { 2 } else { 0 }),
            Mnemonic::Vmaskmovpd | Mnemonic::Vpmaskmovq => (8, 1, if is_store { 2 } else { 0 }),
            _ => return None,
        };
        let mask = instruction.op_register(mask);
        let elements = mask.size() as u32 / element_len;
        Some(Self {
            mask: Mask { register: mask.number(), element_len, elements },
            data: Cell::vector(instruction.op_register(data).number()),
            is_store,
        })
    }

    pub fn apply(&self, at: &Address, registers: &mut Registers, machine: &mut impl Machine) {
        let (len, secret_address) = (self.mask.element_len, registers.any_steers(at.registers));
        // A secret mask decides which lines are touched.
        if secret_address || self.mask.elements(registers, machine).any(|it| it.secretly_selected) {
            let access = at.access(at.resolve(machine), registers, machine);
            machine.sight(Sighting::Access(access));
        }
        let mut loaded = 0;
        for Element { offset, selected, secretly_selected } in
            self.mask.elements(registers, machine)
        {
            if !selected && !secretly_selected {
                continue;
            }
            let address = at.resolve_plus(machine, offset.into());
            if self.is_store {
                let taint = registers.get(self.data) >> offset | all_if(secretly_selected);
                machine.store(Store { address, len, taint: taint & ones(len) });
            } else {
                loaded |= machine.load(address, len, secret_address || secretly_selected) << offset;
            }
        }
        if !self.is_store {
            registers.set(self.data, loaded);
        }
    }
}

/// An AVX2 gather.
#[derive(Debug)]
pub struct Gather {
    mask: Mask,
    destination: Cell,
    indices: usize,
    index_len: u32,
}

impl Gather {
    pub fn new(instruction: &Instruction, memory: &UsedMemory) -> Option<Self> {
        let (index_len, mask) = (memory.vsib_size(), instruction.op2_register());
        if index_len == 0 || mask == Register::None {
            return None;
        }
        let element_len = memory.memory_size().size() as u32;
        let elements =
            (mask.size() as u32 / element_len).min(memory.index().size() as u32 / index_len);
        Some(Self {
            mask: Mask { register: mask.number(), element_len, elements },
            destination: Cell::vector(instruction.op0_register().number()),
            indices: memory.index().number(),
            index_len,
        })
    }

    pub fn apply(&self, at: &Address, registers: &mut Registers, machine: &mut impl Machine) {
        let len = self.mask.element_len;
        let indices = machine.vector(self.indices);
        let (mut result, mut steered) = (0, None::<Access>);
        for (number, element) in (0..).zip(self.mask.elements(registers, machine)) {
            let start = number * self.index_len;
            let bytes = &indices[start as usize..][..self.index_len as usize];
            let sign = i64::from(bytes[bytes.len() - 1] as i8 >> 7);
            let index = bytes.iter().rev().fold(sign, |it, &byte| it << 8 | i64::from(byte));
            let address = at.resolve_plus(machine, index.wrapping_mul(at.scale.into()) as u64);
            let index_taint =
                registers.get(Cell::vector(self.indices)) >> start & ones(self.index_len);
            let secret = index_taint != 0 || registers.any_steers(at.registers);
            if element.selected && secret || element.secretly_selected {
                let access = at.access(address, registers, machine).moved_by(index_taint, at.scale);
                steered = Some(steered.map_or(access, |earlier| earlier.join(access)));
            }
            let taint = if element.selected {
                machine.load(address, len, secret)
            } else {
                registers.get(self.destination) >> element.offset
            };
            result |= ((taint | all_if(element.secretly_selected)) & ones(len)) << element.offset;
        }
        if let Some(access) = steered {
            machine.sight(Sighting::Access(access));
        }
        registers.set(self.destination, result);
        registers.set(Cell::vector(self.mask.register), 0);
    }
}
