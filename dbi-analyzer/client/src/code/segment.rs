//! Runs of instructions whose rules are applied in one call.
//!
//! The call comes just before a segment's last instruction. Only that one may store, so when the rules
//! of the others are applied, late, the memory that they read still has the taint it had. The register
//! values that they need were captured in slots as they ran.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Ordering};

use cfx_abi::marker::{CALL_PREFIX, RETURN_PREFIX};
use cfx_journal::Word;
use cfx_journal::records::{Run, Site};
use cfx_taint::Rule;
use dynamorio_sys as dr;
use hashbrown::HashTable;
use spin::Once;

use super::ir::Instruction;
use super::mappings::{self, Origin};
use super::{spills, trampoline};
use crate::commons::mix;
use crate::compiled;
use crate::findings::{Place, watchlist};
use crate::platform::{self, Mutex, recover_after_fork};
use crate::process::{give_up, process};
use crate::thread::CAPTURE_SLOTS;

const MAX_SEGMENTS: usize = 1 << 24;

/// The most registers that one instruction captures.
const MAX_CAPTURES: usize = 5;

/// The heat at which compiling a segment has come to cost less than interpreting it did.
const HOT: u32 = 512;

/// Of a run in which the rules are applied. One that is only counted has 1.
const HEAT_OF_RULES: u32 = 32;

/// By number. Segments are never freed: a thread may still be inside code that DynamoRIO has dropped.
static SEGMENTS: Once<&[AtomicPtr<Segment>]> = Once::new();
static NEXT_NUMBER: AtomicUsize = AtomicUsize::new(1);

/// By instruction bytes.
static RULES: Mutex<HashTable<([u64; 2], &'static Rule)>> = Mutex::new(HashTable::new());

pub struct Segment {
    pub number: u32,
    /// What the code cache calls: the trampoline, until the segment is compiled.
    pub entry: &'static AtomicU64,
    heat: AtomicU32,
    pub operations: Box<[Operation]>,
    pub executions: Option<&'static Word>,
    pub has_source: bool,
    pub ending: Ending,
    pub transfer: Option<Transfer>,
    /// For a segment that ends in a conditional branch, whether that is on the [`watchlist`].
    pub is_listed: Option<&'static AtomicBool>,
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Plain,
    /// The client answers in place of the processor.
    Cpuid,
    /// A jump whose rule can be applied twice, so the thread can be restarted there.
    Jump,
}

impl Ending {
    pub fn of(instruction: Instruction) -> Self {
        match instruction.opcode() {
            dr::OP_cpuid => Self::Cpuid,
            _ if instruction.is_plain_jump() && Transfer::stack_offset(instruction) == 0 => {
                Self::Jump
            }
            _ => Self::Plain,
        }
    }
}

/// What the last instruction of a segment does to the call stack. `slot` leads from the stack pointer to the
/// return address.
#[derive(Clone, Copy)]
pub enum Transfer {
    Call {
        return_address: u64,
        slot: i32,
    },
    Return {
        slot: i32,
    },
    /// It may leave calls, as `longjmp` does.
    IndirectJump,
}

impl Transfer {
    pub fn of(instruction: Instruction) -> Option<Self> {
        let return_address = instruction.address + instruction.bytes.len() as u64;
        let moved = Self::stack_offset(instruction);
        match (instruction.opcode(), moved) {
            (dr::OP_call | dr::OP_call_ind, _) | (_, ..=-1) => {
                Some(Self::Call { return_address, slot: -8 - moved })
            }
            (dr::OP_ret, _) | (_, 1..) => Some(Self::Return { slot: -moved }),
            (dr::OP_jmp_ind, _) => Some(Self::IndirectJump),
            _ => None,
        }
    }

    /// For a jump that stands for a call or a return, by how much the stack pointer has moved already.
    fn stack_offset(instruction: Instruction) -> i32 {
        let is_translated =
            process().is_hardened && matches!(instruction.opcode(), dr::OP_jmp | dr::OP_jmp_ind);
        match instruction.bytes.first().copied().filter(|_| is_translated) {
            Some(CALL_PREFIX) => -8,
            Some(RETURN_PREFIX) => 8,
            _ => 0,
        }
    }
}

pub struct Operation {
    pub rule: &'static Rule,
    /// A copy of the rule's, so that an idle operation costs no look at its rule.
    pub concerns: Option<u64>,
    /// The run of rules that starts here, unless that lies inside another.
    pub run: Option<cfx_taint::Run>,
    pub address: u64,
    /// For each general register, four bits: the slot that holds its value.
    slots: u64,
    /// See [`super::gs_operands::clobbered_registers`].
    pub clobbered: u16,
    /// See [`spills::is_spill`].
    pub is_spill: bool,
    site: AtomicPtr<Site>,
}

impl Operation {
    /// `None` only if it has met no secret.
    #[inline]
    pub fn known_site(&self) -> Option<&'static Site> {
        // SAFETY: the pointer is null or into the journal, which is never unmapped.
        unsafe { self.site.load(Ordering::Relaxed).as_ref() }
    }

    #[inline]
    pub fn slot_of(&self, register: usize) -> usize {
        (self.slots >> (4 * register)) as usize % CAPTURE_SLOTS
    }
}

impl Segment {
    #[inline]
    pub fn numbered(number: u64) -> Option<&'static Self> {
        let segment = SEGMENTS.get()?.get(number as usize)?.load(Ordering::Acquire);
        // SAFETY: an entry is null or points at a segment that is never freed.
        unsafe { segment.as_ref() }
    }

    /// Notes a run by the interpreter, in the thread whose turn it is.
    #[inline]
    pub fn warm(&'static self) {
        let heat = self.heat.load(Ordering::Relaxed);
        if heat < HOT {
            let heat = heat + if process().may_hold_secrets() { HEAT_OF_RULES } else { 1 };
            self.heat.store(heat, Ordering::Relaxed);
            if let Some(code) = (heat >= HOT).then(|| compiled::compile(self)).flatten() {
                self.entry.store(code, Ordering::Release);
            }
        }
    }

    #[inline]
    pub fn place(&self, address: u64) -> Place {
        Place { file: self.origin.file, offset: self.origin.offset_of(address) }
    }

    /// The operation's entry in the journal, made when it first meets a secret or is compiled.
    pub fn site(&self, operation: &Operation) -> &'static Site {
        operation.known_site().unwrap_or_else(|| {
            let site = process().append::<Site>(&[]).fields;
            site.file.set(self.origin.file);
            site.offset.set(self.origin.offset_of(operation.address));
            operation.site.store(core::ptr::from_ref(site).cast_mut(), Ordering::Relaxed);
            site
        })
    }
}

pub fn start() {
    // SAFETY: zeros are null pointers.
    SEGMENTS.call_once(|| unsafe { platform::map_zeros(MAX_SEGMENTS) });
}

pub fn after_fork() {
    recover_after_fork(&RULES);
}

/// Collects the instructions of one segment.
#[derive(Default)]
pub struct Planner {
    operations: Vec<Operation>,
    /// The registers whose present value is in a slot.
    captured: u16,
    slots: u64,
    slots_used: usize,
}

impl Planner {
    /// Calls `capture` with each register that must be saved before the instruction, and its slot.
    pub fn add(
        &mut self,
        instruction: Instruction,
        clobbered: u16,
        mut capture: impl FnMut(usize, usize),
    ) {
        let rule = rule_for(instruction.bytes);
        let missing = (rule.needed_registers | clobbered) & !self.captured;
        for register in (0..16).filter(|register| missing >> register & 1 != 0) {
            capture(register, self.slots_used);
            let shift = 4 * register;
            self.slots = self.slots & !(0xf << shift) | (self.slots_used as u64) << shift;
            self.slots_used += 1;
        }
        self.captured = (self.captured | missing) & !rule.changed_registers;
        let (address, slots, site) = (instruction.address, self.slots, AtomicPtr::default());
        self.operations.push(Operation {
            rule,
            concerns: rule.concerns,
            run: None,
            address,
            slots,
            clobbered,
            is_spill: process().is_hardened && rule.is_urgent && spills::is_spill(instruction),
            site,
        });
    }

    pub fn is_full(&self) -> bool {
        self.slots_used + MAX_CAPTURES > CAPTURE_SLOTS
            || self.operations.last().is_some_and(|last| last.rule.is_urgent)
    }

    pub fn publish(self, ending: Ending, transfer: Option<Transfer>) -> &'static Segment {
        let mut operations = self.operations.into_boxed_slice();
        let mut start = 0;
        while start < operations.len() {
            let run = cfx_taint::Run::at_start_of(operations[start..].iter().map(|it| it.rule));
            operations[start].run = run;
            start += run.map_or(1, |run| run.len);
        }
        let origin = mappings::origin(operations[0].address);
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        let listing = SEGMENTS.get().and_then(|table| table.get(number));
        let Some((listing, entry)) = listing.zip(compiled::new_entry(trampoline::address())) else {
            give_up("the program ran more distinct code than the analyzer can hold")
        };
        let segment: &Segment = Box::leak(Box::new(Segment {
            number: number as u32,
            entry,
            heat: AtomicU32::new(0),
            executions: execution_counter(&operations, origin),
            has_source: operations.iter().any(|operation| operation.rule.is_source()),
            is_listed: (operations.last().filter(|last| last.rule.is_conditional_branch()))
                .map(|last| watchlist::flag(last.address)),
            operations,
            ending,
            transfer,
            origin,
        }));
        listing.store(core::ptr::from_ref(segment).cast_mut(), Ordering::Release);
        segment
    }
}

fn execution_counter(operations: &[Operation], origin: Origin) -> Option<&'static Word> {
    if process().is_hardened || origin.file == 0 {
        return None;
    }
    let offsets: Vec<u8> = (operations.iter().filter(|operation| operation.rule.touches_memory))
        .flat_map(|operation| origin.offset_of(operation.address).to_le_bytes())
        .collect();
    (!offsets.is_empty()).then(|| {
        let run = process().append::<Run>(&offsets).fields;
        run.file.set(origin.file);
        &run.executions
    })
}

fn rule_for(bytes: &[u8]) -> &'static Rule {
    let key = bytes.iter().fold(1, |key, &byte| key << 8 | u128::from(byte));
    let key = [key as u64, (key >> 64) as u64];
    let hash = |[low, high]: [u64; 2]| mix(mix(low) ^ high);
    let mut rules = RULES.lock();
    let entry = rules.entry(hash(key), |known| known.0 == key, |known| hash(known.0));
    let derive = if process().is_hardened { Rule::in_hardened_code } else { Rule::new };
    entry.or_insert_with(|| (key, Box::leak(Box::new(derive(bytes))))).get().1
}
