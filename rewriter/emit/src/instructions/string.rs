//! String instructions, as loops over their elements. Forward copies and fills go in *bursts* of eight
//! bytes where they can.
//!
//! Each turn gives back all that it borrowed and goes to the translation's start, where a signal can be
//! delivered as it would be between two repetitions.

use cfx_x86::assembler::{JRCXZ, Target};
use cfx_x86::codes;
use cfx_x86::registers::Gpr;
use iced_x86::{Code, ConditionCode, Instruction, OpKind, Register, RepPrefixKind};

use crate::guards::{Probe, jump_if_any};
use crate::memory::{Store, Value, load};
use crate::tags::loads::{self, Loaded};
use crate::tags::rules::Output;
use crate::tags::{Flow, Lanes, Slot, Slots, Tag, dynamic};
use crate::{Address, Emitter, Site};

const WORD: usize = 8;

/// A signal waits while the runtime single-steps through the rest of a burst.
const MOST_WORDS: usize = 32;

const SOURCE: Gpr = Gpr::RSI;
const DESTINATION: Gpr = Gpr::RDI;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Load,
    Fill,
    Copy,
    Scan,
    Compare,
}

impl Operation {
    /// `None` for port input and output, and for 32-bit addresses.
    fn of(instruction: &Instruction) -> Option<Self> {
        use OpKind::{MemoryESRDI as Rdi, MemorySegRSI as Rsi, Register as Accumulator};
        match (instruction.op0_kind(), instruction.op1_kind()) {
            _ if instruction.segment_prefix() == Register::FS => None,
            (Accumulator, Rsi) => Some(Self::Load),
            (Rdi, Accumulator) => Some(Self::Fill),
            (Rdi, Rsi) => Some(Self::Copy),
            (Accumulator, Rdi) => Some(Self::Scan),
            (Rsi, Rdi) => Some(Self::Compare),
            _ => None,
        }
    }

    fn compares(self) -> bool {
        matches!(self, Self::Scan | Self::Compare)
    }

    fn pointers(self) -> &'static [Gpr] {
        match self {
            Self::Load => &[SOURCE],
            Self::Fill | Self::Scan => &[DESTINATION],
            Self::Copy | Self::Compare => &[SOURCE, DESTINATION],
        }
    }
}

fn lanes(register: Gpr, size: usize) -> Lanes {
    Lanes::of(register.sized(size)).next().expect("it is not the stack pointer")
}

/// Makes `output` secret if a source is.
fn follow(e: &mut Emitter, sources: &[Lanes], output: Lanes) {
    let outputs = [Output { lanes: output, tags: output.bits }].into();
    dynamic::compute(e, &Flow { sources: sources.into(), outputs, ..Flow::default() }, Slots::ALL);
}

pub(super) fn translate(e: &mut Emitter, site: &Site<'_>) {
    let instruction = site.instruction;
    let Some(operation) = Operation::of(instruction) else { return e.refuse() };
    let size = instruction.memory_size().size();
    e.known = e.known.forgotten();
    if !instruction.has_rep_prefix() && !instruction.has_repne_prefix() {
        return e.scoped(|e| step(e, operation, size));
    }

    let (again, done) = (e.assembler.here(), e.assembler.label());
    e.assembler.bytes(&cfx_abi::marker::REPETITION);
    e.assembler.short_branch(&[JRCXZ], Target::Label(done));
    if matches!(operation, Operation::Fill | Operation::Copy) {
        e.scoped(|e| burst(e, operation, size));
        e.assembler.short_branch(&[JRCXZ], Target::Label(done));
    }
    e.scoped(|e| step(e, operation, size));
    emit!(e, Code::Lea_r64_m, Register::RCX, Address::at(Gpr::RCX).minus(1).data());
    match (operation.compares(), instruction.has_repne_prefix()) {
        (false, _) => e.assembler.jump(Target::Label(again)),
        (true, false) => e.assembler.jump_if(ConditionCode::e, Target::Label(again)),
        (true, true) => e.assembler.jump_if(ConditionCode::ne, Target::Label(again)),
    }
    e.assembler.bind(done);
    e.pool.flags_live = site.live_after.overlaps(cfx_x86::registers::RegisterSet::FLAGS);
    // The pointers have moved by the count.
    for pointer in operation.pointers() {
        follow(e, &[lanes(*pointer, WORD), lanes(Gpr::RCX, WORD)], lanes(*pointer, WORD));
    }
}

fn step(e: &mut Emitter, operation: Operation, size: usize) {
    // Comparisons overwrite every flag.
    e.pool.flags_live &= !operation.compares();
    e.borrow_flags();
    let (value, operand, flags) = (e.borrow_gpr(), Slot::OPERAND.whole(), Slot::FLAGS.whole());
    match operation {
        Operation::Load => {
            load_element(e, value, SOURCE, size);
            follow(e, &[operand], lanes(Gpr::RAX, if size < 4 { size } else { WORD }));
            emit!(e, codes::mov(size), Gpr::RAX.sized(size), value.sized(size));
        }
        Operation::Fill => {
            let tag = Tag::of(e, lanes(Gpr::RAX, size).slot, size);
            Store::new(Address::at(DESTINATION), size, tag).write(e, Value::General(Gpr::RAX));
        }
        Operation::Copy => copy_element(e, value, size),
        Operation::Scan | Operation::Compare => e.scoped(|e| {
            let left = if operation == Operation::Scan { Gpr::RAX } else { e.borrow_gpr() };
            if operation == Operation::Compare {
                load_element(e, left, SOURCE, size);
                follow(e, &[operand], flags);
            } else {
                follow(e, &[lanes(left, size)], flags);
            }
            load_element(e, value, DESTINATION, size);
            follow(e, &[operand, flags], flags);
            emit!(e, codes::cmp(size), left.sized(size), value.sized(size));
        }),
    }
    for pointer in operation.pointers() {
        advance(e, *pointer, size, value);
    }
}

/// Leaves its tags in [`Slot::OPERAND`].
fn load_element(e: &mut Emitter, value: Gpr, pointer: Gpr, size: usize) {
    let (address, operand) = (Address::at(pointer), Slot::OPERAND);
    if !e.known.is_all_secret {
        let steered_by = lanes(pointer, WORD).slot.into();
        e.scoped(|e| {
            e.pool.give_back(value);
            let loaded = Loaded { address, size, steered_by, may_be_pointer: false };
            loads::store_tags(e, loaded, (operand.address(), operand.size()));
        });
    }
    load::gpr(e, value, address, size);
}

fn copy_element(e: &mut Emitter, value: Gpr, size: usize) {
    load_element(e, value, SOURCE, size);
    let tag = Tag::of(e, Slot::OPERAND, size);
    Store::new(Address::at(DESTINATION), size, tag).write(e, Value::General(value));
}

/// Steps `pointer` as the direction flag says, by a `lods` whose result is dropped.
fn advance(e: &mut Emitter, pointer: Gpr, size: usize, spare: Gpr) {
    let lods = match size {
        1 => Instruction::with_lodsb,
        2 => Instruction::with_lodsw,
        4 => Instruction::with_lodsd,
        _ => Instruction::with_lodsq,
    };
    e.swapped(spare, Gpr::RAX, |e, now| {
        e.swapped(now(pointer), Gpr::RSI, |e, _| {
            e.assembler.emit(lods(64, Register::None, RepPrefixKind::None));
        });
    });
}

/// Does as many elements as it can, perhaps none, and leaves the registers as that many repetitions would.
fn burst(e: &mut Emitter, operation: Operation, size: usize) {
    e.borrow_flags();
    let (is_copy, per_word) = (operation == Operation::Copy, (WORD / size) as i32);
    // All that the burst keeps is borrowed before its first jump to the end.
    let (value, spare, end) = (e.borrow_gpr(), e.borrow_gpr(), e.assembler.label());
    e.pool.give_back(spare);
    end_unless_usual(e, is_copy, size, value, Target::Label(end));
    if !is_copy {
        emit!(e, codes::mov_zero_extended(size), value.widened(size), Gpr::RAX.sized(size));
        emit!(e, Code::Mov_r64_imm64, spare.full(), u64::MAX / (u64::MAX >> (64 - 8 * size)));
        emit!(e, Code::Imul_r64_rm64, value.full(), spare.full());
        follow(e, &[lanes(Gpr::RAX, size)], Slot::OPERAND.whole());
    }

    let next_word = e.assembler.here();
    // A fault has to find every earlier element done, so no word of several crosses a page.
    for pointer in operation.pointers().iter().filter(|_| size < WORD) {
        emit!(e, Code::Lea_r64_m, spare.full(), Address::at(*pointer).plus(WORD).data());
        emit!(e, Code::Test_rm32_imm32, spare.sized(4), 0xff8);
        e.assembler.jump_if(ConditionCode::e, Target::Label(end));
    }
    let (source, destination) = (Address::at(SOURCE), Address::at(DESTINATION));
    if !is_copy {
        let tag = Tag::of(e, Slot::OPERAND, WORD);
        Store { is_optimized: true, ..Store::new(destination, WORD, tag) }
            .write(e, Value::General(value));
    } else if e.known.is_all_secret {
        copy_element(e, value, WORD);
    } else {
        let masks = [source, destination].map(|word| Probe::whole(word.shadow(), WORD));
        // The first one claims the page.
        let probes = [masks[1], masks[0], masks[1], lanes(SOURCE, WORD).probe()];
        let plain = |e: &mut Emitter| {
            emit!(e, Code::Mov_r64_rm64, value.full(), source.data());
            emit!(e, Code::Mov_rm64_r64, destination.data(), value.full());
        };
        e.fork(
            |e, masked| jump_if_any(e, &probes, masked),
            plain,
            |e| copy_element(e, value, WORD),
        );
    }
    for pointer in operation.pointers() {
        emit!(e, Code::Add_rm64_imm8, pointer.full(), WORD as i32);
    }
    emit!(e, Code::Sub_rm64_imm8, Register::RCX, per_word);
    // Ends where the words that are left are a multiple of the most, as none is.
    emit!(e, Code::Test_rm32_imm32, Register::ECX, (MOST_WORDS as i32 - 1) * per_word);
    e.assembler.jump_if(ConditionCode::ne, Target::Label(next_word));
    e.assembler.bind(end);
}

/// The usual case has a word to do, goes forward, and does not load what the same word stores.
fn end_unless_usual(e: &mut Emitter, is_copy: bool, size: usize, spare: Gpr, end: Target) {
    let (spare, destination) = (spare.full(), DESTINATION.full());
    if size < WORD {
        emit!(e, Code::Cmp_rm64_imm8, Register::RCX, (WORD / size) as i32);
        e.assembler.jump_if(ConditionCode::b, end);
    }
    if size < WORD && is_copy {
        emit!(e, Code::Mov_r64_rm64, spare, destination);
        emit!(e, Code::Sub_r64_rm64, spare, SOURCE.full());
        emit!(e, Code::Cmp_rm64_imm8, spare, WORD as i32);
        e.assembler.jump_if(ConditionCode::b, end);
    }
    // Reads the direction flag without `pushf`, by stepping from an aligned address in this very code.
    emit!(e, Code::Mov_r64_rm64, spare, destination);
    let here = e.assembler.here();
    e.assembler.load_address(DESTINATION.0, Target::Label(here));
    emit!(e, Code::And_rm64_imm8, destination, -4);
    e.assembler.emit(Instruction::with_scasb(64, RepPrefixKind::None));
    emit!(e, Code::Test_rm8_imm8, Register::DIL, 2);
    emit!(e, Code::Mov_r64_rm64, destination, spare);
    e.assembler.jump_if(ConditionCode::ne, end);
}
