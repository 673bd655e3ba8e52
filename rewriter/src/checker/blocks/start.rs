//! The random state in which a function is called.

use cfx_abi::tags::Tags;
use cfx_x86::registers::{Gpr, RegisterSet};
use fastrand::Rng;

use super::programs::{BUFFERS, INDEX, POINTERS};
use crate::checker::machine::{Machine, ORIGINAL_TARGET, Registers, WINDOW, WINDOW_SIZE};
use crate::checker::state::{self, random_masks, random_tags};
use crate::checker::trial::{random_bytes, random_registers};

const STACK: u64 = WINDOW + 0x300;

#[derive(Clone)]
pub struct Start {
    pub registers: Registers,
    pub values: Vec<u8>,
    pub masks: Vec<u8>,
    tags: Tags,
    pub has_secrets: bool,
}

impl Start {
    pub fn random(random: &mut Rng) -> Self {
        // Where all values are alike, comparisons also come out equal.
        let common = (random.u8(..6) == 0).then(|| random.u8(..));
        let mut registers = random_registers(common, random);
        let mut values =
            common.map_or_else(|| random_bytes(WINDOW_SIZE, random), |it| vec![it; WINDOW_SIZE]);
        let (spread, alignment) =
            (random.choice([8, 40, 0x100]).unwrap(), random.choice([1, 4, 8, 8, 8]).unwrap());
        for pointer in POINTERS {
            registers.general[usize::from(pointer.0)] =
                BUFFERS + random.u64(..spread) / alignment * alignment;
        }
        let stack = STACK + if random.u8(..8) == 0 { random.u64(1..8) } else { 0 };
        registers.general[usize::from(Gpr::RSP.0)] = stack;
        registers.general[usize::from(INDEX.0)] = random.u64(..9);
        registers.fs_base = BUFFERS;
        // The x87 stack is empty.
        registers.x87[4] = 0;

        let (in_registers, in_memory) = random
            .choice([(0, 0), (0, 0), (0, 1), (0, 2), (0, 8), (8, 0), (8, 8), (3, 2), (1, 1)])
            .unwrap();
        let (mut tags, masks) =
            (random_tags(in_registers, random), random_masks(in_memory, random));
        // A secret address leaves little public, so most have none.
        for register in POINTERS.into_iter().chain([INDEX]).filter(|_| random.u8(..4) > 0) {
            tags.general[usize::from(register.0)] = 0;
        }
        if random.bool() {
            tags.high_halves = 0;
            registers.vectors.iter_mut().for_each(|lanes| lanes[2..].fill(0));
        }
        let slot = (stack - WINDOW) as usize;
        values[slot..][..8].copy_from_slice(&ORIGINAL_TARGET.to_le_bytes());
        let has_secrets = in_registers + in_memory > 0;
        Self { registers, values, masks, tags, has_secrets }
    }

    /// The pointers and the return address stay, tagged or not.
    pub fn with_other_secrets(&self, random: &mut Rng) -> Self {
        let (mut other, mut tags) = (self.clone(), self.tags);
        POINTERS.into_iter().chain([INDEX]).for_each(|it| tags.general[usize::from(it.0)] = 0);
        state::change_secrets(&mut other.registers, &tags, random);
        for (value, mask) in other.values.iter_mut().zip(&self.masks) {
            *value ^= if state::is_tagged(*mask) { random.u8(..) } else { 0 };
        }
        let slot = (self.registers.general[usize::from(Gpr::RSP.0)] - WINDOW) as usize;
        other.values[slot..][..8].copy_from_slice(&self.values[slot..][..8]);
        other
    }

    /// Sets up a run of translated code, and returns the registers to start it with.
    pub fn prepare(&self, machine: &mut Machine, random: &mut Rng) -> Registers {
        let memory = (&self.values[..], &self.masks[..]);
        let registers =
            state::enter(machine, (&self.registers, RegisterSet::NONE), memory, self.tags, random);
        let block = &mut machine.thread().block;
        (block.gate, block.slow_budgets) = (Machine::DRIFT_SERVICE, [random.i32(0..16); _]);
        registers
    }
}
