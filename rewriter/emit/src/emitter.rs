//! The code so far, and what holds at its end.

use alloc::vec::Vec;

use cfx_x86::assembler::{Assembler, Label, Section, Target};
use cfx_x86::effects::Effects;
use cfx_x86::registers::RegisterSet;
use iced_x86::ConditionCode;

use crate::kept::Kept;
use crate::memory::Routines;
use crate::reserved::RESERVED;
use crate::scratch::{Loan, Pool};
use crate::tags::Knowledge;

/// Where masks come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generator {
    Weyl,
    Aes,
    Xorshift,
    Rdrand,
}

pub struct Emitter {
    pub assembler: Assembler,
    pub generator: Generator,
    /// Whether the code may use AVX-512. Then a high half is 48 bytes, and otherwise 16.
    pub has_avx512: bool,
    /// The thread's sequence from which a store draws, unless it shares a mask.
    pub sequence: usize,
    pub known: Knowledge,
    /// The reserved registers that hold the program's values.
    pub resident: RegisterSet,
    pub kept: Kept,
    pub pool: Pool,
    /// The latest last.
    pub loans: Vec<Loan>,
    /// The live registers that have been parked or spilled since this was cleared.
    pub parked: RegisterSet,
    /// Within code that can be undone as a whole, where control goes to have that done.
    pub give_up: Option<Label>,
    pub(crate) last_parked: RegisterSet,
    pub(crate) routines: Routines,
}

impl Emitter {
    pub fn new(generator: Generator, known: Knowledge) -> Self {
        Self {
            assembler: Assembler::default(),
            generator,
            has_avx512: false,
            sequence: 0,
            known,
            resident: RegisterSet::NONE,
            kept: Kept::default(),
            pool: Pool::default(),
            loans: Vec::new(),
            parked: RegisterSet::NONE,
            give_up: None,
            last_parked: RegisterSet::NONE,
            routines: Routines::default(),
        }
    }

    /// Of a whole vector register.
    pub fn vector_size(&self) -> usize {
        if self.has_avx512 { 64 } else { 32 }
    }

    /// Makes ready for code that has these effects, after which `live` is live.
    pub fn prepare(&mut self, effects: &Effects, live: RegisterSet) {
        debug_assert!(self.loans.is_empty());
        let mut live = live - (RESERVED - self.resident);
        if self.known.has_no_high_halves() {
            live = live - RegisterSet::HIGH_HALVES;
        }
        self.pool = Pool::around(effects, live);
        self.pool.taken |= self.kept.registers();
    }

    /// The same for code of cfx's own, which reads `used`.
    pub fn prepare_between(&mut self, used: RegisterSet, live: RegisterSet) {
        self.prepare(&Effects { reads: used, ..Effects::default() }, live);
    }

    /// Makes the translation of this instruction fail.
    pub fn refuse(&mut self) {
        self.assembler.failed = true;
    }

    /// Emits `body`, and then restores all that it borrowed. Control must leave `body` at its end.
    pub fn scoped(&mut self, body: impl FnOnce(&mut Self)) {
        let (pool, depth) = (self.pool, self.loans.len());
        body(self);
        self.give_back_since(depth);
        self.loans.truncate(depth);
        self.pool = pool;
    }

    /// Emits two alternatives. `test` jumps to the target that it is given to choose the rare one, and
    /// must leave nothing borrowed.
    pub fn fork(
        &mut self,
        test: impl FnOnce(&mut Self, Target),
        usual: impl FnOnce(&mut Self),
        rare: impl FnOnce(&mut Self),
    ) {
        let (rare_start, done) = (self.assembler.label(), self.assembler.label());
        let section = self.assembler.section;
        test(self, Target::Label(rare_start));
        let known = self.known;
        self.scoped(usual);
        let known_after = core::mem::replace(&mut self.known, known);
        match section {
            Section::Hot => self.assembler.section = Section::Cold,
            _ => self.assembler.jump(Target::Label(done)),
        }
        self.assembler.bind(rare_start);
        self.scoped(rare);
        if section == Section::Hot {
            self.assembler.jump(Target::Label(done));
        }
        self.known = known_after;
        self.assembler.section = section;
        self.assembler.bind(done);
    }

    /// Emits `body` off the usual path, and returns the way there. Control must not leave it at its end.
    pub fn aside(&mut self, body: impl FnOnce(&mut Self)) -> Target {
        let (section, after) = (self.assembler.section, self.assembler.label());
        let state = (self.pool, self.known, self.resident, self.kept);
        match section {
            Section::Hot => self.assembler.section = Section::Cold,
            _ => self.assembler.jump(Target::Label(after)),
        }
        let start = self.assembler.here();
        body(self);
        (self.pool, self.known, self.resident, self.kept) = state;
        self.assembler.section = section;
        self.assembler.bind(after);
        Target::Label(start)
    }

    /// Leads to `target` from within scopes.
    pub fn way_out(&mut self, target: Target) -> Target {
        if self.loans.is_empty() { target } else { self.aside(|e| e.leave(target)) }
    }

    pub fn leave(&mut self, target: Target) {
        self.give_back_since(0);
        self.assembler.jump(target);
    }

    pub fn leave_if(&mut self, condition: ConditionCode, target: Target) {
        let way_out = self.way_out(target);
        self.assembler.jump_if(condition, way_out);
    }
}
