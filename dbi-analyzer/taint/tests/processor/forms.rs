//! The instructions to try: those in Debian's libraries, and random encodings of all others.

use std::collections::HashMap;

use fastrand::Rng;
use goblin::elf::Elf;
use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind,
    Register,
};

use crate::native::instruction_address;
use crate::trial::{OPERAND, bit_offset, names_its_pointer};

pub const LIBRARIES: [&str; 3] = ["libc.so.6", "libm.so.6", "libcrypto.so.3"];
const RANDOM_ENCODINGS: usize = 1_500_000;

/// The opcode, whether it has a memory operand, and which registers are the same or a high byte.
type Shape = (Code, bool, [bool; 4]);

#[derive(Default)]
struct Forms {
    counts: HashMap<Shape, usize>,
    encodings: Vec<Vec<u8>>,
}

pub fn all(rng: &mut Rng) -> Vec<Vec<u8>> {
    let mut forms = Forms::default();
    for name in LIBRARIES {
        let file = std::fs::read(format!("/usr/lib/x86_64-linux-gnu/{name}")).expect(name);
        let elf = Elf::parse(&file).expect(name);
        for segment in elf.program_headers.iter().filter(|segment| segment.is_executable()) {
            let mut code = &file[segment.file_range()];
            while !code.is_empty() {
                code = &code[forms.offer(code, 1)..];
            }
        }
    }
    for _ in 0..RANDOM_ENCODINGS {
        forms.offer(&random_encoding(rng), 2);
    }
    forms.encodings
}

pub fn decode(bytes: &[u8]) -> Instruction {
    Decoder::with_ip(64, bytes, instruction_address(), DecoderOptions::NONE).decode()
}

impl Forms {
    /// Keeps the first instruction of `code` unless there are enough like it. Returns its length.
    fn offer(&mut self, code: &[u8], wanted: usize) -> usize {
        let mut decoder = Decoder::with_ip(64, code, instruction_address(), DecoderOptions::NONE);
        let instruction = decoder.decode();
        if can_be_tried(&instruction) {
            let count = self.counts.entry(shape(&instruction)).or_default();
            let has_constant =
                (1..instruction.op_count()).any(|at| instruction.op_kind(at) == OpKind::Immediate8);
            if *count
                < if has_constant || instruction.is_string_instruction() {
                    4 * wanted
                } else {
                    wanted
                }
            {
                *count += 1;
                let mut bytes = code[..instruction.len()].to_vec();
                if instruction.is_ip_rel_memory_operand() {
                    let at = decoder.get_constant_offsets(&instruction).displacement_offset();
                    let distance = (OPERAND - instruction.next_ip()) as u32;
                    bytes[at..at + 4].copy_from_slice(&distance.to_le_bytes());
                }
                self.encodings.push(bytes);
            }
        }
        instruction.len().max(1)
    }
}

fn shape(instruction: &Instruction) -> Shape {
    let [a, b, c] = [0, 1, 2].map(|operand| instruction.op_register(operand));
    let same = |a, b| a == b && a != Register::None;
    let is_high = |register| (Register::AH..=Register::BH).contains(&register);
    let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    (instruction.code(), has_memory, [same(a, b), same(b, c), is_high(a), is_high(b)])
}

pub fn random_encoding(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = Vec::new();
    if rng.u8(..32) == 0 {
        bytes.push(0x67);
    }
    if rng.bool() {
        let unused_register = if rng.bool() { 0x78 } else { 0 };
        bytes.extend([0xc4, rng.u8(..) & 0xe0 | rng.u8(1..=3), rng.u8(..) | unused_register]);
    } else {
        bytes.extend([&[][..], &[], &[0x66], &[0x66], &[0xf2], &[0xf3]][rng.usize(..6)]);
        bytes.extend(rng.bool().then(|| rng.u8(0x40..0x50)));
        bytes.extend([&[][..], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]][rng.usize(..4)]);
    }
    bytes.extend([rng.u8(..), rng.u8(..)]);
    // Constants that are small or count whole bytes are the ones that rules tell apart.
    let mask = [0xff, 0x0f, 0x38][rng.usize(..3)];
    bytes.extend((0..10).map(|_| rng.u8(..) & mask));
    bytes
}

/// Straight-line instructions whose result follows from the state that the harness controls.
fn can_be_tried(instruction: &Instruction) -> bool {
    use CpuidFeature::*;
    use Mnemonic::*;
    let is_computation = |feature: &CpuidFeature| {
        matches!(
            feature,
            INTEL8086
                | INTEL186
                | INTEL386
                | INTEL486
                | X64
                | CMOV
                | CX8
                | CMPXCHG16B
                | FPU
                | FPU287
                | FPU387
                | MMX
                | FXSR
                | XSAVE
                | XSAVEC
                | SSE
                | SSE2
                | SSE3
                | SSSE3
                | SSE4_1
                | SSE4_2
                | SSE4A
                | AVX
                | AVX2
                | FMA
                | F16C
                | AES
                | VAES
                | PCLMULQDQ
                | VPCLMULQDQ
                | SHA
                | GFNI
                | BMI1
                | BMI2
                | ADX
                | LZCNT
                | POPCNT
                | MOVBE
                | MULTIBYTENOP
        )
    };
    let is_data = |register: Register| !register.is_segment_register();
    !instruction.is_invalid()
        && instruction.flow_control() == FlowControl::Next
        && !instruction.is_privileged()
        && instruction.cpuid_features().iter().all(is_computation)
        && !matches!(instruction.segment_prefix(), Register::FS | Register::GS)
        && (0..instruction.op_count()).all(|operand| is_data(instruction.op_register(operand)))
        // These load control state, which is not tracked, or leave behind data that is dead.
        && !matches!(
            instruction.mnemonic(),
            Popf | Popfq | Lss | Lfs | Lgs | Ldmxcsr | Vldmxcsr | Fldcw | Fldenv | Frstor | Fxrstor
                | Fxrstor64 | Xrstor | Xrstor64 | Xgetbv | Emms | Fninit
        )
        && instruction.code() != Code::Enterw_imm16_imm8
        // A register cannot be both a small bit offset and a pointer.
        && !(bit_offset(instruction).is_some() && names_its_pointer(instruction))
        // The kernel may emulate these.
        && !matches!(instruction.mnemonic(), Sldt | Smsw | Str | Sgdt | Sidt)
}
