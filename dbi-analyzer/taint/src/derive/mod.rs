//! Derives a rule from an instruction's bytes.

mod addresses;
mod bits;
mod builder;
mod comparisons;
mod default;
mod integer;
mod shifts;
mod shuffles;
mod watches;

use alloc::boxed::Box;
use core::mem::offset_of;

use cfx_abi::marker;
use cfx_abi::tags::Tags;
use cfx_abi::thread::ThreadBlock;
use iced_x86::{
    Decoder, DecoderOptions, EncodingKind, Instruction, InstructionInfo, InstructionInfoFactory,
    Mnemonic, OpAccess, Register, UsedMemory,
};

use self::builder::Builder;
use crate::address::Address;
use crate::masked::{Gather, MaskedMove};
use crate::merge::Merge;
use crate::registers::{Cell, Place};
use crate::rule::{Action, Rule};
use crate::steps::{Step, Steps};
use crate::strings::StringOperation;

impl Rule {
    /// Bytes that are no instruction get a rule that does nothing: the processor will not run them.
    pub fn new(bytes: &[u8]) -> Self {
        Self::derive(bytes, false)
    }

    /// Heeds the prefixes with which the rewriter marks guards, merges and public results, and
    /// keeps the tags of registers public.
    pub fn in_hardened_code(bytes: &[u8]) -> Self {
        Self::derive(bytes, true)
    }

    fn derive(bytes: &[u8], is_hardened: bool) -> Self {
        let instruction = Decoder::new(64, bytes, DecoderOptions::NO_INVALID_CHECK).decode();
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(&instruction);
        let memory = info.used_memory();
        let operand = |wanted: fn(OpAccess) -> bool| {
            let operands = memory.iter().filter(|operand| wanted(operand.access()));
            operands.map(|operand| Address::new(&instruction, operand)).reduce(Address::extend_down)
        };
        let store = operand(may_write);
        // iced does not mark this store as one that may keep the old bytes.
        let keeps = instruction.mnemonic() == Mnemonic::Maskmovq;
        let load = if keeps { store } else { operand(may_keep_or_read) };
        let is_marked = |prefix| is_hardened && bytes.starts_with(&[prefix]);
        let merge = Merge::new(&instruction).filter(|_| is_marked(marker::MERGE_PREFIX));
        let published = published(&instruction).filter(|_| is_marked(marker::PUBLIC_PREFIX));
        let keeps_tags = is_hardened && store.is_some_and(is_among_tags);
        let is_computed = merge.is_none() && published.is_none() && !keeps_tags;
        let mut action = (merge.map(Action::Merge).or(published))
            .unwrap_or_else(|| action(bytes, &instruction, info));
        if let (Action::Steps(steps), true) = (&mut action, keeps_tags) {
            steps.push(Step::Clear { to: Place::low(Cell::STORED, 64) });
        }
        // These only call the registers empty. MMX instructions and `fxsave` still find what they held.
        if is_hardened
            && matches!(instruction.mnemonic(), Mnemonic::Emms | Mnemonic::Femms | Mnemonic::Fninit)
        {
            action = Action::Steps(Steps::default());
        }
        let builder = Builder::new(&instruction, info);
        let pointer = builder.pointer_rule().filter(|_| is_computed);
        let (size_check, bits) = (
            builder.size_check().filter(|_| is_computed),
            builder.bit_rule().filter(|_| is_computed),
        );
        let watch = builder.watch(is_marked(marker::GUARD_PREFIX));
        let comparison = builder.comparison();
        let by_element =
            matches!(action, Action::String(_) | Action::MaskedMove(_) | Action::Gather(_));
        let operands = [load, store, cache_operand(&instruction)].into_iter().flatten();
        let steerable = operands.clone().find(Address::may_be_secret).filter(|_| !by_element);
        let address_registers = steerable.map_or(0, |it| it.registers);
        // A secret address is reported with its distance from the stack pointer.
        let stack = if by_element || steerable.is_some() { Cell::RSP.bit() } else { 0 };
        let addressing = operands.fold(stack, |set, at| set | at.registers)
            | watch.as_ref().map_or(0, |it| it.needed_registers())
            | pointer.map_or(0, |it| it.needed_registers())
            | comparison.map_or(0, |it| it.registers())
            | bits.map_or(0, |it| it.needed_registers())
            | size_check.map_or(0, |it| it.registers());
        // iced leaves out what the kernel changes.
        let result = u16::from(instruction.mnemonic() == Mnemonic::Syscall) << Cell::RAX.index();
        let changed = (info.used_registers().iter())
            .filter(|used| used.register().is_gpr() && may_write(used.access()))
            .fold(result, |set, used| set | 1 << used.register().full_register().number());
        let is_exchange = instruction.mnemonic() == Mnemonic::Xchg;
        Self {
            needed_registers: (addressing | action.needed_registers()) as u16,
            changed_registers: changed,
            touches_memory: load.is_some() || store.is_some(),
            is_urgent: store.is_some() || by_element || matches!(merge, Some(Merge::Vector { .. })),
            is_atomic: store.is_some() && (instruction.has_lock_prefix() || is_exchange),
            size_registers: size_check.map_or(0, |it| it.registers()),
            concerns: match &action {
                Action::Steps(steps) if load.is_none() && store.is_none() => {
                    let watched = address_registers | watch.as_ref().map_or(0, |it| it.cells());
                    let inputs = watched | pointer.map_or(0, |it| it.inputs);
                    Some(steps.cells | u64::from(changed) | inputs)
                }
                _ => None,
            },
            action,
            steerable,
            address_registers,
            watch,
            comparison,
            pointer,
            bits,
            size_check,
            load,
            store,
        }
    }
}

impl Action {
    fn needed_registers(&self) -> u64 {
        match self {
            Self::Shift(shift) => shift.count.cell.bit(),
            Self::String(_) => StringOperation::NEEDED_REGISTERS,
            Self::SaveState { .. } | Self::RestoreState { .. } => Cell::RAX.bit(),
            Self::Classify { .. } => Cell::RDI.bit() | Cell::RSI.bit(),
            Self::Merge(merge) => merge.general_inputs(),
            Self::Steps(_) | Self::MaskedMove(_) | Self::Gather(_) | Self::Random(_) => 0,
        }
    }
}

/// What a `lea` does whose result is public.
fn published(instruction: &Instruction) -> Option<Action> {
    let output = Some(instruction.op0_register()).filter(|it| it.is_gpr64());
    let to = Place::of(output.filter(|_| instruction.mnemonic() == Mnemonic::Lea)?)?;
    let mut steps = Steps::default();
    steps.push(Step::Clear { to });
    Some(Action::Steps(steps))
}

fn is_among_tags(operand: Address) -> bool {
    let offset = operand.displacement.wrapping_sub(offset_of!(ThreadBlock, tags) as u64);
    operand.segment == Register::FS && offset < size_of::<Tags>() as u64
}

/// The line that an instruction moves into or out of the cache.
fn cache_operand(instruction: &Instruction) -> Option<Address> {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Prefetch
            | Prefetchw
            | Prefetchwt1
            | Prefetchnta
            | Prefetcht0
            | Prefetcht1
            | Prefetcht2
            | Clflush
            | Clflushopt
            | Clwb
            | Cldemote
    )
    .then(|| Address::named_by(instruction))
}

fn action(bytes: &[u8], instruction: &Instruction, info: &InstructionInfo) -> Action {
    use Mnemonic::*;
    let builder = Builder::new(instruction, info);
    match instruction.mnemonic() {
        Nop if bytes.starts_with(&marker::CLASSIFY) => Action::Classify { secret: true },
        Nop if bytes.starts_with(&marker::DECLASSIFY) => Action::Classify { secret: false },
        Rdrand if bytes.starts_with(&[marker::MASK_RDRAND_PREFIX]) => {
            Action::Steps(builder.default_rule())
        }
        Rdrand | Rdseed => Action::Random(builder.random()),
        Fxsave | Fxsave64 => Action::SaveState { extended: false },
        Fxrstor | Fxrstor64 => Action::RestoreState { extended: false },
        Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 => {
            Action::SaveState { extended: true }
        }
        Xrstor | Xrstor64 => Action::RestoreState { extended: true },
        _ => element_wise(instruction, info.used_memory())
            .or_else(|| builder.shift())
            .unwrap_or_else(|| Action::Steps(steps(&builder))),
    }
}

fn element_wise(instruction: &Instruction, memory: &[UsedMemory]) -> Option<Action> {
    (StringOperation::new(instruction, memory).map(|it| Action::String(Box::new(it))))
        .or_else(|| MaskedMove::new(instruction).map(Action::MaskedMove))
        .or_else(|| Gather::new(instruction, memory.first()?).map(Action::Gather))
}

fn steps(builder: &Builder) -> Steps {
    let Builder { instruction, info, .. } = builder;
    if instruction.encoding() == EncodingKind::EVEX {
        return builder.whole_vectors().unwrap_or_else(|| builder.default_rule());
    }
    let refinable = matches!(instruction.encoding(), EncodingKind::Legacy | EncodingKind::VEX)
        && !info.used_registers().iter().any(|used| used.register().is_mm());
    let refined = refinable.then(|| builder.integer().or_else(|| builder.shuffle())).flatten();
    refined.unwrap_or_else(|| builder.default_rule())
}

fn may_read(access: OpAccess) -> bool {
    use OpAccess::{CondRead, Read, ReadCondWrite, ReadWrite};
    matches!(access, Read | CondRead | ReadWrite | ReadCondWrite)
}

fn may_keep_or_read(access: OpAccess) -> bool {
    may_read(access) || access == OpAccess::CondWrite
}

fn may_write(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}
