//! What a host can see of a run: each instruction's address, and the cache lines of its memory operands.
//!
//! It comes from the processor's registers and a decoder, and owes nothing to the analyzer or the rewriter.

use std::collections::HashMap;

use iced_x86::{
    Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};
use libc::user_regs_struct;

use crate::neighbours::Neighbours;
use crate::tracee::{MARKER, Tracee};

const LINE_BYTES: u64 = 64;
const LONGEST_INSTRUCTION: usize = 15;

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    pub address: u64,
    /// The first byte of each.
    pub lines: Vec<u64>,
}

pub fn record(tracee: &Tracee) -> Vec<Step> {
    steps(tracee).collect()
}

/// The number of the first step that is not the expected one, and that step unless the trace has ended.
pub fn first_departure(tracee: &Tracee, expected: &[Step]) -> Option<(usize, Option<Step>)> {
    let mut steps = steps(tracee);
    let mut numbered = (0..=expected.len()).map(|number| (number, steps.next()));
    numbered.find(|(number, step)| step.as_ref() != expected.get(*number))
}

fn steps(tracee: &Tracee) -> impl Iterator<Item = Step> {
    let mut factory = InstructionInfoFactory::new();
    instructions(tracee).map(move |(instruction, registers)| Step {
        address: registers.rip,
        lines: lines(&instruction, &registers, &mut factory),
    })
}

/// Each is about to run, with these registers. They end at the next marker.
pub fn instructions(tracee: &Tracee) -> impl Iterator<Item = (Instruction, user_regs_struct)> {
    let neighbours = Neighbours::with(tracee.id());
    let mut decoded = HashMap::new();
    std::iter::from_fn(move || {
        let _while_stepping = &neighbours;
        if !decoded.is_empty() {
            tracee.step();
        }
        let registers = tracee.registers();
        let instruction =
            *decoded.entry(registers.rip).or_insert_with(|| decode(tracee, registers.rip));
        let is_marker = instruction.mnemonic() == Mnemonic::Syscall && registers.rax == MARKER;
        (!is_marker).then_some((instruction, registers))
    })
    .fuse()
}

fn decode(tracee: &Tracee, address: u64) -> Instruction {
    use Mnemonic::*;
    let bytes = tracee.bytes_at(address, LONGEST_INSTRUCTION);
    let instruction = Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE).decode();
    let is_understood = match instruction.mnemonic() {
        INVALID | Maskmovq | Maskmovdqu | Vmaskmovdqu => false,
        Bt | Btc | Btr | Bts => {
            (instruction.op0_kind(), instruction.op1_kind()) != (OpKind::Memory, OpKind::Register)
        }
        _ => !instruction.is_vsib(),
    };
    assert!(is_understood, "the lines that {:?} touches are not known", instruction.code());
    instruction
}

fn lines(
    instruction: &Instruction,
    registers: &user_regs_struct,
    factory: &mut InstructionInfoFactory,
) -> Vec<u64> {
    use Mnemonic::*;
    // `units` gives all that these may touch, which only an observer of contents can narrow.
    let is_masked =
        matches!(instruction.mnemonic(), Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq);
    assert!(!is_masked, "the lines that {:?} touches are not known", instruction.code());
    let value = |register, _, _| Some(value_of(register, registers));
    if let Prefetch | Prefetchw | Prefetchnta | Prefetcht0 | Prefetcht1 | Prefetcht2 | Clflush =
        instruction.mnemonic()
    {
        return vec![instruction.virtual_address(0, 0, value).unwrap() & !(LINE_BYTES - 1)];
    }
    units(instruction, registers, factory, LINE_BYTES, |_| true)
}

/// The aligned units of `bytes` that the wanted accesses reach, each by its first byte.
pub fn units(
    instruction: &Instruction,
    registers: &user_regs_struct,
    factory: &mut InstructionInfoFactory,
    bytes: u64,
    is_wanted: fn(OpAccess) -> bool,
) -> Vec<u64> {
    let value = |register, _, _| Some(value_of(register, registers));
    let mut units = Vec::new();
    for operand in
        factory.info(instruction).used_memory().iter().filter(|it| is_wanted(it.access()))
    {
        // A repeated string instruction has no size, and each of its elements is a step.
        let size = match operand.memory_size().size() {
            0 => instruction.memory_size().size().max(1),
            size => size,
        };
        let first = operand.virtual_address(0, value).unwrap();
        let numbers = first / bytes..=(first + size as u64 - 1) / bytes;
        units.extend(numbers.map(|number| number * bytes));
    }
    units
}

/// For a segment register, its base.
fn value_of(register: Register, all: &user_regs_struct) -> u64 {
    let general = [
        all.rax, all.rcx, all.rdx, all.rbx, all.rsp, all.rbp, all.rsi, all.rdi, all.r8, all.r9,
        all.r10, all.r11, all.r12, all.r13, all.r14, all.r15,
    ];
    match register {
        Register::FS => all.fs_base,
        Register::GS => all.gs_base,
        Register::ES | Register::CS | Register::SS | Register::DS => 0,
        _ => general[register.full_register().number()] & u64::MAX >> (64 - 8 * register.size()),
    }
}

#[test]
fn lines_include_segment_bases_implicit_operands_and_both_sides_of_a_boundary() {
    // SAFETY: the structure holds only integers.
    let zeros: user_regs_struct = unsafe { std::mem::zeroed() };
    let registers = user_regs_struct {
        rax: 0x103c,
        rbx: 0x2000,
        rsp: 0x3000,
        rsi: 0x4000,
        rdi: 0x503f,
        fs_base: 0x10_0000,
        gs_base: 0x20_0000,
        ..zeros
    };
    for (text, bytes, expected) in [
        ("mov ecx, [rax]", &b"\x8b\x08"[..], &[0x1000][..]),
        ("mov rcx, [rax]", b"\x48\x8b\x08", &[0x1000, 0x1040]),
        ("mov ecx, gs:[rbx + 2 * rsi]", b"\x65\x8b\x0c\x73", &[0x20_a000]),
        ("mov ecx, fs:[0x40]", b"\x64\x8b\x0c\x25\x40\0\0\0", &[0x10_0040]),
        ("mov ecx, [rip + 0x3a]", b"\x8b\x0d\x3a\0\0\0", &[0x9040]),
        ("push qword [rbx]", b"\xff\x33", &[0x2000, 0x2fc0]),
        ("rep movsw", b"\x66\xf3\xa5", &[0x5000, 0x5040, 0x4000]),
        ("xlatb", b"\xd7", &[0x2000]),
        ("prefetcht0 [rbx]", b"\x0f\x18\x0b", &[0x2000]),
        ("lea ecx, [rax]", b"\x8d\x08", &[]),
    ] {
        let instruction = Decoder::with_ip(64, bytes, 0x9000, DecoderOptions::NONE).decode();
        let found = lines(&instruction, &registers, &mut InstructionInfoFactory::new());
        assert_eq!(found, expected, "{text}");
    }
}
