//! Which registers and flags may still be read after each instruction.
//!
//! No calling convention is trusted. Wherever control leaves for code that is not known, at a return or
//! an indirect branch, every register and every flag counts as live.

use cfx_x86::registers::RegisterSet;
use cranelift_entity::PrimaryMap;

use super::dataflow::solve;
use crate::program::{Index, Program};

/// `reads` gives what counts as read by an instruction.
pub fn live_after(
    program: &Program<'_>,
    reads: impl Fn(Index) -> RegisterSet,
) -> PrimaryMap<Index, RegisterSet> {
    let seeds = program.flow.edges.iter().map(|(index, edges)| {
        let at_exit = if edges.exit.is_some() { RegisterSet::ALL } else { RegisterSet::NONE };
        (index, at_exit | read_by_landing_pad(program, index))
    });
    let transfer = |index: Index, live: RegisterSet, send: &mut dyn FnMut(Index, RegisterSet)| {
        let before = (live - program.effects[index].replaces)
            | reads(index)
            | read_by_landing_pad(program, index);
        program.flow.predecessors(index).for_each(|from| send(from, before));
    };
    solve(seeds, transfer, |_, one, other| one | other)
        .values()
        .map(|live| live.unwrap_or_default())
        .collect()
}

/// If a guarded instruction faults, the handler may throw (`-fnon-call-exceptions`), and the landing pad
/// then reads what the registers held before it and while its translation ran.
pub fn read_by_landing_pad(program: &Program<'_>, index: Index) -> RegisterSet {
    if program.is_guarded(index) { RegisterSet::CALLEE_SAVED } else { RegisterSet::NONE }
}
