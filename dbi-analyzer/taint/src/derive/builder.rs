//! The pieces that rules are put together from.

use iced_x86::{EncodingKind, Instruction, InstructionInfo, OpKind, Register, RflagsBits};

use crate::conditions::{self, Test};
use crate::registers::{Cell, Place};
use crate::steps::{Step, Steps};

const STATUS_FLAGS: u32 =
    RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF | RflagsBits::CF;
const FLAG_GROUPS: [(Cell, u32); 2] =
    [(Cell::OVERFLOW, RflagsBits::OF), (Cell::STATUS, STATUS_FLAGS)];

/// One byte of an operand. Bytes beyond the operand's end, and those of constants, are public.
pub type Byte = Option<(u32, u32)>;

pub struct Builder<'a> {
    pub instruction: &'a Instruction,
    pub info: &'a InstructionInfo,
    /// The number of operands, not counting a final constant.
    pub variables: u32,
}

impl<'a> Builder<'a> {
    pub fn new(instruction: &'a Instruction, info: &'a InstructionInfo) -> Self {
        let is_variable = |&operand: &u32| instruction.try_immediate(operand).is_err();
        let variables = (0..instruction.op_count()).take_while(is_variable).count() as u32;
        Self { instruction, info, variables }
    }

    pub fn constant(&self) -> Option<u64> {
        let exists = self.variables < self.instruction.op_count();
        exists.then(|| self.instruction.immediate(self.variables))
    }

    /// The two inputs of a binary operation, whether or not the output is one of them.
    pub fn inputs(&self) -> (u32, u32) {
        (self.variables.saturating_sub(2), self.variables.saturating_sub(1))
    }

    pub fn is_memory(&self, operand: u32) -> bool {
        operand < self.variables && self.instruction.op_kind(operand) == OpKind::Memory
    }

    pub fn source(&self, operand: u32) -> Option<Place> {
        self.place(operand, Cell::LOADED)
    }

    fn place(&self, operand: u32, memory: Cell) -> Option<Place> {
        if self.is_memory(operand) {
            return Some(Place::low(memory, self.instruction.memory_size().size().min(64) as u8));
        }
        Place::of(self.instruction.op_register(operand)).filter(|_| operand < self.variables)
    }

    /// In bytes.
    pub fn width(&self, operand: u32) -> u32 {
        self.source(operand).map_or(0, |place| place.len.into())
    }

    /// Whether writing `register` zeroes the rest of the full register.
    pub fn zero_extends(&self, register: Register) -> bool {
        register.is_gpr32()
            || register.is_vector_register() && self.instruction.encoding() != EncodingKind::Legacy
    }

    /// Adds an operand to the accumulator, byte for byte.
    pub fn copy(&self, steps: &mut Steps, operand: u32, at: u8) {
        if let Some(from) = self.source(operand) {
            steps.push(Step::Copy { from, at });
        }
    }

    /// Adds to each byte of the accumulator the operand's byte that `origin` names for it.
    pub fn gather(&self, steps: &mut Steps, origin: impl Fn(u32) -> Byte) {
        let mut run: Option<(Place, u8)> = None;
        for at in 0..self.width(0) as u8 {
            let Some((operand, byte)) = origin(at.into()) else { continue };
            let Some(source) = self.source(operand).filter(|it| byte < it.len.into()) else {
                continue;
            };
            let next = Place { cell: source.cell, offset: source.offset + byte as u8, len: 1 };
            match &mut run {
                Some((from, start))
                    if (from.cell, from.offset + from.len, *start + from.len)
                        == (next.cell, next.offset, at) =>
                {
                    from.len += 1;
                }
                _ => {
                    if let Some((from, at)) = run.replace((next, at)) {
                        steps.push(Step::Copy { from, at });
                    }
                }
            }
        }
        if let Some((from, at)) = run {
            steps.push(Step::Copy { from, at });
        }
    }

    /// Writes the accumulator, from its byte `at`, to an operand.
    pub fn write(&self, steps: &mut Steps, operand: u32, at: u8) {
        if let Some(to) = self.place(operand, Cell::STORED) {
            steps.push(Step::Write { to, at });
            if !self.is_memory(operand) && self.zero_extends(self.instruction.op_register(operand))
            {
                steps.push(Step::Clear { to: to.above() });
            }
        }
    }

    /// The rule of an instruction that only rearranges bytes into its first operand.
    pub fn rearrange(&self, origin: impl Fn(u32) -> Byte) -> Steps {
        let mut steps = Steps::default();
        self.gather(&mut steps, origin);
        self.write(&mut steps, 0, 0);
        steps
    }

    /// Makes the whole accumulator depend on the flags that the instruction reads.
    pub fn read_flags(&self, steps: &mut Steps) {
        for (cell, flags) in FLAG_GROUPS {
            if self.instruction.rflags_read() & flags != 0 {
                steps.push(Step::Spread { from: Place::low(cell, 1), at: 0 });
            }
        }
    }

    /// Writes the accumulator, whose bytes must be alike, to the flags that the instruction changes.
    pub fn write_flags(&self, steps: &mut Steps) {
        let computed = self.instruction.rflags_written() | self.instruction.rflags_undefined();
        let groups = FLAG_GROUPS.map(|(cell, flags)| (Place::low(cell, 1), flags));
        let tests = Test::EACH.map(|test| (test.place(), test.flags()));
        let replaces = |flags| self.instruction.rflags_modified() & flags == flags;
        let together = [(conditions::ALL, tests.iter().fold(0, |all, test| all | test.1))];
        let tests = if replaces(together[0].1) { &together[..] } else { &tests };
        for &(to, flags) in groups.iter().chain(tests) {
            match (replaces(flags), computed & flags != 0) {
                (true, true) => steps.push(Step::Write { to, at: 0 }),
                (true, false) => steps.push(Step::Clear { to }),
                (false, true) => steps.push(Step::Merge { to }),
                (false, false) => {}
            }
        }
    }
}
