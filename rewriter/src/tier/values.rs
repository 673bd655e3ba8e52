//! Follows general registers through a trace as unknown values plus constants, which shows where
//! addresses lie relative to each other.

use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::ir::{Role, Step};
use cfx_emit::Address;
use cfx_x86::registers::{Gpr, RegisterSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Value {
    unknown: u32,
    offset: i64,
}

/// The unknown part of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Anchor {
    base: Option<u32>,
    index: Option<(u32, u32)>,
    is_in_module: bool,
}

impl Anchor {
    /// The part that matters to an address's remainder by `alignment`.
    pub fn modulo(self, alignment: usize) -> Self {
        Self { index: self.index.filter(|(_, scale)| (*scale as usize) < alignment), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub anchor: Anchor,
    pub offset: i64,
}

/// The registers at one point.
#[derive(Clone, Copy)]
pub struct Values([Value; 16]);

impl Values {
    /// Those before each step.
    pub fn along(steps: &[Step]) -> Vec<Self> {
        let mut count = 0;
        let mut unknown = || {
            count += 1;
            Value { unknown: count, offset: 0 }
        };
        let mut now = Self(std::array::from_fn(|_| unknown()));
        let before = steps.iter().map(|step| {
            let before = now;
            let changes = if matches!(step.role, Role::Plain | Role::Jump(_)) {
                step.effects.changes
            } else {
                RegisterSet::GPRS
            };
            for (value, register) in now.0.iter_mut().zip((0..16).map(Gpr)) {
                if changes.overlaps(RegisterSet::gpr(register)) {
                    *value = unknown();
                }
            }
            if let Some((register, value)) = before.result_of(&step.instruction) {
                now.0[usize::from(register.0)] = value;
            }
            before
        });
        before.collect()
    }

    fn of(&self, register: Register) -> Option<Value> {
        register.is_gpr64().then(|| self.0[register.number()])
    }

    /// By how much a register has grown since `earlier`, if by a constant.
    pub fn growth(&self, earlier: &Self, register: Gpr) -> Option<i64> {
        let [now, then] = [self, earlier].map(|it| it.0[usize::from(register.0)]);
        (now.unknown == then.unknown).then_some(now.offset.wrapping_sub(then.offset))
    }

    /// A register's value, as a place.
    pub fn place_in(&self, register: Register) -> Option<Place> {
        self.place(register, Register::None, 1, 0)
    }

    /// Whether it only copies a register, or adds a constant to one.
    pub fn follows(&self, instruction: &Instruction) -> bool {
        self.result_of(instruction).is_some()
    }

    fn result_of(&self, instruction: &Instruction) -> Option<(Gpr, Value)> {
        let destination = instruction.op0_register();
        let constant = || instruction.try_immediate(1).ok().map(|constant| constant as i64);
        let (destination, source, change) = match instruction.mnemonic() {
            Mnemonic::Mov => (destination, instruction.op1_register(), 0),
            Mnemonic::Add => (destination, destination, constant()?),
            Mnemonic::Sub => (destination, destination, constant()?.wrapping_neg()),
            Mnemonic::Inc => (destination, destination, 1),
            Mnemonic::Dec => (destination, destination, -1),
            Mnemonic::Lea if instruction.memory_index() == Register::None => {
                (destination, instruction.memory_base(), instruction.memory_displacement64() as i64)
            }
            Mnemonic::Push | Mnemonic::Pop if destination.full_register() != Register::RSP => {
                (Register::RSP, Register::RSP, instruction.stack_pointer_increment().into())
            }
            _ => return None,
        };
        let value = self.of(source).filter(|_| destination.is_gpr64())?;
        let value = Value { offset: value.offset.wrapping_add(change), ..value };
        Some((Gpr::containing(destination)?, value))
    }

    /// Where the instruction's memory operand is, or the slot that it pushes a register to or pops one from.
    pub fn place_of(&self, instruction: &Instruction) -> Option<Place> {
        if instruction.code() == Code::Push_r64 {
            return self.place(Register::RSP, Register::None, 1, -8);
        }
        if instruction.code() == Code::Pop_r64 {
            return self.place(Register::RSP, Register::None, 1, 0);
        }
        let has_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        // A bit offset adds to the address.
        let is_plain = !matches!(
            instruction.mnemonic(),
            Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts
        ) && !instruction.is_stack_instruction()
            && instruction.segment_prefix() != Register::FS;
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let displacement = instruction.memory_displacement64() as i64;
        self.place(base, index, instruction.memory_index_scale(), displacement)
            .filter(|_| has_operand && is_plain)
    }

    fn place(
        &self,
        base: Register,
        index: Register,
        scale: u32,
        displacement: i64,
    ) -> Option<Place> {
        let part = |register| match register {
            Register::None | Register::RIP => Some(None),
            _ => self.of(register).map(Some),
        };
        let (is_in_module, base, index) = (base == Register::RIP, part(base)?, part(index)?);
        let scaled = index.map_or(0, |index| index.offset.wrapping_mul(scale.into()));
        let anchor = Anchor {
            base: base.map(|base| base.unknown),
            index: index.map(|index| (index.unknown, scale)),
            is_in_module,
        };
        let offset =
            displacement.wrapping_add(base.map_or(0, |base| base.offset)).wrapping_add(scaled);
        Some(Place { anchor, offset })
    }

    /// The place as an operand, if the `live` registers can express it. Dead ones may have been borrowed.
    pub fn address(&self, place: Place, live: RegisterSet) -> Option<Address> {
        let holder = |unknown: Option<u32>| match unknown {
            None => Some(Register::None),
            Some(unknown) => {
                let holds = |it: &Gpr| {
                    self.0[usize::from(it.0)].unknown == unknown
                        && live.overlaps(RegisterSet::gpr(*it))
                };
                (0..16).map(Gpr).find(holds).map(Gpr::full)
            }
        };
        let Anchor { base, index, is_in_module } = place.anchor;
        let scale = index.map_or(1, |(_, scale)| scale);
        let (base, index) = (holder(base)?, holder(index.map(|(unknown, _)| unknown))?);
        let displacement = place.offset.wrapping_sub(self.place(base, index, scale, 0)?.offset);
        let fits = i32::try_from(displacement).is_ok() && index != Register::RSP && !is_in_module;
        fits.then(|| Address::new(base, index, scale, displacement))
    }
}
