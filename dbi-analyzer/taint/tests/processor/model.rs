//! Applies a rule to a state of the harness.

use cfx_taint::{Cell, Machine, Memory, Registers, Rule, Sighting, Store, ones};

use crate::native::{DIRECTION_FLAG, MEMORY, MEMORY_SIZE, State, instruction_address};
use crate::trial::Spot;

pub struct Taint {
    registers: Registers,
    memory: [bool; MEMORY_SIZE],
}

/// The cell and the byte of a spot that is not in memory.
fn in_registers(spot: Spot) -> Result<(Cell, usize), usize> {
    match spot {
        Spot::General(number, byte) => Ok((Cell::general(number), byte)),
        Spot::Vector(number, byte) => Ok((Cell::vector(number), byte)),
        Spot::Status => Ok((Cell::STATUS, 0)),
        Spot::Overflow => Ok((Cell::OVERFLOW, 0)),
        Spot::X87 => Ok((Cell::X87, 0)),
        Spot::Memory(offset) => Err(offset),
    }
}

impl Taint {
    /// The taint after the instruction, if `inputs` were secret before it.
    pub fn after(rule: &Rule, state: &State, inputs: &[Spot]) -> Self {
        let (mut registers, mut memory) = (Registers::default(), [false; MEMORY_SIZE]);
        for &spot in inputs {
            match in_registers(spot) {
                Ok((Cell::STATUS | Cell::OVERFLOW, _)) => {
                    let [status, overflow] = [Spot::Status, Spot::Overflow];
                    registers.set_flags(inputs.contains(&status), inputs.contains(&overflow));
                }
                Ok((cell, byte)) => registers.set(cell, registers.get(cell) | 1 << byte),
                Err(offset) => memory[offset] = true,
            }
        }
        rule.apply(&mut registers, &mut Model { rule, state, memory: &mut memory, sighted: false });
        Self { registers, memory }
    }

    pub fn has(&self, spot: Spot) -> bool {
        match in_registers(spot) {
            Ok((cell, byte)) => self.registers.get(cell) >> byte & 1 != 0,
            Err(offset) => self.memory[offset],
        }
    }

    /// Whether a branch on the flags would be found.
    pub fn steers(&self, branch: &Rule, state: &State) -> bool {
        let mut model =
            Model { rule: branch, state, memory: &mut [false; MEMORY_SIZE], sighted: false };
        branch.apply(&mut self.registers.clone(), &mut model);
        model.sighted
    }

    /// How many bytes are secret in memory and in general and vector registers.
    pub fn data_bytes(&self) -> usize {
        let cells = (0..16).flat_map(|number| [Cell::general(number), Cell::vector(number)]);
        let lines = self.memory.chunks(128).filter(|line| **line != [false; 128]);
        cells.map(|cell| self.registers.get(cell).count_ones() as usize).sum::<usize>()
            + lines.flatten().filter(|&&secret| secret).count()
    }
}

struct Model<'a> {
    rule: &'a Rule,
    state: &'a State,
    memory: &'a mut [bool; MEMORY_SIZE],
    sighted: bool,
}

fn offset(address: u64, byte: u32) -> usize {
    address.wrapping_sub(MEMORY).wrapping_add(byte.into()) as usize
}

impl Memory for Model<'_> {
    fn load(&mut self, address: u64, len: u32, secret_address: bool) -> u64 {
        let is_secret = |&byte: &u32| self.memory.get(offset(address, byte)) == Some(&true);
        if secret_address {
            ones(len)
        } else {
            (0..len).filter(is_secret).map(|byte| 1 << byte).sum()
        }
    }

    fn store(&mut self, store: Store) {
        assert!(self.rule.is_urgent && store.taint & !ones(store.len) == 0);
        for byte in 0..store.len {
            if let Some(secret) = self.memory.get_mut(offset(store.address, byte)) {
                *secret = store.taint >> byte & 1 != 0;
            }
        }
    }

    fn read(&self, address: u64, bytes: &mut [u8]) -> bool {
        let source =
            self.state.memory.get(offset(address, 0)..).and_then(|it| it.get(..bytes.len()));
        source.map(|source| bytes.copy_from_slice(source)).is_some()
    }
}

impl Machine for Model<'_> {
    fn instruction_address(&self) -> u64 {
        instruction_address()
    }

    fn general(&self, number: usize) -> u64 {
        assert!(self.rule.needed_registers >> number & 1 != 0);
        self.state.registers.general[number]
    }

    fn fs_base(&self) -> u64 {
        unreachable!("no form has a segment prefix")
    }

    fn gs_base(&self) -> u64 {
        self.fs_base()
    }

    fn vector(&self, number: usize) -> [u8; 32] {
        assert!(self.rule.is_urgent);
        self.state.registers.vectors[number]
    }

    fn direction_flag(&self) -> bool {
        assert!(self.rule.is_urgent);
        self.state.registers.flags & DIRECTION_FLAG != 0
    }

    fn flags(&self) -> u64 {
        self.state.registers.flags
    }

    fn sight(&mut self, _: Sighting) {
        self.sighted = true;
    }

    /// An offset pointer is public although a secret changes it, so these trials have none.
    fn is_writable(&self, _: u64) -> bool {
        false
    }

    fn draw_randomness(&mut self) -> bool {
        unreachable!("no form is a source")
    }

    fn classify(&mut self, _: u64, _: u64, _: bool) {
        unreachable!("no form is a marker")
    }
}
