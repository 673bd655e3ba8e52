//! Compiles a run of rules to machine code that has the effect of [`Rule::apply`].
//!
//! The code handles what is common. For anything else it gives up before the rule has had an effect,
//! and the caller applies that rule and the later ones. Only the whole run leaves the right taint in the
//! flags. The code changes `rax`, `rcx`, `rdx`, [`ADDRESS`], [`TAINT`], [`ORIGINS`] and the flags.

mod accesses;
mod assembler;
mod errands;
mod loan;
mod merge;
mod pointers;
mod pruning;
mod steps;

use alloc::vec::Vec;

use iced_x86::Register::{EAX, EBX, RAX, RDX};
use iced_x86::{MemoryOperand, Register};

pub use self::assembler::{Assembler, Condition, Label, Operand, at};
pub use self::errands::Errand;
pub use self::loan::Loan;
use self::loan::{cell, origin_bits};
use self::pruning::Variants;
use crate::lanes::BitOperation;
use crate::merge::Merge;
use crate::pointers::Outcome;
use crate::registers::{Cell, ones};
use crate::rule::{Action, Rule};

/// Points [`Loan::BIAS`] bytes into the thread's [`crate::Registers`].
pub const STATE: Register = Register::RBP;

/// Holds [`Loan::origins`] while the code runs.
pub const ORIGINS: Register = EBX;

pub const ADDRESS: Register = Register::RSI;

/// The taint of the bytes at [`ADDRESS`].
pub const TAINT: Register = Register::RDI;

/// The sizes of the memory operands that are compiled.
pub const ACCESS_LENS: [u32; 6] = [1, 2, 4, 8, 16, 32];

/// The compiled counterpart of [`crate::Machine`]. Rules are named by their position in the run. What a
/// method emits may change `rax` and `rcx`, and begins no rare path unless that is said.
pub trait Host {
    fn instruction_address(&self, position: usize) -> u64;

    /// Where the value of one of the rule's [`Rule::needed_registers`] lies.
    fn general(&self, position: usize, number: usize) -> MemoryOperand;

    /// Where the base of FS or GS lies.
    fn segment_base(&self, segment: Register) -> MemoryOperand;

    /// Leaves the rest of the run to the interpreter, from `position` on. That rule's
    /// [`crate::Sighting::Access`] may have been reported already.
    fn give_up(&self, code: &mut Assembler, position: usize, is_address_reported: bool);

    /// Calls [`Rule::run_errand`] with [`TAINT`] and [`ORIGINS`].
    fn send(&self, code: &mut Assembler, position: usize, errand: Errand);

    /// Sets [`TAINT`], and gives up unless the bytes themselves can be read too. May change `rdx`.
    fn load(&self, code: &mut Assembler, position: usize, len: u32, give_up: Label);

    /// Corrects [`TAINT`] for a secret address. `rdx` is as [`Self::load`] left it.
    fn look_up(&self, code: &mut Assembler, len: u32, give_up: Label);

    /// The rule will not give up any more, and has loaded [`TAINT`].
    fn count_load(&self, code: &mut Assembler, position: usize);

    /// Stores [`TAINT`]. Nothing of the run follows, so any register may change, and rare paths are allowed.
    fn store(&self, code: &mut Assembler, position: usize, len: u32);

    /// Sets the zero flag if [`crate::Machine::is_writable`] holds for `rax`.
    fn is_writable(&self, code: &mut Assembler, give_up: Label);
}

impl Rule {
    /// The code for any other rule always gives up.
    pub fn can_be_compiled(&self) -> bool {
        let is_stored = |steps| self.store.is_none_or(|to| pruning::fills_store(steps, to.len));
        let has_steps = match &self.action {
            Action::Steps(steps) => is_stored(steps),
            Action::Shift(shift) => shift.by_bytes.iter().chain([&shift.otherwise]).all(is_stored),
            Action::Merge(merge) => matches!(merge, Merge::General { .. }),
            _ => false,
        };
        has_steps && !self.is_atomic && self.load.iter().chain(&self.store).all(accesses::is_plain)
    }

    /// The general registers whose origins the rule may look at or change. Compiled code must not be
    /// entered while one of them is [`Loan::refused`].
    pub fn named_registers(&self) -> u16 {
        let inputs = self.pointer.map_or(0, |it| it.inputs) | self.bits.map_or(0, |it| it.inputs);
        let watched = self.watch.as_ref().map_or(0, |it| it.cells());
        (inputs | watched) as u16 | self.needed_registers | self.changed_registers
    }
}

/// Only the last of the rules may be urgent.
pub fn compile(rules: &[&Rule], host: &impl Host, code: &mut Assembler) {
    let count = rules.iter().take_while(|rule| rule.can_be_compiled()).count();
    let mut plain = origin_bits(Cell::RSP.bit());
    for (position, (rule, variants)) in
        rules.iter().zip(pruning::prune(&rules[..count])).enumerate()
    {
        let (give_up, is_address_reported) = ([None; 2], false);
        let mut compiler =
            Compiler { code, host, rule, position, plain, give_up, is_address_reported };
        compiler.rule(&variants);
        plain = compiler.plain;
        for (label, is_address_reported) in compiler.give_up.into_iter().zip([false, true]) {
            let Some(label) = label else { continue };
            code.begin_rare_path(label);
            host.give_up(code, position, is_address_reported);
            code.end_rare_path();
        }
    }
    if count < rules.len() {
        host.give_up(code, count, false);
    }
}

struct Compiler<'a, H> {
    code: &'a mut Assembler,
    host: &'a H,
    rule: &'a Rule,
    position: usize,
    /// The bits of [`ORIGINS`] that are known to be clear.
    plain: i32,
    /// By `is_address_reported`.
    give_up: [Option<Label>; 2],
    is_address_reported: bool,
}

impl<H: Host> Compiler<'_, H> {
    fn rule(&mut self, variants: &Variants) {
        let rule = self.rule;
        if let Action::Merge(Merge::General { inputs, flags }) = rule.action {
            return self.merge(inputs, flags);
        }
        if let Some(from) = &rule.load {
            self.load(from);
        } else if let (Some(address), None) = (&rule.steerable, &rule.store) {
            self.watch_address(address);
        }
        if let Some(check) = rule.size_check {
            self.check_size(check);
        }
        if let Some(BitOperation::Extract(vector)) = rule.bits.map(|it| it.operation) {
            let give_up = self.give_up();
            self.code.cmp(cell(vector.cell), 0);
            self.code.jump_if(Condition::NotZero, give_up);
        }
        if let Some(to) = rule.store.as_ref().filter(|to| to.may_be_secret()) {
            self.watch_address(to);
        }
        if let Some(watch) = &rule.watch {
            self.watch_operands(watch);
        }
        match rule.pointer {
            Some(pointer) => self.compute_pointer(pointer, variants),
            None => self.finish(variants, Outcome::AsComputed),
        }
        if let Some(comparison) = &rule.comparison {
            self.refine_conditions(comparison, variants);
        }
        if let Some(to) = &rule.store {
            self.code.mov(TAINT, RDX);
            self.resolve(to);
            self.host.store(self.code, self.position, to.len);
        }
    }

    /// Has all of the rule's effects but the store, whose taint is left in `rdx`.
    fn finish(&mut self, variants: &Variants, outcome: Outcome) {
        self.forget_origins(origin_bits(self.rule.changed_registers.into()));
        self.run(variants);
        let output = self.rule.pointer.and_then(|rule| pointers::register(rule.output));
        let place = output.map_or(RDX.into(), |it| Operand::from(cell(it)));
        match outcome {
            Outcome::AsComputed => {}
            Outcome::OffsetPointer => {
                self.code.mov(place, 0);
                self.add_origins(output.map_or(0, |it| loan::offset_bits(it.bit())));
            }
            Outcome::Distance(len) => self.code.mov(place, ones(len) as i32),
            Outcome::Masked => self.add_origins(output.map_or(0, |it| loan::masked_bits(it.bit()))),
        }
    }

    fn run(&mut self, variants: &Variants) {
        if self.rule.load.is_some() {
            self.host.count_load(self.code, self.position);
        }
        let lens = [self.rule.load, self.rule.store].map(|it| it.map_or(0, |it| it.len));
        let Action::Shift(shift) = &self.rule.action else {
            return steps::emit(self.code, &variants.otherwise, lens);
        };
        let [otherwise, done] = self.labels();
        self.code.test(cell(shift.count.cell), 1 << shift.count.offset);
        self.code.jump_if(Condition::NotZero, otherwise);
        self.code.mov(RAX, self.value(shift.count.cell));
        self.code.test(EAX, 7);
        self.code.jump_if(Condition::NotZero, otherwise);
        self.code.and(EAX, shift.count_mask as i32);
        let exact: Vec<_> = variants.by_bytes.iter().map(|it| (self.code.label(), it)).collect();
        for (bytes, &(label, _)) in (0..).zip(&exact) {
            self.code.cmp(EAX, 8 * bytes);
            self.code.jump_if(Condition::Zero, label);
        }
        self.code.bind(otherwise);
        steps::emit(self.code, &variants.otherwise, lens);
        self.code.bind(done);
        // No shift has a pointer rule, so this is not yet a rare path.
        for (label, steps) in exact {
            self.code.begin_rare_path(label);
            steps::emit(self.code, steps, lens);
            self.rejoin(done);
        }
    }

    fn forget_origins(&mut self, bits: i32) {
        if bits & !self.plain != 0 {
            self.code.and(ORIGINS, !bits);
        }
        self.plain |= bits;
    }

    fn add_origins(&mut self, bits: i32) {
        self.code.or(ORIGINS, bits);
        self.plain &= !bits;
    }

    fn jump_if_origin(&mut self, bits: i32, to: Label) {
        if bits & !self.plain != 0 {
            self.code.test(ORIGINS, bits);
            self.code.jump_if(Condition::NotZero, to);
        }
    }

    fn jump_if_secret(&mut self, cells: u64, to: Label) {
        let set = cells & !Cell::RSP.bit();
        let mut cells = Cell::all_in(set);
        let Some(first) = cells.next() else { return };
        if set.is_power_of_two() {
            self.code.cmp(cell(first), 0);
        } else {
            self.code.mov(RAX, cell(first));
            cells.for_each(|other| self.code.or(RAX, cell(other)));
        }
        self.code.jump_if(Condition::NotZero, to);
    }

    fn value(&self, register: Cell) -> MemoryOperand {
        self.host.general(self.position, register.index())
    }

    fn labels<const N: usize>(&mut self) -> [Label; N] {
        core::array::from_fn(|_| self.code.label())
    }

    fn give_up(&mut self) -> Label {
        *self.give_up[usize::from(self.is_address_reported)]
            .get_or_insert_with(|| self.code.label())
    }

    /// Ends a rare path.
    fn rejoin(&mut self, usual: Label) {
        self.code.jump(usual);
        self.code.end_rare_path();
    }
}
