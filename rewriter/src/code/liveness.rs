//! Which registers and flags may still be read after each instruction.
//!
//! Compilers and hand-written code ignore the ABI inside a module, so wherever control leaves for
//! unknown code every register counts as live. There are four exceptions:
//!
//! - At a branch through a loader-bound word, `r11` and the flags are dead: lazy binding destroys them.
//!   That is unless the linker's own stub reads `r11`.
//! - At a return or an indirect call the flags are dead, unless code in this module is seen to pass
//!   flags that way.
//! - At an indirect jump the flags are dead if they come from adding up its target. They are also dead if
//!   the target is not computed, and nothing that a pointer leads to in the function reads them.
//! - The high halves of `ymm8` to `ymm15` are dead outside the code that [`super::wide`] finds. Those of
//!   the other registers are live only where known code reads them, but are given up only with their low
//!   halves, when nothing can rely on them.

use super::discover::Instructions;
use super::effects::Effects;
use super::flow::{Edges, Exit, Flow};
use super::functions::Functions;
use super::jumps::IndirectJumps;
use super::registers::{Gpr, RegisterSet};

/// `is_guarded` marks the instructions from which an exception goes to a landing pad in their function.
pub fn live_after(
    instructions: &Instructions,
    effects: &[Effects],
    flow: &Flow,
    (functions, known_starts): (&Functions, &[u64]),
    is_wide: &[bool],
    is_guarded: &[bool],
) -> Vec<RegisterSet> {
    let solver = Solver { flow, effects, is_guarded };
    let entries: Vec<usize> =
        known_starts.iter().filter_map(|address| instructions.at(*address)).collect();
    let known_reads = solver.solve(|_, _| RegisterSet::NONE);
    let reads_flags =
        |index: usize| effects[index].live_before(known_reads[index]).overlaps(RegisterSet::FLAGS);
    let passing = FlagPassing::find(flow, &entries, reads_flags);
    let jumps = IndirectJumps::new(instructions, effects, flow, functions, reads_flags);
    drop(known_reads);

    solver.solve(|index, exit| {
        let mut registers = RegisterSet::GPRS | RegisterSet::LOW_HALVES;
        if is_wide[index] && exit != Exit::Bound {
            registers |= RegisterSet::TRACKED_HIGH_HALVES;
        }
        match exit {
            Exit::Bound if !passing.indirectly => registers - RegisterSet::gpr(Gpr::R11),
            Exit::Return if !passing.indirectly && !passing.returns[index] => registers,
            Exit::IndirectCall if !passing.indirectly => registers,
            Exit::Anywhere if !passing.indirectly && jumps.passes_no_flags(index) => registers,
            _ => registers | RegisterSet::FLAGS,
        }
    })
}

/// Where the module's own code reads flags that came through a call or a return.
struct FlagPassing {
    /// By instruction: whether a caller reads the flags that a return here leaves.
    returns: Vec<bool>,
    /// Whether flags cross a call whose other side is unknown.
    indirectly: bool,
}

impl FlagPassing {
    fn find(flow: &Flow, entries: &[usize], reads_flags: impl Fn(usize) -> bool) -> Self {
        let edges = &flow.edges;
        let calls = edges.iter().enumerate();
        let readers: Vec<_> = calls
            .filter(|(_, call)| call.return_site.is_some_and(|site| reads_flags(site as usize)))
            .collect();
        let callee = |(_, call): &(usize, &Edges)| call.target.map(|callee| callee as usize);
        let returns = flow.reachable(readers.iter().filter_map(callee));

        // Data decodes as such calls too often to count: only code that a function leads to does.
        let is_code = flow.reachable(entries.iter().copied());
        let readers = || readers.iter().filter(|(index, _)| is_code[*index]);
        let in_callee = flow.reachable(readers().filter_map(callee));
        let jumps_away =
            |(edges, reached): (&Edges, bool)| reached && edges.exit == Some(Exit::Anywhere);
        let after_indirect_call = readers().any(|reader| callee(reader).is_none())
            || edges.iter().zip(in_callee).any(jumps_away);
        let at_indirect_entry =
            entries.iter().any(|entry| reads_flags(*entry) && !flow.is_branched_to(*entry));
        Self { returns, indirectly: after_indirect_call || at_indirect_entry }
    }
}

struct Solver<'a> {
    flow: &'a Flow,
    effects: &'a [Effects],
    is_guarded: &'a [bool],
}

impl Solver<'_> {
    /// If a guarded instruction faults, the handler may throw (`-fnon-call-exceptions`), and the landing
    /// pad then reads what the registers held before it and while its translation ran.
    fn read_by_landing_pad(&self, index: usize) -> RegisterSet {
        if self.is_guarded[index] { RegisterSet::CALLEE_SAVED } else { RegisterSet::NONE }
    }

    /// The least solution, given what is live at each exit.
    fn solve(&self, at_exit: impl Fn(usize, Exit) -> RegisterSet) -> Vec<RegisterSet> {
        let edges = self.flow.edges.iter().enumerate();
        let mut live_after: Vec<RegisterSet> = edges
            .map(|(index, edges)| edges.exit.map_or(RegisterSet::NONE, |exit| at_exit(index, exit)))
            .collect();
        for (index, live) in live_after.iter_mut().enumerate() {
            *live |= self.read_by_landing_pad(index);
        }
        let (mut unvisited, mut pending) = ((0..live_after.len()).rev(), Vec::new());
        while let Some(index) = pending.pop().or_else(|| unvisited.next()) {
            let live_before = self.effects[index].live_before(live_after[index])
                | self.read_by_landing_pad(index);
            for predecessor in self.flow.predecessors(index) {
                if live_before - live_after[predecessor] != RegisterSet::NONE {
                    live_after[predecessor] |= live_before;
                    pending.push(predecessor);
                }
            }
        }
        live_after
    }
}
