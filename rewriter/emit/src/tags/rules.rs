//! How tags flow through one instruction.
//!
//! A copy keeps tags byte for byte, as a [shuffle](super::shuffles) of words does. Anything else makes all its results secret if any input is. What is
//! loaded through a secret address is secret. These are public whatever they come from, and the threat
//! model says what that gives up:
//!
//! 1. The stack pointer and return addresses, and what the kernel and `cpuid` answer.
//! 2. A pointer to writable memory that is loaded, untagged, through a secret address: see
//!    [`Flow::may_load_pointer`]. Hash tables would otherwise make every object secret.
//! 3. The size that an allocator is asked for: see [`size_request`] and [`size_arguments`]. It would spread through the heap's headers.
//! 4. The position that a string scan finds: see [`scanned_lanes`]. Its vectors also hold what lies beside the string.
//!    It is secret if the byte that the scan looks for is.
//!
//! `verify` has rules of its own, which must never call secret what these call public.

use alloc::vec::Vec;

use cfx_x86::avx512::is_evex;
use cfx_x86::classes::{is_plain_move, memory_operand_index, tests_distant_bit};
use cfx_x86::effects::{Effects, is_read, is_wide, is_write, uses_x87};
use cfx_x86::forms::high_byte_operand;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::shuffles::{Words, words_of};
use super::slots::{Lanes, Slot, Slots, ones};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Computation,
    /// The outputs are the first `size` bytes of the first input, with zeros after them.
    Copy { size: usize },
    /// The one output is made of whole words of the inputs.
    Shuffle(Words),
    /// All its results are secret: it draws random numbers, or has registers of AVX-512 that have no tags.
    Secret,
}

#[derive(Clone, Copy, Debug)]
pub struct Output {
    /// What is overwritten, which may be nothing.
    pub lanes: Lanes,
    /// The bits that a secret result sets.
    pub tags: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Flow {
    pub kind: Kind,
    pub sources: Vec<Lanes>,
    pub outputs: Vec<Output>,
    /// What becomes public.
    pub cleared: Slots,
    /// What becomes secret.
    pub spoiled: Slots,
    /// Whether it loads [`Slot::OPERAND`], and the registers which say from where.
    pub loads: bool,
    pub address: Slots,
    /// Whether the operand is one word on its way to a general register.
    pub may_load_pointer: bool,
    /// For a store: the slot that starts with the tags of its bytes, unless they are a constant.
    pub stored: Option<Slot>,
    pub may_misalign_stack: bool,
    /// A result that `verify` has to be told is public.
    pub announced: Option<Gpr>,
    /// It is public only if these are.
    pub needles: Slots,
    /// Registers of which it has to be told so before the instruction.
    pub announced_before: RegisterSet,
}

impl Flow {
    /// Strings, saved states and masked moves have several operands, and their translations see to those.
    ///
    /// `needed` are the registers and flags whose tags may matter afterwards.
    pub fn of(
        instruction: &Instruction,
        effects: &Effects,
        needed: RegisterSet,
        info: &mut InstructionInfoFactory,
    ) -> Self {
        use Mnemonic as M;
        let mut flow = Self {
            may_misalign_stack: may_misalign_stack(instruction, effects),
            ..Self::default()
        };
        let gprs = |numbers: &[u8]| numbers.iter().filter_map(|it| Slot::gpr(Gpr(*it))).collect();
        match instruction.mnemonic() {
            M::Syscall => flow.cleared = gprs(&[0, 1, 11]),
            M::Cpuid => flow.cleared = gprs(&[0, 1, 2, 3]),
            // The high halves keep their tags, which does no harm and saves sixteen stores.
            M::Vzeroupper => flow.cleared = Slot::HIGH_HALVES.into(),
            M::Vzeroall => flow.cleared = Slots::from(RegisterSet::VECTORS) | Slot::HIGH_HALVES,
            M::Nop | M::Reservednop => {}
            // `loop` counts within its register's bytes, or beyond them just as a secret would.
            _ if instruction.flow_control() != FlowControl::Next
                && !effects.changes.overlaps(RegisterSet::gpr(Gpr::RCX)) => {}
            _ => flow.add_operands(instruction, effects, info),
        }
        // All flags share one slot, which an instruction that leaves some as they were cannot clear.
        let kept_flags = (needed & RegisterSet::FLAGS) - effects.replaces;
        if !needed.overlaps(effects.changes & RegisterSet::FLAGS) {
            flow.outputs.retain(|output| output.lanes.slot != Slot::FLAGS);
        } else if !kept_flags.is_empty() {
            let outputs = flow.outputs.iter_mut().filter(|output| output.lanes.slot == Slot::FLAGS);
            outputs.for_each(|output| output.lanes.bits = 0);
        }
        let aligns = instruction.try_immediate(1).is_ok_and(|mask| mask % 8 == 0);
        if instruction.mnemonic() == M::And && instruction.op0_register() == Register::RSP && aligns
        {
            flow.cleared |= Slot::STACK;
        }
        if is_wide(instruction) {
            flow.spoiled = Slot::HIGH_HALVES.into();
        }
        flow
    }

    /// Whether its outputs keep the tags of its inputs byte for byte.
    pub fn is_copy(&self) -> bool {
        matches!(self.kind, Kind::Copy { .. } | Kind::Shuffle(_))
    }

    pub fn inputs(&self) -> Slots {
        self.sources.iter().map(|lanes| lanes.slot).collect()
    }

    /// The slots whose earlier tags no longer matter afterwards.
    pub fn replaced(&self) -> Slots {
        let whole = self.outputs.iter().filter(|output| output.lanes.is_whole());
        whole.map(|output| output.lanes.slot).collect::<Slots>() | self.cleared | self.spoiled
    }

    /// Makes a register public from this instruction on, and all that the instruction computes from it.
    pub fn publish_input(&mut self, register: Gpr) {
        let slot = Slot::gpr(register);
        self.sources.retain(|lanes| Some(lanes.slot) != slot);
        self.cleared |= slot.into_iter().collect::<Slots>();
    }

    /// Makes the result in a register public. The flags stay as secret as the inputs.
    pub fn publish_result(&mut self, register: Gpr) {
        let slot = Slot::gpr(register);
        self.outputs.retain(|output| Some(output.lanes.slot) != slot);
        self.cleared |= slot.into_iter().collect::<Slots>();
        self.announced = Some(register);
    }

    /// Makes the result as secret as `needles` are. All outputs have the same sources, so the flags become secret.
    pub fn publish_result_unless(&mut self, register: Gpr, needles: RegisterSet) {
        if needles.is_empty() {
            return self.publish_result(register);
        }
        (self.announced, self.needles) = (Some(register), needles.into());
        self.sources = self.needles.iter().map(Slot::whole).collect();
        if self.outputs.extract_if(.., |output| output.lanes.slot == Slot::FLAGS).count() > 0 {
            self.spoiled |= Slot::FLAGS;
        }
    }

    fn add_operands(
        &mut self,
        instruction: &Instruction,
        effects: &Effects,
        info: &mut InstructionInfoFactory,
    ) {
        let info = info.info(instruction);
        let is_lea = instruction.mnemonic() == Mnemonic::Lea;
        let addressing = [instruction.memory_base(), instruction.memory_index()];
        let operands = || (0..instruction.op_count()).map(|at| instruction.op_register(at));
        let is_data = |register: Register| {
            let is_operand = operands().any(|it| it.full_register() == register.full_register());
            is_lea
                || is_operand
                || !addressing.contains(&register)
                || is_implicit(instruction, register)
        };
        if effects.loads {
            self.loads = true;
            self.sources.push(Slot::OPERAND.whole());
            let bit_offset = tests_distant_bit(instruction).then(|| instruction.op1_register());
            let registers = addressing.into_iter().chain(bit_offset);
            self.address = registers.flat_map(Lanes::of).map(|lanes| lanes.slot).collect();
        }
        let is_constant = has_constant_result(instruction);
        for used in info.used_registers() {
            let (register, access) = (used.register(), used.access());
            let is_kept = matches!(access, OpAccess::CondWrite | OpAccess::ReadCondWrite);
            let is_destination = register == instruction.op0_register()
                && instruction.mnemonic() == Mnemonic::Insertq;
            if (is_read(access) && is_data(register) || is_kept || is_destination) && !is_constant {
                self.sources.extend(Lanes::of(register));
            }
            if is_write(access) {
                self.add_output(instruction, register, is_kept);
            }
        }
        if effects.reads.overlaps(RegisterSet::FLAGS) {
            self.sources.push(Slot::FLAGS.whole());
        }
        if effects.changes.overlaps(RegisterSet::FLAGS) {
            self.outputs.push(Output { lanes: Slot::FLAGS.whole(), tags: 0xff });
        }
        if uses_x87(instruction) {
            self.sources.push(Slot::X87.whole());
            self.outputs.push(Output { lanes: Slot::X87.whole(), tags: 0xff });
        }
        let is_random = matches!(instruction.mnemonic(), Mnemonic::Rdrand | Mnemonic::Rdseed);
        match is_random || is_evex(instruction) {
            true => self.kind = Kind::Secret,
            false => self.refine_copy(instruction, effects),
        }
        if effects.stores && !self.is_copy() {
            self.outputs.push(Output { lanes: Slot::OPERAND.whole(), tags: u32::MAX });
            self.stored = Some(Slot::OPERAND);
        }
        let has_whole_output = matches!(self.outputs[..], [output] if output.lanes.is_whole());
        let may_shuffle = has_whole_output && !uses_x87(instruction) && self.kind != Kind::Secret;
        if let Some(words) = words_of(instruction).filter(|_| may_shuffle) {
            self.kind = Kind::Shuffle(words);
        }
    }

    /// iced reports a write that zero-extends as one of the full register.
    fn add_output(&mut self, instruction: &Instruction, register: Register, is_conditional: bool) {
        let named = instruction.op0_register();
        let is_first = named.full_register() == register.full_register() && !is_conditional;
        for lanes in Lanes::of(register) {
            let is_high_half =
                Vector::containing(register).map(Slot::high_half) == Some(lanes.slot);
            if is_high_half && !is_wide(instruction) && !is_conditional {
                self.cleared |= lanes.slot;
            } else if lanes.slot.is_general() && register.size() >= 4 {
                let size = if is_first && named.size() == 4 { 4 } else { 8 };
                self.outputs.push(Output { lanes: lanes.slot.whole(), tags: ones(size) });
            } else {
                self.outputs.push(Output { lanes, tags: lanes.bits });
            }
        }
    }

    fn refine_copy(&mut self, instruction: &Instruction, effects: &Effects) {
        use Mnemonic as M;
        let has_memory = memory_operand_index(instruction).is_some();
        let (source, size) = match instruction.mnemonic() {
            _ if uses_x87(instruction) || high_byte_operand(instruction).is_some() => return,
            M::Push | M::Pop | M::Leave if instruction.stack_pointer_increment().abs() != 2 => {
                (instruction.op0_register(), 8)
            }
            M::Movd | M::Vmovd => (instruction.op1_register(), 4),
            M::Movq | M::Vmovq => (instruction.op1_register(), 8),
            M::Movss | M::Vmovss | M::Movsd | M::Vmovsd if has_memory => {
                (instruction.op1_register(), instruction.memory_size().size())
            }
            _ if !is_plain_move(instruction) => return,
            _ if has_memory => (instruction.op1_register(), instruction.memory_size().size()),
            _ => (instruction.op1_register(), instruction.op1_register().size()),
        };
        let is_into_whole = self.outputs.iter().all(|output| output.lanes.is_whole());
        if effects.loads {
            self.sources = [Slot::OPERAND.whole()].into();
            self.may_load_pointer =
                size == 8 && self.outputs.iter().all(|it| it.lanes.slot.is_general());
        }
        if effects.stores {
            self.kind = Kind::Copy { size };
            let register = Lanes::of(source).next().map(|lanes| lanes.slot);
            self.stored = if effects.loads { Some(Slot::OPERAND) } else { register };
        } else if is_into_whole && (effects.loads || size >= 8) {
            self.kind = Kind::Copy { size };
        } else if is_into_whole && size > 0 {
            self.outputs.iter_mut().for_each(|output| output.tags = ones(size));
        }
    }
}

/// Whether an instruction computes with a register that it does not name, and that also addresses its operand.
fn is_implicit(instruction: &Instruction, register: Register) -> bool {
    use Mnemonic as M;
    let implicit: &[Register] = match instruction.mnemonic() {
        M::Imul if instruction.op_count() > 1 => &[],
        M::Mul | M::Imul | M::Cmpxchg => &[Register::RAX],
        M::Mulx => &[Register::RDX],
        M::Div | M::Idiv | M::Pcmpestri | M::Pcmpestrm | M::Vpcmpestri | M::Vpcmpestrm => {
            &[Register::RAX, Register::RDX]
        }
        M::Pcmpestri64 | M::Pcmpestrm64 | M::Vpcmpestri64 | M::Vpcmpestrm64 => {
            &[Register::RAX, Register::RDX]
        }
        M::Cmpxchg8b | M::Cmpxchg16b => {
            &[Register::RAX, Register::RBX, Register::RCX, Register::RDX]
        }
        _ => &[],
    };
    implicit.contains(&register.full_register())
}

/// Whether no register's value decides the result.
fn has_constant_result(instruction: &Instruction) -> bool {
    use Mnemonic as M;
    let last = instruction.op_count().saturating_sub(1);
    let has_equal_sources = last > 0
        && instruction.op_kind(last) == OpKind::Register
        && instruction.op_register(last) == instruction.op_register(last - 1);
    let constant =
        instruction.try_immediate(1).ok().filter(|_| instruction.op0_kind() == OpKind::Register);
    match instruction.mnemonic() {
        M::Xor
        | M::Sub
        | M::Sbb
        | M::Pxor
        | M::Vpxor
        | M::Xorps
        | M::Vxorps
        | M::Xorpd
        | M::Vxorpd
        | M::Pcmpeqb
        | M::Vpcmpeqb
        | M::Pcmpeqw
        | M::Vpcmpeqw
        | M::Pcmpeqd
        | M::Vpcmpeqd => has_equal_sources,
        M::And => constant == Some(0),
        M::Or => constant == Some(u64::MAX),
        _ => false,
    }
}

fn may_misalign_stack(instruction: &Instruction, effects: &Effects) -> bool {
    let names_it = instruction.op0_register().full_register() == Register::RSP;
    let keeps_alignment = match instruction.mnemonic() {
        Mnemonic::Add | Mnemonic::Sub => instruction.try_immediate(1).is_ok_and(|by| by % 8 == 0),
        Mnemonic::And => instruction.try_immediate(1).is_ok(),
        Mnemonic::Lea => {
            (instruction.memory_base(), instruction.memory_index())
                == (Register::RSP, Register::None)
                && instruction.memory_displacement64().is_multiple_of(8)
        }
        Mnemonic::Pop if names_it => false,
        _ => {
            instruction.is_stack_instruction()
                && instruction.stack_pointer_increment() != 0
                && instruction.stack_pointer_increment() % 8 == 0
        }
    };
    effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP)) && !keeps_alignment
}

/// The register that may hold the size which an allocator is asked for, and what must come before.
///
/// Stripped and static programs name no `malloc`, so it is known by how it guards against overflow.
pub fn size_request(instruction: &Instruction) -> Option<SizeRequest> {
    /// What glibc adds before rounding down: a header of 8 bytes, and 15 for alignment.
    const GLIBC_PADDING: u64 = 23;
    let register = |register: Register| Gpr::containing(register).filter(|_| register.is_gpr64());
    let first = register(instruction.op0_register())?;
    match instruction.mnemonic() {
        Mnemonic::Add if instruction.try_immediate(1).is_ok_and(|it| it == GLIBC_PADDING) => {
            Some(SizeRequest::Padded(first))
        }
        Mnemonic::Lea
            if instruction.memory_displacement64() == GLIBC_PADDING
                && instruction.memory_index() == Register::None =>
        {
            register(instruction.memory_base()).map(SizeRequest::Padded)
        }
        Mnemonic::Cmp => {
            Some(SizeRequest::Compared([first, register(instruction.op1_register())?]))
        }
        _ => None,
    }
}

/// The registers that hold sizes as a function of this name is entered. Other allocators than the C library's
/// are known by these alone.
pub fn size_arguments(function: &str) -> &'static [Gpr] {
    match function {
        // The last two are `operator new` and `operator new[]`.
        "malloc" | "mallocx" | "_Znwm" | "_Znam" => &[Gpr::RDI],
        "calloc" => &[Gpr::RDI, Gpr::RSI],
        "realloc" | "rallocx" | "aligned_alloc" | "memalign" => &[Gpr::RSI],
        "posix_memalign" => &[Gpr::RDX],
        _ => &[],
    }
}

#[derive(Clone, Copy, Debug)]
pub enum SizeRequest {
    /// It is one if the sum is compared with [`LARGEST_TINY_CHUNK`] next, as glibc does.
    Padded(Gpr),
    /// Either is one if the other has just been given a value that [`is_size_limit`], as musl does.
    Compared([Gpr; 2]),
}

/// glibc rounds a padded request up to its smallest chunk if it is no more than this.
pub const LARGEST_TINY_CHUNK: u64 = 31;

/// musl refuses what comes within a page or two of `PTRDIFF_MAX`.
pub fn is_size_limit(value: u64) -> bool {
    (i64::MAX as u64 - 0x2000..=i64::MAX as u64 - 0x1000).contains(&value)
}

/// An instruction's part in turning a comparison of vectors into a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScannedLanes {
    /// May fill a vector with the value to look for.
    Broadcasts,
    /// Gives a bit for each byte of a vector.
    Gathers,
    /// Keeps such bits in their order.
    Passes,
    /// Gives the position of the first or last of them, which is public.
    Finds,
    /// Gives such a position straight from two vectors, in RCX.
    Searches,
}

pub fn scanned_lanes(instruction: &Instruction) -> Option<ScannedLanes> {
    use Mnemonic as M;
    let is_general =
        instruction.op0_register().is_gpr() && memory_operand_index(instruction).is_none();
    Some(match instruction.mnemonic() {
        M::Pcmpistri | M::Vpcmpistri => ScannedLanes::Searches,
        M::Vpbroadcastb | M::Vpbroadcastw | M::Vpbroadcastd | M::Pshufb | M::Vpshufb => {
            ScannedLanes::Broadcasts
        }
        M::Pshufd | M::Vpshufd if instruction.immediate8() == 0 => ScannedLanes::Broadcasts,
        _ if !is_general => return None,
        M::Pmovmskb | M::Vpmovmskb => ScannedLanes::Gathers,
        // Where these find nothing, their destination keeps what it had.
        M::Bsf | M::Bsr if instruction.op0_register() != instruction.op1_register() => return None,
        M::Tzcnt | M::Bsf | M::Lzcnt | M::Bsr if instruction.op0_register().size() >= 4 => {
            ScannedLanes::Finds
        }
        M::Mov
        | M::Not
        | M::And
        | M::Or
        | M::Xor
        | M::Inc
        | M::Sub
        | M::Shl
        | M::Sal
        | M::Shr
        | M::Sar
        | M::Shlx
        | M::Shrx
        | M::Sarx
        | M::Blsmsk
        | M::Bzhi => ScannedLanes::Passes,
        _ => return None,
    })
}
