//! Random states in which an instruction runs, and the inputs that can be flipped in them.

use fastrand::Rng;
use iced_x86::{Instruction, InstructionInfo, Mnemonic, OpAccess, Register};

use crate::native::{
    DIRECTION_FLAG, MEMORY, MEMORY_SIZE, OVERFLOW_FLAG, Registers, STATUS_FLAGS, State,
};

/// Where memory operands are aimed.
pub const OPERAND: u64 = MEMORY + 512;

const RAX: usize = 0;
const RCX: usize = 1;
pub const RSP: usize = 4;

/// One byte of state, or one group of flags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spot {
    General(usize, usize),
    Vector(usize, usize),
    Memory(usize),
    Status,
    Overflow,
    X87,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Values {
    /// No byte is 0 or 0xff, so a flipped byte shows through `and` and `or`.
    Distinct,
    /// Few different bytes, so that operands are often equal or zero.
    Alike,
}

pub struct Trial {
    pub state: State,
    /// Registers that choose where a load reads.
    pub load_pointers: Vec<Register>,
    /// Registers that choose where a store writes or what it includes: by design they taint nothing.
    fixed: Vec<usize>,
    /// What the instruction names.
    pub inputs: Vec<Spot>,
}

fn number(register: Register) -> usize {
    register.full_register().number()
}

impl Trial {
    pub fn new(
        instruction: &Instruction,
        info: &InstructionInfo,
        values: Values,
        rng: &mut Rng,
    ) -> Self {
        let state = random_state(values, rng);
        let mut trial =
            Self { state, load_pointers: Vec::new(), fixed: vec![RSP], inputs: Vec::new() };
        trial.choose_counts(instruction, rng);
        trial.aim_operands(instruction, info, rng);
        let mut inputs = vec![Spot::Status, Spot::Overflow, Spot::X87];
        for register in info.used_registers().iter().map(|used| used.register()) {
            let spots = trial.bytes_of(register).filter(|spot| !inputs.contains(spot));
            inputs.extend(spots.collect::<Vec<_>>());
        }
        if !info.used_memory().is_empty() {
            let reach = instruction.memory_size().size().clamp(8, 32) + 8;
            inputs.extend(
                (0..reach).map(|byte| Spot::Memory((OPERAND - MEMORY) as usize + byte - 4)),
            );
        }
        Self { inputs, ..trial }
    }

    fn choose_counts(&mut self, instruction: &Instruction, rng: &mut Rng) {
        let general = &mut self.state.registers.general;
        general[RSP] = OPERAND;
        if instruction.is_string_instruction() {
            general[RCX] = rng.u64(..20);
            self.fixed.push(RCX);
        } else if instruction.is_save_restore_instruction() {
            general[RAX] = rng.u64(..8);
            general[2] = 0;
            self.fixed.extend([RAX, 2]);
        } else if let Some(count) = count_register(instruction) {
            general[number(count)] = general[number(count)] & !0xff | rng.u64(..12) << 3;
        }
    }

    fn aim_operands(&mut self, instruction: &Instruction, info: &InstructionInfo, rng: &mut Rng) {
        let registers = &mut self.state.registers;
        for memory in info.used_memory() {
            let (base, index, scale) = (memory.base(), memory.index(), u64::from(memory.scale()));
            let mut pointers = vec![base, index];
            let distance = OPERAND.wrapping_sub(memory.displacement());
            if index.is_vector_register() {
                let elements =
                    registers.vectors[index.number()].chunks_mut(memory.vsib_size() as usize);
                for element in elements {
                    element.copy_from_slice(&rng.i64(-2..4).to_le_bytes()[..element.len()]);
                }
            }
            match (base.is_gpr(), index.is_gpr()) {
                (true, true) if number(base) == number(index) => {
                    registers.general[number(base)] = (distance as i64 / (scale as i64 + 1)) as u64;
                }
                (true, true) => {
                    registers.general[number(index)] = rng.u64(..128);
                    let offset = registers.general[number(index)] * scale;
                    registers.general[number(base)] = distance.wrapping_sub(offset);
                }
                (true, false) if instruction.is_string_instruction() => {
                    registers.general[number(base)] = distance.wrapping_add_signed(rng.i64(-9..9));
                }
                (true, false) => registers.general[number(base)] = distance,
                (false, true) => registers.general[number(index)] = distance / scale,
                (false, false) => {}
            }
            if let Some(offset) = bit_offset(instruction) {
                registers.general[number(offset)] = rng.i64(-32..64) as u64;
                pointers.push(offset);
            }
            pointers.retain(|&register| register != Register::None);
            if matches!(memory.access(), OpAccess::Read | OpAccess::CondRead) {
                self.load_pointers.extend(pointers);
            } else {
                self.fixed.extend(pointers.into_iter().map(number));
            }
        }
    }

    /// Of a pointer, only the low byte: the others would lead out of the harness's memory.
    fn bytes_of(&self, register: Register) -> impl Iterator<Item = Spot> {
        let (spot, len): (fn(_, _) -> _, _) = match register {
            _ if register.is_vector_register() => (Spot::Vector, 32),
            _ if register.is_gpr() && !self.fixed.contains(&number(register)) => (Spot::General, 8),
            _ => (Spot::General, 0),
        };
        let len = if self.is_pointer(spot(number(register), 0)) { len.min(1) } else { len };
        (0..len).map(move |byte| spot(number(register), byte))
    }

    pub fn is_pointer(&self, spot: Spot) -> bool {
        self.load_pointers.iter().any(|&register| match spot {
            Spot::General(it, _) => register.is_gpr() && number(register) == it,
            Spot::Vector(it, _) => !register.is_gpr() && number(register) == it,
            _ => false,
        })
    }

    /// Everything that the instruction does not name, in case the decoder's tables miss an input.
    pub fn bystanders(&self) -> Vec<Spot> {
        let registers =
            (0..16).flat_map(|number| [Register::RAX + number, Register::YMM0 + number]);
        let spots = registers.flat_map(|register| self.bytes_of(register));
        spots
            .chain((0..MEMORY_SIZE).map(Spot::Memory))
            .filter(|it| !self.inputs.contains(it))
            .collect()
    }

    pub fn flipped(&self, spots: &[Spot]) -> State {
        let mut state = self.state.clone();
        let registers = &mut state.registers;
        for &spot in spots {
            // This keeps a pointer aligned.
            let bits = if self.is_pointer(spot) { 0x20 } else { 0xff };
            match spot {
                Spot::General(number, byte) => {
                    registers.general[number] ^= u64::from(bits) << (8 * byte)
                }
                Spot::Vector(number, byte) => registers.vectors[number][byte] ^= bits,
                Spot::Memory(offset) => state.memory[offset] ^= bits,
                Spot::Status => registers.flags ^= STATUS_FLAGS,
                Spot::Overflow => registers.flags ^= OVERFLOW_FLAG,
                Spot::X87 => registers.x87.iter_mut().for_each(|byte| *byte ^= 0x81),
            }
        }
        state
    }
}

/// Whether a register is both an operand and a pointer: `rsp`, or part of the memory operand's address.
pub fn names_its_pointer(instruction: &Instruction) -> bool {
    let pointers = [instruction.memory_base(), instruction.memory_index(), Register::RSP]
        .map(Register::full_register);
    let mut named = (0..instruction.op_count()).map(|operand| instruction.op_register(operand));
    named.any(|register| register.is_gpr() && pointers.contains(&register.full_register()))
}

pub fn bit_offset(instruction: &Instruction) -> Option<Register> {
    use Mnemonic::{Bt, Btc, Btr, Bts};
    let offset = instruction.op1_register();
    (matches!(instruction.mnemonic(), Bt | Btc | Btr | Bts) && offset.is_gpr()).then_some(offset)
}

/// The register that says how far a shift goes.
pub fn count_register(instruction: &Instruction) -> Option<Register> {
    use Mnemonic::*;
    let is_shift = matches!(
        instruction.mnemonic(),
        Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd | Shlx | Shrx
    );
    is_shift.then(|| instruction.op_register(instruction.op_count() - 1)).filter(|it| it.is_gpr())
}

fn random_state(values: Values, rng: &mut Rng) -> State {
    let flags = rng.u64(..) & (STATUS_FLAGS | OVERFLOW_FLAG | DIRECTION_FLAG);
    let common = [0, 0, 0xff, 0x80][rng.usize(..4)];
    let mut byte = || match values {
        Values::Distinct => rng.u8(1..0xff),
        Values::Alike if rng.u8(..16) == 0 => rng.u8(..),
        Values::Alike => common,
    };
    let registers = Registers {
        general: std::array::from_fn(|_| u64::from_le_bytes(std::array::from_fn(|_| byte()))),
        vectors: std::array::from_fn(|_| std::array::from_fn(|_| byte())),
        flags,
        x87: std::array::from_fn(|_| byte()),
    };
    State { registers, memory: std::array::from_fn(|_| byte()) }
}

/// Where two results differ, apart from `rsp` and the flags in `ignored_flags`.
pub fn differences(a: &State, b: &State, ignored_flags: u64) -> Vec<Spot> {
    let (left, right) = (&a.registers, &b.registers);
    let mut spots = Vec::new();
    let mut compare = |a: &[u8], b: &[u8], spot: &dyn Fn(usize) -> Spot| {
        if a != b {
            spots.extend((0..a.len()).filter(|&byte| a[byte] != b[byte]).map(spot));
        }
    };
    for number in 0..16 {
        if number != RSP {
            let [a, b] = [left, right].map(|it| it.general[number].to_le_bytes());
            compare(&a, &b, &|byte| Spot::General(number, byte));
        }
        compare(&left.vectors[number], &right.vectors[number], &|byte| Spot::Vector(number, byte));
    }
    for (line, (a, b)) in a.memory.chunks(128).zip(b.memory.chunks(128)).enumerate() {
        compare(a, b, &|byte| Spot::Memory(128 * line + byte));
    }
    let flags = (left.flags ^ right.flags) & !ignored_flags;
    spots.extend((flags & STATUS_FLAGS != 0).then_some(Spot::Status));
    spots.extend((flags & OVERFLOW_FLAG != 0).then_some(Spot::Overflow));
    // The status word and the registers. The rest of the image does not survive a context switch.
    let x87 =
        |it: &Registers| it.x87[4..6] != left.x87[4..6] || it.x87[28..108] != left.x87[28..108];
    spots.extend(x87(right).then_some(Spot::X87));
    spots
}
