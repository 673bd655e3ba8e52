//! Finds one instruction of each distinct form.

use std::collections::HashSet;
use std::hash::Hash;
use std::path::Path;
use std::sync::LazyLock;

use cfx_abi::cpuid::Features;
use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic,
    OpKind, Register,
};

use crate::read::discover::Instructions;
use crate::read::module::Module;
use crate::read::unwind::UnwindEntries;
use cfx_x86::avx512::is_avx512;
use cfx_x86::classes::Class;
use cfx_x86::effects::Effects;
use cfx_x86::flow::falls_through;

pub fn decode(bytes: &[u8]) -> Instruction {
    Decoder::new(64, bytes, DecoderOptions::NONE).decode()
}

/// The forms in the libraries' functions.
pub fn in_libraries(names: &[&str]) -> Vec<Instruction> {
    let mut forms = Forms::new();
    for name in names {
        let path = Path::new("/usr/lib/x86_64-linux-gnu").join(name);
        let file =
            std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        let module = Module::parse(&file).unwrap();
        let unwind = UnwindEntries::of(&module);
        let mut starts: Vec<u64> = unwind.starts().collect();
        starts.extend(module.named_functions());
        starts.sort_unstable();
        let instructions = Instructions::discover(&module, &starts, std::iter::empty());
        for entry in &unwind.entries {
            let mut address = entry.code.start;
            while let Some(index) = instructions.at(address).filter(|_| address < entry.code.end) {
                forms.add(&instructions.all[index]);
                address = instructions.all[index].next_ip();
            }
        }
        for start in starts {
            let mut next = instructions.at(start);
            while let Some(instruction) = next.map(|index| &instructions.all[index]) {
                forms.add(instruction);
                let goes_on = falls_through(instruction) && !instruction.is_call_near();
                next = instructions.at(instruction.next_ip()).filter(|_| goes_on);
            }
        }
    }
    forms.list
}

/// Reaches the instructions, prefixes and register overlaps that compilers rarely emit.
pub fn from_random_bytes(seed: u64) -> Vec<Instruction> {
    const LEADS: [&[u8]; 12] = [
        &[],
        &[0x0f],
        &[0x66, 0x0f],
        &[0xf2, 0x0f],
        &[0xf3, 0x0f],
        &[0x0f, 0x38],
        &[0x66, 0x0f, 0x38],
        &[0x66, 0x0f, 0x3a],
        &[0xc5],
        &[0xc4, 0xe1],
        &[0xc4, 0x62],
        &[0xc4, 0xc3],
    ];
    const PREFIXES: [&[u8]; 12] =
        [&[], &[], &[], &[], &[], &[0x48], &[0x4d], &[0x66], &[0x67], &[0x64], &[0xf0], &[0xf3]];
    let mut random = fastrand::Rng::with_seed(seed);
    let mut forms = Forms::new();
    for _ in 0..400_000 {
        let mut bytes =
            [PREFIXES[random.usize(..PREFIXES.len())], LEADS[random.usize(..LEADS.len())]].concat();
        bytes.extend(std::iter::repeat_with(|| random.u8(..)).take(12));
        forms.add(&decode(&bytes));
    }
    // An address in the window, read as a set of components, asks for state that cfx hides.
    let selects_by_address = |form: &Instruction| {
        let is_selector =
            |register: Register| matches!(register.full_register(), Register::RAX | Register::RDX);
        form.is_save_restore_instruction()
            && (is_selector(form.memory_base()) || is_selector(form.memory_index()))
    };
    forms.list.retain(|form| !is_documented_as_untranslated(form) && !selects_by_address(form));
    forms.list
}

/// The same for AVX-512, where the processor has it.
pub fn of_avx512(seed: u64) -> Vec<Instruction> {
    let (mut random, mut forms) = (fastrand::Rng::with_seed(seed), Forms::new());
    for _ in 0..400_000 {
        let mut bytes = [(); 12].map(|()| random.u8(..));
        // Sets the bits of the prefix that are fixed, and often those that say "no register" and "no opmask".
        bytes[0] = 0x62;
        bytes[1] = bytes[1] & 0xf0 | random.u8(1..=3);
        bytes[2] |= random.choice([0x04, 0x7c]).unwrap();
        bytes[3] = (bytes[3] | random.choice([0, 0x08]).unwrap())
            & random.choice([0x68, 0x7f, 0xff]).unwrap();
        let instruction = decode(&bytes);
        // Addressing is the same as without AVX-512, and would multiply the forms.
        if instruction.memory_index() == Register::None {
            forms.add(&instruction);
        }
        forms.add(&decode(
            &[&[0xc4, 0xe1, bytes[2] | 0x78, 0x90 + bytes[4] % 4], &bytes[5..]].concat(),
        ));
    }
    forms.list.retain(is_avx512);
    forms.list
}

/// The forms that docs/internals/masking.md says stop the program.
fn is_documented_as_untranslated(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    let has_odd_address = instruction.segment_prefix() == Register::FS
        || instruction.memory_base() == Register::EBX && instruction.mnemonic() == M::Xlatb
        || instruction
            .op_kinds()
            .any(|kind| matches!(kind, OpKind::MemorySegESI | OpKind::MemoryESEDI));
    match instruction.mnemonic() {
        M::Retf | M::Iret | M::Iretd | M::Iretq => true,
        M::Call | M::Jmp => {
            instruction.is_call_far_indirect()
                || instruction.is_jmp_far_indirect()
                || instruction.op0_register() == Register::RSP
        }
        M::Enter => {
            instruction.immediate8_2nd() != 0 || instruction.code() != Code::Enterq_imm16_imm8
        }
        M::Leave => instruction.code() != Code::Leaveq,
        M::Cmpxchg if instruction.op1_register() == Register::AH => true,
        _ if instruction.has_lock_prefix() || instruction.mnemonic() == M::Xchg => {
            has_odd_address && (Register::AH..=Register::BH).contains(&instruction.op1_register())
        }
        M::Xlatb | M::Maskmovdqu | M::Vmaskmovdqu => has_odd_address,
        _ => {
            let is_save_area = instruction.memory_size().size() == 512
                || instruction.is_save_restore_instruction();
            has_odd_address && (instruction.is_string_instruction() || is_save_area)
        }
    }
}

struct Forms {
    seen: HashSet<Form>,
    list: Vec<Instruction>,
    info: InstructionInfoFactory,
}

/// All that the translation of an instruction can depend on, short of which registers it names.
#[derive(PartialEq, Eq, Hash)]
struct Form {
    code: Code,
    prefixes: [bool; 7],
    address: [Role; 2],
    operands: Vec<(OpKind, Role, bool)>,
}

#[derive(PartialEq, Eq, Hash)]
enum Role {
    Special(Register),
    HighByte,
    Sized(usize),
}

impl Forms {
    fn new() -> Self {
        Self { seen: HashSet::new(), list: Vec::new(), info: InstructionInfoFactory::new() }
    }

    fn add(&mut self, instruction: &Instruction) {
        if instruction.is_invalid() || !is_offered(instruction) {
            return;
        }
        let class = Class::of(instruction, &Effects::of(instruction, &mut self.info));
        let needs_runtime = matches!(
            class,
            Class::SystemCall | Class::Cpuid | Class::Pause | Class::Untranslatable
        );
        let has_no_operand = matches!(class, Class::Unchanged | Class::Inert | Class::SegmentBase)
            && !is_avx512(instruction);
        if !needs_runtime && !has_no_operand && self.seen.insert(Form::of(instruction)) {
            self.list.push(*instruction);
        }
    }
}

impl Form {
    fn of(instruction: &Instruction) -> Self {
        let address = [instruction.memory_base(), instruction.memory_index()];
        let role = |register: Register| match register {
            Register::None | Register::RIP | Register::RSP => Role::Special(register),
            Register::AH | Register::CH | Register::DH | Register::BH => Role::HighByte,
            _ => Role::Sized(register.size()),
        };
        let operand = |index| {
            let register = instruction.op_register(index);
            let is_in_address =
                register != Register::None && address.contains(&register.full_register());
            (instruction.op_kind(index), role(register), is_in_address)
        };
        Self {
            code: instruction.code(),
            prefixes: [
                instruction.has_lock_prefix(),
                instruction.is_string_instruction() && instruction.has_rep_prefix(),
                instruction.is_string_instruction() && instruction.has_repne_prefix(),
                instruction.segment_prefix() == Register::FS,
                instruction.has_op_mask(),
                instruction.zeroing_masking(),
                instruction.is_broadcast(),
            ],
            address: address.map(role),
            operands: (0..instruction.op_count()).map(operand).collect(),
        }
    }
}

pub fn has_avx512() -> bool {
    static IS_OFFERED: LazyLock<bool> =
        LazyLock::new(|| Features::of_this_processor().has_avx512());
    *IS_OFFERED
}

/// Whether a hardened program on this processor can be running the instruction.
fn is_offered(instruction: &Instruction) -> bool {
    use CpuidFeature as F;
    let has = |feature: &F| match feature {
        F::INTEL8086
        | F::INTEL186
        | F::INTEL286
        | F::INTEL386
        | F::INTEL486
        | F::X64
        | F::CMOV
        | F::CX8 => true,
        F::FPU
        | F::FPU287
        | F::FPU387
        | F::MMX
        | F::FXSR
        | F::CLFSH
        | F::SSE
        | F::SSE2
        | F::SSE3
        | F::SSSE3 => true,
        F::SSE4_1
        | F::SSE4_2
        | F::POPCNT
        | F::CMPXCHG16B
        | F::XSAVE
        | F::AVX
        | F::AVX2
        | F::FMA
        | F::F16C => true,
        F::AES | F::PCLMULQDQ | F::BMI1 | F::BMI2 | F::LZCNT | F::MOVBE => true,
        F::ADX => is_x86_feature_detected!("adx"),
        F::SHA => is_x86_feature_detected!("sha"),
        F::SSE4A => is_x86_feature_detected!("sse4a"),
        F::VAES => is_x86_feature_detected!("vaes"),
        F::VPCLMULQDQ => is_x86_feature_detected!("vpclmulqdq"),
        F::GFNI => is_x86_feature_detected!("gfni"),
        F::XSAVEC => is_x86_feature_detected!("xsavec"),
        F::XSAVEOPT => is_x86_feature_detected!("xsaveopt"),
        F::AVX512F | F::AVX512BW | F::AVX512DQ | F::AVX512VL | F::AVX512CD => has_avx512(),
        F::AVX512_IFMA => is_x86_feature_detected!("avx512ifma"),
        F::AVX512_VBMI => is_x86_feature_detected!("avx512vbmi"),
        F::AVX512_VBMI2 => is_x86_feature_detected!("avx512vbmi2"),
        F::AVX512_VNNI => is_x86_feature_detected!("avx512vnni"),
        F::AVX512_BITALG => is_x86_feature_detected!("avx512bitalg"),
        F::AVX512_VPOPCNTDQ => is_x86_feature_detected!("avx512vpopcntdq"),
        F::AVX512_BF16 => is_x86_feature_detected!("avx512bf16"),
        _ => false,
    };
    // These read descriptor tables, which kernels hide or emulate.
    use Mnemonic as M;
    let is_system =
        matches!(instruction.mnemonic(), M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Smsw);
    instruction.cpuid_features().iter().all(has) && !is_system
}
