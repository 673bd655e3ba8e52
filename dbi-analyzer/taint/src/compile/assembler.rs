//! Labels, and a section for rare paths, on top of iced's encoder.

use alloc::vec::Vec;

use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};

#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Memory(MemoryOperand),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<MemoryOperand> for Operand {
    fn from(memory: MemoryOperand) -> Self {
        Self::Memory(memory)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

pub fn at(base: Register, displacement: i64) -> MemoryOperand {
    MemoryOperand::with_base_displ_size(base, displacement, (displacement != 0).into())
}

/// The low half of an opcode of `jcc`.
#[derive(Clone, Copy)]
pub enum Condition {
    Below = 2,
    NotBelow = 3,
    Zero = 4,
    NotZero = 5,
    NotAbove = 6,
    Above = 7,
    Negative = 8,
}

#[derive(Clone, Copy)]
pub struct Label(usize);

/// A section, and an offset in it.
type Position = (usize, usize);

#[derive(Clone, Copy)]
enum Target {
    Label(Label),
    Address(u64),
}

pub struct Assembler {
    /// The usual path, and those that branch off it.
    sections: [Encoder; 2],
    lens: [usize; 2],
    current: usize,
    labels: Vec<Option<Position>>,
    /// By the end of the 32-bit distance.
    branches: Vec<(Position, Target)>,
    has_failed: bool,
}

impl Default for Assembler {
    fn default() -> Self {
        Self {
            sections: [Encoder::new(64), Encoder::new(64)],
            lens: [0; 2],
            current: 0,
            labels: Vec::new(),
            branches: Vec::new(),
            has_failed: false,
        }
    }
}

/// For 32 and then 64 bits, the forms `r, r/m` and `r/m, r`, and `r/m` with a long and a short constant.
macro_rules! binary_operations {
    ($($name:ident: $($code:ident)*;)*) => {$(
        /// Works on 64 bits unless it names a 32-bit register.
        pub fn $name(&mut self, to: impl Into<Operand>, from: impl Into<Operand>) {
            self.binary([$(Code::$code),*], to.into(), from.into());
        }
    )*};
}

impl Assembler {
    binary_operations! {
        mov: Mov_r32_rm32 Mov_rm32_r32 Mov_rm32_imm32 Mov_rm32_imm32
            Mov_r64_rm64 Mov_rm64_r64 Mov_rm64_imm32 Mov_rm64_imm32;
        test: Test_rm32_r32 Test_rm32_r32 Test_rm32_imm32 Test_rm32_imm32
            Test_rm64_r64 Test_rm64_r64 Test_rm64_imm32 Test_rm64_imm32;
        add: Add_r32_rm32 Add_rm32_r32 Add_rm32_imm32 Add_rm32_imm8
            Add_r64_rm64 Add_rm64_r64 Add_rm64_imm32 Add_rm64_imm8;
        adc: Adc_r32_rm32 Adc_rm32_r32 Adc_rm32_imm32 Adc_rm32_imm8
            Adc_r64_rm64 Adc_rm64_r64 Adc_rm64_imm32 Adc_rm64_imm8;
        sub: Sub_r32_rm32 Sub_rm32_r32 Sub_rm32_imm32 Sub_rm32_imm8
            Sub_r64_rm64 Sub_rm64_r64 Sub_rm64_imm32 Sub_rm64_imm8;
        sbb: Sbb_r32_rm32 Sbb_rm32_r32 Sbb_rm32_imm32 Sbb_rm32_imm8
            Sbb_r64_rm64 Sbb_rm64_r64 Sbb_rm64_imm32 Sbb_rm64_imm8;
        cmp: Cmp_r32_rm32 Cmp_rm32_r32 Cmp_rm32_imm32 Cmp_rm32_imm8
            Cmp_r64_rm64 Cmp_rm64_r64 Cmp_rm64_imm32 Cmp_rm64_imm8;
        and: And_r32_rm32 And_rm32_r32 And_rm32_imm32 And_rm32_imm8
            And_r64_rm64 And_rm64_r64 And_rm64_imm32 And_rm64_imm8;
        or: Or_r32_rm32 Or_rm32_r32 Or_rm32_imm32 Or_rm32_imm8
            Or_r64_rm64 Or_rm64_r64 Or_rm64_imm32 Or_rm64_imm8;
        xor: Xor_r32_rm32 Xor_rm32_r32 Xor_rm32_imm32 Xor_rm32_imm8
            Xor_r64_rm64 Xor_rm64_r64 Xor_rm64_imm32 Xor_rm64_imm8;
    }

    fn binary(&mut self, codes: [Code; 8], to: Operand, from: Operand) {
        let is_narrow = |operand| matches!(operand, Operand::Register(it) if it.is_gpr32());
        let form = match from {
            Operand::Memory(_) => 0,
            Operand::Register(_) => 1,
            Operand::Constant(constant) => 2 + usize::from(i8::try_from(constant).is_ok()),
        };
        self.two(codes[form + if is_narrow(to) || is_narrow(from) { 0 } else { 4 }], to, from);
    }

    pub fn none(&mut self, code: Code) {
        self.encode(Ok(Instruction::with(code)));
    }

    pub fn one(&mut self, code: Code, register: Register) {
        self.encode(Instruction::with1(code, register));
    }

    pub fn two(&mut self, code: Code, to: impl Into<Operand>, from: impl Into<Operand>) {
        use Operand::{Constant, Memory, Register};
        self.encode(match (to.into(), from.into()) {
            (Register(to), Register(from)) => Instruction::with2(code, to, from),
            (Register(to), Memory(from)) => Instruction::with2(code, to, from),
            (Register(to), Constant(from)) => Instruction::with2(code, to, from),
            (Memory(to), Register(from)) => Instruction::with2(code, to, from),
            (Memory(to), Constant(from)) => Instruction::with2(code, to, from),
            _ => Ok(Instruction::default()),
        });
    }

    pub fn push_all(&mut self, registers: &[Register]) {
        registers.iter().for_each(|&register| self.one(Code::Push_r64, register));
    }

    /// Undoes [`Self::push_all`] of the same registers.
    pub fn pop_all(&mut self, registers: &[Register]) {
        registers.iter().rev().for_each(|&register| self.one(Code::Pop_r64, register));
    }

    /// Keeps the flags.
    pub fn constant(&mut self, to: Register, value: u64) {
        self.encode(match u32::try_from(value) {
            Ok(value) => Instruction::with2(Code::Mov_r32_imm32, to.full_register32(), value),
            Err(_) => Instruction::with2(Code::Mov_r64_imm64, to, value),
        });
    }

    /// A negative count shifts to the right.
    pub fn shift_left(&mut self, register: Register, count: i32) {
        if count != 0 {
            let code = if count > 0 { Code::Shl_rm64_imm8 } else { Code::Shr_rm64_imm8 };
            self.two(code, register, count.abs());
        }
    }

    fn encode(&mut self, instruction: Result<Instruction, IcedError>) {
        match instruction.and_then(|it| self.sections[self.current].encode(&it, 0)) {
            Ok(len) => self.lens[self.current] += len,
            Err(_) => self.has_failed = true,
        }
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0] = Some((self.current, self.lens[self.current]));
    }

    /// What follows lies out of line, until [`Self::end_rare_path`]. Rare paths do not nest.
    pub fn begin_rare_path(&mut self, start: Label) {
        self.has_failed |= core::mem::replace(&mut self.current, 1) != 0;
        self.bind(start);
    }

    /// The path must have ended in a jump.
    pub fn end_rare_path(&mut self) {
        self.current = 0;
    }

    pub fn jump(&mut self, to: Label) {
        self.branch(&[0xe9], Target::Label(to));
    }

    pub fn jump_if(&mut self, condition: Condition, to: Label) {
        self.branch(&[0x0f, 0x80 | condition as u8], Target::Label(to));
    }

    pub fn jump_to(&mut self, address: u64) {
        self.branch(&[0xe9], Target::Address(address));
    }

    pub fn call(&mut self, address: u64) {
        self.branch(&[0xe8], Target::Address(address));
    }

    fn branch(&mut self, opcode: &[u8], target: Target) {
        opcode.iter().chain(&[0; 4]).for_each(|&byte| self.sections[self.current].write_u8(byte));
        self.lens[self.current] += opcode.len() + 4;
        self.branches.push(((self.current, self.lens[self.current]), target));
    }

    pub fn section_lens(&self) -> [usize; 2] {
        self.lens
    }

    /// The two sections, for these addresses. `None` if an instruction does not exist or a branch does
    /// not reach.
    pub fn finish(mut self, starts: [u64; 2]) -> Option<[Vec<u8>; 2]> {
        let mut sections = self.sections.each_mut().map(Encoder::take_buffer);
        let address = |(section, offset): Position| starts[section] + offset as u64;
        for ((section, end), target) in self.branches {
            let target = match target {
                Target::Label(label) => address(self.labels[label.0]?),
                Target::Address(target) => target,
            };
            let distance =
                i32::try_from(target.wrapping_sub(address((section, end))) as i64).ok()?;
            sections[section][end - 4..end].copy_from_slice(&distance.to_le_bytes());
        }
        (!self.has_failed).then_some(sections)
    }
}
