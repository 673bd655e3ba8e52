//! Lends the flags to accesses where one instruction can compute them again.
//!
//! They count as live up to every return and every call of other code, and a guard that has to keep them takes
//! several times as long.

use cfx_emit::{Address, Emitter, Expect};
use cfx_x86::classes::Class;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use super::ir::{Assumption, Function, Role, Step, Trace, TraceId};
use crate::facts::Facts;
use crate::facts::dataflow::solve;

/// The most steps through which a signal has to wait.
const REACH: usize = 12;

/// Sets all status flags as they are, from registers that it leaves as they are.
#[derive(Clone, Copy, PartialEq)]
pub struct Recipe {
    /// Takes back what `setter` is going to add.
    undo: Option<Instruction>,
    setter: Instruction,
    operands: RegisterSet,
}

impl Recipe {
    /// For the flags that a step leaves.
    fn after(step: &Step) -> Option<Self> {
        use Mnemonic as M;
        let (instruction, result) = (step.instruction, step.instruction.op0_register());
        if step.class != Class::Unchanged || !step.flow.spoiled.is_empty() {
            return None;
        }
        let of = |setter, operands| Some(Self { undo: None, setter, operands });
        let own = RegisterSet::gpr(Gpr::containing(result).filter(|it| *it != Gpr::RSP)?);
        let is_zeroing =
            instruction.op1_kind() == OpKind::Register && instruction.op1_register() == result;
        match instruction.mnemonic() {
            M::Cmp | M::Test => of(instruction, step.effects.reads),
            M::Xor | M::Sub if is_zeroing => of(
                Instruction::with2(Code::Cmp_r32_rm32, Register::ESP, Register::ESP).ok()?,
                RegisterSet::NONE,
            ),
            _ if result.size() < 4 => None,
            M::And | M::Or | M::Xor => {
                let code =
                    if result.size() == 4 { Code::Test_rm32_r32 } else { Code::Test_rm64_r64 };
                of(Instruction::with2(code, result, result).ok()?, own)
            }
            mnemonic @ (M::Add | M::Sub) => {
                let constant = i64::from(instruction.try_immediate(1).ok()? as i32);
                let change =
                    i32::try_from(if mnemonic == M::Add { -constant } else { constant }).ok()?;
                let before = Address::new(result.full_register(), Register::None, 1, change.into());
                let code = if result.size() == 4 { Code::Lea_r32_m } else { Code::Lea_r64_m };
                let undo = Instruction::with2(code, result, before.data()).ok()?;
                Some(Self { undo: Some(undo), setter: instruction, operands: own })
            }
            _ => None,
        }
    }

    /// Whether it is right before the step and after it. A dead register may have been borrowed.
    fn outlasts(&self, step: &Step) -> bool {
        matches!(step.role, Role::Plain | Role::Jump(_))
            && !step.is_special
            && !step.effects.changes.overlaps(self.operands | RegisterSet::FLAGS)
            && step.live_after.overlaps(RegisterSet::FLAGS)
            && step.live_after.contains(self.operands - RegisterSet::gpr(Gpr::RSP))
    }

    pub fn write(self, e: &mut Emitter) {
        self.undo.into_iter().chain([self.setter]).for_each(|it| e.assembler.emit(Ok(it)));
    }
}

/// Finds each step's recipe. It goes by the original order alone, so all versions agree, and one may go on in another.
pub fn find_recipes(function: &mut Function, facts: &Facts<'_, '_>) {
    let (program, traces) = (facts.program, &function.traces);
    let after = |recipe: Option<Recipe>, step: &Step| {
        Recipe::after(step)
            .filter(|_| matches!(step.role, Role::Plain))
            .or(recipe.filter(|it| it.outlasts(step)))
    };
    let is_entered = |trace: &Trace| {
        let is_foreign = |source| {
            program.function_of(source) != program.function_of(trace.start)
                || program.flow.edges[source].return_site == Some(trace.start)
        };
        program.is_entered_indirectly(trace.start)
            || program.flow.sources(trace.start).any(is_foreign)
    };
    let returned_to = traces
        .values()
        .filter(|it| matches!(it.last().role, Role::Barrier))
        .filter_map(|it| it.next);
    let seeds =
        traces.iter().filter(|(_, trace)| is_entered(trace)).map(|(id, _)| id).chain(returned_to);
    let transfer = |id: TraceId, mut recipe, send: &mut dyn FnMut(TraceId, Option<Recipe>)| {
        let mut ways = traces[id].successors().peekable();
        for (at, step) in traces[id].steps.iter().enumerate() {
            recipe = after(recipe, step);
            while let Some((_, to)) = ways.next_if(|(from, _)| *from == at) {
                let is_live = |it: &Recipe| traces[to].steps[0].live_before().contains(it.operands);
                send(to, recipe.filter(|it| is_live(it) && traces[to].steps[0].needs_flags_kept()));
            }
        }
    };
    // A trace that nothing leads to can still be entered, and then leads on.
    let mut is_reached = vec![false; traces.len()];
    for (id, trace) in traces {
        trace
            .successors()
            .filter(|(_, to)| *to > id)
            .for_each(|(_, to)| is_reached[to.as_u32() as usize] = true);
    }
    let seeds = seeds.chain(traces.keys().filter(|id| !is_reached[id.as_u32() as usize]));
    let at_start =
        solve(seeds.map(|id| (id, None)), transfer, |_, one, other| one.filter(|_| one == other));

    for (id, trace) in &mut function.traces {
        let mut recipe = at_start[id].flatten();
        trace.counts_on_flags = recipe.is_some();
        for step in &mut trace.steps {
            step.recipe = recipe.filter(|it| it.outlasts(step));
            recipe = after(recipe, step);
        }
    }
}

/// Makes the flags dead in each run of steps that has a recipe, from its first costly access to its last.
pub fn lend(trace: &mut Trace) {
    let can_borrow = |step: &Step| {
        let has_use = step.effects.reads.overlaps(RegisterSet::FLAGS) || step.is_pinned;
        let is_plain = matches!(step.role, Role::Plain) && step.boundary == Some(step.index);
        step.recipe.filter(|_| is_plain && !has_use)
    };
    let gains = |step: &Step| {
        let is_free =
            if step.effects.stores { step.clears_stack() } else { step.expect == Expect::Unmasked };
        step.touches_memory() && !is_free
    };
    let mut start = 0;
    while start < trace.steps.len() {
        let rest = &mut trace.steps[start..];
        let Some(recipe) = can_borrow(&rest[0]).filter(|_| gains(&rest[0])) else {
            start += 1;
            continue;
        };
        let run = rest.iter().take(REACH).take_while(|step| can_borrow(step) == Some(recipe));
        let length =
            run.enumerate().filter(|(_, step)| gains(step)).last().map_or(1, |(at, _)| at + 1);
        rest[..length]
            .iter_mut()
            .for_each(|step| step.live_after = step.live_after - RegisterSet::FLAGS);
        trace.assumptions.push((start..start + length, Assumption::FlagsLent(recipe)));
        start += length;
    }
}
