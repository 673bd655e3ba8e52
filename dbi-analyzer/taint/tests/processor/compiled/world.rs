//! A made-up process, as the interpreter and as compiled code see it. It records what they do to it.

use std::mem::offset_of;

use cfx_taint::compile::Condition::Zero;
use cfx_taint::compile::{
    ADDRESS, Assembler, Errand, Host, Label, Loan, ORIGINS, STATE, TAINT, at,
};
use cfx_taint::{Machine, Memory, Registers, Rule, Sighting, Store, ones};
use fastrand::Rng;
use iced_x86::Register::{self, R9, R12, RAX, RCX, RDI, RDX, RSI, RSP};
use iced_x86::{Code, MemoryOperand};

pub const LONGEST_RUN: usize = 10;

/// Points at the [`World`].
pub const WORLD: Register = Register::R8;

/// The upper halves of writable addresses. Compiled code cannot tell for the second.
const WRITABLE: [u64; 2] = [0x55, 0x66];

/// A look-up leaves every other byte as it was, so that the two cannot be confused.
const LOOKED_UP: u64 = 0x5555_5555;

/// What one rule meets.
#[derive(Clone, Copy)]
struct Inputs {
    general: [u64; 16],
    taint: u64,
    word: u64,
    /// Compiled code gives up the load if this is zero.
    is_cached: u64,
}

/// What one rule does. Each address is zero until it is accessed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    load_address: u64,
    loads: u64,
    loaded: u64,
    store_address: u64,
    stored: u64,
}

#[derive(Clone)]
pub struct World {
    inputs: [Inputs; LONGEST_RUN],
    effects: [Effects; LONGEST_RUN],
    segment_bases: [u64; 2],
    flags: u64,
    sightings: Vec<(usize, Sighting)>,
    stop: i64,
    is_address_reported: u64,
    position: usize,
}

pub fn some_taint(rng: &mut Rng) -> u64 {
    [0, 0, u64::MAX, rng.u64(..), 1 << rng.u32(..32)][rng.usize(..5)]
}

fn some_value(rng: &mut Rng) -> u64 {
    let limit = u64::from(u32::MAX) + rng.u64(..2);
    match rng.u8(..16) {
        0..5 => WRITABLE[0] << 32 | rng.u64(..4096),
        5 => WRITABLE[usize::from(rng.u8(..4) == 0)] << 32,
        6..11 => 8 * rng.u64(..4),
        11 => rng.i64(-64..64) as u64,
        12 => [limit, limit.wrapping_neg()][rng.usize(..2)],
        13 => i64::MAX as u64 - [0xfff, 0x1000, 0x2000, 0x2001][rng.usize(..4)],
        _ => rng.u64(..),
    }
}

impl World {
    pub fn new(rng: &mut Rng) -> Self {
        let inputs = std::array::from_fn(|_| Inputs {
            general: std::array::from_fn(|_| some_value(rng)),
            taint: some_taint(rng),
            word: some_value(rng),
            is_cached: rng.u64(..16),
        });
        let (effects, segment_bases) = (Default::default(), [rng.u64(..), rng.u64(..)]);
        Self {
            inputs,
            effects,
            segment_bases,
            flags: rng.u64(..),
            sightings: Vec::new(),
            stop: -1,
            is_address_reported: 0,
            position: 0,
        }
    }

    pub fn effects(&self) -> (&[Effects], &[(usize, Sighting)]) {
        (&self.effects, &self.sightings)
    }

    pub fn take_stop(&mut self) -> Option<usize> {
        std::mem::replace(&mut self.stop, -1).try_into().ok()
    }

    pub fn interpret(&mut self, rules: &[Rule], first: usize, registers: &mut Registers) {
        for (position, rule) in rules.iter().enumerate().skip(first) {
            self.position = position;
            if rule.concerns.is_none_or(|cells| registers.any_steers(cells)) {
                rule.apply(registers, self);
            }
            self.is_address_reported = 0;
        }
        registers.publish_copies_of_size(|_| None);
    }
}

impl Memory for World {
    fn load(&mut self, address: u64, len: u32, secret_address: bool) -> u64 {
        let taint = self.inputs[self.position].taint | if secret_address { LOOKED_UP } else { 0 };
        let effects = &mut self.effects[self.position];
        (effects.load_address, effects.loaded) = (address, taint & ones(len));
        effects.loads += 1;
        effects.loaded
    }

    fn store(&mut self, store: Store) {
        let effects = &mut self.effects[self.position];
        (effects.store_address, effects.stored) = (store.address, store.taint);
    }

    fn read(&self, _: u64, bytes: &mut [u8]) -> bool {
        bytes.copy_from_slice(&self.inputs[self.position].word.to_le_bytes()[..bytes.len()]);
        true
    }
}

impl Machine for World {
    fn instruction_address(&self) -> u64 {
        instruction_address(self.position)
    }

    fn general(&self, number: usize) -> u64 {
        self.inputs[self.position].general[number]
    }

    fn fs_base(&self) -> u64 {
        self.segment_bases[0]
    }

    fn gs_base(&self) -> u64 {
        self.segment_bases[1]
    }

    fn vector(&self, _: usize) -> [u8; 32] {
        unreachable!("no compiled rule looks at a vector")
    }

    fn direction_flag(&self) -> bool {
        unreachable!("no string instruction is compiled")
    }

    fn flags(&self) -> u64 {
        self.flags
    }

    fn sight(&mut self, sighting: Sighting) {
        if self.is_address_reported == 0 || !matches!(sighting, Sighting::Access(_)) {
            self.sightings.push((self.position, sighting));
        }
    }

    fn is_writable(&self, address: u64) -> bool {
        WRITABLE.contains(&(address >> 32))
    }

    fn draw_randomness(&mut self) -> bool {
        unreachable!("no source is compiled")
    }

    fn classify(&mut self, _: u64, _: u64, _: bool) {
        unreachable!("no marker is compiled")
    }
}

fn instruction_address(position: usize) -> u64 {
    0x7000_0000_0000 + 16 * position as u64
}

pub struct WorldHost<'a> {
    pub end: Label,
    pub rules: &'a [&'a Rule],
}

/// The errand is in the low byte of `order`, and the position above it.
extern "C" fn run_errand(
    loaded: u64,
    registers: &mut Registers,
    rule: &Rule,
    origins: u32,
    world: &mut World,
    order: usize,
) {
    let errand = [Errand::ReportAddress, Errand::ReportOperands, Errand::RefineConditions];
    world.position = order >> 8;
    rule.run_errand(errand[order & 0xff], (loaded, origins), registers, world);
}

fn field(offset: usize) -> MemoryOperand {
    at(WORLD, offset as i64)
}

fn input(position: usize, offset: usize) -> MemoryOperand {
    field(offset_of!(World, inputs) + position * size_of::<Inputs>() + offset)
}

fn effect(position: usize, offset: usize) -> MemoryOperand {
    field(offset_of!(World, effects) + position * size_of::<Effects>() + offset)
}

/// Uses the freedom that a host has.
fn scramble(code: &mut Assembler, registers: &[Register]) {
    registers.iter().for_each(|&register| code.constant(register, 0xdead_0000_0000_beef));
}

fn point_at_word(code: &mut Assembler, position: usize) {
    code.two(Code::Lea_r64_m, ADDRESS, input(position, offset_of!(Inputs, word)));
}

impl Host for WorldHost<'_> {
    fn instruction_address(&self, position: usize) -> u64 {
        instruction_address(position)
    }

    fn general(&self, position: usize, number: usize) -> MemoryOperand {
        input(position, offset_of!(Inputs, general) + 8 * number)
    }

    fn segment_base(&self, segment: Register) -> MemoryOperand {
        field(offset_of!(World, segment_bases) + 8 * usize::from(segment == Register::GS))
    }

    fn give_up(&self, code: &mut Assembler, position: usize, is_address_reported: bool) {
        code.mov(field(offset_of!(World, stop)), position as i32);
        code.mov(field(offset_of!(World, is_address_reported)), i32::from(is_address_reported));
        code.jump(self.end);
    }

    fn send(&self, code: &mut Assembler, position: usize, errand: Errand) {
        let kept = [RDX, RSI, RDI, WORLD, R12];
        code.push_all(&kept);
        code.mov(R12, RSP);
        code.and(RSP, -16);
        code.two(Code::Lea_r64_m, RSI, at(STATE, -(Loan::BIAS as i64)));
        code.constant(RDX, std::ptr::from_ref(self.rules[position]) as u64);
        code.mov(RCX.full_register32(), ORIGINS);
        code.constant(R9, (position as u64) << 8 | errand as u64);
        code.constant(RAX, run_errand as *const () as u64);
        code.one(Code::Call_rm64, RAX);
        code.mov(RSP, R12);
        code.pop_all(&kept);
    }

    fn load(&self, code: &mut Assembler, position: usize, len: u32, give_up: Label) {
        code.cmp(input(position, offset_of!(Inputs, is_cached)), 0);
        code.jump_if(Zero, give_up);
        code.mov(effect(position, offset_of!(Effects, load_address)), ADDRESS);
        code.constant(TAINT, ones(len));
        code.and(TAINT, input(position, offset_of!(Inputs, taint)));
        point_at_word(code, position);
        scramble(code, &[RAX, Register::RCX, Register::RDX]);
    }

    fn look_up(&self, code: &mut Assembler, len: u32, _: Label) {
        code.or(TAINT, (LOOKED_UP & ones(len)) as i32);
    }

    fn count_load(&self, code: &mut Assembler, position: usize) {
        code.add(effect(position, offset_of!(Effects, loads)), 1);
        code.mov(effect(position, offset_of!(Effects, loaded)), TAINT);
        scramble(code, &[RAX, Register::RCX]);
    }

    fn store(&self, code: &mut Assembler, position: usize, _: u32) {
        code.mov(effect(position, offset_of!(Effects, store_address)), ADDRESS);
        code.mov(effect(position, offset_of!(Effects, stored)), TAINT);
    }

    fn is_writable(&self, code: &mut Assembler, give_up: Label) {
        code.shift_left(RAX, -32);
        code.cmp(RAX, WRITABLE[1] as i32);
        code.jump_if(Zero, give_up);
        code.cmp(RAX, WRITABLE[0] as i32);
        scramble(code, &[RAX, Register::RCX]);
    }
}
