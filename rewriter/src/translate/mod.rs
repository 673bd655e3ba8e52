//! Translates one instruction.
//!
//! Invariants of every translation:
//!
//! - It leaves live registers, live flags and the values in memory as the original would.
//! - Without [`Hints`] it stands alone: control may enter at any instruction.
//! - It writes no register to memory unmasked, but for the staging page and stores treated as public.
//! - It leaves the red zone alone.

/// Emits the instruction with this `Code` and these operands.
macro_rules! emit {
    ($to:expr, $code:expr) => {
        $to.assembler.emit(Ok(iced_x86::Instruction::with($code)))
    };
    ($to:expr, $code:expr, $a:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with1($code, $a))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with2($code, $a, $b))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr, $c:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with3($code, $a, $b, $c))
    };
    ($to:expr, $code:expr, $a:expr, $b:expr, $c:expr, $d:expr) => {
        $to.assembler.emit(iced_x86::Instruction::with4($code, $a, $b, $c, $d))
    };
}

/// The [`Address`](address::Address) of a field of `cfx_abi::thread::ThreadPages`.
macro_rules! thread {
    ($($field:ident).+) => {
        $crate::translate::address::Address::in_thread(
            std::mem::offset_of!(cfx_abi::thread::ThreadPages, $($field).+),
        )
    };
}

mod address;
mod atomic;
mod branch;
mod burst;
mod choice;
mod classes;
mod codes;
mod copy;
mod direct;
mod divide;
mod drift;
mod exits;
mod general;
mod guards;
mod hints;
mod linear;
mod load;
mod masks;
mod operand;
mod partial;
mod scan;
mod scratch;
mod shared_mask;
mod stack;
mod store;
mod string;
mod substitute;
mod widen;
mod xsave;

use cfx_abi::marker;
use cfx_abi::thread::Service;
use cfx_formats::settings::{MaskGenerator, Masking};
use iced_x86::{Code, Instruction, InstructionInfoFactory, Mnemonic};

use crate::assembler::{Assembler, Label, Target};
use crate::code::effects::Effects;
use crate::code::registers::{Gpr, RegisterSet};
use crate::statistics::OpenReason;
use crate::treatment::Treatment;
pub use address::Address;
#[cfg(test)]
pub use address::borrows_for_address;
pub use choice::{Choice, ChoiceStep};
pub use classes::{Class, is_aligned_move, is_plain_move};
pub use drift::DriftSite;
pub use general::stores_in_one_piece;
pub use hints::{Hints, MaskShare};
pub use linear::{Fork, FrameShape, LoopTest, RunStart, StationCode};
pub use scan::TableSlot;
use scan::{Routines, Scanning};
use scratch::{Pool, Undo};

pub struct Request<'a> {
    pub instruction: &'a Instruction,
    pub bytes: &'a [u8],
    pub live_after: RegisterSet,
    pub treatment: Treatment,
    /// The first instruction at the target of a direct call.
    pub callee: Option<&'a Instruction>,
    pub drift_site: Option<DriftSite>,
    /// Only in optimized code.
    pub hints: Option<Hints>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub masks_a_store: bool,
    /// Why a secret that this instruction handles would reach memory unmasked.
    pub open: Option<OpenReason>,
    /// Whether too few registers were left for the scan that was planned.
    pub lacks_scan: bool,
}

pub struct Translator {
    pub assembler: Assembler,
    granule: usize,
    generator: MaskGenerator,
    info: InstructionInfoFactory,
    /// The rare path that all plain returns share.
    masked_return: Option<Label>,
    /// The same for all reports of drift.
    drift_entry: Option<Label>,
    routines: Routines,
    last_parked: RegisterSet,
    /// The live registers that have been parked or spilled since this was cleared.
    pub parked: RegisterSet,
    /// Within the linearized copy, where control goes to abandon the run.
    abandon: Option<Label>,
    /// Which of the thread's Weyl sequences that copy drew from last.
    last_sequence: usize,
    // The rest describes the instruction being translated.
    drift_site: Option<DriftSite>,
    hints: Option<Hints>,
    /// While it is set, loads and stores of the operand are scans.
    scanning: Option<Scanning>,
    effects: Effects,
    live_after: RegisterSet,
    pool: Pool,
    undo: Vec<Undo>,
    outcome: Outcome,
}

impl Translator {
    pub fn new(masking: &Masking) -> Self {
        Self {
            assembler: Assembler::new(),
            granule: masking.level.granule().into(),
            generator: masking.masks,
            info: InstructionInfoFactory::new(),
            masked_return: None,
            drift_entry: None,
            routines: Routines::default(),
            last_parked: RegisterSet::NONE,
            parked: RegisterSet::NONE,
            abandon: None,
            last_sequence: 0,
            drift_site: None,
            hints: None,
            scanning: None,
            effects: Effects::default(),
            live_after: RegisterSet::NONE,
            pool: Pool::default(),
            undo: Vec::new(),
            outcome: Outcome::default(),
        }
    }

    /// An instruction with no translation becomes a stop with a message.
    pub fn translate(&mut self, request: &Request<'_>) -> Outcome {
        self.effects = Effects::of(request.instruction, &mut self.info);
        self.live_after = request.live_after;
        self.pool = Pool::around(&self.effects, request.live_after);
        self.hints = request.hints;
        self.pool.busy = request.hints.unwrap_or_default().busy;
        self.outcome = Outcome::default();
        self.drift_site =
            request.drift_site.filter(|_| self.effects.loads && request.treatment.scan.is_none());
        if self.drift_site.is_some() && self.drift_entry.is_none() {
            self.drift_entry = Some(self.prepare_for_drift());
        }
        let checkpoint = self.assembler.checkpoint();
        let scanning = request.treatment.scan.map(|scan| self.prepare_scan(request, scan));
        self.scanning = scanning;
        self.scoped(|this| this.dispatch(request));
        self.scanning = None;
        if let Some(scanning) = scanning.filter(|_| self.assembler.failed && !self.is_linear()) {
            self.assembler.rewind(checkpoint);
            self.routines = Routines::default();
            self.scoped(|this| this.without_scan(request, scanning));
        }
        if self.assembler.failed {
            self.assembler.rewind(checkpoint);
            self.call_runtime(Service::Untranslated, Some(Gpr::RCX));
            self.outcome = Outcome { open: Some(OpenReason::Untranslated), ..Outcome::default() };
        }
        self.outcome
    }

    fn dispatch(&mut self, request: &Request<'_>) {
        let divides = matches!(request.instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv);
        if divides && (request.treatment.has_secret_latency || self.is_linear()) {
            self.divide(request.instruction, |this| this.by_class(request));
        } else {
            self.by_class(request);
        }
    }

    fn by_class(&mut self, request: &Request<'_>) {
        let Request { instruction, treatment, .. } = *request;
        if treatment.is_in_copy_routine && instruction.mnemonic() == Mnemonic::Ret {
            self.end_copy();
        }
        match Class::of(instruction, &self.effects) {
            Class::Untranslatable => self.refuse(),
            Class::Inert => self.inert(request.bytes),
            Class::Unchanged if instruction.is_ip_rel_memory_operand() => {
                self.assembler.emit(Ok(*instruction))
            }
            Class::Unchanged => self.assembler.bytes(request.bytes),
            Class::SystemCall => self.call_runtime(Service::SystemCall, Some(Gpr::RCX)),
            Class::Cpuid => self.call_runtime(Service::Cpuid, Some(Gpr::RDX)),
            Class::SegmentBase => self.segment_base(instruction),
            Class::Branch => self.branch(request),
            Class::Stack => self.stack(instruction, treatment),
            Class::String => self.string(instruction, treatment),
            Class::Atomic => self.atomic(instruction),
            Class::SaveState => self.save_state(instruction, treatment.store),
            Class::RestoreState => self.restore_state(instruction),
            Class::Partial => self.partial(instruction, treatment.store),
            Class::CacheControl => {
                let address = self.address_of(instruction);
                self.execute(address.put_into(instruction));
            }
            Class::MemoryOperand => match self.scanning {
                Some(scanning) => self.scanned(instruction, treatment, scanning),
                None => self.memory_operand(instruction, treatment),
            },
        }
    }

    fn refuse(&mut self) {
        self.assembler.failed = true;
    }

    /// Markers stay, for the verifier. Anything else shrinks to one byte, which keeps functions apart.
    fn inert(&mut self, bytes: &[u8]) {
        if bytes == marker::CLASSIFY || bytes == marker::DECLASSIFY {
            self.assembler.bytes(bytes);
        } else if self.hints.is_none() {
            emit!(self, Code::Nopd);
        }
        if bytes == marker::CLASSIFY {
            self.call_runtime(Service::Classify, None);
        }
    }

    /// The real FS base belongs to the runtime, and the program's GS base is always zero.
    fn segment_base(&mut self, instruction: &Instruction) {
        let register = instruction.op0_register();
        let thread_pointer = thread!(block.thread_pointer).data();
        match instruction.code() {
            Code::Rdfsbase_r32 | Code::Rdfsbase_r64 => {
                emit!(self, codes::mov(register.size()), register, thread_pointer)
            }
            Code::Wrfsbase_r64 => emit!(self, Code::Mov_rm64_r64, thread_pointer, register),
            Code::Rdgsbase_r32 | Code::Rdgsbase_r64 => {
                emit!(self, Code::Mov_r32_imm32, register.full_register32(), 0)
            }
            _ => self.refuse(),
        }
    }

    /// `clobbered` is a register that the service overwrites without reading it.
    fn call_runtime(&mut self, service: Service, clobbered: Option<Gpr>) {
        let resume = self.assembler.label();
        self.scoped(|this| {
            let register = clobbered.unwrap_or_else(|| this.borrow_gpr());
            this.assembler.load_address(register.0, Target::Label(resume));
            emit!(this, Code::Mov_rm64_r64, thread!(staging.resume).data(), register.full());
        });
        emit!(self, Code::Mov_rm64_imm32, thread!(staging.service).data(), service as i32);
        emit!(self, Code::Jmp_rm64, thread!(block.gate).data());
        self.assembler.bind(resume);
    }

    /// Emits the instruction that does the original's work. From here on the flags are its results.
    fn execute(&mut self, instruction: Instruction) {
        self.assembler.emit(Ok(instruction));
        self.pool.flags_live = self.live_after.overlaps(RegisterSet::FLAGS);
    }
}
