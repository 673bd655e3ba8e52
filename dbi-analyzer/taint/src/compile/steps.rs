//! Compiles steps. The accumulator is `rax`, the loaded cell is [`TAINT`] and the stored cell is `rdx`.

use alloc::vec::Vec;

use iced_x86::Code;
use iced_x86::Register::{self, RAX, RCX, RDX, RSI};

use super::loan::cell;
use super::{Assembler, Operand, TAINT};
use crate::conditions;
use crate::registers::{Cell, Place, ones};
use crate::steps::Step;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Accumulator {
    /// Whatever `rax` holds.
    Clean,
    /// `rax` has no bits but these.
    Within(u64),
    /// `rax` is zero or all ones.
    Smeared,
    /// Stands for all ones if `rax` is not zero.
    ToBeSmeared,
}

struct Emitter<'a> {
    code: &'a mut Assembler,
    accumulator: Accumulator,
    /// No step after the present one needs the accumulator.
    is_last_use: bool,
    load_len: u32,
    store_len: u32,
}

/// `lens` are those of the load and the store, or 0.
pub fn emit(code: &mut Assembler, mut steps: &[Step], [load_len, store_len]: [u32; 2]) {
    let mut emitter =
        Emitter { code, accumulator: Accumulator::Clean, is_last_use: false, load_len, store_len };
    while let [step, rest @ ..] = steps {
        let mut taken = 1;
        let mut until_reset = rest.iter().take_while(|step| !matches!(step, Step::Reset));
        emitter.is_last_use = until_reset.all(|step| matches!(step, Step::Clear { .. }));
        match (*step, rest.first()) {
            (Step::Copy { .. }, _) => taken = emitter.copy(steps),
            (Step::Spread { from, at }, _) => emitter.spread(from, at),
            (Step::Smear, _) => emitter.smear(),
            (Step::Write { to, at }, Some(&Step::Clear { to: above })) if above == to.above() => {
                emitter.write(to, at, bits(to) | bits(above));
                taken = 2;
            }
            (Step::Write { to, at }, _) => emitter.write(to, at, bits(to)),
            (Step::Merge { to }, _) => emitter.write(to, 0, 0),
            (Step::Clear { to }, _) => emitter.clear(to.cell, bits(to)),
            (Step::Reset, _) => emitter.accumulator = Accumulator::Clean,
        }
        steps = &steps[taken..];
    }
}

fn bits(place: Place) -> u64 {
    ones(place.len.into()) << place.offset
}

fn shifted(bits: u64, left: i32) -> u64 {
    if left < 0 { bits >> -left } else { bits << left }
}

fn low_part(register: Register, bytes: u32) -> Register {
    let number = register.number() as u32;
    match bytes {
        // `ah` to `bh` come before `spl`.
        1 => Register::AL + number + if number < 4 { 0 } else { 4 },
        2 => Register::AX + number,
        _ => register.full_register32(),
    }
}

impl Emitter<'_> {
    /// Where a cell is, and the bits that it can have.
    fn locate(&self, which: Cell) -> (Operand, u64) {
        match which {
            Cell::LOADED => (TAINT.into(), ones(self.load_len)),
            Cell::STORED => (RDX.into(), ones(self.store_len)),
            Cell::STATUS | Cell::OVERFLOW => (cell(which).into(), 1),
            Cell::CONDITIONS => (cell(which).into(), bits(conditions::ALL)),
            _ => (cell(which).into(), if which.index() < 16 { ones(8) } else { u64::MAX }),
        }
    }

    /// Takes the copies at the start of `steps`, and moves together those that go equally far.
    fn copy(&mut self, steps: &[Step]) -> usize {
        let mut moves = Vec::<((Cell, i32), u64)>::new();
        let mut taken = 0;
        while let Some(&Step::Copy { from, at }) = steps.get(taken) {
            let key = (from.cell, i32::from(at) - i32::from(from.offset));
            match moves.iter_mut().find(|(known, _)| *known == key) {
                Some((_, wanted)) => *wanted |= bits(from),
                None => moves.push((key, bits(from))),
            }
            taken += 1;
        }
        for ((from, left), wanted) in moves {
            let present = self.settle();
            let added = self.gather(from, wanted, left);
            if added != 0 {
                self.accumulator = Accumulator::Within(present | added);
            }
        }
        taken
    }

    /// Adds some bits of a cell to `rax`, and returns those that this can set.
    fn gather(&mut self, from: Cell, wanted: u64, left: i32) -> u64 {
        let (source, possible) = self.locate(from);
        if wanted & possible == 0 {
            return 0;
        }
        if self.accumulator == Accumulator::Clean {
            self.extract(RAX, source, possible, wanted, left);
        } else if possible & !wanted == 0 && left == 0 {
            self.code.or(RAX, source);
        } else {
            self.extract(RCX, source, possible, wanted, left);
            self.code.or(RAX, RCX);
        }
        shifted(wanted & possible, left)
    }

    fn extract(&mut self, to: Register, from: Operand, possible: u64, wanted: u64, left: i32) {
        let low = |bytes| match from {
            Operand::Register(it) => Operand::from(low_part(it, bytes)),
            _ => from,
        };
        match wanted & possible {
            kept if kept == possible => self.code.mov(to, from),
            0xff => self.code.two(Code::Movzx_r32_rm8, to.full_register32(), low(1)),
            0xffff => self.code.two(Code::Movzx_r32_rm16, to.full_register32(), low(2)),
            0xffff_ffff => self.code.mov(to.full_register32(), low(4)),
            kept => {
                if !matches!(from, Operand::Register(it) if it == to) {
                    self.code.mov(to, from);
                }
                self.keep(to.into(), kept);
            }
        }
        self.code.shift_left(to, left);
    }

    fn keep(&mut self, operand: Operand, bits: u64) {
        match (i32::try_from(bits as i64), u32::try_from(bits), operand) {
            (_, Ok(bits), Operand::Register(it)) => {
                self.code.and(it.full_register32(), bits as i32)
            }
            (Ok(bits), ..) => self.code.and(operand, bits),
            _ => {
                self.code.constant(RSI, bits);
                self.code.and(operand, RSI);
            }
        }
    }

    fn spread(&mut self, from: Place, at: u8) {
        if at == 0 && !matches!(self.accumulator, Accumulator::Within(_)) {
            if self.gather(from.cell, bits(from), 0) != 0 {
                self.accumulator = Accumulator::ToBeSmeared;
            }
            return;
        }
        let is_clean = self.settle() == 0;
        let (source, possible) = self.locate(from.cell);
        let to = if is_clean { RAX } else { RCX };
        self.extract(to, source, possible, bits(from), 0);
        self.fill_unless_zero(to);
        self.code.shift_left(to, at.into());
        if !is_clean {
            self.code.or(RAX, RCX);
        }
        self.accumulator = Accumulator::Within(u64::MAX);
    }

    fn smear(&mut self) {
        if let Accumulator::Within(_) = self.accumulator {
            self.accumulator = Accumulator::ToBeSmeared;
        }
    }

    fn fill_unless_zero(&mut self, register: Register) {
        self.code.one(Code::Neg_rm64, register);
        self.code.sbb(register, register);
    }

    /// Makes `rax` the accumulator itself, unless that is clean, and returns the bits that it can have.
    fn settle(&mut self) -> u64 {
        if self.accumulator == Accumulator::ToBeSmeared {
            self.fill_unless_zero(RAX);
            self.accumulator = Accumulator::Smeared;
        }
        match self.accumulator {
            Accumulator::Clean => 0,
            Accumulator::Within(bits) => bits,
            _ => u64::MAX,
        }
    }

    /// Clears the `replaced` bits of the cell, and adds the accumulator from its byte `at` on.
    fn write(&mut self, to: Place, at: u8, replaced: u64) {
        let (target, room) = self.locate(to.cell);
        let possible = self.settle();
        let wanted = ((bits(to) & room) >> to.offset) << at;
        if possible & wanted == 0 {
            return self.clear(to.cell, replaced);
        }
        let left = i32::from(to.offset) - i32::from(at);
        let is_ready = possible & !wanted == 0 && left == 0;
        let value = if is_ready || self.is_last_use { RAX } else { RCX };
        if !is_ready {
            self.extract(value, RAX.into(), possible, wanted, left);
        }
        if room & !replaced == 0 {
            return self.code.mov(target, value);
        }
        if replaced != 0 && i32::try_from(!replaced as i64).is_ok() {
            self.code.mov(RSI, target);
            self.code.and(RSI, !replaced as i32);
            self.code.or(RSI, value);
            return self.code.mov(target, RSI);
        }
        self.clear(to.cell, replaced);
        self.code.or(target, value);
    }

    fn clear(&mut self, which: Cell, bits: u64) {
        let (target, room) = self.locate(which);
        if room & !bits == 0 {
            self.code.mov(target, 0);
        } else if room & bits != 0 {
            self.keep(target, !bits);
        }
    }
}
