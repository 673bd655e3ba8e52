//! Liveness, across calls and returns, of the registers that carry nothing between modules: `r10`,
//! `r11`, and `ymm8` to `ymm15`. Optimized code borrows them where they are dead.
//!
//! Within a module nothing is taken from the ABI: a register is live at a return if a caller reads it.
//! Where a callee is unknown, its liveness cannot know of this caller. So a call to unknown code that
//! keeps or passes a value in such a register is *cautious*: until it returns, its thread enters no
//! optimized code. So is every call through a TLS descriptor.
//!
//! Two things are assumed. No other such call keeps a value whose next use is a push, a system call, a
//! further indirect call, or behind a jump table. And no function hands one to another module without
//! naming it.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::discover::Instructions;
use super::effects::Effects;
use super::flow::{Exit, Flow, is_call};
use super::functions::Functions;
use super::idioms::{may_get_thread_local, meant};
use super::registers::RegisterSet;

const VOLATILE: RegisterSet = RegisterSet::VOLATILE;

pub struct Volatile {
    /// By instruction.
    pub dead_after: Vec<RegisterSet>,
    /// The positions of the cautious calls, in order, and the registers that each keeps or passes.
    pub cautious: Vec<(usize, RegisterSet)>,
}

/// What happens between a point and the return from its function.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Future {
    /// Registers whose values an instruction is seen to read.
    read: RegisterSet,
    /// Those of them whose values seem to matter.
    used: RegisterSet,
    /// Those too that may be read, as after an indirect jump.
    needed: RegisterSet,
    /// Registers whose values may last until the return.
    kept: RegisterSet,
    runs_unknown_code: bool,
}

impl Future {
    const RETURN: Self = Self {
        read: RegisterSet::NONE,
        used: RegisterSet::NONE,
        needed: RegisterSet::NONE,
        kept: VOLATILE,
        runs_unknown_code: false,
    };
    const UNKNOWN: Self = Self { runs_unknown_code: true, ..Self::RETURN };

    fn or(self, other: Self) -> Self {
        Self {
            read: self.read | other.read,
            used: self.used | other.used,
            needed: self.needed | other.needed,
            kept: self.kept | other.kept,
            runs_unknown_code: self.runs_unknown_code || other.runs_unknown_code,
        }
    }

    fn before(self, instruction: &Instruction, effects: &Effects) -> Self {
        Self {
            read: effects.live_before(self.read) & VOLATILE,
            used: meant(instruction, effects).live_before(self.used) & VOLATILE,
            needed: effects.live_before(self.needed) & VOLATILE,
            kept: self.kept - effects.replaces,
            ..self
        }
    }

    fn live(self, at_return: RegisterSet) -> RegisterSet {
        self.needed | self.kept & at_return
    }
}

struct Solver<'a> {
    all: &'a [Instruction],
    effects: &'a [Effects],
    flow: &'a Flow,
    /// By instruction, the number of its function.
    function: Vec<u32>,
    /// Pairs of a function and another that it jumps into, sorted.
    jumps: Vec<(u32, u32)>,
    /// By function, the registers that it or its other parts name, or that its callees take as arguments.
    named: Vec<RegisterSet>,
    /// The sorted targets of calls that end a function, and so are not expected to return.
    dead_ends: Vec<u32>,
    /// Registers that some function takes as arguments although its address is taken.
    passed_by_pointer: RegisterSet,
    before: Vec<Future>,
}

impl Volatile {
    pub fn of(
        instructions: &Instructions,
        effects: &[Effects],
        flow: &Flow,
        functions: &Functions,
        known_starts: &[u64],
        has_tls_descriptors: bool,
    ) -> Self {
        let mut solver = Solver::new(instructions, effects, flow, functions);
        solver.solve();
        let entries = known_starts.iter().filter_map(|start| instructions.at(*start));
        // A caller may pass the same value again.
        let mut at_return = vec![RegisterSet::NONE; functions.count()];
        for entry in entries.filter(|entry| instructions.is_pointed_to(*entry)) {
            solver.passed_by_pointer |= solver.before[entry].read;
            at_return[solver.function[entry] as usize] |= solver.before[entry].used;
        }
        for (index, edges) in flow.edges.iter().enumerate() {
            let taken = edges.target.map(|target| solver.before[target as usize].read);
            solver.named[solver.function[index] as usize] |= taken.unwrap_or_default();
        }
        solver.solve();
        let at_return = solver.live_at_returns(at_return);
        let dead = |index: usize| {
            VOLATILE - solver.after(index).live(at_return[solver.function[index] as usize])
        };
        let crossing = |index: usize| {
            let keeps_all = has_tls_descriptors && may_get_thread_local(&instructions.all[index]);
            let crossing = if keeps_all { VOLATILE } else { solver.crossing(index) };
            (crossing != RegisterSet::NONE).then_some((index, crossing))
        };
        let indices = 0..instructions.all.len();
        Self {
            dead_after: indices.clone().map(dead).collect(),
            cautious: indices.filter_map(crossing).collect(),
        }
    }
}

impl<'a> Solver<'a> {
    fn new(
        instructions: &'a Instructions,
        effects: &'a [Effects],
        flow: &'a Flow,
        functions: &Functions,
    ) -> Self {
        let all = &instructions.all;
        let number = |address| functions.containing(address) as u32;
        let function: Vec<u32> = all.iter().map(|instruction| number(instruction.ip())).collect();
        let direct = (0..all.len()).filter(|index| !is_call(&all[*index])).flat_map(|index| {
            flow.edges[index].successors().map(move |successor| (index, successor))
        });
        let direct = direct.map(|(from, to)| (function[from], function[to]));
        let by_table = instructions.table_entries.iter();
        let by_table =
            by_table.map(|(user, entry)| (number((*user).into()), number((*entry).into())));
        let mut jumps: Vec<_> = direct.chain(by_table).filter(|(from, to)| from != to).collect();
        jumps.sort_unstable();
        jumps.dedup();

        let mut own = vec![RegisterSet::NONE; functions.count()];
        for (effects, function) in effects.iter().zip(&function).take(instructions.swept) {
            own[*function as usize] |=
                (effects.reads | effects.changes).with_high_halves() & VOLATILE;
        }
        let mut named = own.clone();
        for &(from, to) in &jumps {
            named[from as usize] |= own[to as usize];
        }
        let before = vec![Future::default(); all.len()];
        let mut solver = Self {
            all,
            effects,
            flow,
            function,
            jumps,
            named,
            dead_ends: Vec::new(),
            passed_by_pointer: RegisterSet::NONE,
            before,
        };
        let calls = (0..instructions.swept).filter(|index| is_call(&all[*index]));
        let last_calls = calls.filter(|call| solver.ends_function(*call));
        let mut dead_ends: Vec<u32> =
            last_calls.filter_map(|call| flow.edges[call].target).collect();
        dead_ends.sort_unstable();
        solver.dead_ends = dead_ends;
        solver
    }

    fn solve(&mut self) {
        let (mut unvisited, mut pending) = ((0..self.all.len()).rev(), Vec::new());
        while let Some(index) = pending.pop().or_else(|| unvisited.next()) {
            let before = self.after(index).before(&self.all[index], &self.effects[index]);
            let before = before.or(self.before[index]);
            if std::mem::replace(&mut self.before[index], before) != before {
                pending.extend(self.flow.sources(index).filter(|from| *from >= unvisited.len()));
            }
        }
    }

    fn after(&self, index: usize) -> Future {
        let (instruction, edges) = (&self.all[index], &self.flow.edges[index]);
        if is_call(instruction) {
            return self.through_call(index);
        }
        let named = self.named[self.function[index] as usize];
        let at_exit = match edges.exit {
            None => Future::default(),
            Some(Exit::Return) if self.returns_elsewhere(index) => {
                Future { needed: VOLATILE, ..Future::RETURN }
            }
            Some(Exit::Return) => Future::RETURN,
            Some(_) => {
                let leaves = instruction.is_jmp_near_indirect() && !self.is_switch(index);
                let needed = if leaves { named | self.passed_at(index) } else { named };
                Future { needed, runs_unknown_code: leaves, ..Future::RETURN }
            }
        };
        edges.successors().fold(at_exit, |future, next| future.or(self.before[next]))
    }

    fn callee_and_rest(&self, call: usize) -> (Future, Future) {
        let edges = &self.flow.edges[call];
        let at = |index: u32| self.before[index as usize];
        let is_dead_end = edges.target.is_some_and(|it| self.dead_ends.binary_search(&it).is_ok());
        let callee = edges.target.map_or(Future::UNKNOWN, at);
        let returns = !(is_dead_end && callee.runs_unknown_code && self.may_not_return(call));
        (callee, edges.return_site.filter(|_| returns).map(at).unwrap_or_default())
    }

    fn through_call(&self, call: usize) -> Future {
        let (callee, rest) = self.callee_and_rest(call);
        let lasting = if self.may_not_return(call) { RegisterSet::NONE } else { callee.kept };
        Future {
            read: callee.read | lasting & rest.read,
            used: callee.used | lasting & rest.used,
            needed: callee.live(rest.needed) | self.arguments(call) | self.passed_at(call),
            kept: callee.kept & rest.kept,
            runs_unknown_code: callee.runs_unknown_code || rest.runs_unknown_code,
        }
    }

    fn passed_at(&self, branch: usize) -> RegisterSet {
        match self.flow.edges[branch].exit {
            Some(Exit::IndirectCall | Exit::Anywhere) => self.passed_by_pointer,
            _ => RegisterSet::NONE,
        }
    }

    /// What a call to unknown code keeps or passes.
    fn crossing(&self, index: usize) -> RegisterSet {
        if !is_call(&self.all[index]) {
            return RegisterSet::NONE;
        }
        match self.callee_and_rest(index) {
            (callee, rest) if callee.runs_unknown_code => {
                rest.used | (self.arguments(index) - callee.read)
            }
            _ => RegisterSet::NONE,
        }
    }

    /// Adds, by function, what its callers, and those of the functions that jump into it, need after the call.
    fn live_at_returns(&self, mut live: Vec<RegisterSet>) -> Vec<RegisterSet> {
        let calls = (0..self.all.len()).filter(|index| is_call(&self.all[*index]));
        let calls = calls.filter_map(|call| {
            let callee = self.function[self.flow.edges[call].target? as usize];
            Some((self.function[call], callee, self.callee_and_rest(call).1))
        });
        let jumps = self.jumps.iter().map(|&(from, to)| (from, to, Future::RETURN));
        let mut edges: Vec<_> = calls.chain(jumps).collect();
        edges.sort_by_key(|(from, ..)| *from);

        let mut pending: Vec<u32> = (0..live.len() as u32).collect();
        while let Some(caller) = pending.pop() {
            let first = edges.partition_point(|(from, ..)| *from < caller);
            for (_, callee, rest) in edges[first..].iter().take_while(|(from, ..)| *from == caller)
            {
                let needed = rest.live(live[caller as usize]);
                if needed - live[*callee as usize] != RegisterSet::NONE {
                    live[*callee as usize] |= needed;
                    pending.push(*callee);
                }
            }
        }
        live
    }

    /// Registers that are set for a call and not read before it. Zeroing one is more often a wipe, and
    /// popping one drops a slot.
    fn arguments(&self, call: usize) -> RegisterSet {
        let (mut arguments, mut seen) = (RegisterSet::NONE, self.effects[call].reads);
        for index in self.flow.leading_to(call) {
            let effects = &self.effects[index];
            let wipes = effects.reads == RegisterSet::NONE
                && (self.all[index].op_count() == 0
                    || self.all[index].op1_kind() == OpKind::Register);
            if !wipes && !matches!(self.all[index].mnemonic(), Mnemonic::Syscall | Mnemonic::Pop) {
                arguments |= effects.replaces - effects.reads - seen;
            }
            seen |= (effects.reads | effects.changes).with_high_halves();
        }
        arguments & VOLATILE
    }

    /// Whether what follows the call has another way in. Then its reads prove nothing about earlier code.
    fn may_not_return(&self, call: usize) -> bool {
        let is_joined = |site: usize| is_padding(&self.all[site]) || self.flow.is_branched_to(site);
        self.ends_function(call)
            || self.flow.edges[call].return_site.is_some_and(|site| is_joined(site as usize))
    }

    fn ends_function(&self, call: usize) -> bool {
        let site = self.flow.edges[call].return_site;
        site.is_none_or(|site| self.function[site as usize] != self.function[call])
    }

    /// Whether the function has just stored the address that a return goes to, as a retpoline does.
    fn returns_elsewhere(&self, ret: usize) -> bool {
        let stores_on_top = |it: &Instruction| {
            it.mnemonic() == Mnemonic::Push
                || it.op0_kind() == OpKind::Memory
                    && it.memory_base() == Register::RSP
                    && it.memory_displacement64() == 0
        };
        let last = self.flow.leading_to(ret).map(|index| &self.all[index]).find(|it| {
            stores_on_top(it) || it.is_stack_instruction() || it.op0_register() == Register::RSP
        });
        last.is_some_and(stores_on_top)
    }

    fn is_switch(&self, jump: usize) -> bool {
        let instruction = &self.all[jump];
        if instruction.op0_kind() == OpKind::Memory {
            return instruction.memory_base() == Register::None;
        }
        let mut earlier = self.flow.leading_to(jump).map(|index| &self.all[index]);
        let setter = earlier.find(|it| it.op0_register() == instruction.op0_register());
        setter.is_some_and(|it| matches!(it.mnemonic(), Mnemonic::Add | Mnemonic::Lea))
    }
}

fn is_padding(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}
