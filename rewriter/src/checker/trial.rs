//! Draws a random state in which an instruction's operands fall inside the machine's window.

use std::ops::Range;

use cfx_abi::linear::RED_ZONE;
use cfx_abi::tags::Tags;
use cfx_abi::thread::SHARED_MASKS;
use cfx_emit::instructions::general::stores_in_one_piece;
use cfx_emit::instructions::takes_knowledge;
use cfx_emit::memory::MaskShare;
use cfx_emit::reserved::RESERVED;
use cfx_emit::tags::{Knowledge, Slot};
use cfx_emit::{Expect, Generator};
use cfx_x86::avx512::is_avx512;
use cfx_x86::classes::{Class, is_plain_move};
use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use fastrand::Rng;
use iced_x86::{
    Encoder, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register, UsedMemory,
};

use super::forms::has_avx512;
use super::machine::{ORIGINAL, ORIGINAL_TARGET, Registers, WINDOW, WINDOW_SIZE};
use super::state::{STATUS_FLAGS, flag_bits, random_knowledge, random_masks, random_tags};

const DIRECTION_FLAG: u64 = 0x400;
const DEFAULT_MXCSR: u32 = 0x1f80;

#[derive(Clone, Copy, Debug)]
pub enum Liveness {
    Everything,
    EverythingButFlags,
    ResultsAndFlags,
    Results,
    Random,
}

impl Liveness {
    pub const ALL: [Self; 5] = [
        Self::Everything,
        Self::EverythingButFlags,
        Self::ResultsAndFlags,
        Self::Results,
        Self::Random,
    ];

    fn draw(self, effects: &Effects, random: &mut Rng) -> RegisterSet {
        let registers = RegisterSet::GPRS | RegisterSet::VECTORS;
        let live = match self {
            Self::Everything => registers | RegisterSet::FLAGS,
            Self::EverythingButFlags => registers,
            Self::ResultsAndFlags => effects.changes | RegisterSet::FLAGS,
            Self::Results => effects.changes,
            Self::Random => {
                let flags = RegisterSet::flags(random.u32(..) & random.u32(..) & random.u32(..));
                let parts = (0..16).flat_map(|number| {
                    let vector = Vector(number);
                    [
                        RegisterSet::gpr(Gpr(number)),
                        RegisterSet::low_half(vector),
                        RegisterSet::high_half(vector),
                    ]
                });
                parts.filter(|_| random.u8(..10) > 0).fold(flags, |set, part| set | part)
            }
        };
        live | RegisterSet::gpr(Gpr::RSP)
    }
}

pub struct Trial {
    /// The form, moved to [`ORIGINAL`] and pointed at the window.
    pub instruction: Instruction,
    pub bytes: Vec<u8>,
    pub class: Class,
    pub registers: Registers,
    pub values: Vec<u8>,
    pub masks: Vec<u8>,
    pub live_after: RegisterSet,
    pub effects: Effects,
    pub tags: Tags,
    pub known: Knowledge,
    pub resident: RegisterSet,
    pub is_optimized: bool,
    pub expect: Expect,
    pub share: Option<MaskShare>,
    pub generator: Generator,
    pub is_alone: bool,
    pub is_known_writable: bool,
    pub seed: u64,
}

impl Trial {
    pub fn random(form: &Instruction, liveness: Liveness, random: &mut Rng) -> Self {
        let instruction = relocated(form, random);
        let mut encoder = Encoder::new(64);
        encoder.encode(&instruction, ORIGINAL).unwrap();
        let bytes = encoder.take_buffer();
        let instruction = iced_x86::Decoder::with_ip(64, &bytes, ORIGINAL, 0).decode();
        let mut info = InstructionInfoFactory::new();
        let effects = Effects::of(&instruction, &mut info);

        // Now and then all values are alike, so that comparisons also come out equal.
        let common = (random.u8(..4) == 0).then(|| random.choice([0, 1, 0x5a, 0xff]).unwrap());
        let mut trial = Self {
            instruction,
            bytes,
            class: Class::of(&instruction, &effects),
            registers: random_registers(common, random),
            values: common
                .map_or_else(|| random_bytes(WINDOW_SIZE, random), |byte| vec![byte; WINDOW_SIZE]),
            masks: random_masks(random.choice([0, 1, 1, 2]).unwrap(), random),
            live_after: liveness.draw(&effects, random),
            effects,
            tags: random_tags(random.choice([0, 1, 3, 8]).unwrap(), random),
            known: Knowledge::nothing(random.u8(..8) == 0),
            resident: RegisterSet::NONE,
            is_optimized: false,
            expect: Expect::Anything,
            share: None,
            generator: {
                use Generator::{Aes, Rdrand, Weyl, Xorshift};
                random.choice([Weyl, Weyl, Aes, Xorshift, Rdrand]).unwrap()
            },
            is_alone: random.bool(),
            is_known_writable: random.bool(),
            seed: random.u64(..),
        };
        // A module with these is never translated with AVX-512.
        let may_have_avx512 = !matches!(trial.class, Class::SaveState | Class::RestoreState);
        if is_avx512(form) || may_have_avx512 && has_avx512() && random.u8(..4) == 0 {
            trial.add_avx512(random);
        }
        trial.make_registers_valid(random);
        let accesses = info.info(&instruction).used_memory().to_vec();
        for access in accesses.iter().chain(unreported_access(&instruction).iter()) {
            trial.aim(access, random);
        }
        trial.make_values_valid(&accesses, random);
        if takes_knowledge(trial.class, &trial.bytes) && random.bool() {
            trial.optimize(random);
        }
        trial
    }

    fn add_avx512(&mut self, random: &mut Rng) {
        let Registers { vectors, opmasks, has_avx512, .. } = &mut self.registers;
        *has_avx512 = true;
        for (number, words) in vectors.iter_mut().enumerate() {
            words[if number < 16 { 4 } else { 0 }..].fill_with(|| random.u64(..));
        }
        opmasks.fill_with(|| match random.u8(..4) {
            0 => u64::MAX.unbounded_shr(random.u32(..=64)),
            1 => u64::MAX,
            _ => random.u64(..),
        });
    }

    /// Lets the translation know and assume things at random, as optimized code does.
    fn optimize(&mut self, random: &mut Rng) {
        use Expect::{Anything, NoMask, NoTag, Secret};
        if random.bool() {
            self.tags.high_halves = 0;
            self.registers.vectors[..16].iter_mut().for_each(|lanes| lanes[2..].fill(0));
        }
        if !self.known.is_all_secret {
            self.known = random_knowledge(&self.tags, random);
        }
        if self.registers.general[4].is_multiple_of(8) && random.bool() {
            self.known.public |= Slot::STACK;
        }
        let resident = RESERVED.vectors().filter(|_| random.bool());
        self.resident = resident.fold(RegisterSet::NONE, |set, it| set | RegisterSet::vector(it));
        self.expect = random.choice([Anything, NoMask, NoTag, Secret]).unwrap();
        let share = MaskShare {
            sequence: random.usize(1..SHARED_MASKS),
            draws: random.bool(),
            is_aligned: false,
        };
        let is_single =
            self.instruction.op0_kind() == OpKind::Memory && stores_in_one_piece(&self.instruction);
        self.share = (is_single && self.instruction.memory_size().size() >= 8).then_some(share);
        self.is_optimized = true;
    }

    /// The bits of RFLAGS that are live and defined afterwards, and the control flags.
    pub fn compared_flags(&self) -> u64 {
        flag_bits(self.live_after - RegisterSet::flags(self.instruction.rflags_undefined()))
    }

    /// The offsets in the window that the translation may use: for flags, the word below the red zone.
    pub fn scratch_memory(&self) -> Range<usize> {
        use Mnemonic::{Popf, Popfq, Pushf, Pushfq};
        if !matches!(self.instruction.mnemonic(), Pushf | Pushfq | Popf | Popfq) {
            return 0..0;
        }
        let end = (self.registers.general[4] - WINDOW - RED_ZONE) as usize;
        end - 8..end
    }

    /// Whether the byte at an offset in the window may be any other. The rest of a saved state is control.
    pub fn changeable_memory(&self) -> impl Fn(usize) -> bool + use<> {
        let operand =
            InstructionInfoFactory::new().info(&self.instruction).used_memory().first().copied();
        let is_state = matches!(self.class, Class::SaveState | Class::RestoreState);
        let area = operand.filter(|_| is_state).and_then(|it| self.address_of(&it));
        let scratch = self.scratch_memory();
        move |at| {
            !scratch.contains(&at)
                && area.is_none_or(
                    |area| matches!((WINDOW + at as u64).wrapping_sub(area), 160..416 | 576..),
                )
        }
    }

    fn gpr(&mut self, register: Register) -> &mut u64 {
        &mut self.registers.general[register.full_register().number()]
    }

    pub fn address_of(&self, access: &UsedMemory) -> Option<u64> {
        access.virtual_address(0, |register, _, _| match Gpr::containing(register) {
            Some(gpr) => Some(
                self.registers.general[usize::from(gpr.0)] & u64::MAX >> (64 - 8 * register.size()),
            ),
            None => Some(if register == Register::FS { self.registers.fs_base } else { 0 }),
        })
    }

    /// Keeps counts, offsets and dividends in the range where the instruction does not fault.
    fn make_registers_valid(&mut self, random: &mut Rng) {
        use Mnemonic as M;
        let instruction = self.instruction;
        match instruction.mnemonic() {
            M::Div | M::Idiv if random.bool() => {
                *self.gpr(Register::RDX) = 0;
                *self.gpr(Register::RAX) &= 0x7f;
            }
            M::Bt | M::Bts | M::Btr | M::Btc if instruction.op1_kind() == OpKind::Register => {
                *self.gpr(instruction.op1_register()) = random.i64(-900..900) as u64;
            }
            M::Jrcxz | M::Jecxz | M::Loop | M::Loope | M::Loopne => {
                *self.gpr(Register::RCX) = random.u64(..3)
            }
            M::Call | M::Jmp if instruction.op0_kind() == OpKind::Register => {
                *self.gpr(instruction.op0_register()) = ORIGINAL_TARGET;
            }
            _ if instruction.is_string_instruction() => {
                *self.gpr(Register::RCX) = random.u64(..12) * random.u64(1..9);
                self.registers.flags |= DIRECTION_FLAG & random.u64(..);
            }
            _ if instruction.is_vsib() => {
                let indices = &mut self.registers.vectors[instruction.memory_index().number()][..4];
                let is_wide = instruction.is_vsib64();
                indices.fill_with(|| {
                    random.u64(..16) | if is_wide { 0 } else { random.u64(..16) << 32 }
                });
            }
            _ if matches!(self.class, Class::SaveState | Class::RestoreState) => {
                *self.gpr(Register::RAX) = random.u64(..8);
                *self.gpr(Register::RDX) = 0;
            }
            _ => {}
        }
    }

    /// Sets a register of the address so that the access lands in the window.
    fn aim(&mut self, access: &UsedMemory, random: &mut Rng) {
        let (base, index) = (access.base(), access.index());
        let scale = u64::from(access.scale());
        let target =
            random_address(random, matches!(self.class, Class::SaveState | Class::RestoreState));
        if index.is_gpr() && index.size() > 1 {
            *self.gpr(index) = random.u64(..16);
        }
        let (free, weight) = match (base.is_gpr(), index.is_gpr()) {
            (true, _) => (base, if base == index { 1 + scale } else { 1 }),
            (false, true) => (index, scale),
            (false, false) if access.segment() == Register::FS => {
                self.registers.fs_base = target.wrapping_sub(access.displacement());
                return;
            }
            (false, false) => return,
        };
        *self.gpr(free) = 0;
        let distance = target.wrapping_sub(self.address_of(access).unwrap_or(0));
        let ignored = if free.is_gpr32() { random.u64(..) << 32 } else { 0 };
        *self.gpr(free) = (distance as i64 / weight as i64) as u64 ^ ignored;
    }

    /// Puts a valid value where the instruction loads a code pointer or a control word.
    fn make_values_valid(&mut self, accesses: &[UsedMemory], random: &mut Rng) {
        use Mnemonic as M;
        let mxcsr = (DEFAULT_MXCSR | random.u32(..4) << 13).to_le_bytes();
        let patches = match self.instruction.mnemonic() {
            M::Ret => vec![(0, ORIGINAL_TARGET.to_le_bytes().to_vec())],
            M::Call | M::Jmp if self.instruction.op0_kind() == OpKind::Memory => {
                vec![(0, ORIGINAL_TARGET.to_le_bytes().to_vec())]
            }
            M::Popf | M::Popfq => {
                vec![(0, (random.u64(..) & (STATUS_FLAGS | DIRECTION_FLAG)).to_le_bytes().to_vec())]
            }
            M::Ldmxcsr | M::Vldmxcsr => vec![(0, mxcsr.to_vec())],
            _ if self.class == Class::RestoreState => {
                let x87 = random_registers(None, random).x87[..160].to_vec();
                vec![
                    (0, x87),
                    (24, mxcsr.to_vec()),
                    (512, vec![0; 64]),
                    (512, vec![random.u8(..8)]),
                ]
            }
            _ => return,
        };
        let start = self.address_of(&accesses[0]).unwrap_or(0).wrapping_sub(WINDOW) as usize;
        for (offset, bytes) in patches {
            if let Some(place) = self
                .values
                .get_mut(start..)
                .and_then(|rest| rest.get_mut(offset..offset + bytes.len()))
            {
                place.copy_from_slice(&bytes);
            }
        }
    }
}

/// iced does not count a cache-line flush as an access, but it faults like one.
fn unreported_access(instruction: &Instruction) -> Option<UsedMemory> {
    (instruction.mnemonic() == Mnemonic::Clflush).then(|| {
        let (base, index, scale) = (
            instruction.memory_base(),
            instruction.memory_index(),
            instruction.memory_index_scale(),
        );
        let (displacement, size) = (instruction.memory_displacement64(), instruction.memory_size());
        UsedMemory::new(
            instruction.memory_segment(),
            base,
            index,
            scale,
            displacement,
            size,
            iced_x86::OpAccess::Read,
        )
    })
}

/// Aligned as vector moves need half of the time, and never near the window's edges.
fn random_address(random: &mut Rng, is_save_area: bool) -> u64 {
    let alignment = if is_save_area { 64 } else { random.choice([1, 1, 4, 32, 64, 64]).unwrap() };
    (WINDOW + random.u64(0x600..0x900)) / alignment * alignment
}

fn relocated(form: &Instruction, random: &mut Rng) -> Instruction {
    let mut instruction = *form;
    let has_constant_address = form.is_ip_rel_memory_operand()
        || form.memory_base() == Register::None
            && !form.memory_index().is_gpr()
            && form.segment_prefix() != Register::FS;
    if form.op0_kind() == OpKind::NearBranch64 {
        instruction.set_near_branch64(ORIGINAL_TARGET);
    } else if form.op_kinds().any(|kind| kind == OpKind::Memory) {
        let near = (form.memory_displacement32() as i32 % 0x200) as u64;
        let near = if form.memory_base().is_gpr32() || form.memory_index().is_gpr32() {
            near & 0xffff_ffff
        } else if form.memory_base().is_gpr64() && is_plain_move(form) && random.u8(..8) == 0 {
            instruction.set_memory_displ_size(8);
            i64::from(random.choice([i32::MIN, i32::MAX]).unwrap()) as u64
        } else {
            near
        };
        instruction.set_memory_displacement64(if has_constant_address {
            random_address(random, false)
        } else {
            near
        });
        if form.is_ip_rel_memory_operand() && form.segment_prefix() == Register::FS {
            instruction.set_memory_displacement64(ORIGINAL);
        }
    }
    instruction
}

pub fn random_bytes(length: usize, random: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

pub fn random_registers(common: Option<u8>, random: &mut Rng) -> Registers {
    let mut x87 = [0; 512];
    // Exceptions masked, and the lower four of the eight registers holding ordinary numbers.
    x87[..5].copy_from_slice(&[0x7f, 0x03, 0, 0, 0x0f]);
    x87[24..28].copy_from_slice(&DEFAULT_MXCSR.to_le_bytes());
    for register in x87[32..160].chunks_mut(16) {
        register[..8].copy_from_slice(&(random.u64(..) | 1 << 63).to_le_bytes());
        register[8..10].copy_from_slice(&random.u16(0x3ff0..0x4010).to_le_bytes());
    }
    let (flags, fs_base) = (random.u64(..) & STATUS_FLAGS, random.u64(..64) * 64);
    let mut word = || common.map_or_else(|| random.u64(..), |byte| u64::from_le_bytes([byte; 8]));
    let mut vectors = [[0; _]; _];
    vectors[..16].iter_mut().for_each(|words| words[..4].fill_with(&mut word));
    let general = std::array::from_fn(|_| word());
    Registers { x87, vectors, opmasks: [0; _], has_avx512: false, general, flags, fs_base }
}
